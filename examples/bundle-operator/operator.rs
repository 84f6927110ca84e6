//! Applies the manifests in each Bundle, of kinds that the operator has never heard of.
//!
//! **Whoever can write a Bundle uses the operator's rights in that namespace.** With the right to create Pods, that
//! includes every Secret and service account there. With other clusters, they also use each labelled kubeconfig there.

#[path = "manifests.rs"]
mod manifests;

use std::sync::Arc;

use dynwatch::{
    Action, Child, ClusterSecrets, Condition, Context, Controller, Error, Failure, Manager, Partial, State,
    Terminal, Watch,
};
use futures::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use kube::CustomResource;
use manifests::Manifest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const NAME: &str = "bundle-operator";
const CLUSTER_LABEL: &str = "dynwatch/cluster";
const PROBLEMS_SHOWN: usize = 10;

/// Objects that are applied, repaired and pruned together.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "demo.example.com", version = "v1", kind = "Bundle", namespaced, status = "BundleStatus")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"DependenciesReady","type":"string","jsonPath":".status.conditions[?(@.type==\"DependenciesReady\")].status"}"#
)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
pub struct BundleSpec {
    /// Manifests of namespaced kinds. They are applied in the Bundle's namespace, with the operator's rights.
    #[serde(default)]
    #[schemars(schema_with = "manifests::schema")]
    pub resources: Vec<Value>,
    /// Applies them in another cluster. It names a Secret in the Bundle's namespace that is labelled `dynwatch/cluster`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
pub struct BundleStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "dynwatch::conditions_schema")]
    pub conditions: Vec<meta::Condition>,
}

/// Why a manifest was not applied.
enum Problem {
    /// Only an edit of the Bundle can help.
    Refused(String),
    NotInstalled,
    Failed(Error),
}

impl Problem {
    fn is_new_kind(&self) -> bool {
        let Self::Failed(Error::Unavailable(why)) = self else { return false };
        matches!(why.state(), State::Probing | State::Syncing)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub fn add(manager: &Manager) -> Result<(), Error> {
    let bundles = manager.watch(Watch::typed())?;
    manager.add_fn(Controller::new("bundle", &bundles).may_own_any(), (), reconcile).map(drop)
}

/// Lets Bundles name other clusters.
pub fn add_clusters(manager: &Manager) -> Result<(), Error> {
    manager.add_clusters_from(ClusterSecrets::labelled(CLUSTER_LABEL))
}

async fn reconcile(bundle: Arc<Bundle>, cx: Context<Bundle>, (): ()) -> Result<Action, Failure> {
    let Some(name) = bundle.spec.cluster.as_deref().filter(|name| !name.trim().is_empty()) else {
        return apply_all(&bundle, &cx).await;
    };
    let (reason, why) = match cx.in_cluster(cx.key().namespace(), name).await {
        Ok(Some(there)) => return apply_all(&bundle, &there).await,
        Ok(None) => {
            ("Waiting", format!("no Secret {name} is labelled {CLUSTER_LABEL}, or `--clusters` is off"))
        }
        // After a restart every cluster is new, as kinds are.
        Err(Error::Unavailable(why)) if why.state() == State::Probing => return Ok(Action::done()),
        Err(Error::Unavailable(why)) => ("Waiting", why.to_string()),
        Err(error @ Error::Invalid { .. }) => ("InvalidCluster", error.to_string()),
        Err(error) => return Err(error.into()),
    };
    cx.set_condition(cx.dependencies_condition());
    cx.set_condition(Condition::new("Ready", false, reason, why));
    // No pruning: the objects stay where they are until they can be had in the new place.
    Ok(Action::done())
}

async fn apply_all(bundle: &Bundle, cx: &Context<Bundle>) -> Result<Action, Failure> {
    let manifests = manifests::check(&bundle.spec.resources);
    // Side by side, so that a kind which takes a moment to be looked up holds up no other.
    let applied = join_all(manifests.into_iter().map(|manifest| apply(manifest, cx))).await;
    let problems = Vec::from_iter((0..).zip(applied).filter_map(|(at, result)| Some((at, result.err()?))));

    // A manifest may be waiting only because an edit has misspelled its kind. That must not cost its object.
    let (children, resources) = (cx.children()?, &bundle.spec.resources);
    let is_awaited = |child: &&Child| {
        problems.iter().any(|(at, _)| resources[*at]["metadata"]["name"] == child.entry().name())
    };
    children.iter().filter(is_awaited).for_each(|child| cx.keep(child.entry()));

    // After a restart every kind is new. Saying so would make each Bundle's status flicker.
    if !problems.iter().any(|(_, problem)| problem.is_new_kind()) {
        cx.set_condition(cx.dependencies_condition());
        cx.set_condition(if problems.is_empty() { children.ready_condition() } else { not_ready(&problems) });
    }

    let mut refusal = None;
    for (_, problem) in problems {
        match problem {
            // The Bundle runs again when such a kind changes, and its children are not pruned meanwhile.
            Problem::NotInstalled | Problem::Failed(Error::Unavailable(_)) => {}
            Problem::Failed(error) => return Err(error.into()),
            Problem::Refused(why) => refusal = refusal.or(Some(why)),
        }
    }
    // A manifest that has been broken by an edit must not cost its object.
    refusal.map_or(Ok(Action::done().prune()), |why| Err(Terminal::new(why).into()))
}

async fn apply(manifest: Result<Manifest<'_>, String>, cx: &Context<Bundle>) -> Result<(), Problem> {
    let Manifest { kind, body } = manifest.map_err(Problem::Refused)?;
    let children = cx.owns(Watch::dynamic(kind)).await?.ok_or(Problem::NotInstalled)?;
    match cx.apply(&children, Partial::new(body.clone())).in_owners_namespace().await {
        Err(error @ Error::Invalid { .. }) => Err(Problem::Refused(error.to_string())),
        applied => Ok(applied.map(drop)?),
    }
}

fn not_ready(problems: &[(usize, Problem)]) -> Condition {
    let describe = |(at, problem): &(usize, Problem)| match problem {
        Problem::Refused(why) => (0, "InvalidManifest", format!("resources[{at}]: {why}")),
        Problem::Failed(Error::Unavailable(why)) => (2, "Waiting", format!("resources[{at}]: {why}")),
        Problem::Failed(error) => (1, "ApplyFailed", format!("resources[{at}]: {error}")),
        Problem::NotInstalled => (2, "Waiting", format!("resources[{at}]: its kind is not installed")),
    };
    let mut worst_first = Vec::from_iter(problems.iter().map(describe));
    worst_first.sort_by_key(|(rank, ..)| *rank);
    let mut lines = Vec::from_iter(worst_first.iter().take(PROBLEMS_SHOWN).map(|(.., line)| line.clone()));
    lines.extend(
        (problems.len() > PROBLEMS_SHOWN).then(|| format!("and {} more", problems.len() - PROBLEMS_SHOWN)),
    );
    Condition::new("Ready", false, worst_first.first().map_or("Waiting", |worst| worst.1), lines.join("; "))
}
