//! Writing and reading objects of any kind, named by their manifests.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams},
    core::GroupVersion,
};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::{Dispatch, instrument::WithSubscriber};

use crate::{Cluster, Error, Result, crd::text, error::Doing};

pub(crate) fn to_value(manifest: &impl Serialize) -> Result<Value> {
    serde_json::to_value(manifest).map_err(|cause| Error::Manifest(format!("not a manifest: {cause}")))
}

/// For polling, so it keeps kube from logging an error at each try.
pub(crate) async fn get_text(client: &Client, path: &str) -> Result<String> {
    let request = http::Request::get(path).body(vec![]).doing("form a request")?;
    Ok(client.request_text(request).with_subscriber(Dispatch::none()).await?)
}

struct Located {
    api: Api<DynamicObject>,
    name: String,
    manifest: Value,
}

impl Cluster {
    async fn locate(&self, manifest: &impl Serialize) -> Result<Located> {
        let manifest = to_value(manifest)?;
        let field = |pointer: &str| match manifest.pointer(pointer).map(text) {
            None | Some("") => Err(Error::Manifest(format!("the manifest has no {pointer}"))),
            Some(value) => Ok(value),
        };
        let (api_version, kind, name) = (field("/apiVersion")?, field("/kind")?, field("/metadata/name")?);
        let version: GroupVersion = api_version.parse().doing("parse apiVersion")?;
        let client = self.client()?;
        let listed: APIResourceList = match version.group.as_str() {
            "" => client.list_core_api_resources(api_version).await?,
            _ => client.list_api_group_resources(api_version).await?,
        };
        let found = (listed.resources.iter())
            .find(|resource| resource.kind == kind && !resource.name.contains('/'))
            .ok_or_else(|| Error::Manifest(format!("{api_version} does not serve {kind}")))?;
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
