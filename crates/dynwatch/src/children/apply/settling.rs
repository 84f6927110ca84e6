//! Notes what an apply has settled, and ends the same apply early while that holds.

use super::{Application, ApplyOptions, ApplyOutcome};
use crate::{
    Key,
    children::{
        ChildWriter, Given, Relation,
        history::ChildId,
        settled::{Finding, Settled},
    },
    cluster::ErasedHandle,
    object::{OWNER_KEY, OWNER_KIND, Record, hash},
    request::Place,
};

impl ChildWriter<'_> {
    /// A hash of all that the body which is sent is made from, but for the child itself.
    pub(super) fn request(&self, handle: &ErasedHandle, options: &ApplyOptions, given: &Given) -> u64 {
        let ApplyOptions {
            relation,
            adopt,
            in_owners_namespace,
            instance,
            once,
            adds_keys,
            initial,
            nulls,
            replace,
        } = options;
        let options = (
            relation,
            adopt,
            in_owners_namespace,
            instance,
            once,
            adds_keys,
            initial,
            nulls,
            replace.is_some(),
        );
        let owner = self.scope.object().ok().map(|owner| {
            (owner.uid(), owner.api_version(), [OWNER_KEY, OWNER_KIND].map(|name| owner.annotation(name)))
        });
        hash(&(given, options, owner, handle.id(), handle.view().answers))
    }

    /// The child, if the last pass has made the same request and nothing has come of it since.
    pub(super) fn find_settled(
        &self,
        handle: &ErasedHandle,
        options: &ApplyOptions,
        given: &Given,
        request: u64,
    ) -> Option<Record> {
        // These have more to see to than the child.
        if options.once || self.has_named(handle) {
            return None;
        }
        let [namespace, name] = match given.namespace_and_name() {
            [_, name] if !handle.view().stores.namespaced => ["", name],
            ["", name] => [self.scope.object().ok()?.namespace(), name],
            both => both,
        };
        let place = Place::find(handle, Key::new(namespace, name)).ok()?;
        let child = place.cached().filter(|child| !child.is_kept() && !child.is_deleting())?;
        let settled = self.memory.lock().settled.of(handle.id(), &child)?;
        if settled.request != request || !settled.holds_for(&child) {
            return None;
        }
        self.scope.sender.log.skip(&place, "it is as wanted");
        let mut state = self.state.lock();
        state.wanted.ids.insert(ChildId::at(&place));
        state.settled.push(settled.found_again(&child));
        Some(child)
    }

    pub(super) fn end_apply(&self, child: &Record, relation: Relation) {
        // By its UID too, since another group may serve the same object.
        let is_new = self.state.lock().wanted.keep_uid(child);
        if is_new && relation == Relation::Controlled && self.scope.author.has_applied(child) {
            self.guarding.note_wanted();
        }
        let mut state = self.state.lock();
        state.unfinished = state.unfinished.saturating_sub(1);
    }
}

impl Application<'_> {
    pub(super) fn note_settled(&self, request: u64, (child, outcome): &(Record, ApplyOutcome)) {
        let is_written = *outcome != ApplyOutcome::Unchanged;
        let last = self.history.if_as_wanted().filter(|_| !self.options.once);
        // Events tell how the cache changes, so they say nothing of a state that only a read has shown.
        let is_cached = || self.place.cached().is_some_and(|cached| cached.has_version_of(child));
        if (last.is_some() || self.options.once) && (is_written || is_cached()) {
            let (manager, is_metadata_only) = (&self.tie.field_manager, self.place.selection().metadata_only);
            let settled = Settled::new(
                child,
                &Finding { watch: self.handle.id(), request, last, manager, is_written, is_metadata_only },
            );
            self.children.state.lock().settled.push(settled);
        }
    }
}
