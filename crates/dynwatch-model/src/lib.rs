//! A Kubernetes API server in memory. Use it through `dynwatch_testkit::Cluster::in_memory`: this crate's own interface
//! may change in any release.
//!
//! The [`Model`] gives a server's answers, as plain functions with no I/O, no clock and no faults. A [`Server`] puts it behind
//! a kube client. That much serves dynwatch's simulator, with kinds that stand in for real ones. A [`ControlPlane`] adds what
//! users' tests need: the built-in kinds, namespaces and roles. Tests compare each with a real server.

mod built_in;
mod catalog;
mod collector;
#[cfg(test)]
mod comparison;
mod control_plane;
mod deletes;
mod discovery;
mod etcd;
mod fields;
mod kind;
mod reads;
mod request;
mod scale;
mod schema;
mod selectors;
mod server;
mod stand_in;
mod writes;

use catalog::NAMESPACES;
pub use catalog::{CRDS, Catalog, LEASES};
pub use control_plane::{Account, ControlPlane, now};
pub use etcd::{Etcd, Event, Key};
pub use kind::Kind;
pub use reads::Cursor;
pub use request::{Answer, Request};
use serde_json::{Value, json};
pub use server::{Body, Server, client_from, client_in_process, plain_response};
pub use stand_in::{QUOTED, TOO_LARGE, blank_fields, drop_blank_fields};

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

pub fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// A cluster's data, and the rules for reading and changing it.
#[derive(Default)]
pub struct Model {
    pub etcd: Etcd,
    /// In whole seconds since 1970, for the timestamps that the server sets.
    pub time: i64,
    /// A server may answer with fewer items than a list asks for.
    pub longest_page: Option<usize>,
    /// Then garbage is not collected, and namespaces are not emptied.
    lacks_controller_manager: bool,
    /// Not in etcd, so that a restore does not make UIDs repeat.
    uids: u64,
    /// Begins each UID, which tells clusters apart.
    pub cluster: u32,
}

impl Model {
    /// Answers as a server that is up to date. A watch gives the list of its events so far.
    #[cfg(test)]
    pub fn answer(&mut self, request: &Request) -> Answer {
        let catalog = Catalog::read(&self.etcd, None);
        if !request.is_watch() {
            return self.answer_with(&catalog, request);
        }
        match Cursor::open(&catalog, request) {
            Ok(mut cursor) => Answer::ok(cursor.advance(&self.etcd).into()),
            Err(refusal) => refusal,
        }
    }

    /// Answers anything but a watch, as a server that holds `catalog` in memory.
    pub fn answer_with(&mut self, catalog: &Catalog, request: &Request) -> Answer {
        if request.plural.is_empty() {
            return catalog.discover(request);
        }
        let answer = catalog.find(request).and_then(|kind| match (request.method.as_str(), &*request.name) {
            _ if request.subresource == "scale" => self.scale(kind, request),
            ("GET", "") => self.list(kind, request),
            ("GET", _) => self.get(kind, request),
            ("DELETE", "") => self.delete_many(kind, request),
            ("DELETE", _) => self.delete(kind, request),
            _ => self.write(kind, request),
        });
        answer.unwrap_or_else(|refusal| refusal)
    }

    /// Creates or changes a CRD, which is established at once. One with the group `""` stands in for a kind of the core group.
    pub fn install(&mut self, manifest: &Value) {
        let key = Key::new(CRDS, "", text(&manifest["metadata"]["name"]));
        let mut crd = self.etcd.get(&key).cloned().unwrap_or_else(|| {
            let status = json!({"conditions": [{"type": "Established", "status": "True"}]});
            json!({"metadata": {"name": key.name, "uid": self.new_uid(), "generation": 0}, "status": status})
        });
        if crd["spec"] != manifest["spec"] {
            crd["spec"] = manifest["spec"].clone();
            writes::count_generation(&mut crd);
            self.etcd.put(key, crd);
        }
    }

    /// Begins to delete a CRD. [`Self::collect`] goes on with that.
    pub fn uninstall(&mut self, name: &str) {
        let key = Key::new(CRDS, "", name);
        if let Some(mut crd) = self.etcd.get(&key).filter(|crd| !is_deleting(crd)).cloned() {
            crd["metadata"]["deletionTimestamp"] = self.timestamp();
            self.etcd.put(key, crd);
        }
    }

    /// As long as a real one, which the runtime relies on.
    fn new_uid(&mut self) -> String {
        self.uids += 1;
        format!("{:08x}-0000-0000-0000-{:012}", self.cluster, self.uids)
    }

    fn timestamp(&self) -> Value {
        k8s_openapi::jiff::Timestamp::from_second(self.time).unwrap_or_default().to_string().into()
    }
}
