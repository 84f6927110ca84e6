//! Runs a scenario again and again with one fault each time, and compares the outcomes with a clean run's.
//!
//! `tap` records what goes through a proxy, and springs the fault of a `trial`. `run` plays the scenario once, and
//! `outcome` compares what two runs have left.

mod first_status;
mod operator;
mod outcome;
mod reinstall;
mod run;
mod tap;
mod trial;
mod undo;

use std::{
    fmt,
    io::Write,
    rc::Rc,
    time::{Duration, Instant},
};

use futures::{FutureExt, future::LocalBoxFuture};
use serde::Serialize;
use serde_json::Value;

use self::{
    operator::Operator,
    outcome::Reference,
    run::{Clients, Run},
    trial::Trial,
};
use crate::{Cluster, Connection, Error, ExplorationReport, Result, connection::Access, manifest::to_value};

/// The progress shows one of so many pairs, and each that differs.
const PAIRS_PER_LINE: usize = 100;

type Callback<'a, E> = Box<dyn Fn(Cluster) -> LocalBoxFuture<'a, Result<(), E>> + 'a>;

/// Looks for an operator's faults, with no assertions to write. It comes from [`Cluster::explore`].
///
/// It plays the steps twice without a fault, and then once for each *trial*:
///
/// - the operator crashes just before or just after one of its writes, and starts again;
/// - the answer to one of its writes is lost;
/// - someone adds a label just before one of its writes;
/// - one of its watches is held back during one step;
/// - an [optional](Self::optional) kind is removed after one step, and installed again.
///
/// A trial *differs* if a step ends with other objects than in the clean runs, if the operator deletes more, or if a
/// [check](Self::check) fails. A field that differs between the two clean runs, such as a generated password, is not
/// compared by value, but must not change more often than it did there.
///
/// ```no_run
/// # use dynwatch_testkit::{Cluster, Crd};
/// # use serde_json::{Value, json};
/// # async fn run_my_operator(_: kube::Config) {}
/// # async fn test(cluster: Cluster, routes: Crd, app: Value) -> dynwatch_testkit::Result<()> {
/// cluster
///     .explore(cluster.config(), run_my_operator)
///     .step(async |cluster| cluster.apply(&app).await)
///     .step(async |cluster| cluster.patch(&app, json!({"spec": {"tls": true}})).await)
///     .optional(&routes)
///     .run()
///     .await?;
/// # Ok(()) }
/// ```
///
#[doc = include_str!("../../reference/exploring.md")]
#[must_use = "nothing is explored until `run` is awaited"]
pub struct Exploration<'a> {
    cluster: Cluster,
    access: Access,
    operator: Operator,
    steps: Vec<Callback<'a, Error>>,
    checks: Vec<Callback<'a, String>>,
    optional: Vec<Result<Value>>,
    ignored: Vec<String>,
    only: String,
    tries_pairs: bool,
    quiet: Duration,
    patience: Duration,
}

impl Cluster {
    /// Begins an [`Exploration`] of an operator, which must have the cluster to itself.
    ///
    /// `operator` is given `connection`, led through a proxy, and runs until its future is dropped. If the future ends under
    /// a fault, it is started again, as a Pod is.
    ///
    /// - With a [`kube::Config`], each start has a thread and a tokio runtime of its own, so a crash also ends the tasks that
    ///   it has spawned. To run a binary, give it [`Self::kubeconfig`] and `kill_on_drop`.
    /// - With a [`kube::Client`], as for a cluster [in memory](Self::in_memory), it runs in the test's runtime and on its
    ///   clock. A dynwatch manager ends its tasks when it is dropped. Others live on, but get no more answers.
    pub fn explore<'a, C: Connection, F: Future<Output: fmt::Debug> + 'static>(
        &self,
        connection: C,
        operator: impl Fn(C) -> F + Send + Sync + 'static,
    ) -> Exploration<'a> {
        Exploration {
            cluster: self.clone(),
            access: connection.into(),
            operator: Operator::new(operator),
            steps: Vec::new(),
            checks: Vec::new(),
            optional: Vec::new(),
            ignored: Vec::new(),
            only: String::new(),
            tries_pairs: false,
            quiet: Duration::from_millis(500),
            patience: Duration::from_secs(10),
        }
    }
}

fn callback<'a, T, E: 'a>(call: impl AsyncFn(Cluster) -> Result<T, E> + 'a) -> Callback<'a, E> {
    let call = Rc::new(call);
    Box::new(move |cluster| {
        let call = call.clone();
        async move { call(cluster).await.map(drop) }.boxed_local()
    })
}

/// Past the test harness, which would hold the lines back until the test has ended.
fn show_progress(line: fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stderr(), "explore: {line}");
}

impl<'a> Exploration<'a> {
    /// Adds a step to the scenario. The next begins once the operator has settled.
    ///
    /// Write through the cluster that the step is given: those writes and the operator's are undone after each run. The
    /// first step is the place to reset an external system. An `apply` waits up to 10 s for its kind, since the operator may
    /// be installing that.
    pub fn step<T>(mut self, step: impl AsyncFn(Cluster) -> Result<T> + 'a) -> Self {
        self.steps.push(callback(step));
        self
    }

    /// Adds a check of the end of each run, as of an external system. It is repeated until it holds or the
    /// [patience](Self::patience) is over.
    pub fn check(mut self, check: impl AsyncFn(Cluster) -> Result<(), String> + 'a) -> Self {
        self.checks.push(callback(check));
        self
    }

    /// Names a CRD that the operator can do without. You or a step must install it.
    ///
    /// When it is back, so are the objects that were there before the run, and the steps' writes to its objects are
    /// repeated. The operator may delete what it has created in the meantime.
    pub fn optional(mut self, crd: &impl Serialize) -> Self {
        self.optional.push(to_value(crd));
        self
    }

    /// Leaves a field, and all below it, out of the comparison in every object. Write it as a report does:
    /// `status.attempts`, or `status.conditions[Ready].message`.
    pub fn ignore(mut self, field: &str) -> Self {
        self.ignored.push(field.trim().into());
        self
    }

    /// Runs only the trials whose names contain `text`, in any case. Give it a name from a report to run that again.
    pub fn only(mut self, text: &str) -> Self {
        self.only = text.trim().to_lowercase();
        self
    }

    /// Also tries each pair of faults that pass alone. Their number is half the square of the trials, so use it in memory.
    pub fn pairs(mut self) -> Self {
        self.tries_pairs = true;
        self
    }

    /// How long the operator must be silent after a fault to count as settled: 500 ms by default, and at most a minute.
    /// The clean runs wait four times as long. What the operator does after a longer pause, such as a slow retry, may
    /// be missed.
    pub fn quiet(mut self, time: Duration) -> Self {
        self.quiet = time;
        self
    }

    /// How long a run may take to get where the clean ones did before it counts as different: 10 s by default, and at
    /// most an hour. Only trials that differ wait so long.
    pub fn patience(mut self, time: Duration) -> Self {
        self.patience = time;
        self
    }

    /// Runs the trials, and shows the progress on standard error.
    ///
    /// # Errors
    /// [`Error::Differs`] if any trial differs. [`Error::Setup`] if no fault strikes, an option is out of range,
    /// or a clean run fails; and the errors of the steps in a clean run.
    pub async fn run(mut self) -> Result<ExplorationReport> {
        let optional: Vec<Value> = std::mem::take(&mut self.optional).into_iter().collect::<Result<_>>()?;
        self.check_options()?;
        show_progress(format_args!("two clean runs"));
        let clients = Clients::new(&self)?;
        let clean =
            [Run::clean(&self, &clients, &optional).await?, Run::clean(&self, &clients, &optional).await?];
        let reference = Reference::new(&clean, self.ignored.clone());
        let singles = Trial::all(&clean, &reference, &optional)?;
        let trials = self.choose(&singles)?;

        let mut report = ExplorationReport::new();
        for (position, faults) in trials.iter().enumerate() {
            let differs_alone =
                |fault: &&Trial| report.differences().any(|(name, _)| name == fault.to_string());
            if faults.iter().any(differs_alone) {
                continue;
            }
            let began = Instant::now();
            let (name, remark) =
                (name_of(faults), if let [fault] = faults[..] { fault.remark() } else { String::new() });
            let (has_struck, differences) = Run::with_faults(&self, &clients, faults, &reference).await?;
            let is_news = faults.len() == 1 || !differences.is_empty() || position % PAIRS_PER_LINE == 0;
            let verdict = report.add(name.clone(), remark.clone(), has_struck, differences);
            if is_news {
                let time = began.elapsed();
                show_progress(format_args!(
                    "{}/{} {name}{remark}: {verdict} ({time:.1?})",
                    position + 1,
                    trials.len()
                ));
            }
        }
        if report.unreached().count() == report.trials() {
            return Err(Error::Setup(format!("no fault has struck, so nothing was tested: {report}")));
        }
        if report.differences().next().is_some() { Err(Error::Differs(report)) } else { Ok(report) }
    }

    fn check_options(&self) -> Result<()> {
        let problem = if self.steps.is_empty() {
            "the scenario has no step"
        } else if self.quiet.is_zero() || self.quiet > Duration::from_secs(60) {
            "`quiet` must be more than zero, and at most a minute"
        } else if self.patience > Duration::from_secs(3600) {
            "`patience` must be at most an hour"
        } else {
            return Ok(());
        };
        Err(Error::Setup(format!("cannot explore: {problem}")))
    }

    /// Each is one fault or a pair.
    fn choose<'t>(&self, singles: &'t [Trial]) -> Result<Vec<Vec<&'t Trial>>> {
        let mut all = Vec::from_iter(singles.iter().map(|single| vec![single]));
        for (position, first) in singles.iter().enumerate().filter(|_| self.tries_pairs) {
            let others = singles[position + 1..].iter().filter(|second| !first.excludes(second));
            all.extend(others.map(|second| vec![first, second]));
        }
        all.retain(|faults| name_of(faults).to_lowercase().contains(&self.only));
        if !all.is_empty() {
            return Ok(all);
        }
        let names = String::from_iter(singles.iter().map(|trial| format!("\n  {trial}")));
        Err(Error::Setup(format!("no trial has {:?} in its name; there are:{names}", self.only)))
    }
}

fn name_of(faults: &[&Trial]) -> String {
    Vec::from_iter(faults.iter().map(ToString::to_string)).join(", and ")
}

impl fmt::Debug for Exploration<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exploration({} steps)", self.steps.len())
    }
}
