//! A Kubernetes control plane for tests, with RBAC on: etcd and kube-apiserver on loopback, or a server
//! [in memory](Cluster::in_memory).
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
mod connection;
mod crd;
mod deployment;
mod error;
mod explore;
mod flat;
mod http2;
mod in_memory;
mod janitor;
mod manifest;
mod objects;
mod one_pass;
mod proxy;
mod quiet;
mod relay;
mod report;
mod round_trip;
mod samples;
mod target;
mod tunnel;
mod user;
mod wait;
mod webhooks;
mod workloads;

pub use aggregated::AggregatedApi;
pub use api_server::{ApiServer, EtcdHold};
pub use backup::EtcdCopy;
pub use balancer::Balancer;
pub use cluster::{Cluster, ClusterBuilder, Stop};
pub use connection::Connection;
pub use crd::Crd;
pub use deployment::{Image, Replica, RunningDeployment};
pub use error::{Error, Result};
pub use explore::Exploration;
pub use manifest::read_manifests;
pub use one_pass::{OnePass, PassReport};
pub use proxy::{Fault, FaultGuard, Proxy, Request};
pub use report::ExplorationReport;
pub use user::User;
pub use wait::{eventually, within};
pub use webhooks::{DryRun, WebhookService};
