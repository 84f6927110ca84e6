//! The clusters, the ways to them, and what must hold after each write.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::Duration,
};

use dynwatch_model::{
    Answer, Body, Etcd, Key, Request, Server, client_from, is_deleting, items, plain_response, text,
};
use fastrand::Rng;
use futures::StreamExt;
use http::{Method, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};

use crate::{
    apps::{GROUP, HOME, PARTS},
    checks::settled::{Check, ensure},
};

pub const HUB: usize = 0;
pub const EAST: usize = 1;
pub const WEST: usize = 2;
/// The east's address may come to lead to it.
pub const STRANGER: usize = 3;
pub const NAMES: [&str; 3] = ["hub", "east", "west"];
const FLEETS: &str = "fleets";

#[derive(Clone, Copy, Debug)]
pub enum Outage {
    Refuses,
    Silent,
}

#[derive(Default)]
struct Way {
    outage: Option<Outage>,
    /// A change ends the open answers.
    cuts: watch::Sender<()>,
}

#[derive(Default)]
pub struct Site {
    servers: [Server; 4],
    ways: [Way; 3],
    east_leads_to: usize,
    /// The newest credentials for the east, and the oldest that it accepts.
    pub token: u32,
    oldest_token: u32,
    /// No name of a Part is used twice.
    parts_named: usize,
    /// The Parts that have been wanted ever since they first were. No stale cache can excuse their deletion.
    always_wanted: BTreeSet<String>,
    pub checks_leader: bool,
    pub requests: [u64; 3],
    pub violation: Option<String>,
}

fn fleet_key(number: usize) -> Key {
    Key::new(FLEETS, HOME, &format!("f{number}"))
}

/// With the credentials that are the newest now.
pub fn client(site: &Arc<Mutex<Site>>, cluster: usize, identity: &str, rng: Rng) -> kube::Client {
    let (site, token, identity, rng) =
        (site.clone(), site.lock().token, identity.to_owned(), Arc::new(Mutex::new(rng)));
    client_from(HOME, move |request: Request| {
        let (site, identity) = (site.clone(), identity.clone());
        let delay = Duration::from_millis(rng.lock().u64(..40));
        let is_lost = cluster == EAST && request.is_write() && rng.lock().u8(..20) == 0;
        async move {
            sleep(delay).await;
            let Some(response) = site.lock().respond(cluster, token, &identity, &request) else {
                return std::future::pending().await;
            };
            if is_lost { Err(io::Error::other("the answer is lost")) } else { response }
        }
    })
}

/// What people and the world do.
impl Site {
    pub fn new(checks_leader: bool) -> Self {
        let site = Self { east_leads_to: EAST, checks_leader, ..Self::default() };
        for (number, server) in (1..).zip(&site.servers) {
            for (plural, kind) in [(FLEETS, "Fleet"), (PARTS, "Part")] {
                let spec = json!({"group": GROUP, "names": {"kind": kind, "plural": plural}, "versions": [{"name": "v1", "served": true}]});
                server.edit(|model, _| {
                    model.cluster = number;
                    model.install(&json!({"metadata": {"name": format!("{plural}.{GROUP}")}, "spec": spec}));
                });
            }
        }
        site
    }

    fn write(&self, cluster: usize, key: &Key, method: Method, body: Value) {
        self.servers[cluster]
            .edit(|model, catalog| model.act(catalog, Request::about(key, method, "user", body)));
        self.collect_garbage();
    }

    fn collect_garbage(&self) {
        self.servers[HUB].edit(|model, catalog| while model.collect(catalog, |_| 0) {});
    }

    /// Replaces one of a Fleet's two Parts, or makes the Fleet in `cluster` with new ones.
    pub fn edit(&mut self, number: usize, cluster: Option<usize>) {
        let key = fleet_key(number);
        let before = self.fleet(&key);
        if before.as_ref().map_or(cluster.is_none(), is_deleting) {
            return;
        }
        let mut new_part = || {
            self.parts_named += 1;
            let name = format!("{}-{}", key.name, self.parts_named);
            self.always_wanted.insert(name.clone());
            json!(name)
        };
        let spec = match (cluster, &before) {
            (None, Some(fleet)) => json!({"parts": [fleet["spec"]["parts"][0], new_part()]}),
            _ => json!({"cluster": NAMES[cluster.unwrap_or(EAST)], "parts": [new_part(), new_part()]}),
        };
        let method = if before.is_some() { Method::PATCH } else { Method::POST };
        self.write(HUB, &key, method, json!({"metadata": {"name": key.name}, "spec": spec}));
        self.note_wanted();
    }

    pub fn delete(&mut self, number: usize) {
        self.write(HUB, &fleet_key(number), Method::DELETE, Value::Null);
        self.note_wanted();
    }

    fn note_wanted(&mut self) {
        let fleets = self.all(HUB, FLEETS);
        let alive = fleets.values().filter(|fleet| !is_deleting(fleet));
        let wanted = BTreeSet::from_iter(alive.flat_map(|fleet| items(&fleet["spec"]["parts"])).map(text));
        self.always_wanted.retain(|name| wanted.contains(name.as_str()));
    }

    pub fn set_outage(&mut self, cluster: usize, outage: Option<Outage>) {
        self.ways[cluster].outage = outage;
        self.ways[cluster].cuts.send_replace(());
    }

    pub fn revoke(&mut self) {
        self.token += 1;
        self.oldest_token = self.token;
    }

    /// The stranger gets twins of the east's Parts, as from a backup.
    pub fn lead_east_to(&mut self, cluster: usize) {
        for (name, mut part) in self.all(EAST, PARTS).into_iter().filter(|_| cluster == STRANGER) {
            part["metadata"]["resourceVersion"].take();
            self.write(STRANGER, &Key::new(PARTS, HOME, &name), Method::POST, part);
        }
        if std::mem::replace(&mut self.east_leads_to, cluster) != cluster {
            self.ways[EAST].cuts.send_replace(());
        }
    }

    pub fn heal(&mut self) {
        self.ways.iter_mut().for_each(|way| way.outage = None);
        self.lead_east_to(EAST);
    }

    pub fn save(&self, cluster: usize) -> Etcd {
        self.servers[cluster].edit(|model, _| model.etcd.clone())
    }

    pub fn restore(&mut self, cluster: usize, copy: Etcd) {
        self.servers[cluster].edit(|model, _| model.etcd = copy);
        self.note_wanted();
    }
}

/// What the operator meets.
impl Site {
    /// `None` is silence.
    fn respond(
        &mut self,
        way: usize,
        token: u32,
        identity: &str,
        request: &Request,
    ) -> Option<io::Result<Response<Body>>> {
        self.requests[way] += 1;
        let cluster = if way == EAST { self.east_leads_to } else { way };
        let answer = match self.ways[way].outage {
            Some(Outage::Silent) => return None,
            Some(Outage::Refuses) => return Some(Err(io::ErrorKind::ConnectionRefused.into())),
            None if way == EAST && token < self.oldest_token => {
                Some(Answer::refusal(401, "Unauthorized", ""))
            }
            None if request.uri.path() == "/api/v1/namespaces/kube-system" => {
                Some(Answer::ok(json!({"metadata": {"uid": format!("cluster-{cluster}")}})))
            }
            None => None,
        };
        if answer.is_some() {
            return Some(plain_response(answer));
        }
        let revision = || self.servers[cluster].edit(|model, _| model.etcd.revision);
        let before = revision();
        let response = self.servers[cluster].respond(request);
        if revision() != before && request.plural != "leases" {
            let violation = self.check_write(cluster, identity, request).err();
            self.violation = self.violation.take().or(violation);
            self.collect_garbage();
        }
        let mut cuts = self.ways[way].cuts.subscribe();
        let cut = async move { cuts.changed().await };
        Some(response.map(|response| response.map(|body| Body::new(body.take_until(cut).boxed()))))
    }

    fn check_write(&self, cluster: usize, identity: &str, request: &Request) -> Check {
        let (key, leases) = (request.key(), self.all(HUB, "leases"));
        let is_leader = leases.values().any(|lease| lease["spec"]["holderIdentity"] == identity);
        ensure(is_leader || !self.checks_leader, || format!("a standby has sent {request}"))?;
        if request.method == Method::DELETE {
            ensure(cluster != STRANGER, || format!("the stranger's {key} is deleted"))?;
            ensure(!self.always_wanted.contains(&key.name), || {
                format!("{key} is deleted while it is wanted")
            })?;
        }
        if key.plural == FLEETS && self.fleet(&key).is_none() {
            let left = [EAST, WEST].map(|cluster| self.parts_of(&key, cluster)).concat();
            ensure(left.is_empty(), || format!("{key} has gone before {left:?}"))?;
        }
        Ok(())
    }

    pub fn check_converged(&self, number: usize) -> Check {
        let key = fleet_key(number);
        let fleet = self.fleet(&key).unwrap_or_default();
        ensure(!is_deleting(&fleet), || format!("{key} does not go"))?;
        for (cluster, name) in NAMES.into_iter().enumerate() {
            let parts = items(&fleet["spec"]["parts"]).iter().filter(|_| fleet["spec"]["cluster"] == name);
            let mut wanted = Vec::from_iter(parts.map(text));
            wanted.sort_unstable();
            let found = self.parts_of(&key, cluster);
            ensure(found == wanted, || {
                format!("{key} has {found:?} in the {name}, not {wanted:?}: {fleet}")
            })?;
        }
        Ok(())
    }

    pub fn specs(&self) -> BTreeMap<String, Value> {
        self.all(HUB, FLEETS).into_iter().map(|(name, mut fleet)| (name, fleet["spec"].take())).collect()
    }

    fn fleet(&self, key: &Key) -> Option<Value> {
        self.servers[HUB].edit(|model, _| model.etcd.get(key).cloned())
    }

    fn parts_of(&self, fleet: &Key, cluster: usize) -> Vec<String> {
        let is_its = |name: &&String| name.split('-').next() == Some(&fleet.name);
        self.servers[cluster]
            .edit(|model, _| model.etcd.of(PARTS).map(|(key, _)| &key.name).filter(is_its).cloned().collect())
    }

    fn all(&self, cluster: usize, plural: &str) -> BTreeMap<String, Value> {
        let named = |(key, object): (&Key, &Arc<Value>)| (key.name.clone(), Value::clone(object));
        self.servers[cluster].edit(|model, _| model.etcd.of(plural).map(named).collect())
    }
}
