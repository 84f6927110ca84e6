//! Brings stored objects up to date with their CRD. All that a later leader needs to go on is in the CRD itself.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Installation, items, text, upgrade::DROPPED_VERSION};
use crate::{
    ApiError, Error, Failure, Key,
    request::{Layers, Remote, metadata_patch_of},
    values::served::Served,
};

const WRITES_AT_ONCE: usize = 4;

pub(crate) struct Migration {
    installation: Arc<Installation>,
    crds: Remote,
    /// How long an API server may go on storing in the version before.
    lag: Duration,
    /// The UIDs of the objects that a retry need not write again, and the definition for which that holds.
    rewritten: Mutex<(Value, BTreeSet<String>)>,
}

/// Changes with the spec, and with a reinstall.
fn definition(crd: &Value) -> Value {
    json!([crd["metadata"]["uid"], crd["metadata"]["generation"]])
}

fn storage_version(crd: &Value) -> &str {
    let storage = items(&crd["spec"]["versions"]).iter().find(|version| version["storage"] == true);
    storage.map_or("", |version| text(&version["name"]))
}

impl Migration {
    pub fn new(installation: Arc<Installation>, layers: Arc<Layers>, lag: Duration) -> Self {
        let crds = Remote { layers, ..installation.crds.clone() };
        Self { installation, crds, lag, rewritten: Mutex::default() }
    }

    /// `None` if there is nothing for this release to migrate.
    async fn read_crd(&self) -> Result<Option<Value>, Failure> {
        let Installation { key, wanted, .. } = &*self.installation;
        let is_ours = |crd: &Value| {
            wanted.newer_release(crd) == Ok(None) && crd["metadata"]["deletionTimestamp"].is_null()
        };
        Ok(self.crds.get(key).await?.filter(is_ours))
    }

    pub async fn run(self: Arc<Self>) -> Result<(), Failure> {
        let key = &self.installation.key;
        while let Some(crd) = self.read_crd().await? {
            let storage = storage_version(&crd);
            if !crd["metadata"]["annotations"][DROPPED_VERSION].is_null() {
                // At once, since applies fail meanwhile. But a server may lag, or ignore entries that it cannot convert.
                self.forget_dropped_versions(&crd).await?;
                tokio::time::sleep(self.lag).await;
                if let left @ 1.. = self.forget_dropped_versions(&crd).await? {
                    return Err(
                        format!("objects whose managedFields still named a dropped version: {left}").into()
                    );
                }
                if let Some(mut patch) = self.patch_if_unchanged(&crd).await? {
                    patch["metadata"]["annotations"] = json!({DROPPED_VERSION: null});
                    self.crds.merge(key, &patch).await?;
                }
            } else if items(&crd["status"]["storedVersions"]).len() > 1 {
                self.rewrite(&crd).await?;
                if let Some(mut patch) = self.patch_if_unchanged(&crd).await? {
                    patch["status"] = json!({"storedVersions": [storage]});
                    self.crds.merge_status(key, &patch).await?;
                    tracing::info!("all objects of {key} are now stored as {storage}");
                    *self.rewritten.lock() = Default::default();
                }
            } else {
                break;
            }
        }
        Ok(())
    }

    /// The start of a patch that only lands on the definition that the work was done for.
    async fn patch_if_unchanged(&self, crd: &Value) -> Result<Option<Value>, Failure> {
        let now = self.read_crd().await?.filter(|now| definition(now) == definition(crd));
        Ok(now.map(|now| metadata_patch_of(&now["metadata"], json!({}))))
    }

    /// The server stores an object anew, even for a patch that changes nothing, if it would now encode it otherwise.
    async fn rewrite(&self, crd: &Value) -> Result<(), Failure> {
        if self.rewritten.lock().0 != definition(crd) {
            let (key, storage, lag) = (&self.installation.key, storage_version(crd), self.lag);
            tracing::info!("in {lag:?}, the objects of {key} will be stored anew as {storage}");
            tokio::time::sleep(lag).await;
            *self.rewritten.lock() = (definition(crd), BTreeSet::new());
        }
        let patch = |metadata: &Value| {
            (!self.rewritten.lock().1.contains(text(&metadata["uid"])))
                .then(|| json!({"metadata": {"uid": metadata["uid"]}}))
        };
        self.patch_each(crd, patch, |uid| self.rewritten.lock().1.extend([uid])).await.map(drop)
    }

    /// The server refuses every apply to an object whose `managedFields` name a version that the CRD has dropped. Such
    /// entries are moved to the storage version, where they keep the fields whose paths are the same.
    async fn forget_dropped_versions(&self, crd: &Value) -> Result<usize, Failure> {
        let api_version = |version: &str| format!("{}/{version}", text(&crd["spec"]["group"]));
        let versions = items(&crd["spec"]["versions"]).iter();
        let known = Vec::from_iter(versions.map(|version| json!(api_version(text(&version["name"])))));
        let patch = |metadata: &Value| {
            let mut entries = items(&metadata["managedFields"]).to_vec();
            for entry in entries.iter_mut().filter(|entry| !known.contains(&entry["apiVersion"])) {
                entry.as_object_mut()?.insert("apiVersion".into(), api_version(storage_version(crd)).into());
            }
            (entries != items(&metadata["managedFields"]))
                .then(|| metadata_patch_of(metadata, json!({"managedFields": entries})))
        };
        self.patch_each(crd, patch, drop).await
    }

    /// One object that is refused does not keep the others from their patches. `done` hears the UID of each.
    /// Gives their number.
    async fn patch_each(
        &self,
        crd: &Value,
        patch: impl Fn(&Value) -> Option<Value> + Send + Sync,
        done: impl Fn(String) + Send + Sync,
    ) -> Result<usize, Failure> {
        let served = items(&crd["spec"]["versions"]).iter().filter(|version| version["served"] == true);
        let version = served.max_by_key(|version| version["storage"] == true);
        let version = version.ok_or("the CRD serves no version through which to reach its objects")?;
        let served = Served { version: text(&version["name"]).into(), ..self.installation.kind() };
        let (objects, mut due) = (Remote { served, ..self.crds.clone() }, Vec::new());
        let note = |metadata: &Value| {
            let key = Key::new(text(&metadata["namespace"]), text(&metadata["name"]));
            due.extend(patch(metadata).map(|patch| (key, text(&metadata["uid"]).to_owned(), patch)));
        };
        objects.list_metadata(note).await?;

        let (objects, count, mut refused, mut first) = (&objects, due.len(), 0, None);
        let send =
            |(key, uid, patch): (Key, String, Value)| async move { (uid, objects.merge(&key, &patch).await) };
        // An object can outlive its namespace, whose 404 then answers the patch.
        let is_gone = |refusal: &ApiError| {
            let (status, plural) = (refusal.status(), &objects.served.plural);
            status.is_not_found() && status.details.as_ref().is_some_and(|details| details.kind == *plural)
        };
        let mut answers = futures::stream::iter(due).map(send).buffered(WRITES_AT_ONCE);
        while let Some((uid, answer)) = answers.next().await {
            match answer {
                Ok(()) => done(uid),
                Err(Error::Api(refusal)) if is_gone(&refusal) => {}
                Err(error @ Error::Api(_)) => (refused, first) = (refused + 1, first.or(Some(error))),
                Err(error) => return Err(error.into()),
            }
        }
        first.map_or(Ok(count), |first| {
            Err(format!("objects not migrated: {refused}; the first: {first}").into())
        })
    }
}
