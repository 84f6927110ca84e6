//! Requests about one watched object. Their answers go straight into the cache.

use http::{HeaderValue, Request, header};
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions, PropagationPolicy};
use serde_json::{Value, json};

use super::{place::Place, sender::Sender};
use crate::{Effect, Error, object::Record, values::error::Result};

/// Together they name one state of one object. The resourceVersion alone would not do: a restore of etcd can give it to
/// a namesake.
pub(crate) const IDENTITY: [&str; 2] = ["uid", "resourceVersion"];

type Formed = Result<Request<Vec<u8>>, kube::core::request::Error>;

/// On a request: the paths of the fields that will go because of it, though no dry run would show that.
#[derive(Clone)]
pub(crate) struct UnseenRemovals(pub Vec<String>);

/// [`Delete`](crate::Delete) documents each.
#[derive(Clone, Debug)]
pub(crate) struct DeleteOptions {
    pub propagation: PropagationPolicy,
    pub grace_seconds: Option<u32>,
    pub may_have_changed: bool,
}

impl Default for DeleteOptions {
    fn default() -> Self {
        Self { propagation: PropagationPolicy::Background, grace_seconds: None, may_have_changed: false }
    }
}

fn manager_in(params: &PatchParams) -> &str {
    params.field_manager.as_deref().unwrap_or_default()
}

/// Tells the log and a plan something about a request.
fn labelled(mut request: Formed, label: impl Clone + Send + Sync + 'static) -> Formed {
    if let Ok(request) = &mut request {
        request.extensions_mut().insert(label);
    }
    request
}

impl Sender {
    async fn about(&self, place: &Place, verb: &str, request: Formed) -> Result<Vec<u8>> {
        let request = request.map_err(|why| Error::invalid("object name", place.key.name(), why))?;
        Ok(self.send(request, Some(place), || place.doing(verb)).await?.into_body())
    }

    /// The whole object, with `managedFields`.
    pub async fn get(&self, place: &Place) -> Result<Option<Vec<u8>>> {
        let request = place.collection().get(place.key.name(), &GetParams::default());
        match self.about(place, "get", request).await {
            Err(error) if error.is_object_gone() => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// With `managedFields`.
    pub async fn get_json(&self, place: &Place) -> Result<Option<Value>> {
        self.get(place).await?.map(|body| place.json(&body)).transpose()
    }

    /// With its body, whatever the watch keeps.
    pub async fn get_whole(&self, place: &Place) -> Result<Option<Record>> {
        let Some(body) = self.get(place).await? else { return Ok(None) };
        // The watch is behind, as after a write whose answer was lost. This pass must see the object, and the next must not
        // meet the same conflict.
        let record = place.record(&body)?;
        let fields = &place.selection().fields;
        let has_fields =
            || fields.is_empty() || place.json(&body).is_ok_and(|json| fields.matches_stored(&json));
        if place.cached().is_some() || (place.selects(&record, &body) && has_fields()) {
            place.show(&record, &body);
        }
        if place.selection().has_whole_objects() {
            Ok(Some(record))
        } else {
            place.whole_record(&body).map(Some)
        }
    }

    /// As the cache would hold it. Another state of a cached object goes into the cache, or the next pass could be given
    /// one that lacks what this read has found stored.
    pub async fn get_record(&self, place: &Place) -> Result<Option<Record>> {
        let before = place.cached();
        let Some(body) = self.get(place).await? else { return Ok(None) };
        let record = place.record(&body)?;
        let Some(before) = before.filter(|before| before.uid() == record.uid()) else {
            return Ok(Some(record));
        };
        // Parsed, because a list and a read can order the same fields differently.
        let differs =
            || before.json() != record.json() && before.parse::<Value>().ok() != record.parse().ok();
        if record.version_number() > before.version_number() {
            place.show(&record, &body);
        } else if record.version_number() > 0 && before.api_version() == record.api_version() && differs() {
            place.store.contradicted(&before, &record, place.selects(&record, &body));
        }
        Ok(Some(record))
    }

    pub async fn apply(&self, place: &Place, params: &PatchParams, body: &Value) -> Result<Vec<u8>> {
        let request = place.collection().patch(place.key.name(), params, &Patch::Apply(body));
        self.mending(place, manager_in(params), self.about(place, "apply", request).await).await
    }

    pub async fn create(&self, place: &Place, field_manager: &str, body: &Value) -> Result<Vec<u8>> {
        let params = PostParams { dry_run: false, field_manager: Some(field_manager.into()) };
        self.about(place, "create", place.collection().create(&params, body.to_string().into())).await
    }

    /// The OpenAPI document of the object's group and version, which must not be the core group.
    pub async fn get_schemas(&self, place: &Place) -> Result<Value> {
        let request =
            Request::get(format!("/openapi/v3/apis/{}", place.served.api_version())).body(Vec::new());
        let request = request.map_err(kube::core::request::Error::BuildRequest);
        place.json(&self.about(place, "read the schema of", request).await?)
    }

    /// Sends a merge patch.
    pub async fn merge(&self, place: &Place, params: &PatchParams, patch: &Value) -> Result<Vec<u8>> {
        self.about(place, "patch", place.collection().patch(place.key.name(), params, &Patch::Merge(patch)))
            .await
    }

    /// Replaces the `managedFields` of this state of the object.
    pub async fn set_managed_fields(
        &self,
        place: &Place,
        field_manager: &str,
        object: &Value,
        entries: Vec<Value>,
        unseen: UnseenRemovals,
    ) -> Result<Vec<u8>> {
        let patch = Patch::Merge(metadata_patch_of(&object["metadata"], json!({"managedFields": entries})));
        let request = place.collection().patch(place.key.name(), &as_manager(field_manager), &patch);
        self.about(place, "patch", labelled(request, unseen)).await
    }

    pub async fn json_patch(
        &self,
        place: &Place,
        params: &PatchParams,
        operations: &[Value],
    ) -> Result<Vec<u8>> {
        let mut request = place.collection().patch(place.key.name(), params, &Patch::Merge(operations));
        if let Ok(request) = &mut request {
            let type_ = HeaderValue::from_static("application/json-patch+json");
            request.headers_mut().insert(header::CONTENT_TYPE, type_);
        }
        self.about(place, "patch", request).await
    }

    pub async fn patch_subresource(
        &self,
        place: &Place,
        subresource: &str,
        params: &PatchParams,
        patch: Patch<&Value>,
    ) -> Result<Vec<u8>> {
        let request = place.collection().patch_subresource(subresource, place.key.name(), params, &patch);
        let effect = if subresource == "status" { Effect::Status } else { Effect::Update };
        let answer =
            self.about(place, &format!("write the {subresource} of"), labelled(request, effect)).await;
        self.mending(place, manager_in(params), answer).await
    }

    /// `None` if the object has gone.
    pub async fn get_scale(&self, place: &Place) -> Result<Option<Value>> {
        let request = place.collection().get_subresource("scale", place.key.name());
        let unscalable =
            || Error::invalid("object to scale", &place.key.to_string(), "its kind has no scale subresource");
        match self.about(place, "read the scale of", request).await {
            // For a kind that has no scale, the server may say just the same.
            Err(error) if error.has_code(404) => {
                self.get(place).await?.map_or(Ok(None), |_| Err(unscalable()))
            }
            answer => place.json(&answer?).map(Some),
        }
    }

    /// What the server and its webhooks would make of a new object that is to replace this one. Nothing is stored.
    pub async fn try_create(&self, place: &Place, field_manager: &str, body: &Value) -> Result<Value> {
        let params = PostParams { dry_run: true, field_manager: Some(field_manager.into()) };
        let request = place.collection().create(&params, body.to_string().into());
        place.json(&self.about(place, "replace", request).await?)
    }

    /// Deletes this object, and no namesake. One that is gone already is no error. `effect` tells why.
    pub async fn delete(
        &self,
        place: &Place,
        record: &Record,
        options: &DeleteOptions,
        effect: Effect,
    ) -> Result<()> {
        let preconditions = Preconditions {
            uid: Some(record.uid().into()),
            resource_version: (!options.may_have_changed).then(|| record.resource_version().into()),
        };
        let params = DeleteParams {
            propagation_policy: Some(options.propagation.clone()),
            grace_period_seconds: options.grace_seconds,
            preconditions: Some(preconditions),
            ..DeleteParams::default()
        };
        let request = labelled(place.collection().delete(record.name(), &params), effect);
        // The answer is the object while finalizers hold it, and a status or the object once it is gone.
        let lingering = match self.about(place, "delete", request).await {
            Ok(body) => place.record(&body).ok().filter(Record::is_deleting),
            Err(error) if error.is_object_gone() => None,
            Err(error) => return Err(error),
        };
        match lingering {
            Some(record) => place.store.wrote(&record),
            None => place.store.deleted(record),
        }
        Ok(())
    }
}

/// A merge patch of `fields` of the metadata, which only this state of the object takes.
pub(crate) fn metadata_patch(object: &Record, fields: Value) -> Value {
    metadata_patch_of(&json!({"uid": object.uid(), "resourceVersion": object.resource_version()}), fields)
}

/// A merge patch of the metadata, on condition that the object still has the UID and version in `metadata`.
pub fn metadata_patch_of(metadata: &Value, mut fields: Value) -> Value {
    for field in IDENTITY {
        fields[field] = metadata[field].clone();
    }
    json!({"metadata": fields})
}

/// For patches that are not applies.
pub(crate) fn as_manager(field_manager: &str) -> PatchParams {
    PatchParams { field_manager: Some(field_manager.into()), ..PatchParams::default() }
}

/// The server refuses unknown fields of an apply in any case. Its validation only parses the body again, for keys that
/// come twice, which ours cannot.
pub(crate) fn forced_apply(field_manager: &str) -> PatchParams {
    PatchParams::apply(field_manager).force().validation_ignore()
}
