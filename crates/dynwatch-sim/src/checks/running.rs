//! What must hold at every moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use dynwatch::{Availability, Manager};
use dynwatch_model::{Event, Key, Kind, LEASES, is_deleting, text, uid};
use serde_json::Value;
use tokio::time::Instant;

use super::limits;
use crate::{
    apps::{APPS, HOME, POKE, controller_of},
    network::{Rights, Sent},
    operator::WORLD,
    replica::{NAME, identity},
    state::State,
    trace::Tick,
};

/// How long a leader goes on without a renewal.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);

/// The state of an App that a pass was given.
#[derive(Clone)]
pub struct Pass {
    pub tick: Tick,
    pub uid: String,
    pub revision: u64,
    /// Its spec, and the label that changes without that.
    pub content: [Value; 2],
}

impl Pass {
    pub fn content_of(app: &Value) -> [Value; 2] {
        [app["spec"].clone(), app["metadata"]["labels"][POKE].clone()]
    }
}

/// What one process has seen and done.
#[derive(Default)]
pub struct Seen {
    pub(super) started: Tick,
    /// By the App's name, what the last pass was told of all that it read.
    pub told: BTreeMap<String, Value>,
    /// By plural, when the last list that has succeeded was sent.
    pub listed: BTreeMap<String, Tick>,
    /// By plural, the schema's default as of a list or a watch that has timed out, until the next watch opens.
    pub shown_default: BTreeMap<String, Value>,
    /// The plurals whose schema has changed with no sign in their own watch, and whether the CRD watch could tell.
    pub slipped_by: BTreeMap<String, bool>,
    pub(super) last_availability: Tick,
    pub first_crd_list: Option<Tick>,
    /// Whether its CRD watch is open.
    pub watches_crds: bool,
    /// By plural, when a server that seemed well has last given it outdated discovery, and no CRD could be read.
    pub misled: BTreeMap<&'static str, Tick>,
    /// By plural, when the watch last began anew or became absent, and so let go of its objects.
    pub emptied: BTreeMap<&'static str, Tick>,
    /// The keys for which a hook is running.
    running: BTreeSet<String>,
    /// By key, when each of its hooks began.
    pub(super) hooks: BTreeMap<String, Vec<Tick>>,
    /// By name, the last pass over each App whose deletion has not been told.
    pub last_pass: BTreeMap<String, Pass>,
    /// By the App's UID, the last pass that gave it an ID.
    gave_id: BTreeMap<String, Pass>,
}

impl Seen {
    pub fn new(started: Tick) -> Self {
        Self { started, ..Self::default() }
    }

    pub fn is_running(&self, key: &str) -> bool {
        self.running.contains(key)
    }
}

impl State {
    pub(super) fn is_alive(&self, replica: usize) -> bool {
        self.replicas[replica].process.is_some()
    }

    /// A leader cannot know at once that its Lease was taken back.
    fn lease_limit(&self) -> Option<&'static str> {
        self.history
            .restored
            .filter(|(_, at)| at.elapsed() <= RENEW_DEADLINE)
            .map(|_| limits::LEASE_IS_RESTORED)
    }

    /// Whether a process may have let go of an App since a pass, though nobody has deleted that.
    pub(super) fn may_have_left(&self, replica: usize, name: &str, pass: &Pass) -> bool {
        self.history.left_in.get(name).is_some_and(|left| *left > pass.revision)
            || self.replicas[replica].seen.emptied.get(APPS).is_some_and(|emptied| *emptied > pass.tick)
    }

    /// No `Absent` for a kind that has been served ever since the process last listed it.
    pub fn check_availability(&mut self, replica: usize, plural: &'static str, availability: &Availability) {
        if !self.is_alive(replica) {
            return;
        }
        let tick = self.trace.note(format_args!("r{replica} finds {availability}"));
        let seen = &mut self.replicas[replica].seen;
        seen.last_availability = tick;
        if matches!(availability.state(), dynwatch::State::Absent | dynwatch::State::Syncing) {
            seen.emptied.insert(plural, tick);
        }
        if availability.state() != dynwatch::State::Absent {
            return;
        }
        self.trace.count("verdicts of absence");
        let known = seen.listed.get(plural).copied().unwrap_or(seen.started);
        if self.history.served_since.get(plural).is_some_and(|since| *since < known) {
            let limit =
                seen.misled.get(plural).filter(|misled| **misled > known).map(|_| limits::READYZ_IS_LATE);
            self.trace.broken(
                format!("r{replica} takes {plural} for absent, though they were served all along"),
                limit,
            );
        }
    }

    /// A list has begun, or a watch has timed out, and so gives no reason to list again.
    pub fn schema_is_shown(&mut self, replica: usize, kind: &Kind) {
        let seen = &mut self.replicas[replica].seen;
        seen.shown_default.insert(kind.plural.clone(), kind.default.clone());
    }

    /// Whether the process had listed the CRDs before this kind's last changed, so that the CRD watch can tell of that.
    pub fn knew_crd(&self, replica: usize, kind: &Kind) -> bool {
        let changed = self.history.crd_changed_at.get(&format!("{}.{}", kind.plural, kind.group));
        self.replicas[replica].seen.first_crd_list.is_some_and(|first| Some(&first) < changed)
    }

    /// Notes a watch that has another schema than the list before it, with no early end or break in between.
    pub fn watch_opens(&mut self, replica: usize, kind: &Kind) {
        let (knew_crd, seen) = (self.knew_crd(replica, kind), &mut self.replicas[replica].seen);
        if seen.shown_default.remove(&kind.plural).is_some_and(|default| default != kind.default) {
            seen.slipped_by.insert(kind.plural.clone(), knew_crd);
        }
    }

    /// Whether a process cannot know that the schema of a kind has changed.
    pub(super) fn is_blind_to_schema(&self, replica: usize, plural: &str) -> bool {
        let slipped = self.replicas[replica].seen.slipped_by.get(plural);
        slipped.is_some_and(|knew_crds| !(*knew_crds && self.shows_crds()))
    }

    pub fn shows_crds(&self) -> bool {
        self.rights == Rights::All && self.setup.watches_crds
    }

    /// No key runs twice at once, in one process or in two.
    pub fn hook_begins(&mut self, replica: usize, hook: &'static str, key: &str) {
        if !self.is_alive(replica) {
            return;
        }
        let tick = self.trace.note(format_args!("r{replica} runs {hook} for {key}"));
        self.trace.count("passes");
        self.history.last_active = Some(Instant::now());
        if let Some(other) =
            self.running().into_iter().find(|other| self.replicas[*other].seen.is_running(key))
        {
            let limit = self.lease_limit().filter(|_| other != replica);
            self.trace.broken(format!("r{replica} runs {key} while r{other} does"), limit);
        }
        let seen = &mut self.replicas[replica].seen;
        seen.running.insert(key.into());
        seen.hooks.entry(key.into()).or_default().push(tick);
    }

    pub fn hook_ends(&mut self, replica: usize, key: &str) {
        self.replicas[replica].seen.running.remove(key);
    }

    /// Gives the App's ID, which is a new one if the pass sees none. A process gives only one, or it has lost a status.
    pub fn reconciles(&mut self, replica: usize, app: &Value) -> u64 {
        let (name, version) = (text(&app["metadata"]["name"]), text(&app["metadata"]["resourceVersion"]));
        let tick = self
            .trace
            .note(format_args!("r{replica} sees {name} at {version} with the ID {}", app["status"]["id"]));
        let revision = version.parse().unwrap_or_default();
        let pass = Pass { tick, uid: uid(app).into(), revision, content: Pass::content_of(app) };
        self.replicas[replica].seen.last_pass.insert(name.into(), pass.clone());
        if let Some(id) = app["status"]["id"].as_u64() {
            return id;
        }
        self.history.ids.entry(pass.uid.clone()).or_default().push(tick);
        if let Some(earlier) = self.replicas[replica].seen.gave_id.insert(pass.uid.clone(), pass)
            && self.is_alive(replica)
            && !self.may_have_left(replica, name, &earlier)
            && !self.history.is_restored_since(earlier.tick)
        {
            self.trace
                .broken(format!("r{replica} has lost the status of {name}, and gives it a second ID"), None);
        }
        tick
    }

    pub fn check_cleanup(&mut self, replica: usize, app: &Value) {
        if !is_deleting(app) {
            self.trace.broken(
                format!("r{replica} cleans up {}, which nobody has deleted", app["metadata"]["name"]),
                None,
            );
        }
    }

    /// No `deleted` for an App that was there all along.
    pub fn check_deleted(&mut self, replica: usize, name: &str) {
        if !self.is_alive(replica) {
            return;
        }
        self.trace.count("deletions told");
        let seen = &mut self.replicas[replica].seen;
        let (pass, history) = (seen.last_pass.remove(name), &self.history);
        let Some(app) = self.model.etcd.get(&Key::new(APPS, HOME, name)) else { return };
        let was_there = match &pass {
            Some(pass) => pass.uid == uid(app),
            None => history.deleted_at.get(name).is_none_or(|deleted| *deleted < seen.started),
        };
        let since = pass.map_or(seen.started, |pass| pass.tick);
        let deleted = history.deleted_at.get(name).filter(|deleted| **deleted > seen.started);
        let is_taken_back = history.is_restored_since(deleted.map_or(since, |deleted| since.min(*deleted)));
        if was_there && !is_taken_back {
            let what = format!("r{replica} is told that {name} was deleted, though it was there all along");
            self.trace.broken(what, None);
        }
    }

    /// No write without the Lease.
    pub fn check_sending(&mut self, sent: &Sent) {
        if !sent.request.is_write() || sent.request.plural == LEASES {
            return;
        }
        self.trace.count(match &sent.request {
            request if !request.parameter("dryRun").is_empty() => "dry runs",
            request if request.name == "quoted" => "writes that are meant to be refused",
            _ => "writes",
        });
        self.history.last_active = Some(Instant::now());
        let lease = self.model.etcd.get(&Key::new(LEASES, HOME, NAME));
        let holds = lease.is_some_and(|lease| lease["spec"]["holderIdentity"] == identity(sent.replica));
        if self.setup.replicas > 1 && !holds {
            self.trace.broken(format!("r{} writes without the Lease", sent.replica), self.lease_limit());
        }
    }

    /// No write of a foreign object, and no delete of a child that has been wanted since before the pass began.
    pub fn check_carried_out(&mut self, sent: &Sent, revision_before: u64) {
        let Some(event) = self.model.etcd.since(revision_before).first().cloned() else { return };
        self.check_state_is_kept(sent.replica, &event);
        let Event { key, old: Some(old), .. } = &event else { return };
        let (replica, is_delete) = (sent.replica, sent.request.method == http::Method::DELETE);
        if self.history.foreign.contains(uid(old)) {
            return self
                .trace
                .broken(format!("r{replica} changes or deletes {key}, which is not its own"), None);
        }
        if sent.request.subresource == "status" {
            return self.check_addressee(sent, uid(old).into());
        }
        if !is_delete {
            return;
        }
        self.trace.count("children deleted");
        let app = key.name.split('-').next().unwrap_or_default();
        let name = if self.setup.is_world { WORLD } else { app };
        let hooks = self.replicas[replica].seen.hooks.get(name).into_iter().flatten();
        let pass_began = hooks.copied().rfind(|began| *began < sent.tick).unwrap_or(sent.tick);
        // One that has lost its reference is still the App's to apply, and so to replace.
        let applier = self.replicas[replica].seen.last_pass.get(app).map(|pass| pass.uid.as_str());
        if controller_of(old).or(applier).is_some_and(|owner| self.needs_replacing(owner, old, pass_began)) {
            return self.trace.count("deletes of a child with an immutable field");
        }
        let Some(owner) = controller_of(old) else {
            return self.trace.broken(format!("r{replica} deletes {key}, which has no controller"), None);
        };
        let orphaned = self.history.orphaned.get(owner);
        if orphaned.is_some_and(|since| *since < pass_began) {
            return self.trace.broken(format!("r{replica} deletes {key}, which was to be orphaned"), None);
        }
        let wanted_since = self.history.wanted_since.get(owner).and_then(|wanted| wanted.get(key));
        if wanted_since.is_some_and(|since| *since < pass_began) {
            self.trace
                .broken(format!("r{replica} deletes {key}, which its owner has wanted all along"), None);
        }
    }

    /// No status reaches a namesake of the App that it was set for.
    fn check_addressee(&mut self, sent: &Sent, uid: String) {
        let Some(id) = sent.request.body["status"]["id"].as_u64() else { return };
        let (replica, given) = (sent.replica, self.history.ids.entry(uid).or_default());
        if given.contains(&id) {
            return;
        }
        // The later checks are not to report the same again.
        given.push(id);
        let seen = &mut self.replicas[replica].seen;
        seen.gave_id.retain(|_, pass| pass.tick != id);
        let limit = self.history.is_restored_since(seen.started).then_some(limits::VERSION_REPEATS);
        self.trace.broken(format!("r{replica} gives {} the status of a namesake", sent.request.key()), limit);
    }

    pub fn check_no_panic(&mut self, replica: usize, manager: &Manager) {
        let metrics = manager.metrics();
        let is_panic = |line: &&str| line.starts_with("dynwatch_panics_total") && !line.ends_with(" 0");
        if let Some(line) = metrics.lines().find(is_panic) {
            self.trace.broken(format!("r{replica} has panicked: {line}"), None);
        }
    }
}
