//! What must hold once every fault is healed. Each check gives the first thing that is not so yet.

use std::{collections::BTreeMap, time::Duration};

use dynwatch::{Handle, Manager};
use dynwatch_model::{Key, is_deleting, items, uid};
use kube::core::DynamicObject;
use serde_json::Value;

use super::{history::tripwire, limits, running::Pass};
use crate::{
    apps::{
        ACCEPTED, APPS, EXTRAS, HOME, INPUTS, KINDS, PARTS, SPARES, children, controller_of, names_extras,
    },
    state::State,
};

/// Longer than the longest backoff of the operator, and than the pace of a loop.
const QUIET: Duration = Duration::from_secs(35);
const PER_KEY_METRICS: [&str; 4] =
    ["dynwatch_remembered_objects", "workqueue_depth", "dynwatch_claims", "dynwatch_claimed_watches"];

pub(super) type Check = Result<(), String>;

pub(super) fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err(otherwise()) }
}

fn objects_of<K>(watch: &Handle<K>) -> BTreeMap<dynwatch::Key, Value> {
    let entries = watch.installed().ok().flatten().map(|cache| cache.entries()).unwrap_or_default();
    entries.iter().map(|entry| (entry.key(), entry.parse().unwrap_or_default())).collect()
}

impl State {
    pub fn check_settled(&self) -> Check {
        let is_quiet = self.history.last_active.is_none_or(|active| active.elapsed() >= QUIET);
        ensure(is_quiet, || "writes or passes do not stop".into())?;
        self.check_converged()
    }

    pub fn check_converged(&self) -> Check {
        for (replica, process) in self.processes() {
            process.manager.check_health().map_err(|why| format!("r{replica} is unhealthy: {why}"))?;
            for (plural, _) in KINDS {
                self.check_cache(plural, &process.watches[plural], self.is_blind_to_schema(replica, plural))
                    .map_err(|why| format!("r{replica}: {why}"))?;
            }
            if let Some(trimmed) = &process.trimmed_parts {
                let mut expected = objects_of(&process.watches[PARTS]);
                for fields in expected.values_mut().filter_map(Value::as_object_mut) {
                    fields.retain(|name, _| {
                        ["apiVersion", "kind", "metadata", "spec"].contains(&name.as_str())
                    });
                }
                ensure(objects_of(trimmed) == expected, || {
                    format!("r{replica}: the trimmed Parts are not the whole ones, cut")
                })?;
            }
        }
        let (leader, _) = self.leader().ok_or("no replica leads")?;
        if self.setup.is_stateful {
            self.check_task_runs(leader)?;
        }
        self.check_no_leak(leader)?;
        if let Some(process) = self.replicas[leader].process.as_ref().filter(|_| self.setup.keeps_history) {
            self.check_history(leader, &process.manager)?;
        }
        if !self.is_served(APPS) {
            return Ok(());
        }
        for (key, app) in self.model.etcd.of(APPS).filter(|(_, app)| self.selects(app)) {
            ensure(!is_deleting(app), || format!("{key} is not let go"))?;
            self.check_reconciled(leader, key, app)?;
            self.check_children(key, app)?;
            if self.setup.has_claims {
                self.check_was_woken(leader, key, app)?;
                self.check_record(key, app)?;
            }
            if self.setup.is_stateful {
                self.check_comes_and_goes(key, app)?;
            }
        }
        self.check_deletions_told(leader)
    }

    /// Counts the caches that [`Self::check_settled`] has compared without the schema's default.
    pub fn count_slipped_schemas(&mut self) {
        for (replica, (plural, _)) in
            self.running().into_iter().flat_map(|number| KINDS.map(|kind| (number, kind)))
        {
            if self.is_blind_to_schema(replica, plural) {
                self.trace.count(limits::SCHEMA_SLIPS_BY);
            }
        }
    }

    pub fn leader(&self) -> Option<(usize, &Manager)> {
        self.processes()
            .map(|(number, process)| (number, &process.manager))
            .find(|(_, manager)| manager.is_leader())
    }

    pub(super) fn is_served(&self, plural: &str) -> bool {
        self.history.served_since.contains_key(plural)
    }

    /// The cache equals the server.
    fn check_cache(&self, plural: &str, watch: &Handle<DynamicObject>, is_blind_to_schema: bool) -> Check {
        let (availability, kind) = (watch.availability(), self.catalog.kind(plural));
        let best = kind.and_then(|kind| ACCEPTED.into_iter().find(|version| kind.serves(version)));
        let Some((kind, version)) = kind.zip(best) else {
            return ensure(availability.state() == dynwatch::State::Absent, || {
                format!("{availability}, though not served")
            });
        };
        let state = if kind.is_terminating { dynwatch::State::Terminating } else { dynwatch::State::Ready };
        ensure((availability.state(), availability.version()) == (state, Some(version)), || {
            format!(
                "{availability} in {:?}, though it should be {state} in {version}",
                availability.version()
            )
        })?;

        let keyed =
            |(key, object): (dynwatch::Key, Value)| (Key::new(plural, key.namespace(), key.name()), object);
        let mut cached = BTreeMap::from_iter(objects_of(watch).into_iter().map(keyed));
        for (key, stored) in
            self.model.etcd.of(plural).filter(|(_, object)| plural != APPS || self.selects(object))
        {
            let (mut shown, mut cached) =
                (kind.show(stored, version, false), cached.remove(key).unwrap_or_default());
            shown["metadata"].as_object_mut().and_then(|metadata| metadata.remove("managedFields"));
            for object in [&mut shown, &mut cached].into_iter().filter(|_| is_blind_to_schema) {
                object.as_object_mut().and_then(|fields| fields.remove("defaulted"));
            }
            ensure(shown == cached, || {
                format!("the cache has {key} as {cached}, and the server as {shown}")
            })?;
        }
        cached
            .keys()
            .next()
            .map_or(Ok(()), |key| Err(format!("the cache has {key}, and the server does not")))
    }

    /// The last change was reconciled, and no status is lost.
    fn check_reconciled(&self, leader: usize, key: &Key, app: &Value) -> Check {
        let pass = self.replicas[leader].seen.last_pass.get(&key.name);
        let is_current =
            pass.is_some_and(|pass| pass.uid == uid(app) && pass.content == Pass::content_of(app));
        ensure(is_current, || format!("the last change of {key} was not reconciled"))?;

        let (status, given) = (&app["status"], self.history.ids.get(uid(app)));
        let has_id = status["id"].as_u64().is_some_and(|id| given.is_some_and(|given| given.contains(&id)));
        let needed =
            [(PARTS, true), (SPARES, true), (INPUTS, self.setup.has_claims), (EXTRAS, names_extras(app))];
        let has_all = if needed.iter().all(|(plural, needs)| !needs || self.is_served(plural)) {
            "True"
        } else {
            "False"
        };
        let says_so =
            |condition: &Value| condition["type"] == "DependenciesReady" && condition["status"] == has_all;
        let is_right =
            has_id && status["seen"] == app["spec"]["n"] && items(&status["conditions"]).iter().any(says_so);
        ensure(is_right, || format!("{key} has lost some of its status: {status}"))
    }

    /// An App has the children that it wants, and no others.
    fn check_children(&self, key: &Key, app: &Value) -> Check {
        let mut wanted = children(app);
        wanted
            .retain(|child| self.is_served(&child.key.plural) && !(child.stands_in && self.is_served(PARTS)));
        for child in &wanted {
            let stored =
                self.model.etcd.get(&child.key).ok_or_else(|| format!("{key} lacks {}", child.key))?;
            let is_owned = match child.is_shared {
                true => {
                    items(&stored["metadata"]["ownerReferences"]).iter().any(|owner| owner["uid"] == uid(app))
                }
                false => controller_of(stored) == Some(uid(app)),
            };
            ensure(is_owned && child.is_met_by(&stored["spec"]), || {
                format!("{} is not as {key} wants it: {stored}", child.key)
            })?;
        }
        ensure(
            wanted.iter().all(|child| child.key.namespace == HOME) || tripwire(app) == Some(true),
            || format!("{key} could be orphaned unnoticed"),
        )?;
        let has_cleanup = self.setup.has_cleanup && !self.setup.is_world;
        ensure(
            !has_cleanup || app["metadata"]["finalizers"] == serde_json::json!(["sim.test/cleanup"]),
            || format!("{key} has another finalizer than the one that a predecessor would answer"),
        )?;
        let is_left_over = |(child, stored): &(&Key, &std::sync::Arc<Value>)| {
            controller_of(stored) == Some(uid(app))
                && self.is_served(&child.plural)
                && !self.history.foreign.contains(uid(stored))
                && wanted.iter().all(|wanted| wanted.key != **child)
        };
        self.model
            .etcd
            .all()
            .find(is_left_over)
            .map_or(Ok(()), |(child, _)| Err(format!("{child} is not pruned")))
    }

    /// No deletion is missed.
    fn check_deletions_told(&self, leader: usize) -> Check {
        let is_missed = |(name, pass): &(&String, &Pass)| {
            self.model.etcd.get(&Key::new(APPS, HOME, name)).is_none()
                && !self.may_have_left(leader, name, pass)
        };
        let missed = self.replicas[leader].seen.last_pass.iter().find(is_missed);
        missed
            .map_or(Ok(()), |(name, _)| Err(format!("r{leader} was never told that {name} has been deleted")))
    }

    /// Once there are no Apps, the leader keeps nothing per key. A standby keeps the deletions until it leads.
    pub fn check_baseline(&self) -> Check {
        let (leader, manager) = self.leader().ok_or("no replica leads")?;
        if let Some((key, _)) =
            self.model.etcd.of(APPS).find(|(_, app)| self.is_served(APPS) && self.selects(app))
        {
            return Err(format!("{key} is not let go"));
        }
        let metrics = manager.metrics();
        // Any object in a world can be an owner, so how one was deleted is remembered for as long as it exists.
        let is_remembered =
            |object: &Value| self.setup.is_world && self.history.once_deleting.contains(uid(object));
        let revived = self.model.etcd.all().filter(|(_, object)| is_remembered(object)).count();
        for name in PER_KEY_METRICS {
            let most = if name == "dynwatch_remembered_objects" { revived } else { 0 };
            let mut series = metrics.lines().filter(|line| line.starts_with(name)).peekable();
            ensure(series.peek().is_some(), || format!("there is no metric {name}"))?;
            series.try_for_each(|line| {
                let is_few = (0..=most).any(|count| line.ends_with(&format!(" {count}")));
                ensure(is_few, || format!("r{leader} is left with {line}"))
            })?;
        }
        Ok(())
    }
}
