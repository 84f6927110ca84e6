//! The calls that take a pass to another cluster.

use crate::{Context, Error, Key, base::names::check_subdomain, cluster::Namespaces, values::error::Result};

impl<K> Context<K> {
    /// This context, with [`get`](Self::get), [`list`](Self::list), [`owns`](Self::owns) and [`client`](Self::client) turned
    /// to another cluster. The status and all else stay with this object. It gives `None` if there is no such cluster.
    ///
    /// `namespace` and `name` are those of its [Secret](crate::Manager::add_clusters_from). One that was
    /// [added from code](crate::Manager::add_cluster) has the namespace `""`. The object is reconciled again when the
    /// cluster comes, goes or changes its state. Nothing is pruned in a cluster for which this call has given no context.
    ///
    /// ```
    /// # use dynwatch::{Action, Context, Failure, Watch, kube::core::DynamicObject};
    /// # use k8s_openapi::api::core::v1::ConfigMap;
    /// # async fn reconcile(cx: Context<DynamicObject>, settings: ConfigMap) -> Result<Action, Failure> {
    /// if let Some(edge) = cx.in_cluster(cx.key().namespace(), "edge").await?
    ///     && let Some(maps) = edge.owns(Watch::<ConfigMap>::typed()).await?
    /// {
    ///     edge.apply(&maps, settings).await?;
    /// }
    /// cx.set_condition(cx.dependencies_condition());
    /// Ok(Action::done().prune())
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`Error::Unavailable`] if it is unreachable, refused, or not the cluster in which this object has its children under
    /// that name; a pass waits up to 2 s for a new one first. [`Error::Invalid`] for a malformed name, another namespace's
    /// Secret, past 256 clusters in one pass, and in a controller that runs [in each](crate::Manager::in_each_cluster).
    /// [`Error::PutOff`] while 256 passes wait for the same clusters.
    ///
    #[doc = include_str!("../../reference/clusters.md")]
    pub async fn in_cluster(&self, namespace: &str, name: &str) -> Result<Option<Self>> {
        let namespace =
            if namespace.trim().is_empty() { String::new() } else { Namespaces::check_one(namespace)? };
        let name = Key::new(&namespace, &cluster_name(name)?);
        let reader = Box::pin(self.pass.children().enter(&name)).await?;
        Ok(reader.map(|reader| {
            let mut there = self.clone();
            there.abroad = Some(reader);
            there
        }))
    }

    /// The cluster that this context reads; `None` for the manager's own.
    pub fn cluster(&self) -> Option<&Key> {
        Some(&self.abroad.as_deref().unwrap_or(&self.pass.setup.reader).passport()?.name)
    }
}

pub(crate) fn cluster_name(name: &str) -> Result<String> {
    let clean = name.trim().to_ascii_lowercase();
    check_subdomain(&clean).map_err(|why| Error::invalid("cluster name", name, format!("it {why}")))?;
    Ok(clean)
}
