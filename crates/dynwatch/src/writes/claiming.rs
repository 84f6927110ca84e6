//! How a pass claims what it reads. The claims go straight into the object's memory, so they also outlast a pass that
//! fails or is cancelled.

use std::sync::Arc;

use super::Scope;
use crate::{
    Availability, Kind,
    claims::{ClaimId, Question, Tally, Tap},
    informer::{Namespaces, View},
    object::Record,
    values::error::Result,
    watch::ErasedHandle,
};

impl Scope {
    fn tally<T>(&self, edit: impl FnOnce(&mut Tally) -> T) -> T {
        let is_world = self.writer.world_limit.is_some() && self.object().is_err();
        edit(self.ledger.lock().tally.get_or_insert_with(|| Tally::new(is_world).into()))
    }

    /// Refuses a question that is past the limits, or that comes after the pass has ended.
    pub fn count_question(&self, kind: &Kind, question: &Question) -> Result<()> {
        self.requests().check()?;
        self.tally(|tally| tally.count(kind, question))
    }

    /// The namespaces in which the object's own kind is watched.
    pub fn home(&self) -> &Namespaces {
        let handle = self.work.handle.as_ref().filter(|_| !self.work.key.namespace().is_empty());
        handle.map_or(&Namespaces::All, |handle| &handle.informer().identity.namespaces)
    }

    /// The claim comes before the view, so that no change falls between the two.
    pub(super) fn hold(&self, tap: &Arc<Tap>, question: &Question) -> (ClaimId, Arc<View>) {
        let claim = self.writer.reader.claim(tap, question, self.work.clone());
        let (id, view) = (claim.id(), tap.informer().view());
        self.tally(|tally| {
            tally.note_read(tap.informer(), &view);
            self.memory.lock().claims.add(claim, tally);
        });
        (id, view)
    }

    /// Has the pass run again when an object of a declared watch changes. A world runs for every change anyway.
    pub(super) fn follow(&self, handle: &ErasedHandle, object: &Record) -> Result<()> {
        if self.writer.world_limit.is_none() {
            let question = Question::named(object.namespace(), object.name(), true)?;
            self.hold(&self.writer.reader.tap_on(handle)?, &question);
        }
        Ok(())
    }

    /// Gives the view to read, or `None` if the kind is not installed. It is judged by the lane of `namespace`.
    pub async fn claim(
        &self,
        tap: &Arc<Tap>,
        question: &Question,
        namespace: &str,
    ) -> Result<Option<(ClaimId, Arc<View>)>> {
        tap.settle(|| self.tally(Tally::patient_until)).await;
        self.requests().check()?;
        let (id, view) = self.hold(tap, question);
        let lane = view.lane(namespace).ok().flatten();
        let availability = lane.map_or(&view.availability, |lane| &lane.availability);
        self.tally(|tally| tally.note_need(availability));
        // The claim alone would not tell of a change from one unknown state to another.
        let is_installed = view.installed(availability).inspect_err(|_| self.wait_for(view.wait))?;
        Ok(is_installed.then_some((id, view)))
    }

    /// The kinds that the pass has named, and that were not known to be installed.
    pub fn lacking(&self) -> Vec<Availability> {
        self.ledger.lock().tally.as_ref().map(|tally| tally.lacking.clone()).unwrap_or_default()
    }

    /// Whether a kind that the pass has named has come, gone or changed since.
    pub fn has_new_answers(&self) -> bool {
        self.ledger.lock().tally.as_ref().is_some_and(|tally| tally.has_new_answers())
    }

    /// Lets go of what earlier passes have claimed and this one has not.
    pub fn drop_old_claims(&self) {
        let ledger = self.ledger.lock();
        self.memory.lock().claims.keep_renewed(ledger.tally.as_deref());
    }

    pub fn has_old_claims(&self) -> bool {
        let ledger = self.ledger.lock();
        !self.memory.lock().claims.are_all_renewed(ledger.tally.as_deref())
    }
}
