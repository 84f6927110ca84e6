//! Plays the scenario once, with one fault or with none.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use http::Method;
use kube::Client;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Exploration,
    first_status::give_first_status,
    outcome::{Objects, Recording, Reference, changes},
    reinstall::{read_crd, reinstall},
    tap::{Caller, Tap, Trap},
    trial::Trial,
    undo::{Touched, call, remove, undo},
};
use crate::{
    Cluster, Error, Fault, Proxy, Result,
    manifest::text,
    target::{LEASES, Target},
};

const BETWEEN_LOOKS: Duration = Duration::from_millis(5);
const BETWEEN_RESTARTS: Duration = Duration::from_millis(100);
/// How long the operator may stay busy, beyond the silence that is waited for.
const LONGEST_ACTIVITY: Duration = Duration::from_secs(60);
/// How often it may make more children once the last ones have a status.
const MOST_TIERS: usize = 64;

/// The runs share their connections to the server, since TLS handshakes are slow in a debug build.
pub(super) struct Clients {
    admin: Client,
    /// It has the operator's credentials, which client-go would not send to a proxy without TLS.
    operators: Client,
}

impl Clients {
    pub fn new(options: &Exploration<'_>) -> Result<Self> {
        Ok(Self { admin: options.cluster.client()?, operators: options.access.clone().impatient_client()? })
    }
}

pub(super) struct Run<'a, 'b> {
    options: &'a Exploration<'b>,
    tap: Arc<Tap>,
    operators_proxy: Proxy,
    /// The cluster as the steps get it.
    scenarios_view: Cluster,
    _scenarios_proxy: Proxy,
}

impl<'a, 'b> Run<'a, 'b> {
    async fn new(options: &'a Exploration<'b>, clients: &Clients, traps: Vec<Trap>) -> Result<Self> {
        let tap = Tap::new(clients.admin.clone(), traps).await?;
        let operators_proxy =
            tap.proxy(options.access.clone(), clients.operators.clone(), Caller::Operator).await?;
        let scenarios_proxy =
            tap.proxy(options.cluster.access(), clients.admin.clone(), Caller::Scenario).await?;
        let scenarios_view = options.cluster.through(scenarios_proxy.access());
        Ok(Self { options, tap, operators_proxy, scenarios_view, _scenarios_proxy: scenarios_proxy })
    }

    pub async fn clean(
        options: &'a Exploration<'b>,
        clients: &Clients,
        optional: &[Value],
    ) -> Result<Recording> {
        let run = Self::new(options, clients, Vec::new()).await?;
        run.with_operator(false, run.record(optional)).await?;
        Ok(std::mem::take(&mut run.tap.log.lock().recording))
    }

    /// Gives whether each fault has struck, and the differences.
    pub async fn with_faults(
        options: &'a Exploration<'b>,
        clients: &Clients,
        faults: &[&Trial],
        reference: &Reference,
    ) -> Result<(bool, Vec<String>)> {
        let trap = |fault: &&Trial| match Trial::clone(fault) {
            Trial::AtWrite { mishap, write, occurrence, .. } => {
                Some(Trap { mishap, write, left: occurrence, names: reference.names.clone() })
            }
            Trial::HoldWatch { .. } | Trial::Reinstall { .. } => None,
        };
        let run = Self::new(options, clients, faults.iter().filter_map(trap).collect()).await?;
        let compare = async {
            Ok(run.compare(faults, reference).await.unwrap_or_else(|error| vec![error.to_string()]))
        };
        let differences = run.with_operator(true, compare).await?;
        Ok((run.tap.log.lock().strikes == faults.len(), differences))
    }

    /// Keeps the operator running during `play`, and then undoes all writes.
    async fn with_operator<T>(&self, may_exit: bool, play: impl Future<Output = Result<T>>) -> Result<T> {
        let is_over = CancellationToken::new();
        let playing = async { (is_over.run_until_cancelled(play).await, is_over.cancel()).0 };
        let supervising = async { (self.supervise(may_exit, &is_over).await, is_over.cancel()).0 };
        let (played, supervised) = tokio::join!(playing, supervising);
        let touched = {
            let log = self.tap.log.lock();
            log.touched
                .clone()
                .into_iter()
                .chain(log.bystanders.clone())
                .collect::<BTreeMap<_, _>>()
                .into_values()
                .collect()
        };
        let undone = undo(&self.options.cluster, &self.tap.admin, touched).await;
        let played =
            supervised.and(played.unwrap_or_else(|| Err(Error::Setup("the operator has ended".into()))))?;
        undone.map(|()| played)
    }

    async fn supervise(&self, may_exit: bool, is_over: &CancellationToken) -> Result<()> {
        loop {
            {
                let mut log = self.tap.log.lock();
                (log.is_dead, log.last_activity) = (false, None);
            }
            let mut process = self.options.operator.start(self.operators_proxy.access());
            let exit = tokio::select! {
                how = process.ended() => Some(how),
                _ = is_over.run_until_cancelled(self.tap.crashed.notified()) => None,
            };
            self.tap.log.lock().is_dead = true;
            match exit {
                None => process.kill().await,
                Some(_) => tokio::time::sleep(BETWEEN_RESTARTS).await,
            }
            self.operators_proxy.cut();
            self.tap.writes.close();
            self.tap.writes.wait().await;
            if let Some(how) = exit.filter(|_| !may_exit) {
                return Err(Error::Setup(format!("the operator has ended in a clean run, with {how}")));
            }
            if is_over.is_cancelled() {
                return Ok(());
            }
            // Or the next start would wait until its own Lease has expired.
            for Touched { target, .. } in self.touched(|touched| touched.target.id.resource == LEASES) {
                remove(&self.options.cluster, &self.tap.admin, &target).await?;
            }
        }
    }

    fn touched(&self, is_meant: impl Fn(&Touched) -> bool) -> Vec<Touched> {
        self.tap.log.lock().touched.values().filter(|touched| is_meant(touched)).cloned().collect()
    }

    /// Those that were there before the run count only if they have changed.
    async fn objects(&self) -> Result<Objects> {
        let read = async |Touched { target, original }: Touched| {
            let object = call(&self.tap.admin, Method::GET, &target.object_path(), Value::Null).await?;
            Result::<_>::Ok(changes(original.as_ref(), object.as_ref()).map(|fields| (target.id, fields)))
        };
        let all = self.touched(|touched| touched.target.id.is_compared());
        Ok(futures::future::try_join_all(all.into_iter().map(read)).await?.into_iter().flatten().collect())
    }

    async fn silence(&self, time: Duration) -> Result<()> {
        let waiting = async {
            while !self.tap.log.lock().is_silent_for(time) {
                tokio::time::sleep(BETWEEN_LOOKS).await;
            }
        };
        let waited = tokio::time::timeout(LONGEST_ACTIVITY + time, waiting).await;
        waited.map_err(|_| Error::TimedOut("the operator to start, and then to fall silent".into()))
    }

    /// Waits for a silence that the wait for a child's first status will not end.
    async fn rest(&self, time: Duration) -> Result<()> {
        for _ in 0..MOST_TIERS {
            self.silence(time).await?;
            let may_be_custom =
                |touched: &Touched| touched.original.is_none() && touched.target.id.resource.contains('.');
            let all = self.touched(may_be_custom);
            let given = all.iter().map(|touched| give_first_status(&self.tap.admin, &touched.target));
            if !futures::future::try_join_all(given).await?.contains(&true) {
                return Ok(());
            }
            self.tap.log.lock().stir();
        }
        Err(Error::TimedOut("the operator to stop making children that have no status".into()))
    }

    async fn take_step(&self, step: usize) -> Result<()> {
        {
            let mut log = self.tap.log.lock();
            (log.step, log.is_kind_away) = (step, false);
        }
        self.options.steps[step - 1](self.scenarios_view.clone()).await?;
        self.tap.log.lock().stir();
        Ok(())
    }

    async fn failed_checks(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for check in &self.options.checks {
            lines.extend(
                check(self.scenarios_view.clone()).await.err().map(|why| format!("a check fails: {why}")),
            );
        }
        lines
    }

    /// Looks whenever the operator has been silent for `quiet`, until it finds nothing or the patience is over.
    async fn until_nothing_in(
        &self,
        quiet: Duration,
        look: impl AsyncFn() -> Result<Vec<String>>,
    ) -> Result<Vec<String>> {
        let deadline = Instant::now() + self.options.patience;
        loop {
            self.rest(quiet).await?;
            let found = look().await?;
            if (found.is_empty() && self.tap.log.lock().is_silent_for(quiet)) || Instant::now() >= deadline {
                return Ok(found);
            }
            tokio::time::sleep(BETWEEN_LOOKS * 4).await;
        }
    }

    async fn record(&self, optional: &[Value]) -> Result<()> {
        let quiet = self.options.quiet * 4;
        self.silence(quiet).await?;
        for step in 1..=self.options.steps.len() {
            self.take_step(step).await?;
            self.rest(quiet).await?;
            let objects = self.objects().await?;
            self.tap.log.lock().recording.states.push(objects);
            for name in optional.iter().map(|crd| text(&crd["metadata"]["name"])) {
                if read_crd(&self.tap, name).await?.is_some() {
                    self.tap.log.lock().recording.installed.insert((step, name.into()));
                }
            }
        }
        match self.until_nothing_in(quiet, async || Ok(self.failed_checks().await)).await?.first() {
            Some(line) => Err(Error::Setup(format!("in a clean run, {line}"))),
            None => Ok(()),
        }
    }

    /// Waits until things are as after this step of a clean run, and gives the differences that stay.
    async fn catch_up(&self, step: usize, quiet: Duration, reference: &Reference) -> Result<Vec<String>> {
        let look = async || {
            let lines = reference.compare_objects(step, &self.objects().await?);
            Ok(match step == self.options.steps.len() {
                true => [lines, self.failed_checks().await].concat(),
                false => lines.iter().map(|line| format!("after step {step}, {line}")).collect(),
            })
        };
        self.until_nothing_in(quiet, look).await
    }

    /// It ends with the first step that leaves a difference, since the next might hide that.
    async fn compare(&self, faults: &[&Trial], reference: &Reference) -> Result<Vec<String>> {
        // Where the clean runs tell what to wait for and no fault is fresh, a brief silence is enough.
        let (quiet, brief, mut differences) = (self.options.quiet, self.options.quiet / 10, Vec::new());
        self.silence(brief).await?;
        for step in 1..=self.options.steps.len() {
            // A fault at a write that the operator makes as it starts counts with the first step.
            let strikes_before = if step > 1 { self.tap.log.lock().strikes } else { 0 };
            let holds = Vec::from_iter(faults.iter().filter_map(|fault| match fault {
                Trial::HoldWatch { resource, step: held } if *held == step => {
                    Some(self.hold_watch(resource.clone()))
                }
                _ => None,
            }));
            if let Err(error) = self.take_step(step).await {
                return Ok(vec![format!("step {step} itself has failed: {error}")]);
            }
            if !holds.is_empty() {
                self.silence(quiet).await?;
                drop(holds);
                self.tap.log.lock().stir();
            }
            differences = self.catch_up(step, brief, reference).await?;
            for fault in faults {
                if let Trial::Reinstall { crd, step: after } = fault
                    && *after == step
                    && differences.is_empty()
                {
                    let away = async || self.silence(quiet).await;
                    reinstall(&self.options.cluster, &self.tap, crd, away, self.options.patience).await?;
                }
            }
            if differences.is_empty() && self.tap.log.lock().strikes != strikes_before {
                differences = self.catch_up(step, quiet, reference).await?;
            }
            if !differences.is_empty() {
                break;
            }
        }
        differences.extend(reference.compare_histories(&self.tap.log.lock().recording));
        Ok(differences)
    }

    fn hold_watch(&self, resource: String) -> crate::FaultGuard {
        self.tap.log.lock().strikes += 1;
        self.operators_proxy.inject(Fault::stall(), move |request| {
            request.is_watch()
                && Target::of(request.path()).is_some_and(|target| target.id.resource == resource)
        })
    }
}
