//! Edits as users write them.

use std::{fmt, sync::Arc};

use serde::Serialize;

use super::Pass;
use crate::{
    Applied, Entry, Handle, Key,
    children::{Editor, json_object},
    values::error::Result,
};
#[cfg(doc)]
use crate::{Context, Error};

/// Edits whose fields are set and withdrawn apart from all others. It comes from [`Context::edit_group`].
///
/// ```
/// # use dynwatch::{Context, Entry, Error, Handle};
/// # use k8s_openapi::api::core::v1::Pod;
/// # use serde_json::json;
/// # async fn label<K>(cx: Context<K>, pods: Handle<Pod>, pod: Entry<Pod>) -> Result<(), Error> {
/// cx.edit_group("role").edit(&pods, &pod, json!({"metadata": {"labels": {"role": "replica"}}})).await?;
/// // The role stays.
/// cx.edit_group("backup").withdraw(&pods, &pod).await
/// # }
/// ```
#[derive(Clone)]
pub struct EditGroup {
    pass: Arc<Pass>,
    /// The kind and key of the object being reconciled. A world has none.
    owner: Option<(String, Key)>,
    name: Option<String>,
}

impl EditGroup {
    /// Without a `name`, it is that of plain edits.
    pub(crate) fn new(pass: Arc<Pass>, owner: Option<(String, Key)>, name: Option<&str>) -> Self {
        Self { pass, owner, name: name.map(|name| name.trim().into()) }
    }

    fn editor(&self) -> Result<Editor<'_>> {
        let owner = self.owner.as_ref().map(|(kind, key)| (kind.as_str(), key));
        Editor::new(self.pass.children(), owner, self.name.as_deref())
    }

    /// As [`Context::edit`], for this group's fields.
    ///
    /// # Errors
    /// As [`Context::edit`], and [`Error::Invalid`] for a malformed name of the group.
    pub async fn edit<K>(
        &self,
        watch: &Handle<K>,
        entry: &Entry<K>,
        fields: impl Serialize,
    ) -> Result<Applied<K>> {
        let fields = json_object("edit", &fields)?;
        let stored = self.editor()?.edit(&watch.erased, &entry.record, fields).await?;
        Ok(Applied::new(&self.pass, watch.erased.clone(), stored))
    }

    /// As [`Context::withdraw`], for this group's fields.
    ///
    /// # Errors
    /// As [`Context::withdraw`], and [`Error::Invalid`] for a malformed name of the group.
    pub async fn withdraw<K>(&self, watch: &Handle<K>, entry: &Entry<K>) -> Result<()> {
        self.editor()?.withdraw(&watch.erased, &entry.record).await
    }

    pub(crate) async fn scale<K>(
        &self,
        watch: &Handle<K>,
        entry: &Entry<K>,
        replicas: i32,
    ) -> Result<Applied<K>> {
        let stored = self.editor()?.scale(&watch.erased, &entry.record, replicas).await?;
        Ok(Applied::new(&self.pass, watch.erased.clone(), stored))
    }
}

impl fmt::Debug for EditGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "EditGroup({})", self.name.as_deref().unwrap_or_default())
    }
}
