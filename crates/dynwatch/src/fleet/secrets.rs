//! Clusters from labelled Secrets.

use std::{collections::BTreeMap, sync::Arc};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::core::Selector;

use super::{
    Fleet, SecretsState,
    config::{Route, Way},
    kubeconfig,
};
use crate::{
    Entry, Error, Handle, IntoSelector, Key, Watch, WatchEvent,
    base::{clock, sealed::Token, skips::Skipped},
    cluster::{Namespaces, Registry},
    object::hash,
    values::error::Result,
};

/// The second is Cluster API's.
const KEYS: [&str; 2] = ["kubeconfig", "value"];
const NAMESPACES: &str = "dynwatch/namespaces";
/// Each costs tasks and a connection, and tenants make them.
const MAX_PER_NAMESPACE: usize = 1000;

/// Which Secrets stand for clusters; see [`Manager::add_clusters_from`](crate::Manager::add_clusters_from).
///
/// ```
/// let secrets = dynwatch::ClusterSecrets::labelled("dynwatch/cluster").shared_from("fleet");
/// ```
#[derive(Debug)]
#[must_use]
pub struct ClusterSecrets {
    selector: Result<Selector>,
    shared: Vec<String>,
}

impl ClusterSecrets {
    /// Those whose labels match, in the manager's namespaces. An empty selector is refused.
    pub fn labelled(selector: impl IntoSelector) -> Self {
        Self { selector: selector.into_selector(Token), shared: Vec::new() }
    }

    /// Lets every owner use the clusters of this namespace. By default an owner can use only those of its own.
    pub fn shared_from(mut self, namespace: &str) -> Self {
        self.shared.push(namespace.into());
        self
    }
}

fn route_in(entry: &Entry<Secret>) -> Result<Route, String> {
    let secret = entry.object().map_err(|error| error.to_string())?;
    let file = KEYS.iter().find_map(|key| secret.data.as_ref()?.get(*key));
    let config = kubeconfig::read(&file.ok_or("its Secret has no key `kubeconfig` or `value`")?.0)?;
    let listed = entry.record.annotation(NAMESPACES);
    let names = listed.as_ref().map(|names| names.split(',').filter(|name| !name.trim().is_empty()));
    let namespaces = names.map_or(Ok(Namespaces::All), Namespaces::fixed);
    let namespaces = namespaces.map_err(|error| format!("in {NAMESPACES}: {error}"))?;
    Ok(Route { way: Way::FromSecret(config.into()), namespaces })
}

/// The same while nothing changes that a route is made from.
fn digest(entry: &Entry<Secret>) -> u64 {
    let data = entry.parse::<serde_json::Value>().unwrap_or_default()["data"].take();
    hash(&(KEYS.map(|key| &data[key]), entry.record.annotation(NAMESPACES)))
}

impl Fleet {
    pub fn follow_secrets(self: &Arc<Self>, options: ClusterSecrets, registry: &Arc<Registry>) -> Result<()> {
        let selector = options.selector?;
        if selector.selects_all() {
            return Err(Error::invalid("label selector", "", "it is empty, and would choose every Secret"));
        }
        let shared = options.shared.iter().map(|name| Namespaces::check_one(name)).collect::<Result<_>>()?;
        let mut state = self.secrets.lock();
        if state.is_some() {
            return Err(Error::invalid("call", "add_clusters_from", "it can be made only once"));
        }
        let secrets = Watch::<Secret>::typed().labels(selector).start(registry)?;
        *state = Some(SecretsState { shared, since: clock::now(), availability: secrets.availability() });
        drop(state);
        self.note_use();
        self.outfit.tasks.spawn("the Secrets of clusters", self.clone().mirror(secrets));
        Ok(())
    }

    async fn mirror(self: Arc<Self>, secrets: Handle<Secret>) {
        let mut digests = BTreeMap::new();
        let mut left_out = BTreeMap::<Key, Entry<Secret>>::new();
        let mut events = secrets.events();
        while let Some(event) = events.next().await {
            match event {
                WatchEvent::Present(secret) => self.take_in(secret, &mut digests, &mut left_out),
                WatchEvent::Gone(name) => {
                    left_out.remove(&name);
                    if digests.remove(&name).is_some() {
                        self.remove(&name);
                        let next =
                            left_out.extract_if(.., |key, _| key.namespace() == name.namespace()).next();
                        next.into_iter()
                            .for_each(|(_, secret)| self.take_in(secret, &mut digests, &mut left_out));
                    }
                }
                WatchEvent::State(availability) => self.note_secrets(availability),
            }
            tokio::task::consume_budget().await;
        }
    }

    fn take_in(
        self: &Arc<Self>,
        secret: Entry<Secret>,
        digests: &mut BTreeMap<Key, u64>,
        left_out: &mut BTreeMap<Key, Entry<Secret>>,
    ) {
        let name = secret.key();
        let is_full = || {
            digests.keys().filter(|known| known.namespace() == name.namespace()).count() >= MAX_PER_NAMESPACE
        };
        if !digests.contains_key(&name) && is_full() {
            let line = || {
                format!(
                    "leaving out clusters of the namespace {}, which has {MAX_PER_NAMESPACE}",
                    name.namespace()
                )
            };
            self.outfit.tasks.skips.note(Skipped::Cluster, 1, line);
            left_out.insert(name, secret);
            return;
        }
        let digest = digest(&secret);
        if digests.insert(name.clone(), digest) != Some(digest) {
            self.set(name, route_in(&secret));
        }
    }
}
