//! What a pass reads, and is run again for.
//!
//! The controller's `Reader` checks a question against its `permit`s, and finds a watch that can answer it. The pass then
//! claims the answer. Claims go straight into the object's memory, where they are `held`, so they also outlast a pass
//! that fails or is cancelled. Each cluster `abroad` has a reader of its own.

mod abroad;
mod held;
mod objects;
mod permit;
mod presence;
mod reader;

use std::sync::Arc;

pub(crate) use abroad::{MAX_CLUSTERS, Travel};
pub(crate) use held::{ClaimLimits, Held, Tally};
use parking_lot::Mutex;
pub(crate) use permit::{Permit, Permits};
pub use presence::Presence;
pub(crate) use reader::Reader;

use crate::{
    Availability, Kind,
    base::skips::Skipped,
    cluster::{ClaimId, ErasedHandle, Informer, Namespaces, Question, Tap, View, WakeReason},
    object::Record,
    request::Scope,
    values::{
        cause::{Cause, CauseType},
        error::Result,
    },
};

#[derive(Clone, Copy)]
pub(crate) struct Reads<'a> {
    pub scope: &'a Scope,
    pub reader: &'a Reader,
    pub held: &'a Mutex<Held>,
    pub tally: &'a Mutex<Tally>,
}

impl<'a> Reads<'a> {
    /// Refuses a question that is past the limits, or that comes after the pass has ended.
    pub fn count(&self, kind: &Kind, question: &Question) -> Result<()> {
        self.scope.sender.check_running()?;
        self.tally.lock().count(kind, question, self.reader.passport().map(|passport| passport.number))
    }

    /// The namespace whose limits the pass's questions count against.
    pub fn asker(&self) -> &'a str {
        self.scope.work.key.namespace()
    }

    /// The namespaces in which the object's own kind is watched, or the cluster's for an object that is in none of them.
    pub fn home(&self) -> &'a Namespaces {
        let work = &self.scope.work;
        let handle = work
            .handle
            .as_ref()
            .filter(|handle| !work.key.namespace().is_empty() && self.reader.is_for(handle));
        handle.map_or(&self.reader.registry().namespaces, |handle| &handle.informer().identity.namespaces)
    }

    /// The claim comes before the view, so that no change falls between the two.
    pub fn hold(&self, tap: &Arc<Tap>, question: &Question) -> (ClaimId, Arc<View>) {
        let claim = tap.claim(question, &self.reader.alarm, self.scope.work.clone());
        let id = claim.id();
        let view = tap.informer().view();
        let mut tally = self.tally.lock();
        tally.note_read(tap.informer(), &view);
        self.held.lock().add(claim, &mut tally);
        (id, view)
    }

    /// Like [`Self::hold`], after waiting for a watch that is new. `None` if the kind is not installed, as judged by the
    /// lane of `namespace`.
    pub async fn claim(
        &self,
        tap: &Arc<Tap>,
        question: &Question,
        namespace: &str,
    ) -> Result<Option<(ClaimId, Arc<View>)>> {
        tap.settle(|| self.tally.lock().patient_until()).await;
        self.scope.sender.check_running()?;
        let (id, view) = self.hold(tap, question);
        let availability = availability_in(&view, namespace);
        self.note_need(availability);
        // The claim alone would not tell of a change from one unknown state to another.
        let is_installed =
            view.installed(availability).inspect_err(|_| self.scope.wakeups.wait_for(view.wait))?;
        Ok(is_installed.then_some((id, view)))
    }

    /// Has the pass run again when an object of a declared watch changes.
    pub fn follow(&self, handle: &ErasedHandle, object: &Record) -> Result<()> {
        let question = Question::named(object.namespace(), object.name(), true)?;
        let abroad = self.reader_of(handle);
        let reads = self.through(abroad.as_deref());
        reads.hold(&reads.reader.tap_on(handle, self.asker())?, &question);
        Ok(())
    }

    /// Has the pass run again when an object of this kind goes or changes hands, also outside the watch's selectors.
    pub async fn await_removal(&self, handle: &ErasedHandle, obstacle: &Record) {
        let abroad = self.reader_of(handle);
        if let Err(error) = Box::pin(self.through(abroad.as_deref()).claim_removal(handle, obstacle)).await {
            let line =
                || format!("cannot look out for {obstacle}, so an owner waits out its backoff: {error}");
            self.scope.skips().note(Skipped::Lookout, 1, line);
        }
    }

    async fn claim_removal(&self, handle: &ErasedHandle, obstacle: &Record) -> Result<()> {
        let question = Question::removal_of(obstacle)?;
        let tap = self.reader.tap_beside(handle, obstacle, self.asker())?;
        tap.settle(|| self.tally.lock().patient_until()).await;
        let claim = tap.claim(&question, &self.reader.alarm, self.scope.work.clone());
        let id = claim.id();
        self.held.lock().obstacles.push(claim);
        let view = tap.informer().view();
        let is_installed = view.installed(availability_in(&view, obstacle.namespace()))?;
        if is_installed && tap.has_missed_removal(id, &question, &view, self.asker()).await? {
            let cause = Cause::of_object(CauseType::Deleted, handle.kind(), obstacle.key());
            self.reader.alarm.wake(&self.scope.work, WakeReason::Input, &cause, None);
        }
        Ok(())
    }

    /// The kinds that the pass has named, and that were not known to be installed.
    pub fn lacking(&self) -> Vec<Availability> {
        self.tally.lock().lacking.clone()
    }

    /// Those that the pass has read through.
    pub fn watches(&self) -> Vec<Arc<Informer>> {
        self.tally.lock().watches()
    }

    /// Whether a kind that the pass has named has come, gone or changed since.
    pub fn has_new_answers(&self) -> bool {
        self.tally.lock().has_new_answers()
    }

    /// Lets go of what earlier passes have claimed and this one has not.
    pub fn drop_old_claims(&self) {
        let tally = self.tally.lock();
        self.held.lock().keep_renewed(&tally);
    }

    pub fn has_old_claims(&self) -> bool {
        let tally = self.tally.lock();
        !self.held.lock().are_all_renewed(&tally)
    }
}

fn availability_in<'a>(view: &'a View, namespace: &str) -> &'a Availability {
    view.lane(namespace).ok().flatten().map_or(&view.availability, |lane| &lane.availability)
}
