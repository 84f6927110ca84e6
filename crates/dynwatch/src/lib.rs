//! A Kubernetes controller runtime for operators whose kinds come and go.
//!
//! A [`Manager`] follows discovery and the CRD watch, and starts and stops each [`Watch`] as its kind is
//! installed, upgraded and removed. Every kind is treated that way, a controller's primary too.
//! [`Handle::installed`] says whether a kind is there, and is an error while that is not known, so an
//! outage or a missing right is never taken for an empty cache.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use dynwatch::{Action, Context, Controller, Failure, Handle, Manager, Partial, Reconciler, Watch};
//! use k8s_openapi::api::core::v1::Service;
//! use kube::core::DynamicObject;
//!
//! /// Gives each Service a Route, where Routes are served.
//! struct Expose(Handle<DynamicObject>);
//!
//! impl Reconciler<Service> for Expose {
//!     async fn reconcile(&self, _: Arc<Service>, cx: Context<Service>) -> Result<Action, Failure> {
//!         if self.0.installed()?.is_some() {
//!             let name = cx.key().name();
//!             let route = serde_json::json!({"metadata": {"name": name}, "spec": {"to": {"name": name}}});
//!             cx.apply(&self.0, Partial::new(route)).await?;
//!         }
//!         Ok(Action::done())
//!     }
//! }
//!
//! # async fn main_() -> Result<(), Box<dyn std::error::Error>> {
//! let manager = Manager::builder(kube::Config::infer().await?, "expose").build()?;
//! let services = manager.watch(Watch::<Service>::typed())?;
//! let routes = manager.watch(Watch::dynamic("route.openshift.io/v1/Route".parse()?))?;
//! manager.add(Controller::new("routes", &services).owns(&routes), Expose(routes))?;
//! manager.run(std::future::pending::<()>()).await?;
//! # Ok(()) }
//! ```
//!
//! | To | See |
//! |---|---|
//! | watch and read | [`Watch`], [`Handle`], [`Cache`], [`KindSet`], [`NamespaceSet`] |
//! | reconcile one object at a time | [`Controller`], [`Reconciler`] |
//! | read or own a kind that was not declared | [`Context::get`], [`Context::list`], [`Context::owns`] |
//! | write children, others' objects and status | [`Context`], [`Apply`], [`Children`], [`Owner`] |
//! | reconcile everything at once | [`WorldController`], [`World`], [`Topology`], [`Workflow`] |
//! | learn why a pass ran, or what a new version would do | [`Causes`], [`Manager::history`], [`Manager::plan`] |
//! | limit what a bad release can do | [`Action::prune`], [`Controller::disposable`], [`Controller::rollout`], [`Controller::pausable`] |
//! | work in other clusters | [`Manager::add_cluster`], [`Context::in_cluster`], [`Manager::in_each_cluster`] |
//! | serve from every replica | [`Controller::on_every_replica`], [`Handle::events`] |
//! | run in production | [`LeaderElection`], [`Manager::metrics`], [`Manager::check_ready`], [`Manager::rbac`], [`Manager::install_crd`] |
//!
//! # Features
//!
//! - `rustls-tls` and `ring` (default) choose kube's TLS stack. For another, turn default features off and
//!   enable it on `kube`. The manager then uses HTTP/1.1.
//! - `server` adds `Manager::serve`, for health, metrics and debugging.
//! - `crds` adds `Manager::install_crd`, which installs and upgrades your own CRDs.
//! - `plan` adds `Manager::plan`, which shows what a new version would change.
//! - `compress` adds `Watch::compress`. It builds zstd, which needs a C compiler.
//! - `schemars` adds `conditions_schema`, for the status of your CRD.
//!
//! Your program must enable one Kubernetes version feature of `k8s-openapi`.

#![warn(missing_docs, missing_debug_implementations)]
#![cfg_attr(
    not(all(feature = "crds", feature = "plan")),
    allow(
        dead_code,
        rustdoc::broken_intra_doc_links,
        reason = "the other modules serve these too, and link to them"
    )
)]

// In the order of `docs/architecture.md`, a module uses only those before it.
mod base;
mod children;
mod cluster;
mod controller;
#[cfg(feature = "crds")]
mod crd;
mod explain;
mod fleet;
mod guards;
mod loops;
mod manager;
mod object;
mod pass;
mod reads;
mod request;
mod schedule;
mod status;
#[cfg(test)]
mod testing;
mod values;

pub use children::{
    Adoption, AdoptionOutcome, AdoptionReport, ApplyOutcome, Child, Children, Desired, Ownable, Owner,
    Partial,
};
pub use cluster::{
    Availability, Cache, Handle, KindSelector, KindSet, NamespaceSet, Source, Watch, WatchEvent,
};
pub use controller::{
    Change, ChangeType, Controller, Links, Reconciler, Step, StepOutcome, StepReport, Topology, Workflow,
    World, WorldController, WorldReconciler,
};
pub use explain::{History, PastPass};
#[cfg(feature = "plan")]
pub use explain::{Plan, PlanFailure, PlanFinalizer, PlanHold};
pub use fleet::{ClusterConfig, ClusterSecrets, ClusterState, ClusterStatus};
pub use guards::Rollout;
pub use kube;
#[cfg(feature = "server")]
pub use manager::Callers;
#[doc(hidden)]
pub use manager::extension as __private;
pub use manager::{
    ControllerHandle, Manager, ManagerBuilder, NotReady, Rbac, RemoteCluster, Roles, WatchStatus,
};
pub use object::{Decodable, Entry, Trimmed, readiness::Readiness};
pub use pass::{Action, Applied, Apply, Context, Delete, EditGroup, Failure, Terminal};
pub use reads::Presence;
pub use request::PastWrite;
#[cfg(feature = "plan")]
pub use request::{FieldChange, PlannedChange};
pub use schedule::LeaderElection;
pub use status::Condition;
#[cfg(feature = "schemars")]
pub use status::conditions_schema;
pub use values::{
    cause::Causes,
    effect::Effect,
    error::{ApiError, Error, OwnershipError},
    key::Key,
    kind::Kind,
    selector::IntoSelector,
    state::{State, Unavailable},
};
