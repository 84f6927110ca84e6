//! The `main` of a [`dynwatch`] operator. It runs the operator, and derives from its code all that is needed to ship it.
//!
//! ```no_run
//! # use dynwatch::{Error, Manager};
//! # fn add_controllers(_: &Manager) -> Result<(), Error> { Ok(()) }
//! # fn main_<Site: kube::CustomResourceExt>() -> std::process::ExitCode {
//! dynwatch_cli::Operator::new("site-operator", env!("CARGO_PKG_VERSION")).main(|setup, ()| {
//!     setup.crd(Site::crd());
//!     Ok(add_controllers(setup.manager())?)
//! })
//! # }
//! ```
//!
//! | Command | Does |
//! |---|---|
//! | `run` | runs, with signals, logs, probes, metrics, the Lease and `WATCH_NAMESPACE` |
//! | `plan` | prints what `run` would change |
//! | `crd`, `rbac`, `manifests` | prints the CRDs, the roles, or a whole install |
//! | `chart DIR --image IMAGE` | writes a Helm chart |
//! | `bundle DIR --image IMAGE` | writes an OLM bundle |
//!
//! Only the first two need a cluster.

#![warn(missing_docs, missing_debug_implementations)]

// A module uses only those before it in this list.
// - `flags`: the command line. The author's flags: `own.rs`.
// - `setup`, `assembly`: making a manager from the author's code, for any command.
// - `reviewed`: the pages behind TokenReview. What is remembered: `verdicts.rs`.
// - `ship`: what is generated. The Pod: `workload.rs`; other objects: `install.rs`; a value of the chart:
//   `chart/`; the ClusterServiceVersion: `bundle.rs`.
// - `commands`, `operator`: what each command does, and the entry point.
mod assembly;
mod commands;
mod flags;
mod operator;
mod reviewed;
mod setup;
mod ship;

pub use clap;
pub use operator::Operator;
pub use setup::Setup;
