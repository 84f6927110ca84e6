//! A cluster without processes.

use std::sync::Arc;

use dynwatch_model::ControlPlane;

use crate::{Cluster, cluster::Backend};

/// Each copy checks when it is dropped, since a panic in the task that holds the last would fail no test.
#[derive(Clone)]
pub(crate) struct InMemory(pub Arc<ControlPlane>);

impl Drop for InMemory {
    fn drop(&mut self) {
        let lines = self.0.not_modelled();
        if !lines.is_empty() && !std::thread::panicking() {
            panic!(
                "the server in memory does not model this, so use `Cluster::start`:\n  {}",
                lines.join("\n  ")
            );
        }
    }
}

impl Cluster {
    /// A cluster whose API server is in memory. It needs no binary, port or file, and follows tokio's clock, which may be
    /// paused. It has no address, so reach it by [`Self::client`] or [`User::client`](crate::User::client).
    ///
    /// ```
    /// # use dynwatch_testkit::Cluster;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> dynwatch_testkit::Result<()> {
    /// let cluster = Cluster::in_memory();
    /// let map = serde_json::json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}});
    /// assert_eq!(cluster.apply(&map).await?["metadata"]["namespace"], "default");
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    /// When it is dropped, if any request has needed what it does not model. The message names each, and the request
    /// itself gets a 501. Calls that need an address or a process, such as [`Self::config`], panic at once.
    ///
    #[doc = include_str!("../reference/in_memory.md")]
    pub fn in_memory() -> Self {
        Self::of(Backend::InMemory(InMemory(Arc::default())))
    }
}
