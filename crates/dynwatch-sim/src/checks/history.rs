//! What has been true in etcd, and since when.

use std::collections::{BTreeMap, BTreeSet};

use dynwatch_model::{CRDS, Catalog, Etcd, Event, Key, LEASES, is_deleting, uid};
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    apps::{ACCEPTED, ALL_KINDS, APPS, INPUTS, MANAGED, children},
    state::State,
    trace::Tick,
};

#[derive(Default)]
pub struct History {
    /// How often a CRD has changed.
    pub crd_changes: u64,
    /// How often anything but the Lease has.
    pub changes_to_collect: u64,
    /// By name.
    pub crd_changed_at: BTreeMap<String, Tick>,
    /// By plural, for the kinds that are served in an accepted version.
    pub served_since: BTreeMap<&'static str, Tick>,
    /// By the owner's UID, the children that it wants whatever is installed.
    pub wanted_since: BTreeMap<String, BTreeMap<Key, Tick>>,
    /// By the App's name, when one was last deleted.
    pub deleted_at: BTreeMap<String, Tick>,
    /// By the App's name, the last revision at which one left the operator's selector.
    pub left_in: BTreeMap<String, u64>,
    /// The UIDs of the objects that others have made to look like children.
    pub foreign: BTreeSet<String>,
    /// The UIDs of the children that a predecessor has made.
    pub preceded: BTreeSet<String>,
    /// By the App's UID, the IDs that passes have given it.
    pub ids: BTreeMap<String, Vec<u64>>,
    /// Each ID that etcd has had, with the App's UID.
    pub stored_ids: BTreeSet<(String, u64)>,
    /// By the App's UID, the last ID that the operator has relied on being stored.
    pub used_ids: BTreeMap<String, u64>,
    /// By the App's UID, the immutable value that it wants, and since when.
    pub frozen_since: BTreeMap<String, (u64, Tick)>,
    /// By the App's UID, when the garbage collector took the finalizer `orphan` off one whose tripwire was set.
    pub orphaned: BTreeMap<String, Tick>,
    /// The UIDs of the children that have been marked for deletion. A restore of etcd can take that back.
    pub once_deleting: BTreeSet<String>,
    /// Since when each Input has existed.
    pub inputs_since: BTreeMap<Key, Tick>,
    pub restored: Option<(Tick, Instant)>,
    /// When the operator last sent a write other than the Lease's, or ran a hook.
    pub last_active: Option<Instant>,
}

/// Whether the operator's entry in an App's `managedFields` still names the finalizer `orphan`, if there is one.
pub(super) fn tripwire(app: &Value) -> Option<bool> {
    let mut entries = dynwatch_model::items(&app["metadata"]["managedFields"]).iter();
    let entry = entries.find(|entry| entry["manager"] == "dynwatch/orphan-tripwire")?;
    Some(entry["fieldsV1"]["f:metadata"]["f:finalizers"].get(r#"v:"orphan""#).is_some())
}

impl History {
    pub fn is_restored_since(&self, tick: Tick) -> bool {
        self.restored.is_some_and(|(restored, _)| restored > tick)
    }
}

impl State {
    /// Whether the operator's watch selects an App.
    pub fn selects(&self, app: &Value) -> bool {
        !self.setup.has_selector || app["metadata"]["labels"][MANAGED] == "yes"
    }

    pub fn take_in_events(&mut self, since: u64) {
        for Event { revision, key, old, new } in self.model.etcd.since(since).to_vec() {
            let change = if new.is_none() { "removes" } else { "stores" };
            let tick = self.trace.note(format_args!("etcd {change} {key} at {revision}"));
            self.history.changes_to_collect += u64::from(key.plural != LEASES);
            match key.plural.as_str() {
                CRDS => {
                    self.history.crd_changed_at.insert(key.name, tick);
                    self.take_in_crds(tick);
                }
                APPS => {
                    if let Some((old, new)) = old.as_ref().zip(new.as_ref())
                        && self.selects(old)
                        && !self.selects(new)
                    {
                        self.history.left_in.insert(key.name.clone(), revision);
                    }
                    if let Some(app) =
                        new.as_ref().filter(|app| is_deleting(app) && tripwire(app) == Some(false))
                    {
                        self.history.orphaned.entry(uid(app).into()).or_insert(tick);
                    }
                    if let Some(old) = old.filter(|_| new.is_none()) {
                        self.history.deleted_at.insert(key.name, tick);
                        self.history.wanted_since.remove(uid(&old));
                    }
                    new.into_iter().for_each(|app| self.take_in_wishes(&app, tick));
                }
                INPUTS if new.is_none() => drop(self.history.inputs_since.remove(&key)),
                INPUTS => drop(self.history.inputs_since.entry(key).or_insert(tick)),
                _ => self
                    .history
                    .once_deleting
                    .extend(new.filter(|new| is_deleting(new)).map(|new| uid(&new).into())),
            }
        }
    }

    fn take_in_crds(&mut self, tick: Tick) {
        let history = &mut self.history;
        (self.catalog, history.crd_changes) =
            (Catalog::read(&self.model.etcd, None), history.crd_changes + 1);
        for (plural, _) in ALL_KINDS {
            let kind = self.catalog.kind(plural);
            if kind.is_some_and(|kind| ACCEPTED.iter().any(|version| kind.serves(version))) {
                history.served_since.entry(plural).or_insert(tick);
            } else {
                history.served_since.remove(plural);
            }
        }
    }

    fn take_in_wishes(&mut self, app: &Value, tick: Tick) {
        self.take_in_state(app, tick);
        let before = self.history.wanted_since.remove(uid(app)).unwrap_or_default();
        let wanted = children(app).into_iter().filter(|child| !child.stands_in && !is_deleting(app));
        let wanted = wanted.map(|child| (before.get(&child.key).copied().unwrap_or(tick), child.key));
        self.history.wanted_since.insert(uid(app).into(), wanted.map(|(since, key)| (key, since)).collect());
    }

    /// Goes back to a copy of etcd. Nothing counts as having lasted through that.
    pub fn restore(&mut self, copy: Etcd) {
        let tick = self.trace.note(format_args!("etcd is restored to {}", copy.revision));
        self.model.etcd = copy;
        self.history.restored = Some((tick, Instant::now()));
        self.history.changes_to_collect += 1;
        self.history.served_since.clear();
        self.history.wanted_since.clear();
        self.history.inputs_since.clear();
        self.history.orphaned.clear();
        self.take_in_crds(tick);
        for app in Vec::from_iter(self.model.etcd.of(APPS).map(|(_, app)| app.clone())) {
            self.take_in_wishes(&app, tick);
        }
    }
}
