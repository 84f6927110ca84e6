//! Controllers that reconcile everything at once.
//!
//! `WorldController` describes one. Its `inbox` gathers events into a batch of changes, and queues the world's one key
//! after each burst. The `runner` takes a `snapshot` and makes the pass. `topology` and `workflow` are built on that.

mod change;
mod inbox;
mod runner;
mod snapshot;
mod topology;
mod workflow;

use std::{fmt, sync::Arc, time::Duration};

pub use change::{Change, ChangeType};
pub use snapshot::World;
pub use topology::{Links, Topology};
pub use workflow::{Step, StepOutcome, StepReport, Workflow};

use super::{
    settings::{Granularity, Role, Settings},
    state::{Attached, ControllerState, Runtime},
};
use crate::{Failure, Source, controller::shared_setters, values::error::Result};

/// Reconciles all objects of several kinds at once. A [`Workflow`] is one, and so is a closure.
///
/// One pass runs at a time. A pass that fails is retried with backoff, and its changes are given again.
///
/// ```
/// # use dynwatch::{Manager, Watch, World, WorldController};
/// # fn add(manager: Manager) -> Result<(), dynwatch::Error> {
/// let routes = manager.watch(Watch::dynamic("Route.route.openshift.io".parse()?))?;
/// manager.add_world(WorldController::new("census").watches(&routes), move |world: World| {
///     let routes = routes.clone();
///     async move {
///         println!("{} Routes after {} changes", world.entries(&routes)?.len(), world.changes().len());
///         Ok(())
///     }
/// })?;
/// # Ok(()) }
/// ```
pub trait WorldReconciler: Send + Sync + 'static {
    /// Called once at the start, and after each burst of changes.
    fn reconcile(&self, world: World) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<R, F> WorldReconciler for R
where
    R: Fn(World) -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), Failure>> + Send,
{
    fn reconcile(&self, world: World) -> impl Future<Output = Result<(), Failure>> + Send {
        self(world)
    }
}

impl<R: WorldReconciler> WorldReconciler for Arc<R> {
    fn reconcile(&self, world: World) -> impl Future<Output = Result<(), Failure>> + Send {
        R::reconcile(self, world)
    }
}

/// Describes a controller for a [`WorldReconciler`]. [`Manager::add_world`](crate::Manager::add_world)
/// starts it. Every watch that it names is in the snapshot, and a change of any causes a pass.
///
/// ```
/// # use dynwatch::{Error, Handle, Manager, World, WorldController, kube::core::DynamicObject};
/// # fn add(manager: &Manager, policies: &Handle<DynamicObject>) -> Result<(), Error> {
/// manager.add_world(WorldController::new("policies").reports_on(policies), |world: World| async move {
///     println!("this pass runs for: {}", world.causes());
///     Ok(())
/// })?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct WorldController {
    pub(crate) settings: Settings,
    debounce: (Duration, Duration),
}

impl WorldController {
    /// `name` is as for [`Controller::new`](crate::Controller::new).
    pub fn new(name: &str) -> Self {
        Self {
            settings: Settings {
                granularity: Granularity::World { writes_at_once: 8 },
                ..Settings::new(name, 1)
            },
            debounce: (Duration::from_millis(250), Duration::from_secs(5)),
        }
    }

    /// Adds a watch to read.
    pub fn watches<K>(self, watch: &impl Source<K>) -> Self {
        self.declare(Role::Read, watch)
    }

    /// Adds a watch whose objects the reconciler applies, prunes or deletes.
    pub fn owns<K>(self, watch: &impl Source<K>) -> Self {
        self.declare(Role::Owned, watch)
    }

    /// Adds a watch whose objects get a status or children from the reconciler. Unlike with
    /// [`Self::watches`], [`Manager::rbac`](crate::Manager::rbac) asks for the rights to write them, and one that
    /// has adopted children in another namespace gets the finalizer that deletes those.
    pub fn reports_on<K>(self, watch: &impl Source<K>) -> Self {
        self.declare(Role::Reported, watch)
    }

    /// A pass starts once nothing has changed for `quiet`, or `longest` after the first change. The
    /// defaults are 250 ms and 5 s.
    pub fn debounce(mut self, quiet: Duration, longest: Duration) -> Self {
        self.debounce = (quiet, longest);
        self
    }

    /// How many writes of a pass may be under way at once. The default is 8. Statuses, pruning and finalizers are
    /// written side by side, and so are the applies that you await together.
    pub fn concurrency(mut self, limit: usize) -> Self {
        self.settings.granularity = Granularity::World { writes_at_once: limit };
        self
    }

    shared_setters!();

    pub(crate) fn attach(self, runtime: &Runtime, reconciler: impl WorldReconciler) -> Attached {
        let Self { settings, debounce } = self;
        let (inbox, passes) =
            runtime.dispatcher.add_controller(settings.concurrency, settings.is_on_every_replica, |id| {
                let sources = settings.sources();
                let inbox = Arc::new(inbox::Inbox::new(
                    ControllerState::new(runtime, settings, id, sources),
                    debounce,
                ));
                let passes = Arc::new(runner::WorldRunner::new(inbox.clone(), reconciler));
                (passes.clone(), (inbox, passes))
            });
        Attached {
            controller: inbox.controller.clone(),
            passes,
            _listening: inbox.listen(),
            _task: runtime.tasks.spawn(inbox::TASK, inbox.supervise()).drop_guard(),
        }
    }
}

impl fmt::Debug for WorldController {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WorldController({})", self.settings.name)
    }
}
