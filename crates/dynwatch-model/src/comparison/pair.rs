//! Sends a request to both sides, and compares the answers.

use std::sync::atomic::{AtomicU32, Ordering};

use http_body_util::BodyExt;
use tokio::sync::OnceCell;

use super::*;

/// The model answers as this minor version of Kubernetes does.
const MODELLED_VERSION: u32 = 34;

/// Gives one side's UIDs and resourceVersions names that are the same on both: `#0`, `#1` and so on, as they turn up.
#[derive(Default)]
struct Aliases(Vec<String>);

impl Aliases {
    fn hide(&mut self, value: &mut Value) {
        // An apply that changes no value has no time, and one that empties a map can leave a null.
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|name, field| name != "time" && !field.is_null());
        }
        for (name, field) in value.as_object_mut().into_iter().flatten() {
            match (name.as_str(), &mut *field) {
                ("uid" | "resourceVersion", Value::String(text)) if !text.starts_with("owner") => {
                    if !self.0.contains(text) {
                        self.0.push(text.clone());
                    }
                    *text = format!("#{}", self.0.iter().position(|known| known == text).unwrap());
                }
                ("creationTimestamp" | "deletionTimestamp", _) => *field = "2000-01-01T00:00:00Z".into(),
                (_, Value::Array(items)) => {
                    items.iter_mut().for_each(|item| self.hide(item));
                    if matches!(name.as_str(), "managedFields" | "finalizers" | "ownerReferences") {
                        items.sort_by_key(Value::to_string);
                    }
                }
                _ => self.hide(field),
            }
        }
    }

    fn reveal(&self, text: &str) -> String {
        (self.0.iter().enumerate()).fold(text.into(), |text, (alias, real)| {
            text.replace(&format!("\"#{alias}\""), &format!("\"{real}\""))
        })
    }
}

#[derive(Clone, Debug)]
pub struct Ask {
    pub method: Method,
    pub uri: String,
    /// The type of the body, or for a GET that of the answer.
    pub media_type: &'static str,
    pub body: Value,
}

impl Ask {
    pub fn new(method: Method, uri: String, body: Value) -> Self {
        Self { method, uri, media_type: "application/json", body }
    }

    pub fn get(uri: String) -> Self {
        Self::new(Method::GET, uri, Value::Null)
    }

    pub fn patch(media_type: &'static str, uri: String, body: Value) -> Self {
        Self { media_type, ..Self::new(Method::PATCH, uri, body) }
    }
}

#[derive(Clone, Copy)]
pub enum Side {
    Real,
    Model,
}

pub struct Pair {
    pub cluster: &'static Cluster,
    pub namespace: String,
    pub group: String,
    pub client: kube::Client,
    pub model: Model,
    pub is_server_older: bool,
    aliases: [Aliases; 2],
    /// Every state of each object that an answer has shown, so that requests can be based on outdated ones.
    pub seen: BTreeMap<String, Vec<Value>>,
    /// How often each method has got each status code.
    pub outcomes: BTreeMap<(String, u16), usize>,
}

impl Pair {
    pub async fn new() -> Result<Self> {
        static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
        static PAIRS: AtomicU32 = AtomicU32::new(0);
        let cluster = CLUSTER.get_or_try_init(Cluster::start).await?;
        let namespace = format!("pair{}", PAIRS.fetch_add(1, Ordering::Relaxed));
        cluster.create_namespace(&namespace).await?;
        let (group, (model, aliases, seen, outcomes)) = (format!("{namespace}.test"), Default::default());
        let client = cluster.client()?;
        let version = client.apiserver_version().await?;
        let is_server_older = version.minor.trim_end_matches('+').parse::<u32>()? < MODELLED_VERSION;
        Ok(Self { cluster, namespace, group, client, model, is_server_older, aliases, seen, outcomes })
    }

    pub fn crd(&self) -> Crd {
        Crd::new(&self.group, "Widget", "widgets")
    }

    pub async fn install(&mut self, crd: &Crd) -> Result<()> {
        self.model.install(&serde_json::to_value(crd)?);
        Ok(self.cluster.install(crd).await?)
    }

    pub async fn send(&mut self, side: Side, ask: &Ask) -> Result<(u16, Value)> {
        let header = if ask.method == Method::GET { "accept" } else { "content-type" };
        let body = if ask.body.is_null() { String::new() } else { ask.body.to_string() };
        let request =
            http::Request::builder().method(&ask.method).uri(&ask.uri).header(header, ask.media_type);
        let request = request.body(self.aliases[side as usize].reveal(&body).into_bytes())?;
        if let Side::Model = side {
            let answer = self.model.answer(&Request::parse(&request));
            return Ok((answer.code, answer.body));
        }
        let (head, body) = self.client.send(request.map(Into::into)).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        let values: Result<Vec<Value>, _> = serde_json::Deserializer::from_slice(&body).into_iter().collect();
        let body = match values {
            Ok(events) if ask.uri.contains("watch=true") => events.into(),
            Ok(mut values) if values.len() == 1 => values.remove(0),
            _ => String::from_utf8_lossy(&body).into(),
        };
        Ok((head.status.as_u16(), body))
    }

    fn comparable(&mut self, side: Side, (code, mut body): (u16, Value)) -> Value {
        if body["kind"] == "Status" {
            body = json!([body["status"], body["reason"], body["details"]["name"]]);
        } else if body["kind"] == "Lease" {
            body["metadata"].as_object_mut().unwrap().remove("managedFields");
        }
        let mut answer = json!({"code": code, "body": body});
        self.aliases[side as usize].hide(&mut answer);
        answer
    }

    fn agree(&mut self, what: &str, real: (u16, Value), model: (u16, Value)) -> Result<Value> {
        let (real, model) = (self.comparable(Side::Real, real), self.comparable(Side::Model, model));
        anyhow::ensure!(real == model, "{what}\n  real: {real}\n model: {model}");
        Ok(real)
    }

    pub async fn both(&mut self, ask: Ask) -> Result<u16> {
        let (real, model) = (self.send(Side::Real, &ask).await?, self.send(Side::Model, &ask).await?);
        let code = real.0;
        // 1.25 and 1.30 check the UID of an update before they find that the object has gone.
        if self.is_server_older && ask.method == Method::PUT && (code, model.0) == (409, 404) {
            return Ok(code);
        }
        let name =
            ask.body["metadata"]["name"].as_str().or(ask.uri.split(['/', '?']).nth(7)).unwrap_or_default();
        let before = self.seen.get(name).and_then(|states| states.last()).cloned().unwrap_or_default();
        let what = format!("{} {} {} {}\nbefore: {before}", ask.method, ask.uri, ask.media_type, ask.body);
        let object = self.agree(&what, real, model)?["body"].take();
        let is_dry = match ask.method {
            http::Method::DELETE => ask.body["dryRun"].is_array(),
            _ => ask.uri.contains("dryRun"),
        };
        if object["metadata"]["resourceVersion"].is_string() && !is_dry {
            self.seen.entry(name.into()).or_default().push(object);
        }
        *self.outcomes.entry((ask.method.to_string(), code)).or_default() += 1;
        Ok(code)
    }

    /// Reads every page, and gives the list's resourceVersion on each side.
    pub async fn list(&mut self, ask: Ask) -> Result<Vec<String>> {
        let (mut lists, mut versions) = (Vec::new(), Vec::new());
        for side in [Side::Real, Side::Model] {
            let (mut items, mut token) = (Vec::new(), String::new());
            loop {
                let (code, page) = self
                    .send(side, &Ask { uri: format!("{}&continue={token}", ask.uri), ..ask.clone() })
                    .await?;
                anyhow::ensure!(code == 200, "{page}");
                items.extend(page["items"].as_array().into_iter().flatten().cloned());
                token = page["metadata"]["continue"].as_str().unwrap_or_default().into();
                if token.is_empty() {
                    versions.push(page["metadata"]["resourceVersion"].as_str().unwrap().into());
                    break;
                }
            }
            lists.push((200, items.into()));
        }
        self.agree(&ask.uri, lists.remove(0), lists.remove(0))?;
        Ok(versions)
    }

    /// Compares the events since a list, and gives their number.
    pub async fn watch(&mut self, uri: &str, versions: &[String]) -> Result<usize> {
        let ask = |version| Ask::get(format!("{uri}&watch=true&timeoutSeconds=2&resourceVersion={version}"));
        let (real, model) = (
            self.send(Side::Real, &ask(&versions[0])).await?,
            self.send(Side::Model, &ask(&versions[1])).await?,
        );
        let [real, model] = [real, model].map(|(_, events)| events.as_array().unwrap().clone());
        for (real, model) in real.iter().zip(&model) {
            self.agree(uri, (200, real.clone()), (200, model.clone()))?;
        }
        assert_eq!(real.len(), model.len());
        Ok(real.len())
    }

    pub fn widgets(&self, version: &str) -> String {
        format!("/apis/{}/{version}/namespaces/{}/widgets", self.group, self.namespace)
    }
}
