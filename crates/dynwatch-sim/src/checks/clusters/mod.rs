//! An operator with children in other clusters, which are cut off, removed, restored, replaced and given new credentials.
//!
//! No wanted child is deleted, no owner goes before its children, and a stranger behind an old address loses nothing. The
//! trouble of one cluster delays no other, and leaves the manager ready. With two replicas, only the leader writes, and
//! both keep an index and a mirror.

mod operator;
mod site;

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::{
    operator::Process,
    site::{EAST, HUB, Outage, STRANGER, Site, WEST},
};
use super::settled::{Check, ensure};
use crate::state::Shared;

const FLEETS: usize = 6;
const TIME_TO_SETTLE: Duration = Duration::from_secs(15 * 60);
const IDLE_MINUTES: u64 = 20;
const IDLE_REQUESTS_PER_MINUTE: u64 = 6;

#[derive(Clone, Copy, Debug)]
enum Trouble {
    Partition(Outage),
    Rotation,
    Revocation,
    Removal,
    Restore(usize),
    Stranger,
}

const TROUBLES: [(Trouble, &str); 8] = [
    (Trouble::Partition(Outage::Refuses), "clusters: refusing"),
    (Trouble::Partition(Outage::Silent), "clusters: silent"),
    (Trouble::Rotation, "clusters: credentials rotated"),
    (Trouble::Revocation, "clusters: credentials revoked"),
    (Trouble::Removal, "clusters: removed"),
    (Trouble::Restore(EAST), "clusters: restored"),
    (Trouble::Restore(HUB), "clusters: own restored"),
    (Trouble::Stranger, "clusters: replaced"),
];

struct Trial {
    site: Arc<Mutex<Site>>,
    rng: Rng,
    replicas: usize,
    processes: Vec<Process>,
}

impl Trial {
    async fn pause(&mut self, longest_seconds: u64) {
        let longest = [100, 2000, longest_seconds * 1000][self.rng.usize(..3)];
        sleep(Duration::from_millis(self.rng.u64(..longest))).await;
    }

    fn start_missing(&mut self) -> Check {
        while self.processes.len() < self.replicas {
            let process = Process::start(&self.site, self.rng.fork(), self.replicas > 1);
            self.processes.push(process.map_err(|error| error.to_string())?);
        }
        Ok(())
    }

    fn connect_east(&self) -> Check {
        let mut results = self.processes.iter().map(|process| process.connect(&self.site, EAST));
        results.try_for_each(|result| result.map_err(|error| error.to_string()))
    }

    /// With `may_move`, Fleets also change their cluster and are deleted. The last is left for [`Self::check_west`].
    async fn stir(&mut self, may_move: bool) -> Check {
        for _ in 0..self.rng.u8(1..6) {
            let (number, choice) = (self.rng.usize(..FLEETS - 1), self.rng.u8(..8));
            match choice {
                0 if may_move => self.site.lock().delete(number),
                1 | 2 if may_move => self.site.lock().edit(number, Some(self.rng.usize(..=WEST))),
                3 => {
                    self.processes.swap_remove(self.rng.usize(..self.replicas));
                    self.start_missing()?;
                }
                _ => self.site.lock().edit(number, None),
            }
            self.pause(90).await;
        }
        Ok(())
    }

    async fn wait_for(&self, time: Duration, check: impl Fn(&Site) -> Check) -> Check {
        let deadline = Instant::now() + time;
        loop {
            sleep(Duration::from_secs(1)).await;
            let site = self.site.lock();
            site.violation.clone().map_or(Ok(()), Err)?;
            match check(&site) {
                Err(_) if Instant::now() < deadline => {}
                result => return result,
            }
        }
    }

    async fn settle(&self) -> Check {
        let is_settled = |site: &Site| {
            (0..FLEETS).try_for_each(|number| site.check_converged(number))?;
            self.processes.iter().try_for_each(|process| process.check_current(site))
        };
        self.wait_for(TIME_TO_SETTLE, is_settled).await
    }

    /// While the east has its trouble.
    async fn check_west(&mut self) -> Check {
        let is_ready = |_: &Site| self.processes.iter().try_for_each(Process::check_ready);
        self.wait_for(Duration::from_secs(60), is_ready).await?;
        let has_leader =
            |_: &Site| ensure(self.processes.iter().any(Process::is_leader), || "none leads".into());
        self.wait_for(Duration::from_secs(60), has_leader).await?;
        (0..FLEETS).for_each(|number| self.site.lock().edit(number, None));
        let converged = self.wait_for(Duration::from_secs(5), |site| site.check_converged(FLEETS - 1)).await;
        converged.map_err(|what| format!("the west is delayed: {what}"))
    }

    async fn suffer(&mut self, trouble: Trouble) -> Check {
        // Passes are under way when it begins.
        (0..FLEETS).for_each(|number| self.site.lock().edit(number, None));
        if matches!(trouble, Trouble::Restore(_) | Trouble::Stranger) {
            self.settle().await?;
        }
        sleep(Duration::from_millis(self.rng.u64(..300))).await;
        match trouble {
            Trouble::Partition(outage) => self.site.lock().set_outage(EAST, Some(outage)),
            Trouble::Rotation => {
                self.site.lock().token += 1;
                self.connect_east()?;
            }
            Trouble::Revocation => self.site.lock().revoke(),
            Trouble::Removal => self.processes.iter().for_each(|process| process.remove(EAST)),
            Trouble::Restore(cluster) => return self.restore(cluster).await,
            Trouble::Stranger => self.site.lock().lead_east_to(STRANGER),
        }
        // A Fleet with no child in the east could rightly go to the stranger.
        self.stir(!matches!(trouble, Trouble::Stranger)).await?;
        self.check_west().await?;
        self.site.lock().heal();
        if matches!(trouble, Trouble::Revocation | Trouble::Removal) { self.connect_east() } else { Ok(()) }
    }

    async fn restore(&mut self, cluster: usize) -> Check {
        let copy = self.site.lock().save(cluster);
        self.stir(false).await?;
        // The Lease goes back too, which is a documented limit.
        self.site.lock().checks_leader &= cluster != HUB;
        self.site.lock().set_outage(cluster, Some(Outage::Refuses));
        sleep(Duration::from_secs(self.rng.u64(6..100))).await;
        self.site.lock().restore(cluster, copy);
        self.site.lock().heal();
        Ok(())
    }

    async fn check_idle(&self) -> Check {
        sleep(Duration::from_secs(120)).await;
        let before = self.site.lock().requests[WEST];
        sleep(Duration::from_secs(60 * IDLE_MINUTES)).await;
        let sent = self.site.lock().requests[WEST] - before;
        ensure(sent <= IDLE_REQUESTS_PER_MINUTE * IDLE_MINUTES * self.replicas as u64, || {
            format!("an idle cluster has had {sent} requests in {IDLE_MINUTES} minutes")
        })
    }

    async fn play(&mut self, shared: &Shared) -> Check {
        self.start_missing()?;
        for number in 0..FLEETS {
            self.site.lock().edit(number, Some(if number == FLEETS - 1 { WEST } else { EAST }));
        }
        self.settle().await?;
        for _ in 0..3 {
            let (trouble, name) = TROUBLES[self.rng.usize(..TROUBLES.len())];
            shared.lock().trace.note(format_args!("{name}"));
            shared.lock().trace.count(name);
            let suffered = self.suffer(trouble).await;
            suffered.and(self.settle().await).map_err(|what| format!("after {trouble:?}, {what}"))?;
        }
        if self.replicas == 1 {
            self.check_idle().await?;
        }
        (0..FLEETS).for_each(|number| self.site.lock().delete(number));
        self.settle().await
    }
}

/// In one episode of four.
pub async fn check_clusters(shared: &Shared) -> Check {
    let mut rng = shared.lock().rng.fork();
    if rng.u8(..4) > 0 {
        return Ok(());
    }
    let replicas = rng.usize(1..=2);
    let site = Arc::new(Site::new(replicas > 1).into());
    Trial { site, rng, replicas, processes: Vec::new() }.play(shared).await
}
