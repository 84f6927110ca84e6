//! Single requests about one object, whose answers go straight into the cache.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use futures::future::OptionFuture;
use kube::{
    api::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions, PropagationPolicy},
    core::{Request, SelectorExt, request},
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{Gate, noting};
use crate::{
    Effect, Error, Key, State,
    cache::Store,
    history::Trail,
    informer::Informer,
    object::{Record, Scanner},
    server::{Fault, Selection, Transport},
    values::{error::Result, hiding::Private, served::Served},
    watch::ErasedHandle,
};

const THROTTLED_RETRIES: usize = 3;

/// Where one object lives.
pub(super) struct Place {
    pub served: Arc<Served>,
    pub key: Key,
    pub store: Arc<Store>,
    pub terminating: bool,
    pub metadata_only: bool,
    informer: Arc<Informer>,
}

impl Place {
    /// # Errors
    /// Unless the object's kind is installed and its namespace can be read.
    pub fn find(handle: &ErasedHandle, key: Key) -> Result<Self> {
        let view = handle.view();
        let lane = handle.lane(&view, key.namespace(), key.name())?;
        let served = lane.served.clone().filter(|_| lane.state().is_readable());
        Ok(Self {
            served: served.ok_or_else(|| view.unavailable(&lane.availability))?,
            key,
            store: lane.store.clone(),
            terminating: lane.state() == State::Terminating,
            metadata_only: handle.informer().identity.selection.metadata_only,
            informer: handle.informer().clone(),
        })
    }

    /// Like [`Self::find`], for an object that a user has passed in.
    pub fn of(handle: &ErasedHandle, object: &Record) -> Result<Self> {
        let place = Self::find(handle, object.key())?;
        if (object.group(), object.kind()) != (&place.served.group, &place.served.kind) {
            return Err(Error::invalid(
                "entry",
                &format!("{object:?}"),
                format!("the watch is of {}", handle.kind()),
            ));
        }
        Ok(place)
    }

    pub fn selection(&self) -> &Selection {
        &self.informer.identity.selection
    }

    pub fn cached(&self) -> Option<Record> {
        self.store.get(self.key.namespace(), self.key.name())
    }

    pub fn record(&self, body: &[u8]) -> Result<Record> {
        let record = self.selection().scanner(&self.served).object(body);
        record.map_err(|why| Fault::Malformed(why).during(self.doing("read")))
    }

    /// With its body, even for a watch of metadata. It is not for the cache.
    pub fn whole_record(&self, body: &[u8]) -> Result<Record> {
        Scanner::new(&self.served, false)
            .object(body)
            .map_err(|why| Fault::Malformed(why).during(self.doing("read")))
    }

    /// The whole object in an answer, with `managedFields`.
    pub fn json(&self, body: &[u8]) -> Result<Value> {
        Transport::json(body).map_err(|fault| fault.during(self.doing("read")))
    }

    /// Names a request for an error.
    pub fn doing(&self, verb: &str) -> String {
        format!("{verb} {} {}", self.served.kind, self.key)
    }

    /// Takes in the answer to a write.
    pub fn wrote(&self, body: &[u8]) -> Result<Record> {
        self.record(body).inspect(|record| self.show(record, body))
    }

    fn show(&self, record: &Record, body: &[u8]) {
        let Selection { labels, fields, .. } = self.selection();
        let is_selected = (labels.selects_all() || labels.matches(&record.labels()))
            && (fields.is_empty() || !self.json(body).is_ok_and(|json| fields.matches(&json) == Some(false)));
        if is_selected { self.store.wrote(record) } else { self.store.wrote_unselected(record) }
    }

    fn request(&self) -> Request {
        Request::new(self.served.path(self.key.namespace()))
    }
}

/// Sends requests for as long as it is allowed to.
#[derive(Clone, Copy)]
pub(crate) struct Requests<'a> {
    pub transport: &'a Transport,
    pub gate: &'a Gate,
    pub ended: &'a AtomicBool,
    /// On the requests that are under way at once.
    pub limit: Option<&'a Semaphore>,
    pub trail: &'a Trail,
}

impl Requests<'_> {
    pub fn check(&self) -> Result<()> {
        if self.ended.load(Ordering::Acquire) {
            return Err(Error::PassEnded);
        }
        self.gate.is_open().then_some(()).ok_or(Error::NotLeader)
    }

    async fn send(
        &self,
        place: &Place,
        verb: &str,
        request: Result<http::Request<Vec<u8>>, request::Error>,
    ) -> Result<Vec<u8>> {
        let request = request.map_err(|why| Error::invalid("object name", place.key.name(), why))?;
        let noted = self.trail.is_kept().then(|| Some((intent(&request)?, place.cached()))).flatten();
        let is_write = request.method() != http::Method::GET;
        let mut answer = self.send_request(request, || place.doing(verb)).await;
        if let Err(Error::Api(refusal)) = &mut answer
            && let Some(stored) = place.cached().filter(|_| is_write)
        {
            let path = place.served.path(place.key.namespace());
            refusal.hide(&Private::of_write(&path, &stored.parse().unwrap_or_default()));
        }
        if let Some((intent, before)) = noted {
            self.trail.note(|| noting::describe(place, intent, before.as_ref(), &answer));
        }
        Ok(answer?.into_body())
    }

    /// `doing` names the request for an error.
    pub(super) async fn send_request(
        &self,
        mut request: http::Request<Vec<u8>>,
        doing: impl Fn() -> String,
    ) -> Result<http::Response<Vec<u8>>> {
        escape_for_yaml(request.body_mut());
        let (_place, mut retries) =
            (OptionFuture::from(self.limit.map(Semaphore::acquire)).await, 0..THROTTLED_RETRIES);
        loop {
            self.check()?;
            let is_write = request.method() != http::Method::GET;
            if is_write {
                self.transport.wait_for_write_rate().await;
                self.check()?;
            }
            let answer = tokio::select! {
                biased;
                // It may be waiting for a connection, and must not go out once it has one.
                () = self.gate.closed(), if is_write => return Err(Error::NotLeader),
                answer = self.transport.fetch(request.clone()) => answer,
            };
            match answer {
                Err(fault) if !fault.retry_after().is_zero() && retries.next().is_some() => {
                    tokio::time::sleep(fault.retry_after()).await;
                }
                Ok(answer) => return Ok(answer),
                Err(fault) => {
                    let mut error = fault.during(doing());
                    if let (Error::Api(refusal), Ok(body)) =
                        (&mut error, serde_json::from_slice(request.body()))
                    {
                        refusal.hide(&Private::of_write(request.uri().path(), &body));
                    }
                    return Err(error);
                }
            }
        }
    }

    /// The whole object, with `managedFields`.
    pub(super) async fn get(&self, place: &Place) -> Result<Option<Vec<u8>>> {
        match self.send(place, "get", place.request().get(place.key.name(), &GetParams::default())).await {
            Err(error) if error.is_object_gone() => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// As the cache would hold it. Another state of a cached object goes into the cache, or the next pass could be given
    /// one that lacks what this read has found stored.
    pub(super) async fn get_record(&self, place: &Place) -> Result<Option<Record>> {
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
            place.store.contradicted(&before, &record);
        }
        Ok(Some(record))
    }

    /// With `managedFields`.
    pub(super) async fn get_json(&self, place: &Place) -> Result<Option<Value>> {
        self.get(place).await?.map(|body| place.json(&body)).transpose()
    }

    pub(super) async fn patch(
        &self,
        place: &Place,
        params: &PatchParams,
        patch: Patch<&Value>,
    ) -> Result<Vec<u8>> {
        let verb = if matches!(patch, Patch::Apply(_)) { "apply" } else { "patch" };
        self.send(place, verb, place.request().patch(place.key.name(), params, &patch)).await
    }

    /// `operations` is a JSON Patch.
    pub(super) async fn json_patch(
        &self,
        place: &Place,
        params: &PatchParams,
        operations: &[Value],
    ) -> Result<Vec<u8>> {
        let mut request = place.request().patch(place.key.name(), params, &Patch::Merge(operations));
        if let Ok(request) = &mut request {
            request.headers_mut().insert(
                http::header::CONTENT_TYPE,
                http::HeaderValue::from_static("application/json-patch+json"),
            );
        }
        self.send(place, "patch", request).await
    }

    pub(super) async fn patch_subresource(
        &self,
        place: &Place,
        subresource: &str,
        params: &PatchParams,
        patch: Patch<&Value>,
    ) -> Result<Vec<u8>> {
        let request = place.request().patch_subresource(subresource, place.key.name(), params, &patch);
        let request =
            meant_as(if subresource == "status" { Effect::Status } else { Effect::Update }, request);
        self.send(place, &format!("write the {subresource} of"), request).await
    }

    /// `None` if the object has gone.
    pub(super) async fn get_scale(&self, place: &Place) -> Result<Option<Value>> {
        let request = place.request().get_subresource("scale", place.key.name());
        match self.send(place, "read the scale of", request).await {
            // For a kind that has no scale, the server may say just the same.
            Err(error) if error.has_code(404) => match self.get(place).await? {
                Some(_) => Err(Error::invalid(
                    "object to scale",
                    &place.key.to_string(),
                    "its kind has no scale subresource",
                )),
                None => Ok(None),
            },
            answer => place.json(&answer?).map(Some),
        }
    }

    /// Whether the server would create this object if its name were free. It tries the name last.
    pub(super) async fn check_new(&self, place: &Place, field_manager: &str, body: &Value) -> Result<()> {
        let params = PostParams { dry_run: true, field_manager: Some(field_manager.into()) };
        match self.send(place, "replace", place.request().create(&params, body.to_string().into())).await {
            Err(Error::Api(refusal)) if refusal.status().is_already_exists() => Ok(()),
            answer => answer.map(drop),
        }
    }

    /// What the server and its webhooks would make of this body, under another name.
    pub(super) async fn try_create(
        &self,
        place: &Place,
        field_manager: &str,
        mut body: Value,
    ) -> Result<Value> {
        body["metadata"]["generateName"] = std::mem::take(&mut body["metadata"]["name"]);
        let params = PostParams { dry_run: true, field_manager: Some(field_manager.into()) };
        place.json(
            &self.send(place, "replace", place.request().create(&params, body.to_string().into())).await?,
        )
    }

    /// Deletes exactly this state of the object. One that is gone already is no error. `effect` tells why.
    pub(super) async fn delete(
        &self,
        place: &Place,
        record: &Record,
        propagation: PropagationPolicy,
        effect: Effect,
    ) -> Result<()> {
        let preconditions = Preconditions {
            uid: Some(record.uid().into()),
            resource_version: Some(record.resource_version().into()),
        };
        let params = DeleteParams { propagation_policy: Some(propagation), ..DeleteParams::default() }
            .preconditions(preconditions);
        let request = meant_as(effect, place.request().delete(record.name(), &params));
        // The answer is the object while finalizers hold it, and a status or the object once it is gone.
        let lingering = match self.send(place, "delete", request).await {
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

/// Tells the history and a plan what a request is for.
fn meant_as<E>(
    effect: Effect,
    request: Result<http::Request<Vec<u8>>, E>,
) -> Result<http::Request<Vec<u8>>, E> {
    let mut request = request?;
    request.extensions_mut().insert(effect);
    Ok(request)
}

/// `None` for a read or a dry run.
fn intent(request: &http::Request<Vec<u8>>) -> Option<Effect> {
    let is_dry = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "dryRun=All"));
    (request.method() != http::Method::GET && !is_dry)
        .then(|| request.extensions().get().copied().unwrap_or(Effect::Update))
}

/// Together they name one state of one object. The resourceVersion alone would not do: a restore of etcd can give it to
/// a namesake.
pub(super) const IDENTITY: [&str; 2] = ["uid", "resourceVersion"];

/// A merge patch of `fields` of the metadata, which only this state of the object takes.
pub(super) fn metadata_patch(object: &Record, fields: Value) -> Value {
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
pub(super) fn as_manager(field_manager: &str) -> PatchParams {
    PatchParams { field_manager: Some(field_manager.into()), ..PatchParams::default() }
}

/// The server reads an apply as YAML, which refuses some characters that JSON allows, and takes others for line breaks.
fn escape_for_yaml(json: &mut Vec<u8>) {
    let is_unsafe = |c: char| {
        matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
    };
    if let Some(text) = str::from_utf8(json).ok().filter(|text| text.contains(is_unsafe)) {
        let escape = |c: char| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
        *json = String::from_iter(text.chars().map(escape)).into();
    }
}
