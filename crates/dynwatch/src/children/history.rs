//! Which objects a pass has applied, and what earlier passes have sent for each.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;

use super::{
    ChildWriter,
    apply::Replacing,
    decide::{LastApply, Wanted},
    declared::has_kind,
};
use crate::{
    ApplyOutcome, Error, Key,
    base::random::HashSet,
    cluster::{ErasedSource, Informer},
    loops::{Fight, LoopStep},
    object::{ManagedFields, Record, group_kind, hash},
    request::{Place, forced_apply},
    values::error::Result,
};

/// An object's `Kind.group` and key. It has no version, so a child stays the same through a version switch.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct ChildId(String, Key);

impl ChildId {
    pub fn at(place: &Place) -> Self {
        Self(group_kind(&place.served.group, &place.served.kind), place.key.clone()).within(place.informer())
    }

    pub fn of(record: &Record) -> Self {
        Self(group_kind(record.group(), record.kind()), record.key())
    }

    /// Passes reach other clusters only through watches that they have asked for.
    pub fn within(self, watch: &Informer) -> Self {
        match watch.transport.passport.as_ref().filter(|_| watch.identity.is_claimed) {
            Some(passport) => Self(format!("{} {}", passport.uid, self.0), self.1),
            None => self,
        }
    }

    /// Stands for another way of writing to the object, which does not make it a wanted child.
    pub fn for_write(self, verb: &str) -> Self {
        Self(format!("{verb} {}", self.0), self.1)
    }
}

/// What a pass has applied or kept.
#[derive(Default)]
pub(super) struct WantedChildren {
    pub ids: HashSet<ChildId>,
    /// Hashes.
    uids: HashSet<u64>,
    /// All children of their kinds are kept, in the cluster with that UID or at home.
    pub watches: Vec<(String, ErasedSource)>,
}

impl WantedChildren {
    /// False if the child was wanted already.
    pub fn keep(&mut self, child: &Record, owners_name: &str) -> bool {
        // This id would be its namesake's at home.
        if !child.is_abroad(owners_name) {
            self.ids.insert(ChildId::of(child));
        }
        self.keep_uid(child)
    }

    pub fn keep_uid(&mut self, child: &Record) -> bool {
        self.uids.insert(hash(child.uid()))
    }

    pub fn has(&self, child: &Record, id: &ChildId, cluster: &str) -> bool {
        let keeps_it = |(place, watch): &(String, ErasedSource)| {
            place == cluster && has_kind(std::slice::from_ref(watch), child.group(), child.kind())
        };
        self.uids.contains(&hash(child.uid())) || self.ids.contains(id) || self.watches.iter().any(keeps_it)
    }
}

pub(super) struct ApplyHistory<'a> {
    children: ChildWriter<'a>,
    place: &'a Place,
    id: ChildId,
    pub last: Option<LastApply>,
    is_as_wanted: AtomicBool,
}

impl<'a> ApplyHistory<'a> {
    /// Also notes that the pass wants these writes to go on.
    pub fn resume(children: ChildWriter<'a>, place: &'a Place, id: ChildId) -> Self {
        children.state.lock().wanted.ids.insert(id.clone());
        let last = children.memory.lock().applied.get(&id).copied();
        Self { children, place, id, last, is_as_wanted: false.into() }
    }

    pub fn replacing(&self) -> Option<Replacing> {
        self.children.memory.lock().replaced.get(&self.id).copied()
    }

    pub fn note_replacing(&self, replacing: Replacing) {
        self.children.memory.lock().replaced.insert(self.id.clone(), replacing);
    }

    /// What is remembered now, unless the write was held or put off.
    pub fn if_as_wanted(&self) -> Option<LastApply> {
        self.children.memory.lock().applied.get(&self.id).copied().filter(|_| self.is_as_wanted.load(Relaxed))
    }

    pub fn note_needless(&self) {
        self.is_as_wanted.store(true, Relaxed);
        self.children.scope.sender.log.skip(self.place, "it is as wanted");
    }

    /// Asks the server, by a dry run of `body`. A refusal is left for the real write to deal with.
    pub async fn changes_nothing(&self, mut body: Value, manager: &str, whole: &Record) -> Result<bool> {
        body["metadata"]["uid"] = whole.uid().into();
        let trial =
            match self.children.scope.sender.apply(self.place, &forced_apply(manager).dry_run(), &body).await
            {
                Err(Error::Api(_)) => return Ok(false),
                answer => self.place.whole_record(&answer?)?,
            };
        let state = |object: &Record| (object.appliers().digest(manager), object.parse::<Value>().ok());
        Ok(state(&trial) == state(whole))
    }

    /// Before a write. It is a turn of a loop if it repeats our last one, or only follows from that.
    pub async fn begin(&self, wanted: &Wanted<'_>, existing: Option<&Record>) -> Result<LoopStep> {
        let Some(last) = self.last else { return Ok(LoopStep::None) };
        let rewrite = existing.and_then(|existing| last.rewrite_of(existing, wanted.manager));
        let follows_from_last = rewrite.is_some_and(|rewrite| self.children.loops.is_turn(rewrite));
        if follows_from_last || last.body == wanted.digest {
            self.begin_turn(wanted).await
        } else {
            Ok(LoopStep::None)
        }
    }

    /// Before a write that is a turn unless it is the first.
    pub async fn begin_turn(&self, wanted: &Wanted<'_>) -> Result<LoopStep> {
        let Some(last) = self.last else { return Ok(LoopStep::None) };
        let name_fight = async {
            let (field, rival) = match self.children.scope.sender.get_json(self.place).await? {
                Some(stored) => ManagedFields::of(&stored).rival(&wanted.fields, wanted.manager),
                None => ("all".into(), "whoever deletes it".into()),
            };
            let rival = if last.body == wanted.digest { rival } else { format!("{} itself", wanted.manager) };
            Ok(Some(Fight::new(self.place, (field, rival))))
        };
        self.children.loops.begin_turn(self.place, name_fight).await
    }

    /// Notes that `cached` is as wanted. `whole` is the same state with its body.
    pub fn remember(&self, wanted: &Wanted<'_>, cached: &Record, whole: &Record) {
        let last = LastApply::new(wanted, cached, whole);
        self.children.memory.lock().applied.insert(self.id.clone(), last);
    }

    /// Takes in the object as a write has left it.
    pub fn end(
        &self,
        step: LoopStep,
        wanted: &Wanted<'_>,
        before: Option<&Record>,
        answer: &[u8],
    ) -> Result<(Record, ApplyOutcome)> {
        let record = self.place.wrote(answer)?;
        let is_whole = self.place.selection().has_whole_objects();
        let whole = if is_whole { record.clone() } else { self.place.whole_record(answer)? };
        self.remember(wanted, &record, &whole);
        self.is_as_wanted.store(true, Relaxed);
        let outcome = match before {
            None => {
                tracing::info!("created {record:?}");
                ApplyOutcome::Created
            }
            Some(before) if before.resource_version() == record.resource_version() => ApplyOutcome::Unchanged,
            Some(_) => ApplyOutcome::Updated,
        };
        if outcome != ApplyOutcome::Unchanged {
            self.children.loops.count(step);
        }
        Ok((record, outcome))
    }
}
