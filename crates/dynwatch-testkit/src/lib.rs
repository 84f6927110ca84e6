//! A real Kubernetes control plane for tests: etcd and kube-apiserver on loopback, with RBAC on.
//!
//! ```no_run
//! use dynwatch_testkit::{Cluster, Crd};
//!
//! # async fn test() -> dynwatch_testkit::Result<()> {
//! let cluster = Cluster::start().await?;
//! let widgets = Crd::new("example.com", "Widget", "widgets");
//! cluster.install(&widgets).await?;
//! cluster.apply(&widgets.object("default", "first")).await?;
//! // Run your operator with `cluster.config()`.
//! cluster.uninstall(&widgets).await?;
//! # Ok(()) }
//! ```
//!
//! The binaries come from the folder named by `KUBEBUILDER_ASSETS`, or else from a per-user cache
//! that is filled on first use. It is tested on Linux, should work on macOS, and does not on Windows.

#![warn(missing_docs, missing_debug_implementations)]

mod aggregated;
mod api_server;
mod assets;
mod backup;
mod balancer;
mod cluster;
mod crd;
mod deployment;
mod error;
mod explore;
mod http2;
mod janitor;
mod manifest;
mod objects;
mod proxy;
mod quiet;
mod relay;
mod report;
mod round_trip;
mod samples;
mod tunnel;
mod user;
mod wait;
mod webhooks;

pub use aggregated::AggregatedApi;
pub use api_server::{ApiServer, EtcdHold};
pub use backup::EtcdCopy;
pub use balancer::Balancer;
pub use cluster::{Cluster, ClusterBuilder, Stop};
pub use crd::Crd;
pub use deployment::{Image, Replica, RunningDeployment};
pub use error::{Error, Result};
pub use explore::Exploration;
pub use manifest::read_manifests;
pub use proxy::{Fault, FaultGuard, Proxy, Request};
pub use report::ExplorationReport;
pub use user::User;
pub use wait::{eventually, within};
pub use webhooks::{DryRun, WebhookService};
