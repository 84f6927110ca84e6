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
mod availability;
mod base;
mod cache;
mod claims;
mod controller;
#[cfg(feature = "crds")]
mod crd;
mod discovery;
mod history;
mod informer;
mod lease;
mod manager;
mod memory;
mod object;
mod per_object;
#[cfg(feature = "plan")]
mod plan;
mod queue;
mod server;
#[cfg(test)]
mod testing;
mod values;
mod watch;
mod world;
mod writes;

pub use availability::Availability;
pub use cache::Cache;
pub use claims::Presence;
pub use controller::{Action, Child, Children, Context, Failure, Terminal};
pub use history::{History, PastPass, PastWrite};
pub use informer::NamespaceSet;
pub use kube;
pub use lease::LeaderElection;
#[cfg(feature = "server")]
pub use manager::Callers;
#[doc(hidden)]
pub use manager::extension as __private;
pub use manager::{ControllerHandle, Manager, ManagerBuilder, NotReady, Rbac, Roles, WatchStatus};
pub use object::{Decodable, Entry, Trimmed, readiness::Readiness};
pub use per_object::{Controller, Reconciler};
#[cfg(feature = "plan")]
pub use plan::{FieldChange, Plan, PlanFailure, PlannedChange};
pub use values::{
    cause::Causes,
    effect::Effect,
    error::{ApiError, Error, OwnershipError},
    key::Key,
    kind::Kind,
    selector::IntoSelector,
    state::{State, Unavailable},
};
pub use watch::{Handle, KindSelector, KindSet, Source, Watch};
pub use world::{
    Change, ChangeType, Links, Step, StepOutcome, StepReport, Topology, Workflow, World, WorldController,
    WorldReconciler,
};
#[cfg(feature = "schemars")]
pub use writes::conditions_schema;
pub use writes::{
    Adoption, AdoptionOutcome, AdoptionReport, Applied, Apply, ApplyOutcome, Condition, Desired, Ownable,
    Owner, Partial,
};
