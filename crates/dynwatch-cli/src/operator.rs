//! The entry point.

use std::{fmt, process::ExitCode};

use clap::{Args, FromArgMatches, Subcommand};
use dynwatch::{Failure, LeaderElection, ManagerBuilder};

use crate::{
    Setup,
    assembly::Program,
    commands,
    flags::{Command, own},
};

type Configure<Flags> = dyn Fn(ManagerBuilder, &Flags) -> ManagerBuilder;

/// An operator's name and options. [`Self::main`] makes a program of it.
///
/// `Flags` are your own, as a type that derives [`clap::Args`], or `()`. Every command takes them, and a generated
/// Deployment passes on those that were typed. Each needs a long name. One that is an `Option` with `required = true` is
/// not required by `plan`, `crd` and `rbac`.
///
/// ```no_run
/// use dynwatch::LeaderElection;
/// use dynwatch_cli::Operator;
///
/// #[derive(clap::Args)]
/// struct Flags {
///     /// Takes only the objects of this shard.
///     #[arg(long, default_value = "main")]
///     shard: String,
/// }
///
/// # fn add_controllers(_: &dynwatch::Manager, _: &str) -> Result<(), dynwatch::Error> { Ok(()) }
/// fn main() -> std::process::ExitCode {
///     Operator::new("my-operator", env!("CARGO_PKG_VERSION"))
///         .lease(|flags: &Flags| LeaderElection::new().name(&format!("my-operator-{}", flags.shard)))
///         .main(|setup, flags| Ok(add_controllers(setup.manager(), &flags.shard)?))
/// }
/// ```
///
#[doc = include_str!("../reference/install.md")]
#[must_use]
pub struct Operator<Flags = ()> {
    name: String,
    version: String,
    about: String,
    elects: bool,
    lease: Box<dyn Fn(&Flags) -> LeaderElection>,
    configure: Box<Configure<Flags>>,
}

impl<Flags: Args> Operator<Flags> {
    /// `name` is the [manager's](dynwatch::Manager::builder), and that of the chart and the Deployment. `version` is a
    /// semantic version. Raise it with each release, since it tells which of two CRDs is the newer.
    pub fn new(name: &str, version: &str) -> Self {
        Self {
            name: name.trim().into(),
            version: version.trim().trim_start_matches(['v', 'V']).into(),
            about: format!("The Kubernetes operator {}.", name.trim()),
            elects: true,
            lease: Box::new(|_| LeaderElection::new()),
            configure: Box::new(|builder, _| builder),
        }
    }

    /// Describes the operator in its help, its chart and its bundle.
    pub fn about(mut self, text: &str) -> Self {
        self.about = text.trim().into();
        self
    }

    /// Whether `run` takes the Lease unless `--leader-elect` says otherwise. On by default. A generated Deployment
    /// always takes it.
    pub fn leader_elect(mut self, by_default: bool) -> Self {
        self.elects = by_default;
        self
    }

    /// Chooses the options of the Lease.
    pub fn lease(mut self, options: impl Fn(&Flags) -> LeaderElection + 'static) -> Self {
        self.lease = Box::new(options);
        self
    }

    /// Sets further options of the manager. The built-in flags override them.
    pub fn configure(mut self, options: impl Fn(ManagerBuilder, &Flags) -> ManagerBuilder + 'static) -> Self {
        self.configure = Box::new(options);
        self
    }

    /// Reads the command line, and does what it says. `set_up` declares the operator.
    ///
    /// It is called inside a tokio runtime: once by `run`, and by other commands as often as they need, with a manager that
    /// never runs. So it should only declare. If you have set a subscriber of `tracing` before, that one is kept.
    ///
    /// # Panics
    /// Inside a tokio runtime, since it starts its own.
    pub fn main(self, set_up: impl Fn(&mut Setup, &Flags) -> Result<(), Failure>) -> ExitCode {
        self.try_main(set_up).unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        })
    }

    fn try_main(
        self,
        set_up: impl Fn(&mut Setup, &Flags) -> Result<(), Failure>,
    ) -> anyhow::Result<ExitCode> {
        let line = Command::augment_subcommands(clap::Command::new(self.name.clone()))
            .version(self.version.clone())
            .about(self.about.clone())
            .subcommand_required(true)
            .arg_required_else_help(true);
        let matches = own::add_to::<Flags>(line)?.get_matches();
        let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let matches = matches.subcommand().map_or(&matches, |(_, matches)| matches);
        let flags = Flags::from_arg_matches(matches).unwrap_or_else(|error| error.exit());
        let program = Program {
            name: &self.name,
            version: &self.version,
            about: &self.about,
            lease: (self.lease)(&flags),
            configure: &|builder| (self.configure)(builder, &flags),
            set_up: &|setup| set_up(setup, &flags),
            own_flags: own::typed::<Flags>(matches)?,
        };
        let runtime = tokio::runtime::Runtime::new()?;
        let ended = runtime.block_on(commands::execute(command, &program, self.elects));
        // A reconcile that blocks its thread must not keep the process from ending.
        runtime.shutdown_background();
        ended
    }
}

impl<Flags> fmt::Debug for Operator<Flags> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Operator({} {})", self.name, self.version)
    }
}
