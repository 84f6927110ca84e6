//! The server in memory, with the kinds of these tests and a record of the requests.

use std::time::Instant;

use dynwatch_model::{Key, Request, client_from};
use http::Method;

use super::*;
use crate::base::clock;

type Trap = Box<dyn FnMut(&str) -> bool + Send>;

#[derive(Clone, Default)]
pub struct Server {
    model: dynwatch_model::Server,
    /// Each as `METHOD path?query body`.
    requests: Arc<Mutex<Vec<(Instant, String)>>>,
    trap: Arc<Mutex<Option<Trap>>>,
}

impl Server {
    pub fn client(&self) -> kube::Client {
        let server = self.clone();
        client_from("ns", move |request| {
            let line = format!("{} {} {}", request.method, request.uri, request.body);
            let is_trapped = server.trap.lock().as_mut().is_some_and(|trap| trap(&line));
            server.requests.lock().push((clock::now(), line));
            assert!(!is_trapped, "a planted bug");
            std::future::ready(server.model.respond(&request))
        })
    }

    /// Matching requests panic, in the task that has sent them.
    pub fn panic_on(&self, matches: impl FnMut(&str) -> bool + Send + 'static) {
        *self.trap.lock() = Some(Box::new(matches));
    }

    pub fn requests(&self) -> Vec<(Instant, String)> {
        self.requests.lock().clone()
    }

    pub fn count(&self, part: &str) -> usize {
        self.requests.lock().iter().filter(|(_, line)| line.contains(part)).count()
    }

    pub fn install(&self, plural: &str) {
        let names = json!({"plural": plural, "kind": if plural == "widgets" { "Widget" } else { "Gadget" }});
        let spec =
            json!({"group": "example.com", "names": names, "versions": [{"name": "v1", "served": true}]});
        let crd = json!({"metadata": {"name": format!("{plural}.example.com")}, "spec": spec});
        self.model.edit(|model, _| model.install(&crd));
    }

    pub fn uninstall(&self, plural: &str) {
        self.model.edit(|model, _| model.uninstall(&format!("{plural}.example.com")));
        self.model.edit(|model, catalog| while model.collect(catalog, |_| 0) {});
    }

    /// `Null` if there is no such object.
    pub fn get(&self, plural: &str, name: &str) -> Value {
        self.model.edit(|model, _| model.etcd.get(&Key::new(plural, "ns", name)).cloned().unwrap_or_default())
    }

    /// Creates an object, or merges `fields` into it.
    pub fn write(&self, plural: &str, name: &str, fields: &Value) {
        let method = if self.get(plural, name).is_null() { Method::POST } else { Method::PATCH };
        let mut body = fields.clone();
        body["metadata"] = json!({"namespace": "ns", "name": name});
        self.act(plural, name, method, body);
    }

    pub fn delete(&self, plural: &str, name: &str) {
        self.act(plural, name, Method::DELETE, Value::Null);
    }

    fn act(&self, plural: &str, name: &str, method: Method, body: Value) {
        let request = Request::about(&Key::new(plural, "ns", name), method, "user", body);
        self.model.edit(|model, catalog| model.act(catalog, request));
    }
}
