//! Writing and reading objects of any kind, named by their manifests.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use kube::{
    Api,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams},
    core::GroupVersion,
};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    Cluster, Error, Result, eventually,
    flat::without_secrets,
    manifest::{text, to_value},
    within,
};

const WAIT_FOR_KIND: Duration = Duration::from_secs(10);

pub(crate) struct Located {
    pub api: Api<DynamicObject>,
    pub name: String,
    pub manifest: Value,
}

impl Cluster {
    pub(crate) async fn locate(&self, manifest: &impl Serialize) -> Result<Located> {
        let manifest = to_value(manifest)?;
        let field = |pointer: &str| match manifest.pointer(pointer).map(text) {
            None | Some("") => Err(Error::Manifest(format!("the manifest has no {pointer}"))),
            Some(value) => Ok(value),
        };
        let (api_version, kind, name) = (field("/apiVersion")?, field("/kind")?, field("/metadata/name")?);
        let unserved = || Error::Manifest(format!("{api_version} does not serve {kind}"));
        let version: GroupVersion = api_version.parse().map_err(|_| unserved())?;
        let client = self.client()?;
        let listed = match version.group.as_str() {
            "" => client.list_core_api_resources(api_version).await,
            _ => client.list_api_group_resources(api_version).await,
        };
        let listed: APIResourceList = match listed {
            Err(kube::Error::Api(status)) if status.is_not_found() => return Err(unserved()),
            listed => listed?,
        };
        let found = (listed.resources.iter())
            .find(|resource| resource.kind == kind && !resource.name.contains('/'))
            .ok_or_else(unserved)?;
        let resource = ApiResource::from_gvk_with_plural(&version.with_kind(kind), &found.name);
        let api = match found.namespaced {
            true => {
                Api::namespaced_with(client, field("/metadata/namespace").unwrap_or("default"), &resource)
            }
            false => Api::all_with(client, &resource),
        };
        Ok(Located { api, name: name.to_owned(), manifest })
    }

    /// Creates or updates an object by server-side apply, and returns what is stored.
    /// A namespaced object without a namespace goes to `default`.
    ///
    /// # Errors
    /// [`Error::Manifest`] without an `apiVersion`, a served `kind` or a name; else [`Error::Api`].
    pub async fn apply(&self, manifest: &impl Serialize) -> Result<Value> {
        if self.is_explored() {
            // The operator may be installing its CRD, as in each run anew. If not, the error below says more.
            let is_served = || async { self.locate(manifest).await.is_ok() };
            let _ = within(WAIT_FOR_KIND, "its kind", is_served).await;
        }
        let Located { api, name, manifest } = self.locate(manifest).await?;
        to_value(&api.patch(&name, &PatchParams::apply("testkit").force(), &Patch::Apply(manifest)).await?)
    }

    /// Merges `patch` into the object that `manifest` names; `null` removes a field.
    ///
    /// # Errors
    /// As [`Self::apply`].
    pub async fn patch(&self, manifest: &impl Serialize, patch: Value) -> Result<Value> {
        let Located { api, name, .. } = self.locate(manifest).await?;
        to_value(&api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?)
    }

    /// Merges `status` into the status of the object that `manifest` names, as its controller would.
    ///
    /// # Errors
    /// As [`Self::apply`].
    pub async fn patch_status(&self, manifest: &impl Serialize, status: Value) -> Result<Value> {
        let Located { api, name, .. } = self.locate(manifest).await?;
        to_value(
            &api.patch_status(&name, &PatchParams::default(), &Patch::Merge(json!({"status": status})))
                .await?,
        )
    }

    /// The stored object that `manifest` names, if there is one.
    ///
    /// # Errors
    /// As [`Self::apply`].
    pub async fn get(&self, manifest: &impl Serialize) -> Result<Option<Value>> {
        let Located { api, name, .. } = self.locate(manifest).await?;
        api.get_opt(&name).await?.as_ref().map(to_value).transpose()
    }

    /// Waits, for at most 60 seconds, until the object that `manifest` names is as wanted, and gives it. While
    /// there is no such object, `holds` is given `null`.
    ///
    /// ```no_run
    /// # async fn test(cluster: dynwatch_testkit::Cluster, route: serde_json::Value) -> dynwatch_testkit::Result<()> {
    /// let stored = cluster.wait_for(&route, |route| route["spec"]["host"] == "shop.example.com").await?;
    /// cluster.wait_for(&route, serde_json::Value::is_null).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::TimedOut`], which shows the last state of the object or why it could not be read.
    pub async fn wait_for(&self, manifest: &impl Serialize, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        let (manifest, last) = (to_value(manifest)?, Mutex::new(Ok(Value::Null)));
        let check = || async {
            let found = self.get(&manifest).await;
            *last.lock() = found.map(Option::unwrap_or_default);
            last.lock().as_ref().is_ok_and(&holds)
        };
        let what = format!("{} {}", text(&manifest["kind"]), text(&manifest["metadata"]["name"]));
        match (eventually(&what, check).await, last.into_inner()) {
            (Ok(()), object) => object,
            (Err(_), Ok(object)) => {
                Err(Error::TimedOut(format!("{what}, which is {}", without_secrets(object))))
            }
            (Err(_), Err(error)) => Err(Error::TimedOut(format!("{what}, which cannot be read: {error}"))),
        }
    }

    /// Deletes the object that `manifest` names, without waiting for finalizers. One that is not there
    /// is no error.
    ///
    /// # Errors
    /// As [`Self::apply`].
    pub async fn delete(&self, manifest: &impl Serialize) -> Result<()> {
        let Located { api, name, .. } = self.locate(manifest).await?;
        match api.delete(&name, &DeleteParams::background()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => Ok(deleted.map(drop)?),
        }
    }

    /// Creates a namespace, unless it exists.
    ///
    /// # Errors
    /// [`Error::Api`] if the name is not valid.
    pub async fn create_namespace(&self, name: &str) -> Result<()> {
        self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
            .await
            .map(drop)
    }
}
