//! Stands between a planning manager and the server, so that no write gets through.

use std::{collections::BTreeMap, sync::Arc};

use http::{Method, Request, Response, StatusCode, header};
use kube::{Client, Error, client::Body, core::Status};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    shadow::{Shadow, scale_of},
    target::{Sort, Target},
    unstored::as_sent,
    write::{Write, cannot_plan},
};
use crate::{
    Key, PlannedChange,
    values::{error::Result, hiding::Private},
};

/// The object can change between the read and the dry run, and the plan would then show someone else's change.
const TRIES: usize = 5;
/// A Secret's shorter values, such as `true` or a port, are in many a field by chance.
const SHORTEST_SECRET: usize = 6;

/// Locked over each write, so that those to one object go one at a time.
type ShadowSlot = Arc<tokio::sync::Mutex<Option<Shadow>>>;
/// A refusal is an [`Error::Api`].
type Answer = Result<(StatusCode, Value), Error>;

pub(crate) struct Rehearsal {
    server: Mutex<Client>,
    /// By the path of the object.
    shadows: Mutex<BTreeMap<String, ShadowSlot>>,
    /// The values of each Secret that has been read or written, which a pass may have copied into another kind.
    secrets: Arc<Mutex<Private>>,
    /// By the name of the cluster.
    others: Mutex<BTreeMap<Key, Arc<Self>>>,
}

pub(super) fn refusal(code: u16, reason: &str, target: &Target) -> Error {
    let message = format!("{} {:?}: {reason}, after the writes that are planned", target.plural, target.name);
    let status = json!({"status": "Failure", "code": code, "reason": reason, "message": message, "details": {"name": target.name}});
    serde_json::from_value(status).map_or_else(Error::SerdeError, Error::Api)
}

fn has_code(error: &Error, code: u16) -> bool {
    matches!(error, Error::Api(status) if status.code == code)
}

pub(super) fn success() -> (StatusCode, Value) {
    (StatusCode::OK, json!({"apiVersion": "v1", "kind": "Status", "status": "Success"}))
}

impl Rehearsal {
    pub fn new(server: Client) -> Arc<Self> {
        Arc::new(Self {
            server: server.into(),
            shadows: Mutex::default(),
            secrets: Arc::default(),
            others: Mutex::default(),
        })
    }

    /// For another cluster. A Secret's values stay hidden wherever they are copied to.
    pub fn for_cluster(&self, name: &Key, server: Client) -> Arc<Self> {
        let secrets = self.secrets.clone();
        let new = || {
            Arc::new(Self {
                server: server.clone().into(),
                shadows: Mutex::default(),
                secrets,
                others: Mutex::default(),
            })
        };
        let other = self.others.lock().entry(name.clone()).or_insert_with(new).clone();
        // It may bring new credentials.
        *other.server.lock() = server;
        other
    }

    fn server(&self) -> Client {
        self.server.lock().clone()
    }

    /// A client that changes nothing.
    pub fn client(self: &Arc<Self>) -> Client {
        let rehearsal = self.clone();
        let service = tower::service_fn(move |request| rehearsal.clone().exchange(request));
        Client::new(service, self.server().default_namespace())
    }

    pub async fn changes(&self) -> Vec<PlannedChange> {
        let mut changes = self.own_changes().await;
        let others = self.others.lock().clone();
        for (name, other) in others {
            let in_cluster = |change| PlannedChange { cluster: Some(name.clone()), ..change };
            changes.extend(other.own_changes().await.into_iter().map(in_cluster));
        }
        changes
    }

    async fn own_changes(&self) -> Vec<PlannedChange> {
        let slots = self.shadows.lock().clone();
        let mut changes = Vec::new();
        for slot in slots.into_values() {
            changes.extend(slot.lock().await.iter().flat_map(Shadow::changes));
        }
        let secrets = self.secrets.lock();
        let fields = changes.iter_mut().flat_map(|change| &mut change.fields);
        let values = fields.flat_map(|field| field.before.iter_mut().chain(&mut field.after));
        values.for_each(|value| hide(value, &secrets));
        changes
    }

    /// `answer` is one Secret, or a list of them.
    fn note_secrets(&self, answer: &Value) {
        let mut known = self.secrets.lock();
        let listed = answer["items"].as_array().into_iter().flatten();
        listed.chain([answer]).for_each(|secret| known.add_secret(secret, SHORTEST_SECRET));
    }

    async fn read(&self, request: Request<Body>, is_secret: bool) -> Result<Response<Body>, Error> {
        let mut parameters = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        if !is_secret || parameters.any(|(name, _)| name == "watch") {
            return self.server().send(request).await;
        }
        let (head, body) = self.server().send(request).await?.into_parts();
        let body = body.collect_bytes().await?;
        self.note_secrets(&serde_json::from_slice(&body).unwrap_or_default());
        Ok(Response::from_parts(head, body.into()))
    }

    fn slot(&self, target: &Target) -> ShadowSlot {
        self.shadows.lock().entry(target.object_path()).or_default().clone()
    }

    /// `None` unless a write to the object is planned.
    pub(super) async fn planned(&self, path: &str) -> Option<Option<Value>> {
        let slot = self.shadows.lock().get(path)?.clone();
        slot.lock().await.as_ref().map(|shadow| shadow.planned.clone())
    }

    async fn exchange(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Error> {
        let target = Target::parse(request.uri().path());
        let is_secret = target.as_ref().is_some_and(Target::is_secret);
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD)
            && !request.headers().contains_key(header::UPGRADE);
        let answer = match target {
            Some(target) if is_read && matches!(target.sort(), Sort::Object | Sort::Scale) => {
                match self.planned(&target.object_path()).await {
                    Some(planned) => planned
                        .map(|object| {
                            (
                                StatusCode::OK,
                                if target.sort() == Sort::Scale { scale_of(&object) } else { object },
                            )
                        })
                        .ok_or_else(|| refusal(404, "NotFound", &target)),
                    None => return self.read(request, is_secret).await,
                }
            }
            _ if is_read => return self.read(request, is_secret).await,
            Some(target)
                if target.sort() != Sort::Unknown && !request.headers().contains_key(header::UPGRADE) =>
            {
                let (head, body) = request.into_parts();
                match Write::new(head, target, &body.collect_bytes().await?) {
                    Ok(write) => self.write(write).await,
                    Err(status) => Err(Error::Api(status)),
                }
            }
            _ => Err(Error::Api(cannot_plan("the server has no dry run for it"))),
        };
        let (code, body) = match answer {
            Err(Error::Api(status)) => (status.code, json!(status)),
            answer => answer.map(|(code, body)| (code.as_u16(), body))?,
        };
        if is_secret {
            self.note_secrets(&body);
        }
        let response = Response::builder().status(code).header(header::CONTENT_TYPE, "application/json");
        response.body(body.to_string().into_bytes().into()).map_err(Error::HttpError)
    }

    pub(super) async fn ask(&self, request: http::Result<Request<Vec<u8>>>) -> Answer {
        let (head, body) =
            self.server().send(request.map_err(Error::HttpError)?.map(Body::from)).await?.into_parts();
        let body = body.collect_bytes().await?;
        if head.status.is_success() {
            return Ok((head.status, serde_json::from_slice(&body).map_err(Error::SerdeError)?));
        }
        let status =
            serde_json::from_slice(&body).unwrap_or_else(|_| Status::failure(head.status.as_str(), ""));
        Err(Error::Api(status.with_code(head.status.as_u16()).boxed()))
    }

    /// One that the operator may write and not read is taken to be empty.
    async fn stored(&self, target: &Target) -> Result<Option<Value>, Error> {
        match self.ask(Request::get(target.object_path()).body(Vec::new())).await {
            Err(error) if has_code(&error, 404) => Ok(None),
            Err(error) if has_code(&error, 403) => Ok(Some(json!({}))),
            answer => Ok(Some(answer?.1)),
        }
    }

    async fn write(&self, mut write: Write) -> Answer {
        if write.target.sort() == Sort::Passing {
            return self.ask(write.dry_run(write.body.clone())).await;
        }
        if write.target.name.is_empty() {
            match write.body["metadata"]["name"]
                .as_str()
                .filter(|name| write.can_create() && !name.is_empty())
            {
                Some(name) => write.target = write.target.named(name),
                None => return self.write_to_collection(&write).await,
            }
        }
        let slot = self.slot(&write.target);
        let mut slot = slot.lock().await;
        let earlier = slot.as_ref().and_then(|shadow| shadow.planned.clone());
        let (shadow, code, mut answer) = match slot.clone() {
            Some(shadow) if !shadow.is_on_server() => self.write_to_planned(&write, shadow).await?,
            earlier => self.write_to_stored(&write, earlier).await?,
        };
        if write.is_trial() {
            // As from the server, the answer to a dry run has the resourceVersion from before it.
            let before =
                earlier.as_ref().or(shadow.stored()).map(|object| &object["metadata"]["resourceVersion"]);
            if let Some(version) = answer.pointer_mut("/metadata/resourceVersion") {
                *version = before.cloned().unwrap_or_default();
            }
        } else if shadow.is_written() {
            *slot = Some(shadow);
        }
        Ok((code, answer))
    }

    /// A create with a generated name, or a delete by selectors. Only the answer tells which objects it is about.
    async fn write_to_collection(&self, write: &Write) -> Answer {
        let (code, answer) = self.ask(write.dry_run(write.body.clone())).await?;
        let objects = answer["items"].as_array().map_or(std::slice::from_ref(&answer), Vec::as_slice);
        for object in objects.iter().filter(|_| !write.is_trial()) {
            let Some(name) = object["metadata"]["name"].as_str() else { continue };
            let target = write.target.named(name);
            let removal = write.removal();
            let stored = if removal.is_some() { self.stored(&target).await? } else { None };
            let slot = self.slot(&target);
            let mut slot = slot.lock().await;
            let shadow = slot.get_or_insert_with(|| Shadow::new(target, stored));
            match removal {
                Some(how) => shadow.remove(how),
                None => shadow.set(object.clone()),
            }
        }
        Ok((code, answer))
    }

    /// The object is the server's, or neither the server nor the plan has one.
    async fn write_to_stored(
        &self,
        write: &Write,
        earlier: Option<Shadow>,
    ) -> Result<(Shadow, StatusCode, Value), Error> {
        let target = &write.target;
        let planned = earlier.as_ref().and_then(|shadow| shadow.planned.as_ref());
        planned.map_or(Ok(()), |planned| check_preconditions(write, planned))?;
        let version = |object: &Value| object["metadata"]["resourceVersion"].clone();
        for _ in 0..TRIES {
            let stored = self.stored(target).await?;
            let body = match planned.zip(stored.as_ref()) {
                Some((planned, stored)) => write.body_for_version(&version(planned), &version(stored)),
                None => write.body.clone(),
            };
            let (code, answer) = match self.ask(write.dry_run(body)).await {
                Err(Error::Api(status)) if planned.is_some() && status.is_conflict() => continue,
                Err(error) if write.can_create() && self.is_for_planned_namespace(&error, target).await => {
                    (StatusCode::CREATED, as_sent(write))
                }
                answer => answer?,
            };
            let stored = stored.filter(|_| code != StatusCode::CREATED || !write.can_create());
            let mut shadow = earlier.clone().unwrap_or_else(|| Shadow::new(target.clone(), stored.clone()));
            match (stored, write.removal()) {
                (None, _) if code != StatusCode::CREATED => continue,
                (None, _) => shadow.take(&json!({}), &answer, write),
                (Some(stored), Some(_)) if stored["metadata"]["deletionTimestamp"].is_string() => {}
                // Whatever finalizers it has: the plan tells where things would end.
                (Some(_), Some(how)) => {
                    shadow.remove(how);
                    return Ok((shadow, code, success().1));
                }
                (Some(stored), None)
                    if version(&stored).is_string() && version(&stored) != version(&answer) =>
                {
                    continue;
                }
                (Some(_), None) if target.sort() == Sort::Scale => {
                    let scale = shadow.scale(&answer);
                    return Ok((shadow, code, scale));
                }
                (Some(stored), None) => shadow.take(&stored, &answer, write),
            }
            let answer = shadow.planned.clone().unwrap_or(answer);
            return Ok((shadow, code, answer));
        }
        Err(refusal(409, "Conflict", target))
    }
}

pub(super) fn check_preconditions(write: &Write, planned: &Value) -> Result<(), Error> {
    let holds =
        |field| write.precondition(field).is_none_or(|expected| *expected == planned["metadata"][field]);
    (holds("uid") && holds("resourceVersion"))
        .then_some(())
        .ok_or_else(|| refusal(409, "Conflict", &write.target))
}

fn hide(value: &mut Value, secrets: &Private) {
    match value {
        Value::String(text) => *text = secrets.hide_in(text),
        Value::Array(items) => items.iter_mut().for_each(|item| hide(item, secrets)),
        Value::Object(fields) => fields.values_mut().for_each(|field| hide(field, secrets)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn another_clusters_new_client_is_used_by_those_that_were_handed_out_before() {
        let answering = |text: &'static str| {
            dynwatch_model::client_in_process("", move |_| async move {
                dynwatch_model::plain_response(Some(dynwatch_model::Answer { code: 200, body: text.into() }))
            })
        };
        let rehearsal = Rehearsal::new(answering("home"));
        let name = Key::new("", "edge");
        let client = rehearsal.for_cluster(&name, answering("old")).client();
        rehearsal.for_cluster(&name, answering("new"));
        let request = Request::get("/version").body(Vec::new()).unwrap();
        assert_eq!(client.request_text(request).await.unwrap(), "new");
    }
}
