//! An API server in memory, for tests of time and of panics. Tests of behaviour use a real one.
//!
//! It knows Widgets and Gadgets, which are custom resources, and Leases. An apply is a merge, and nothing is paged.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream::BoxStream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::base::{clock, latest::Latest};

const CRDS: &str = "customresourcedefinitions";
/// Each resource's group, plural and kind.
const RESOURCES: [(&str, &str, &str); 4] = [
    ("example.com", "widgets", "Widget"),
    ("example.com", "gadgets", "Gadget"),
    ("coordination.k8s.io", "leases", "Lease"),
    ("apiextensions.k8s.io", CRDS, "CustomResourceDefinition"),
];

type Chunks = BoxStream<'static, String>;
type Trap = Box<dyn FnMut(&str) -> bool + Send>;

#[derive(Default)]
struct Stored {
    /// By plural and name.
    objects: BTreeMap<(String, String), Value>,
    /// Each event with its plural. The resourceVersion of the first is 1.
    events: Vec<(String, String)>,
}

#[derive(Clone, Default)]
pub struct Server {
    stored: Latest<Stored>,
    /// Each request, as `METHOD path?query body`, and when it came.
    requests: Arc<Mutex<Vec<(std::time::Instant, String)>>>,
    trap: Arc<Mutex<Option<Trap>>>,
}

fn merge(base: &mut Value, patch: &Value) {
    match patch.as_object().filter(|_| base.is_object()) {
        Some(fields) => fields.iter().for_each(|(name, value)| merge(&mut base[name], value)),
        None => *base = patch.clone(),
    }
}

/// For `managedFields`, in which every list is one value.
fn field_set(body: &Value) -> Value {
    let fields = body
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| !matches!(name.as_str(), "uid" | "resourceVersion"));
    fields
        .map(|(name, field)| (format!("f:{name}"), field_set(field)))
        .collect::<serde_json::Map<_, _>>()
        .into()
}

fn whole(code: u16, body: &Value) -> (u16, Chunks) {
    (code, futures::stream::iter([body.to_string()]).boxed())
}

fn refusal(code: u16, name: &str) -> (u16, Chunks) {
    let reason = if code == 404 { "NotFound" } else { "Conflict" };
    whole(code, &json!({"kind": "Status", "code": code, "reason": reason, "details": {"name": name}}))
}

impl Server {
    pub fn client(&self) -> Client {
        let server = self.clone();
        let service = tower::service_fn(move |request: Request<kube::client::Body>| {
            let server = server.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
                let line = format!("{} {} {body}", head.method, head.uri);
                server.requests.lock().push((clock::now(), line.clone()));
                let is_trapped = server.trap.lock().as_mut().is_some_and(|trap| trap(&line));
                assert!(!is_trapped, "a planted bug");
                let (code, chunks) = server.answer(&head, &serde_json::from_str(&body).unwrap_or_default());
                let frames = chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(Bytes::from(chunk))));
                Response::builder()
                    .status(code)
                    .header(http::header::ETAG, server.etag())
                    .body(StreamBody::new(frames))
            }
        });
        Client::new(service, "ns")
    }

    /// Matching requests panic, in the task that has sent them.
    pub fn panic_on(&self, matches: impl FnMut(&str) -> bool + Send + 'static) {
        *self.trap.lock() = Some(Box::new(matches));
    }

    pub fn requests(&self) -> Vec<(std::time::Instant, String)> {
        self.requests.lock().clone()
    }

    pub fn count(&self, part: &str) -> usize {
        self.requests.lock().iter().filter(|(_, line)| line.contains(part)).count()
    }

    pub fn install(&self, plural: &str) {
        self.write(
            CRDS,
            &format!("{plural}.example.com"),
            &json!({"metadata": {"namespace": null, "generation": 1}}),
        );
    }

    pub fn uninstall(&self, plural: &str) {
        self.names(plural).iter().for_each(|name| self.delete(plural, name));
        self.delete(CRDS, &format!("{plural}.example.com"));
    }

    pub fn names(&self, plural: &str) -> Vec<String> {
        self.stored.read().objects.keys().filter(|key| key.0 == plural).map(|key| key.1.clone()).collect()
    }

    /// `Null` if there is no such object.
    pub fn get(&self, plural: &str, name: &str) -> Value {
        self.stored.read().objects.get(&(plural.into(), name.into())).cloned().unwrap_or_default()
    }

    /// Creates an object, or merges `patch` into it.
    pub fn write(&self, plural: &str, name: &str, patch: &Value) -> Value {
        let (group, _, kind) = RESOURCES.into_iter().find(|resource| resource.1 == plural).unwrap();
        let before = self.get(plural, name);
        let mut object = before.clone();
        if before.is_null() {
            let metadata = json!({"namespace": "ns", "name": name, "uid": format!("uid-{}", self.stored.read().events.len())});
            object = json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": metadata});
        }
        merge(&mut object, patch);
        if object != before {
            self.publish(plural, if before.is_null() { "ADDED" } else { "MODIFIED" }, object);
        }
        self.get(plural, name)
    }

    pub fn delete(&self, plural: &str, name: &str) {
        let object = self.get(plural, name);
        if !object.is_null() {
            self.publish(plural, "DELETED", object);
        }
    }

    fn publish(&self, plural: &str, type_: &str, mut object: Value) {
        self.stored.edit(|stored| {
            object["metadata"]["resourceVersion"] = (stored.events.len() + 1).to_string().into();
            stored.events.push((plural.into(), format!("{{\"type\":\"{type_}\",\"object\":{object}}}\n")));
            let key = (plural.into(), object["metadata"]["name"].as_str().unwrap().into());
            match type_ {
                "DELETED" => stored.objects.remove(&key),
                _ => stored.objects.insert(key, object),
            };
        });
    }

    fn is_served(&self, group: &str, plural: &str) -> bool {
        group != "example.com" || self.names(CRDS).contains(&format!("{plural}.{group}"))
    }

    fn served(&self, group: &str) -> Vec<(&'static str, &'static str)> {
        let served =
            RESOURCES.into_iter().filter(|resource| resource.0 == group && self.is_served(group, resource.1));
        served.map(|(_, plural, kind)| (plural, kind)).collect()
    }

    fn answer(&self, request: &http::request::Parts, body: &Value) -> (u16, Chunks) {
        let path = request.uri.path().replace("/namespaces/ns", "");
        match path.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["readyz"] => (200, futures::stream::iter(["ok".into()]).boxed()),
            ["version"] | ["api", "v1"] => whole(200, &json!({})),
            ["apis"]
                if request
                    .headers
                    .get(http::header::IF_NONE_MATCH)
                    .is_some_and(|tag| *tag == self.etag()) =>
            {
                whole(304, &Value::Null)
            }
            ["apis"] => whole(
                200,
                &json!({"items": (["example.com", "coordination.k8s.io"].map(|group| self.aggregated(group)))}),
            ),
            ["apis", group, ..] if self.served(group).is_empty() => refusal(404, ""),
            ["apis", _] => whole(200, &json!({"versions": [{"version": "v1"}]})),
            ["apis", group, "v1"] => {
                let describe = |(plural, kind): (&str, &str)| {
                    [plural.into(), format!("{plural}/status")].map(|name: String| {
                        json!({"name": name, "singularName": "", "kind": kind, "namespaced": true, "verbs": ["list", "watch"]})
                    })
                };
                whole(
                    200,
                    &json!({"resources": Vec::from_iter(self.served(group).into_iter().flat_map(describe))}),
                )
            }
            ["apis", group, "v1", plural, ..] if !self.is_served(group, plural) => refusal(404, ""),
            ["apis", _, "v1", plural] if request.method == "GET" => {
                self.read(plural, request.uri.query().unwrap_or_default())
            }
            ["apis", _, "v1", plural] => {
                self.about("POST", plural, body["metadata"]["name"].as_str().unwrap(), body)
            }
            ["apis", _, "v1", plural, name, ..] => self.about(request.method.as_str(), plural, name, body),
            _ => refusal(404, ""),
        }
    }

    fn etag(&self) -> String {
        self.names(CRDS).join(",")
    }

    fn aggregated(&self, group: &str) -> Value {
        let describe = |(plural, kind): (&str, &str)| json!({"resource": plural, "responseKind": {"kind": kind}, "scope": "Namespaced", "verbs": ["list", "watch"]});
        let resources = Vec::from_iter(self.served(group).into_iter().map(describe));
        json!({"metadata": {"name": group}, "versions": [{"version": "v1", "resources": resources}]})
    }

    fn about(&self, method: &str, plural: &str, name: &str, body: &Value) -> (u16, Chunks) {
        let (stored, expected) = (self.get(plural, name), &body["metadata"]["resourceVersion"]);
        match method {
            "GET" | "DELETE" if stored.is_null() => return refusal(404, name),
            "GET" => {}
            "DELETE" => self.delete(plural, name),
            _ if !stored.is_null() && *expected != stored["metadata"]["resourceVersion"] => {
                return refusal(409, name);
            }
            _ => {
                let mut body = body.clone();
                if body["metadata"]["annotations"].is_object() {
                    let (set, manager) =
                        (field_set(&body), &body["metadata"]["annotations"]["dynwatch/applied-by"]);
                    let entry = json!({"manager": manager, "operation": "Apply", "apiVersion": body["apiVersion"], "fieldsV1": set});
                    body["metadata"]["managedFields"] = json!([entry]);
                }
                return whole(200, &self.write(plural, name, &body));
            }
        }
        whole(200, &stored)
    }

    fn read(&self, plural: &str, query: &str) -> (u16, Chunks) {
        let number = |name: &str| {
            form_urlencoded::parse(query.as_bytes())
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.parse::<u64>().unwrap())
        };
        let (Some(from), Some(seconds)) = (number("resourceVersion"), number("timeoutSeconds")) else {
            let items = Vec::from_iter(self.names(plural).iter().map(|name| self.get(plural, name)));
            let version = self.stored.read().events.len().to_string();
            return whole(200, &json!({"metadata": {"resourceVersion": version}, "items": items}));
        };
        let plural = plural.to_owned();
        let events =
            futures::stream::unfold((self.stored.follow(), from as usize), move |(mut stored, sent)| {
                let plural = plural.clone();
                async move {
                    stored.changed().await;
                    let (lines, sent) = {
                        let events = &stored.take().events;
                        let new = events[sent..].iter().filter(|event| event.0 == plural);
                        (String::from_iter(new.map(|event| event.1.as_str())), events.len())
                    };
                    Some((lines, (stored, sent)))
                }
            });
        (200, events.take_until(tokio::time::sleep(Duration::from_secs(seconds))).boxed())
    }
}
