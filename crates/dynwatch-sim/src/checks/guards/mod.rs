//! A bug deletes no data unconfirmed, the brake and a roll-out keep their rates despite crashes, and all settles once the
//! bug is gone. Meanwhile one owner may be paused, and the passes of another namespace may hang. A process that is
//! confined to namespaces sends nothing outside them.
//!
//! It has a cluster of its own, since the rates show only with many owners. The bug comes with a release, or in the middle
//! of a process's life.

mod operator;
mod site;

use std::{io, sync::Arc, time::Duration};

use dynwatch::{LeaderElection, Manager};
use dynwatch_model::{Answer, Request, client_from, plain_response, text};
use fastrand::Rng;
use http::Method;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use self::{
    operator::{Bug, CLAIMS, SHOPS, Shops},
    site::{Site, held, kept_key, shop_key},
};
use super::settled::{Check, ensure};
use crate::{
    apps::{AWAY, HOME, MANAGED},
    replica::NAME,
    state::Shared,
};

/// From the brake's decision to the server, for a pass with several requests.
const LONGEST_WAY: Duration = Duration::from_secs(5);
const TIME_TO_SETTLE: Duration = Duration::from_secs(3600);

struct Trial {
    site: Arc<Mutex<Site>>,
    bug: Arc<Mutex<Option<Bug>>>,
    rng: Rng,
    is_world: bool,
    has_lease: bool,
    processes: usize,
    running: Option<JoinHandle<()>>,
}

impl Trial {
    /// Crashes the running process, and starts one with this bug. Some of its answers are lost.
    async fn release(&mut self, bug: Option<Bug>) -> Check {
        self.running.take().inspect(JoinHandle::abort);
        sleep(Duration::from_millis(self.rng.u64(100..2000))).await;
        self.processes += 1;
        self.bug = Arc::new(bug.into());
        let process = self.processes;
        let site = self.site.clone();
        let allowance = site.lock().first_allowance().filter(|_| bug == Some(Bug::WantsNothing));
        site.lock().cold_start = allowance.map(|allowance| (process, Instant::now(), allowance));
        let rng = Arc::new(Mutex::new(self.rng.fork()));
        let is_confined = self.rng.bool();
        let exchange = move |request: Request| {
            let site = site.clone();
            let delay = Duration::from_millis(rng.lock().u64(..40));
            let is_lost = request.is_write() && rng.lock().u8(..40) == 0;
            async move {
                sleep(delay).await;
                let site = &mut *site.lock();
                let is_outside =
                    !request.plural.is_empty() && ![HOME, AWAY].contains(&request.namespace.as_str());
                if is_confined && is_outside {
                    site.violation.get_or_insert(format!("a confined process has sent {request}"));
                }
                if site.refuses_statuses && request.subresource == "status" {
                    return plain_response(Some(Answer::refusal(503, "ServiceUnavailable", "")));
                }
                let before = site.server.edit(|model, _| model.etcd.revision);
                let response = site.server.respond(&request);
                if site.server.edit(|model, _| model.etcd.revision) != before {
                    let violation = site.check_write(process, &request).err();
                    site.violation = site.violation.take().or(violation);
                }
                if is_lost { Err(io::Error::other("the answer is lost")) } else { response }
            }
        };
        let builder = Manager::with_client(client_from(HOME, exchange), NAME)
            .watch_crds(false)
            .poll_interval(Duration::from_secs(60));
        let builder = if self.has_lease { builder.leader_election(LeaderElection::new()) } else { builder };
        let builder = if is_confined { builder.namespaces([HOME, AWAY]) } else { builder };
        let manager = builder.build().map_err(|error| error.to_string())?;
        Shops::add(&manager, self.bug.clone(), self.is_world).map_err(|error| error.to_string())?;
        self.running = Some(tokio::spawn(async move {
            manager.run(std::future::pending::<()>()).await.expect("a new manager must run")
        }));
        Ok(())
    }

    /// Gives the running process another bug, which shows in each Shop's next pass.
    fn change(&mut self, bug: Option<Bug>) {
        *self.bug.lock() = bug;
        let mut site = self.site.lock();
        site.cold_start = None;
        for key in (0..site.shops).map(shop_key) {
            site.write(
                &key,
                Method::PATCH,
                "",
                json!({"metadata": {"labels": {"poke": self.rng.u32(..).to_string()}}}),
            );
        }
    }

    async fn pass_time(&mut self, time: Duration) -> Check {
        let end = Instant::now() + time;
        while Instant::now() < end {
            sleep((end - Instant::now()).min(Duration::from_secs(self.rng.u64(1..20)))).await;
            self.site.lock().judge_servers();
        }
        self.site.lock().violation.clone().map_or(Ok(()), Err)
    }

    /// Meanwhile someone runs each command that releases data.
    async fn settle(&mut self) -> Check {
        let deadline = Instant::now() + TIME_TO_SETTLE;
        loop {
            self.pass_time(Duration::from_secs(30)).await?;
            let site = &mut *self.site.lock();
            for (key, shop) in site.all(SHOPS) {
                let mut words =
                    held(&shop).into_iter().flat_map(|held| text(&held["message"]).split_whitespace());
                if let Some(digest) = words.find_map(|word| word.strip_prefix("dynwatch/confirm-data=")) {
                    site.confirmed.insert(key.name.clone());
                    site.write(
                        &key,
                        Method::PATCH,
                        "",
                        json!({"metadata": {"annotations": {"dynwatch/confirm-data": digest}}}),
                    );
                }
            }
            match site.check_settled() {
                Err(_) if Instant::now() < deadline => {}
                settled => return settled,
            }
        }
    }

    async fn play(&mut self, bug: Bug) -> Check {
        self.release(None).await?;
        self.settle().await?;
        let keep = json!({"metadata": {"annotations": {"dynwatch/keep": "true"}}});
        self.site.lock().write(&kept_key(), Method::PATCH, "", keep);
        let claims = self.site.lock().all(CLAIMS);
        let paused = shop_key(1);
        if !self.is_world && self.rng.bool() {
            self.site.lock().set_paused(&paused, true);
        }
        if !self.is_world && self.rng.bool() {
            self.site.lock().add_hanging_shops();
        }
        let uptime = self.rng.u64(30..600);
        self.pass_time(Duration::from_secs(uptime)).await?;

        self.site.lock().refuses_statuses = self.rng.u8(..3) == 0;
        if self.rng.bool() {
            self.release(Some(bug)).await?
        } else {
            self.change(Some(bug))
        }
        for _ in 0..self.rng.u8(..6) {
            let longest = [300, 20_000, 400_000][self.rng.usize(..3)];
            let life = Duration::from_millis(self.rng.u64(..longest));
            self.pass_time(life).await?;
            self.release(Some(bug)).await?;
        }
        self.site.lock().refuses_statuses = false;
        self.pass_time(Duration::from_secs(90)).await?;
        if bug == Bug::BreaksTemplate {
            self.edit_one().await?;
        } else {
            let shops = self.site.lock().all(SHOPS);
            let silent = shops.iter().find(|(key, shop)| held(shop).is_none() && *key != paused);
            ensure(silent.is_none(), || format!("{silent:?} does not say that its claim is held"))?;
        }

        // The way back has other children to prune, and so a limit of its own, though not for the process that goes on.
        self.site.lock().prunes.retain(|(_, process)| *process == self.processes);
        if self.rng.bool() {
            self.release(None).await?
        } else {
            self.change(None)
        }
        self.pass_time(Duration::from_secs(1)).await?;
        self.site.lock().set_paused(&paused, false);
        // Until then a Shop may still offer to delete the claim that it wants again.
        self.pass_time(Duration::from_secs(90)).await?;
        self.settle().await?;
        ensure(self.site.lock().all(CLAIMS) == claims, || "a claim is not the one that it was".into())?;
        self.move_one().await
    }

    /// A Shop goes to another shard in the middle of a slow pass.
    async fn move_one(&mut self) -> Check {
        let key = shop_key(0);
        self.site.lock().write(&key, Method::PATCH, "", json!({"spec": {"n": 3, "takes": 10}}));
        sleep(Duration::from_secs(5)).await;
        self.site.lock().write(&key, Method::PATCH, "", json!({"metadata": {"labels": {MANAGED: "no"}}}));
        self.pass_time(Duration::from_secs(30)).await?;
        ensure(!self.site.lock().has_edit(3), || format!("the old shard of {key} has written its Server"))
    }

    /// An edit goes through, though the roll-out has halted.
    async fn edit_one(&mut self) -> Check {
        let key = shop_key(self.rng.usize(2..self.site.lock().shops));
        self.site.lock().edited.insert(key.name.clone());
        self.site.lock().write(&key, Method::PATCH, "", json!({"spec": {"n": 2}}));
        self.pass_time(Duration::from_secs(40)).await?;
        ensure(self.site.lock().has_edit(2), || format!("the edit of {key} is held"))
    }
}

/// In one episode of four, since it takes longer than the rest of one.
pub async fn check_guards(shared: &Shared) -> Check {
    let mut rng = shared.lock().rng.fork();
    if rng.u8(..4) > 0 {
        return Ok(());
    }
    let (bug, name) = [
        (Bug::WantsNothing, "operators that want nothing"),
        (Bug::RenamesAll, "operators that rename all"),
        (Bug::BreaksTemplate, "operators with a broken template"),
    ][rng.usize(..3)];
    let mut trial = Trial {
        site: Arc::new(Site::new(rng.usize(4..=25)).into()),
        bug: Arc::default(),
        is_world: rng.u8(..4) == 0,
        has_lease: rng.u8(..3) == 0,
        rng,
        processes: 0,
        running: None,
    };
    let played = trial.play(bug).await;
    trial.running.inspect(JoinHandle::abort);
    let site = trial.site.lock();
    let trace = &mut shared.lock().trace;
    trace.note(format_args!(
        "{bug:?} over {} Shops: {} pruned; in a world: {}",
        site.shops,
        site.prunes.len(),
        trial.is_world
    ));
    trace.count(name);
    site.prunes.iter().for_each(|_| trace.count("unasked prunes"));
    played.map_err(|what| format!("with the bug {bug:?}, {what}"))
}
