//! The Shops' cluster, and what must hold in it after each write.

use std::{collections::BTreeSet, time::Duration};

use dynwatch_model::{Key, Request, Server, items, text};
use http::Method;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::operator::{BROKEN_IMAGE, CLAIMS, KINDS, SERVERS, SHARE, SHOPS, children};
use crate::{
    apps::{AWAY, HOME, MANAGED, PARTS},
    checks::settled::{Check, ensure},
};

const WINDOW: Duration = Duration::from_secs(300);

pub struct Site {
    pub server: Server,
    pub shops: usize,
    /// The Shops whose held data someone has confirmed.
    pub confirmed: BTreeSet<String>,
    /// The Shops that were edited while the bug was there.
    pub edited: BTreeSet<String>,
    pub paused: Option<String>,
    /// No Shop can then show that the brake is on.
    pub refuses_statuses: bool,
    /// When, and by which process.
    pub prunes: Vec<(Instant, usize)>,
    /// The process that has begun with more to prune than the limit or under the brake: when, and how many it may prune in
    /// its first five minutes.
    pub cold_start: Option<(usize, Instant, u32)>,
    pub violation: Option<String>,
}

pub fn shop_key(number: usize) -> Key {
    Key::new(SHOPS, HOME, &format!("s{number}"))
}

/// Someone marks it to be kept.
pub fn kept_key() -> Key {
    Key::new(PARTS, HOME, "s0-a")
}

fn shop_of(child: &Key) -> &str {
    child.name.split('-').next().unwrap_or_default()
}

pub fn held(shop: &Value) -> Option<&Value> {
    items(&shop["status"]["conditions"]).iter().find(|condition| condition["type"] == "Held")
}

fn is_broken(server: &Value) -> bool {
    server["spec"]["template"]["spec"]["containers"][0]["image"] == BROKEN_IMAGE
}

impl Site {
    pub fn new(shops: usize) -> Self {
        let site = Self {
            server: Server::default(),
            shops,
            confirmed: BTreeSet::new(),
            edited: BTreeSet::new(),
            paused: None,
            refuses_statuses: false,
            prunes: Vec::new(),
            cold_start: None,
            violation: None,
        };
        for (group, plural, kind) in KINDS {
            let spec = json!({"group": group, "names": {"kind": kind, "plural": plural}, "versions": [{"name": "v1", "served": true}]});
            site.server.edit(|model, _| {
                model.install(&json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec}))
            });
        }
        for key in (0..shops).map(shop_key) {
            site.write(
                &key,
                Method::POST,
                "",
                json!({"metadata": {"name": key.name, "labels": {MANAGED: "yes"}}, "spec": {"n": 1}}),
            );
        }
        site
    }

    /// As many as there are workers, and some to take their place.
    pub fn add_hanging_shops(&self) {
        for key in (0..10).map(|number| Key::new(SHOPS, AWAY, &format!("h{number}"))) {
            self.write(
                &key,
                Method::POST,
                "",
                json!({"metadata": {"name": key.name, "labels": {MANAGED: "yes"}}, "spec": {"takes": 86400}}),
            );
        }
    }

    pub fn set_paused(&mut self, key: &Key, is_paused: bool) {
        self.paused = is_paused.then(|| key.name.clone());
        self.write(
            key,
            Method::PATCH,
            "",
            json!({"metadata": {"annotations": {"dynwatch/paused": is_paused.then_some("true")}}}),
        );
    }

    /// Whether a Server has the template that an edit to `n` asks for.
    pub fn has_edit(&self, n: u64) -> bool {
        self.all(SERVERS)
            .iter()
            .any(|(_, server)| server["spec"]["template"]["spec"]["containers"][0]["args"][0] == n)
    }

    pub fn write(&self, key: &Key, method: Method, subresource: &str, body: Value) {
        let mut request = Request::about(key, method, "user", body);
        request.subresource = subresource.into();
        self.server.edit(|model, catalog| model.act(catalog, request));
    }

    /// Without those of the tenant whose passes hang.
    pub fn all(&self, plural: &str) -> Vec<(Key, Value)> {
        self.server.edit(|model, _| {
            model
                .etcd
                .of(plural)
                .filter(|(key, _)| key.namespace == HOME)
                .map(|(key, object)| (key.clone(), Value::clone(object)))
                .collect()
        })
    }

    /// As the Servers' own controller.
    pub fn judge_servers(&self) {
        for (key, server) in self.all(SERVERS) {
            let generation = &server["metadata"]["generation"];
            if server["status"]["observedGeneration"] != *generation {
                let ready =
                    json!({"type": "Ready", "status": if is_broken(&server) { "False" } else { "True" }});
                self.write(
                    &key,
                    Method::PATCH,
                    "status",
                    json!({"status": {"observedGeneration": generation, "conditions": [ready]}}),
                );
            }
        }
    }

    /// For a process that wants nothing. `None` if it may prune all at once.
    pub fn first_allowance(&self) -> Option<u32> {
        let children = [CLAIMS, PARTS, SERVERS].map(|plural| self.all(plural).len()).iter().sum::<usize>();
        if self.is_braked() { Some(0) } else { (children > 20).then_some(20) }
    }

    /// Whether each Shop that still has a Part or a Server shows the brake.
    fn is_braked(&self) -> bool {
        let left = [self.all(PARTS), self.all(SERVERS)].concat();
        let shows_it = |(key, shop): &(Key, Value)| {
            held(shop).is_some_and(|held| text(&held["reason"]).contains("Brake"))
                || self.paused.as_ref() == Some(&key.name)
                || left.iter().all(|(child, _)| shop_of(child) != key.name || *child == kept_key())
        };
        self.all(SHOPS).iter().all(shows_it)
    }

    /// After `request` of `process` has changed something.
    pub fn check_write(&mut self, process: usize, request: &Request) -> Check {
        let key = request.key();
        let is_paused =
            [CLAIMS, PARTS, SERVERS].contains(&&*key.plural) && self.paused.as_deref() == Some(shop_of(&key));
        ensure(!is_paused, || format!("{key} is written while its owner is paused"))?;
        if request.method != Method::DELETE {
            let is_unasked =
                |(key, server): &(Key, Value)| is_broken(server) && !self.edited.contains(shop_of(key));
            let broken = if key.plural == SERVERS {
                self.all(SERVERS).into_iter().filter(is_unasked).count()
            } else {
                0
            };
            return ensure(broken <= SHARE, || {
                format!("{broken} Servers have the template that never becomes ready")
            });
        }
        ensure(key != kept_key(), || format!("{key} is deleted, though it is to be kept"))?;
        if key.plural == CLAIMS {
            return ensure(self.confirmed.contains(shop_of(&key)), || {
                format!("{key} is deleted unconfirmed")
            });
        }
        let now = Instant::now();
        self.prunes.push((now, process));
        if let Some((_, since, allowance)) =
            self.cold_start.filter(|start| start.0 == process && now < start.1 + WINDOW)
        {
            let pruned = self.prunes.iter().filter(|(_, by)| *by == process).count() as u32;
            ensure(WINDOW * pruned <= (now - since) * allowance, || {
                format!("{key} was held, and a restart has let it go")
            })?;
        }
        // The brake counts a prune when it lets it go, which is before it arrives here.
        let recent = || self.prunes.iter().filter(|(time, _)| now < *time + WINDOW - super::LONGEST_WAY);
        // A tenth of twice the four children of each Shop, and of those that were pruned and have been made again.
        let limit = 20.max(self.shops * 8 / 9);
        ensure(recent().filter(|(_, by)| *by == process).count() <= limit, || {
            "one process passes the brake".into()
        })?;
        // A crash before any Shop shows the brake lets the rest go, if that is within the limit.
        ensure(recent().count() <= 2 * limit, || "crashes refill the brake".into())
    }

    /// Each Shop has just the children of an operator without a bug, and nothing is held.
    pub fn check_settled(&self) -> Check {
        let shops = self.all(SHOPS);
        let mut wanted = Vec::from_iter(shops.iter().flat_map(|(_, shop)| children(shop, None)));
        for plural in [CLAIMS, PARTS, SERVERS] {
            for (key, child) in self.all(plural) {
                let position = wanted
                    .iter()
                    .position(|(of, name, spec)| (*of, name, spec) == (plural, &key.name, &child["spec"]));
                wanted.swap_remove(position.ok_or(format!("{key} is not as wanted"))?);
            }
        }
        ensure(wanted.is_empty(), || format!("{wanted:?} are missing"))?;
        let holds = shops.iter().find_map(|(_, shop)| held(shop));
        ensure(holds.is_none(), || format!("a Shop still has {holds:?}"))
    }
}
