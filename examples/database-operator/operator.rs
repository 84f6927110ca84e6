//! Runs a database: a StatefulSet and its Services, a generated password, an init Job, volumes that grow, a bucket for
//! backups in an external service, and a ServiceMonitor where there is prometheus-operator.

#[path = "buckets.rs"]
mod buckets;
#[path = "children.rs"]
mod children;
#[path = "v1alpha1.rs"]
pub mod v1alpha1;

use std::{collections::BTreeMap, sync::Arc};

pub use buckets::Buckets;
use dynwatch::{
    Action, ApplyOutcome, Condition, Context, Controller, Decodable, Entry, Error, Failure, Handle, Key,
    Manager, Readiness, Reconciler, Rollout, Watch,
};
use k8s_openapi::{
    api::{
        apps::v1::StatefulSet,
        batch::v1::Job,
        core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret, Service},
    },
    apimachinery::pkg::apis::meta::v1 as meta,
};
use kube::{
    CustomResource,
    api::PropagationPolicy,
    core::{DynamicObject, PartialObjectMeta},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub const NAME: &str = "database-operator";

/// A database.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "demo.example.com", version = "v1", kind = "Database", namespaced, status = "DatabaseStatus")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(printcolumn = r#"{"name":"Bucket","type":"string","jsonPath":".status.bucketId"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
pub struct DatabaseSpec {
    /// A container image that serves on port 5432, and sets the database up when it is run as `init`.
    pub image: String,
    /// How many Pods to run. The first is the primary.
    #[schemars(range(min = 1, max = 9))]
    pub replicas: i32,
    /// The size of each Pod's volume.
    #[serde(rename = "storageGiB")]
    #[schemars(range(min = 1))]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self >= oldSelf", "message": "a volume cannot shrink"}]))]
    pub storage_gib: i32,
    /// Each becomes a file in /etc/database. A change restarts the Pods, one at a time.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseStatus {
    /// The tag that the bucket is made with. It is stored first, so that a bucket whose ID was lost is found again.
    pub bucket_tag: Option<String>,
    /// The bucket for backups.
    pub bucket_id: Option<String>,
    /// The init Job has succeeded, and is not run again.
    #[serde(default)]
    pub initialized: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "dynwatch::conditions_schema")]
    pub conditions: Vec<meta::Condition>,
}

pub struct Databases {
    buckets: Buckets,
    secrets: Handle<PartialObjectMeta<Secret>>,
    config_maps: Handle<ConfigMap>,
    services: Handle<Service>,
    stateful_sets: Handle<StatefulSet>,
    jobs: Handle<Job>,
    pods: Handle<Pod>,
    claims: Handle<PersistentVolumeClaim>,
    monitors: Handle<DynamicObject>,
}

impl Reconciler<Database> for Databases {
    async fn reconcile(&self, database: Arc<Database>, cx: Context<Database>) -> Result<Action, Failure> {
        let mut status =
            DatabaseStatus { conditions: Vec::new(), ..database.status.clone().unwrap_or_default() };
        // Neither waits for the other: the database runs while the bucket service is down.
        let bucket = self.make_bucket(&mut status, &cx).await;
        let applied = self.apply_children(&database, &mut status, &cx).await;
        cx.set_status(&status);
        match &bucket {
            Ok(()) => cx.remove_condition("BackupsFailing"),
            Err(error) => {
                cx.set_condition(Condition::new("BackupsFailing", true, "NoBucket", error.to_string()))
            }
        }
        cx.set_condition(match &applied {
            Ok(()) => ready_condition(&status, &cx)?,
            Err(Error::Unavailable(why)) => Condition::new("Ready", None, "Waiting", why.to_string()),
            Err(error) => Condition::new("Ready", false, "NotApplied", error.to_string()),
        });
        applied?;
        bucket?;
        Ok(Action::done().prune())
    }

    /// The garbage collector deletes the children. The volumes stay, as those of any StatefulSet do, and their
    /// password.
    async fn cleanup(&self, database: Arc<Database>, cx: Context<Database>) -> Result<Action, Failure> {
        if cx.is_planning() {
            return Ok(Action::done());
        }
        let id = match database.status.clone().unwrap_or_default() {
            DatabaseStatus { bucket_id: None, bucket_tag: Some(tag), .. } => self.buckets.find(&tag).await?,
            status => status.bucket_id,
        };
        if let Some(id) = id {
            self.buckets.delete(&id).await?;
        }
        Ok(Action::done())
    }
}

impl Databases {
    async fn make_bucket(&self, status: &mut DatabaseStatus, cx: &Context<Database>) -> Result<(), Failure> {
        if status.bucket_id.is_some() {
            return Ok(());
        }
        let tag = status.bucket_tag.get_or_insert_with(children::random_text).clone();
        cx.set_status(&*status);
        cx.write_status().await?;
        if cx.is_planning() {
            status.bucket_id = Some("(a new bucket)".into());
            return Ok(());
        }
        status.bucket_id = Some(match self.buckets.find(&tag).await? {
            Some(id) => id,
            None => self.buckets.create(&tag).await?,
        });
        Ok(())
    }

    async fn apply_children(
        &self,
        database: &Database,
        status: &mut DatabaseStatus,
        cx: &Context<Database>,
    ) -> Result<(), Error> {
        // With no owner, it lasts as long as the volumes that it unlocks.
        let password = cx.apply(&self.secrets, children::password(database)).once().unowned().await?;
        if status.initialized && password.outcome() == ApplyOutcome::Created {
            let advice = "the Secret was deleted, so it has a new password that the database does not know";
            cx.set_condition(Condition::new("PasswordLost", true, "SecretDeleted", advice));
        }
        cx.apply(&self.config_maps, children::settings(database)).await?;
        cx.apply(&self.services, children::peers_service(database)).await?;
        cx.apply(&self.services, children::primary_service(database)).await?;
        // A volume that cannot grow must not hold up the rest.
        let edited = self.edit_members(database, cx).await;
        // Its volume templates are immutable. The new StatefulSet adopts the Pods, which keep running.
        let servers = cx
            .apply(&self.stateful_sets, children::stateful_set(database))
            .replace(PropagationPolicy::Orphan)
            .await?;

        let job = self.jobs.installed_in(cx.key().namespace())?;
        let job = job
            .map(|jobs| jobs.entry(cx.key().namespace(), &children::init_name(database)))
            .transpose()?
            .flatten();
        if !status.initialized && servers.readiness() == Readiness::Ready {
            let job = cx.apply(&self.jobs, children::init_job(database)).once().await?;
            status.initialized = Readiness::by_condition(&*job.object()?, "Complete") == Readiness::Ready;
        } else if let Some(job) = job {
            cx.keep(&job);
        }

        if self.monitors.installed()?.is_some() {
            cx.apply(&self.monitors, children::monitor(database)).await?;
        }
        edited
    }

    /// The Pods and their claims are the StatefulSet's. We only label the first and grow the second.
    async fn edit_members(&self, database: &Database, cx: &Context<Database>) -> Result<(), Error> {
        let (namespace, wanted) = (cx.key().namespace(), database.spec.storage_gib);
        let caches = self.pods.installed_in(namespace)?.zip(self.claims.installed_in(namespace)?);
        let Some((pods, claims)) = caches else { return Ok(()) };
        for ordinal in 0..database.spec.replicas {
            let name = format!("{}-{ordinal}", cx.key().name());
            if let Some(pod) = pods.entry(namespace, &name)?.filter(|pod| !pod.is_deleting()) {
                let role = if ordinal == 0 { "primary" } else { "replica" };
                cx.edit(&self.pods, &pod, json!({"metadata": {"labels": {children::ROLE: role}}})).await?;
            }
            if let Some(claim) = claims.entry(namespace, &format!("{}-{name}", children::VOLUME))?
                && can_grow_to(&*claim.object()?, wanted)
            {
                cx.edit(&self.claims, &claim, json!({"spec": {"resources": children::storage(wanted)}}))
                    .await?;
            }
        }
        Ok(())
    }

    /// Adds the operator to a manager.
    pub fn add(manager: &Manager, buckets: Buckets) -> Result<(), Error> {
        fn ours<K: Decodable>(manager: &Manager, watch: Watch<K>) -> Result<Handle<K>, Error> {
            manager.watch(watch.labels(format!("{}={NAME}", children::MANAGED_BY)))
        }
        let monitors =
            Watch::dynamic("monitoring.coreos.com/v1/ServiceMonitor".parse()?).plural("servicemonitors");
        let operator = Self {
            buckets,
            secrets: ours(manager, Watch::typed())?,
            config_maps: ours(manager, Watch::typed())?,
            services: ours(manager, Watch::typed())?,
            stateful_sets: ours(manager, Watch::typed())?,
            jobs: ours(manager, Watch::typed())?,
            pods: ours(manager, Watch::typed())?,
            claims: ours(manager, Watch::typed())?,
            monitors: ours(manager, monitors)?,
        };
        let controller = Controller::new("database", &manager.watch(Watch::<Database>::typed())?)
            .finalizer("demo.example.com/bucket")
            // A release that changes the Pod template restarts a tenth of the databases at a time.
            .rollout(Rollout::percent(10))
            .owns(&operator.secrets)
            .owns(&operator.config_maps)
            .owns(&operator.services)
            .owns(&operator.stateful_sets)
            .owns(&operator.jobs)
            .owns(&operator.monitors)
            .descendants(&operator.pods)
            .edits(&operator.pods)
            .edits(&operator.claims)
            .watches(&operator.claims, database_of)
            .watches(&operator.secrets, database_of);
        manager.add(controller, operator).map(drop)
    }
}

fn ready_condition(status: &DatabaseStatus, cx: &Context<Database>) -> Result<Condition, Error> {
    let children = cx.children()?.leave_out(|child| child.entry().kind() == "ServiceMonitor");
    // A child can become ready after this pass has applied it, and so before the pass that takes the next step.
    if !status.initialized && children.iter().all(|child| *child.readiness() == Readiness::Ready) {
        return Ok(Condition::new("Ready", false, "Initializing", "the init Job has not succeeded yet"));
    }
    Ok(children.ready_condition())
}

fn database_of<K>(object: &Entry<K>) -> Option<Key> {
    object.labels().get(children::INSTANCE).map(|name| Key::new(object.namespace(), name))
}

/// Only a bound claim can grow. One that someone has made larger, or given another unit, is left alone.
fn can_grow_to(claim: &PersistentVolumeClaim, gib: i32) -> bool {
    let claim = json!(claim);
    let size = claim["spec"]["resources"]["requests"]["storage"].as_str().unwrap_or_default();
    let in_unit = |unit: &str, gib_each: i64| {
        Some(size.strip_suffix(unit)?.parse::<i64>().ok()?.saturating_mul(gib_each))
    };
    let is_smaller = in_unit("Gi", 1).or(in_unit("Ti", 1024)).is_some_and(|size| size < gib.into());
    claim["status"]["phase"] == "Bound" && is_smaller
}
