//! Objects that are read and written on the server alone, with no cache: CRDs, and what webhooks need.

use std::sync::Arc;

use kube::{
    api::{DeleteParams, GetParams, ListParams, Patch, PostParams, Preconditions},
    core::{Request, request},
};
use serde_json::Value;

use super::{
    log::WriteLog,
    objects::{IDENTITY, as_manager, forced_apply},
    sender::{Layers, Sender},
};
use crate::{
    Error, Key,
    cluster::Transport,
    values::{error::Result, served::Served},
};

const PAGE_SIZE: u32 = 500;

/// The objects of one kind.
#[derive(Clone)]
pub struct Remote {
    pub(crate) served: Served,
    pub(crate) layers: Arc<Layers>,
    pub(crate) field_manager: String,
}

impl std::fmt::Debug for Remote {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Remote({})", self.served.resource())
    }
}

impl Remote {
    async fn send(
        &self,
        verb: &str,
        key: &Key,
        form: impl FnOnce(Request) -> Result<http::Request<Vec<u8>>, request::Error>,
    ) -> Result<Value> {
        let request = form(Request::new(self.served.path(key.namespace())))
            .map_err(|why| Error::invalid("object name", key.name(), why))?;
        let doing = || format!("{verb} {} {key}", self.served.kind);
        let answer = Sender::new(self.layers.clone(), WriteLog::default()).send(request, None, doing).await?;
        Transport::json(answer.body()).map_err(|fault| fault.during(doing()))
    }

    /// A consistent read.
    pub async fn get(&self, key: &Key) -> Result<Option<Value>> {
        match self.send("get", key, |url| url.get(key.name(), &GetParams::default())).await {
            Err(error) if error.is_object_gone() => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Creates an object, or meets a conflict if there is one. It goes as an apply, since a role can limit only that way
    /// of creating to a name.
    pub async fn create(&self, key: &Key, mut object: Value) -> Result<()> {
        // No object has this version. The server ignores it when it creates.
        object["metadata"]["resourceVersion"] = "1".into();
        let params = forced_apply(&self.field_manager);
        let patch = Patch::Apply(object);
        self.send("create", key, |url| url.patch(key.name(), &params, &patch)).await.map(drop)
    }

    /// Sends a merge patch.
    pub async fn merge(&self, key: &Key, patch: &Value) -> Result<()> {
        let params = as_manager(&self.field_manager);
        self.send("patch", key, |url| url.patch(key.name(), &params, &Patch::Merge(patch))).await.map(drop)
    }

    /// Deletes an object, if it is still as `stored`.
    pub async fn delete(&self, key: &Key, stored: &Value) -> Result<()> {
        let [uid, resource_version] =
            IDENTITY.map(|field| stored["metadata"][field].as_str().map(Into::into));
        let params = DeleteParams::default().preconditions(Preconditions { resource_version, uid });
        self.send("delete", key, |url| url.delete(key.name(), &params)).await.map(drop)
    }

    pub(crate) async fn merge_status(&self, key: &Key, patch: &Value) -> Result<()> {
        let params = as_manager(&self.field_manager);
        let patch = Patch::Merge(patch);
        let form = |url: Request| url.patch_subresource("status", key.name(), &params, &patch);
        self.send("patch the status of", key, form).await.map(drop)
    }

    pub(crate) async fn replace(&self, key: &Key, object: &Value) -> Result<()> {
        let params = PostParams { field_manager: Some(self.field_manager.clone()), ..PostParams::default() };
        let form = |url: Request| url.replace(key.name(), &params, object.to_string().into());
        self.send("update", key, form).await.map(drop)
    }

    /// Shows the metadata of every object, with its `managedFields`, a page at a time.
    pub(crate) async fn list_metadata(&self, mut visit: impl FnMut(&Value)) -> Result<()> {
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page = self.send("list", &Key::new("", "objects"), |url| url.list_metadata(&params)).await?;
            page["items"].as_array().into_iter().flatten().for_each(|item| visit(&item["metadata"]));
            match page["metadata"]["continue"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(token),
                None => return Ok(()),
            }
        }
    }
}
