//! No order of releases undoes a newer CRD or forgets a stored version, and a migration ends despite crashes.
//!
//! It has a cluster of its own, with what only this needs: the version in which each object is stored, and a server that
//! learns of a new storage version late.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use dynwatch::Manager;
use dynwatch_model::{Answer, CRDS, Catalog, Key, Model, Request, client_from, items, plain_response, text};
use fastrand::Rng;
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{task::JoinHandle, time::sleep};

use super::settled::{Check, ensure};
use crate::{
    apps::{GROUP, HOME},
    replica::NAME,
    state::Shared,
};

const PLURAL: &str = "gizmos";
const LAST_RELEASE: u32 = 4;
/// In milliseconds. It is less than the minute for which a migration waits.
const LONGEST_LAG: u64 = 50_000;

struct Site {
    model: Model,
    rng: Rng,
    /// The version that the server stores now.
    storage: String,
    stored_as: BTreeMap<Key, String>,
    loses_answers: bool,
    violation: Option<String>,
}

fn crd_key() -> Key {
    Key::new(CRDS, "", &format!("{PLURAL}.{GROUP}"))
}

/// Release `n` stores `vn`, and also serves the version before.
fn crd_of(release: u32) -> Value {
    let version = |n: u32| json!({"name": format!("v{n}"), "served": true, "storage": n == release});
    let (names, versions) =
        (json!({"kind": "Gizmo", "plural": PLURAL}), [version(release), version(release - 1)]);
    json!({"metadata": {}, "spec": {"group": GROUP, "names": names, "scope": "Namespaced", "versions": versions}})
}

/// The status that the server gives a CRD.
pub(super) fn established(crd: &Value) -> Value {
    json!({"acceptedNames": crd["spec"]["names"], "conditions": [{"type": "Established", "status": "True"}]})
}

fn release_of(crd: &Value) -> &str {
    text(&crd["metadata"]["annotations"]["dynwatch/release"])
}

impl Site {
    fn crd(&self) -> Value {
        self.model.etcd.get(&crd_key()).cloned().unwrap_or_default()
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let (before, catalog) = (self.crd(), Catalog::read(&self.model.etcd, None));
        let (answer, mut crd) = (self.model.answer_with(&catalog, request), self.crd());
        if request.plural == PLURAL && request.is_write() && answer.code < 300 {
            self.stored_as.insert(request.key(), self.storage.clone());
        }
        if crd["spec"] != before["spec"] {
            let (storage, mut stored) =
                (&crd["spec"]["versions"][0]["name"], items(&crd["status"]["storedVersions"]).to_vec());
            stored.extend((!stored.contains(storage)).then(|| storage.clone()));
            if before.is_null() {
                self.storage = text(storage).into();
            }
            crd["status"] = established(&crd);
            crd["status"]["storedVersions"] = stored.into();
            crd["metadata"]["generation"] = self.model.etcd.revision.into();
            self.model.etcd.put(crd_key(), crd.clone());
        }
        self.violation = self
            .violation
            .take()
            .or(self.check(&before, &crd).err().map(|what| format!("{what}, after {request}")));
        answer
    }

    fn check(&self, before: &Value, crd: &Value) -> Check {
        ensure(release_of(crd) >= release_of(before), || {
            format!("release {} is undone", release_of(before))
        })?;
        let listed = items(&crd["status"]["storedVersions"]);
        let is_defined =
            |name: &Value| items(&crd["spec"]["versions"]).iter().any(|version| version["name"] == *name);
        ensure(listed.iter().all(is_defined), || "a stored version is dropped".into())?;
        let unlisted = self.stored_as.iter().find(|(_, version)| !listed.contains(&json!(version)));
        unlisted.map_or(Ok(()), |(key, version)| {
            Err(format!("{key} is stored as {version}, which is not listed"))
        })
    }

    fn create_object(&mut self) {
        let key = Key::new(PLURAL, HOME, &format!("g{}", self.stored_as.len()));
        let mut request = Request::about(
            &key,
            Method::POST,
            "user",
            json!({"metadata": {"name": key.name}, "spec": {"n": 1}}),
        );
        (request.group, request.version) = (GROUP.into(), self.storage.clone());
        self.answer(&request);
    }

    fn check_is_done(&self) -> Check {
        let (crd, last) = (self.crd(), format!("v{LAST_RELEASE}"));
        ensure(crd["status"]["storedVersions"] == json!([last]), || {
            format!("the migration does not end: {crd}")
        })?;
        let entries =
            self.model.etcd.of(PLURAL).flat_map(|(_, object)| items(&object["metadata"]["managedFields"]));
        let oldest = entries.map(|entry| text(&entry["apiVersion"])).min();
        let is_served = oldest.is_none_or(|oldest| *oldest >= *format!("{GROUP}/v{}", LAST_RELEASE - 1));
        ensure(is_served, || format!("managedFields still name {oldest:?}"))
    }
}

/// Some of its requests arrive seconds late, and some answers are lost.
fn start(site: &Arc<Mutex<Site>>, release: u32) -> Result<JoinHandle<()>, Box<dyn std::error::Error>> {
    let site = site.clone();
    let exchange = move |request: Request| {
        let site = site.clone();
        async move {
            let (delay, is_lost) = {
                let Site { rng, loses_answers, .. } = &mut *site.lock();
                let delay = if rng.u8(..4) == 0 { rng.u64(..8000) } else { rng.u64(..20) };
                (delay, *loses_answers && rng.u8(..12) == 0)
            };
            sleep(Duration::from_millis(delay)).await;
            let answer = site.lock().answer(&request);
            if is_lost { Err(io::Error::other("the answer is lost")) } else { plain_response(Some(answer)) }
        }
    };
    let manager =
        Manager::with_client(client_from(crate::apps::HOME, exchange), NAME).watch_crds(false).build()?;
    manager.install_crd(serde_json::from_value(crd_of(release))?, &format!("{release}.0.0"))?;
    Ok(tokio::spawn(async move {
        manager.run(std::future::pending::<()>()).await.expect("a new manager must run")
    }))
}

async fn follow_storage_version(site: Arc<Mutex<Site>>) {
    loop {
        let lag = site.lock().rng.u64(1..LONGEST_LAG);
        sleep(Duration::from_millis(lag)).await;
        let site = &mut *site.lock();
        site.create_object();
        site.storage = text(&site.crd()["spec"]["versions"][0]["name"]).into();
    }
}

pub async fn check_own_crd(shared: &Shared) -> Check {
    let mut rng = shared.lock().rng.fork();
    let (model, storage, stored_as) = Default::default();
    let site = Arc::new(Mutex::new(Site {
        model,
        rng: rng.fork(),
        storage,
        stored_as,
        loses_answers: true,
        violation: None,
    }));
    let (server, mut replicas) = (tokio::spawn(follow_storage_version(site.clone())), Vec::new());
    let start =
        |release| start(&site, release).map_err(|error| format!("cannot start release {release}: {error}"));
    for step in 0..12 {
        replicas.push(start(rng.u32(1..=LAST_RELEASE.min(2 + step / 3)))?);
        sleep(Duration::from_millis(if rng.bool() { rng.u64(..50) } else { rng.u64(..90_000) })).await;
        if replicas.len() > 2 || rng.bool() {
            replicas.swap_remove(rng.usize(..replicas.len())).abort();
        }
    }
    replicas.iter().for_each(JoinHandle::abort);
    for release in 1..=LAST_RELEASE {
        let replica = start(release)?;
        // Each lost answer costs a backoff, so there is a deadline only once they have ended.
        for (loses_answers, seconds) in [(true, 150), (false, 400)] {
            site.lock().loses_answers = loses_answers;
            sleep(Duration::from_secs(seconds)).await;
        }
        replica.abort();
    }
    server.abort();
    let (site, trace) = (site.lock(), &mut shared.lock().trace);
    trace.note(format_args!("an own CRD has come to {}", site.crd()));
    site.stored_as.iter().for_each(|_| trace.count("objects of an own CRD"));
    site.violation.clone().map_or_else(|| site.check_is_done(), Err)
}
