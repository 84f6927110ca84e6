//! One episode, from an empty cluster to the end of its last process.

use std::time::Duration;

use dynwatch_model::uid;
use fastrand::Rng;
use http::Method;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    Failure, Summary,
    apps::{APPS, AWAY, controller_of},
    checks::{check_clusters, check_guards, check_own_crd, check_planning, check_webhooks},
    network::{self, Rights},
    replica,
    setup::Setup,
    state::{Shared, State},
    steps::Steps,
    trace::Trace,
};

/// Far more than any backoff, and far less than the resync, which would hide a lost event.
const TIME_TO_SETTLE: Duration = Duration::from_secs(15 * 60);
const BETWEEN_LOOKS: Duration = Duration::from_secs(5);

pub fn run(seed: u64, steps: u64, prints_trace: bool) -> Summary {
    network::prepare();
    // All of dynwatch's randomness comes from here.
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let mut summary = runtime.expect("cannot start tokio").block_on(async {
        let (mut rng, mut trace) = (Rng::with_seed(!seed), Trace::new(prints_trace));
        let setup = Setup::draw(&mut rng);
        trace.note(format_args!("seed {seed}: {setup:?}"));
        let shared = Shared::new(setup, rng.fork(), trace);
        let taken = play(&shared, Steps::new(shared.clone(), rng), steps).await;

        // The processes hold the state and the state holds them, so those of a failed episode must be let go.
        let (summary, _processes) = {
            let state = &mut *shared.lock();
            let failure =
                state.trace.violation.take().map(|violation| Failure { seed, steps: taken, violation });
            let mut counts = std::mem::take(&mut state.trace.counts);
            counts.insert("simulated seconds", state.trace.elapsed().as_secs());
            let processes = Vec::from_iter(state.replicas.iter_mut().map(|replica| replica.process.take()));
            (Summary { steps: taken, digest: state.trace.digest(), counts, failure }, processes)
        };
        summary
    });
    if summary.failure.is_none() && seed.is_multiple_of(4) {
        summary.counts.insert("episodes with webhooks", 1);
        summary.failure = check_webhooks(seed).err().map(|violation| Failure { seed, steps, violation });
    }
    summary
}

/// Gives the number of steps that were taken.
async fn play(shared: &Shared, mut steps: Steps, count: u64) -> u64 {
    let has_failed = || shared.lock().trace.violation.is_some();
    tokio::spawn(collect_garbage(shared.clone()));
    (0..2).for_each(|server| drop(tokio::spawn(network::follow_etcd(shared.clone(), server))));
    replica::start_missing(shared);
    for taken in 1..=count {
        steps.take().await;
        if has_failed() {
            return taken;
        }
    }
    shared.lock().heal();
    if let Err(what) = wind_down(shared, steps).await {
        shared.lock().trace.broken(what, None);
    }
    count
}

async fn wind_down(shared: &Shared, mut steps: Steps) -> Result<(), String> {
    let settled = |state: &State| {
        let is_whole =
            state.processes().filter(|(_, process)| process.stop.is_some()).count() == state.setup.replicas;
        if is_whole { state.check_settled() } else { Err("a replica does not shut down".into()) }
    };
    let tidy = || {
        replica::start_missing(shared);
        // An orphaned far child is nobody's, so a later App of the same name must leave it alone.
        shared.lock().delete_all(|key, child| key.namespace == AWAY && controller_of(child).is_none());
    };
    // If writes do not stop, what they are about says more.
    wait_for(shared, settled, tidy)
        .await
        .map_err(|what| shared.lock().check_converged().err().unwrap_or(what))?;
    // While all is quiet, no other pass can hide a wake-up that was lost.
    let has_claims = shared.lock().setup.has_claims;
    for is_unheard in [false, true].into_iter().filter(|_| has_claims) {
        steps.change_some_inputs(is_unheard);
        wait_for(shared, settled, tidy).await?;
    }
    if shared.lock().setup.is_audited {
        steps.touch_children().await;
        wait_for(shared, settled, tidy).await?;
    }
    shared.lock().count_slipped_schemas();
    // The first new process may still move children to the version that is served now.
    let restarts = if shared.lock().rng.u8(..4) == 0 { 2 } else { 0 };
    for restart in 1..=restarts {
        let writes = || shared.lock().trace.counts.get("writes").copied();
        let (before, running) = (writes(), shared.lock().running());
        running.into_iter().for_each(|replica| shared.lock().end(replica, "is restarted"));
        wait_for(shared, settled, tidy).await?;
        if restart == restarts && writes() != before {
            return Err("a settled operator writes after a restart".into());
        }
    }
    check_planning(shared).await?;

    shared.lock().delete_all(|key, _| key.plural == APPS);
    while !shared.lock().running().is_empty() {
        wait_for(shared, State::check_baseline, || ()).await?;
        let leader = shared.lock().leader().map(|(leader, _)| leader).ok_or("no replica leads")?;
        shared.lock().replicas[leader].process.iter_mut().for_each(|process| process.stop = None);
        let has_ended = |state: &State| match state.replicas[leader].process {
            Some(_) => Err(format!("r{leader} does not shut down")),
            None => Ok(()),
        };
        wait_for(shared, has_ended, || ()).await?;
    }
    check_own_crd(shared).await?;
    check_guards(shared).await?;
    check_clusters(shared).await
}

/// Fails with what `check` has said last, or at once if another promise is broken meanwhile.
async fn wait_for(
    shared: &Shared,
    check: impl Fn(&State) -> Result<(), String>,
    before_each_look: impl Fn(),
) -> Result<(), String> {
    let (deadline, mut pause) = (Instant::now() + TIME_TO_SETTLE, Duration::from_millis(100));
    loop {
        before_each_look();
        sleep(pause).await;
        pause = BETWEEN_LOOKS.min(pause * 4);
        let state = shared.lock();
        match state.trace.violation.clone().map_or_else(|| check(&state), Err) {
            Err(_) if state.trace.violation.is_none() && Instant::now() < deadline => {}
            result => return result,
        }
    }
}

/// Mostly prompt, and sometimes seconds late.
async fn collect_garbage(shared: Shared) {
    loop {
        let (revision, has_worked) = {
            let state = &mut *shared.lock();
            let has_worked =
                state.edit(|state| state.model.collect(&state.catalog, |due| state.rng.usize(..due)));
            (state.history.changes_to_collect, has_worked)
        };
        if !has_worked {
            shared.until(|state| state.history.changes_to_collect != revision).await;
        }
        let is_late = shared.lock().rng.u8(..30) == 0;
        shared.pause(if is_late { 100..5000 } else { 1..50 }).await;
    }
}

impl State {
    fn heal(&mut self) {
        self.trace.note(format_args!("every fault is healed"));
        self.is_healed = true;
        self.faults.clear();
        if self.rights == Rights::Revoked {
            self.rights = Rights::NotOnCrds;
        }
        self.servers.iter_mut().for_each(|server| server.end_lag(self.history.crd_changes));
        self.replicas.iter_mut().for_each(|replica| replica.requests_left = None);
        let foreign = self.history.foreign.clone();
        // Copies stay for as long as their own timers say, so that the last passes meet them too.
        self.delete_all(|key, object| foreign.contains(uid(object)) && !key.name.contains("copy"));
        // Nobody prunes a predecessor's child that no pass has applied.
        let preceded = self.history.preceded.clone();
        self.delete_all(|_, child| {
            preceded.contains(uid(child)) && child["metadata"]["annotations"]["dynwatch/applied-by"].is_null()
        });
        self.announce();
    }

    fn delete_all(&mut self, is_meant: impl Fn(&dynwatch_model::Key, &Value) -> bool) {
        let meant = self.model.etcd.all().filter(|(key, object)| is_meant(key, object));
        for key in Vec::from_iter(meant.map(|(key, _)| key.clone())) {
            self.write(&key, Method::DELETE, "user", Value::Null);
        }
    }
}
