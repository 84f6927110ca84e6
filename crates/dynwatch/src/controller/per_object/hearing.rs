//! What becomes of the event of a child: a pass over its owner, or a line in the history.

use crate::{
    cluster::{Event, Origin, Work},
    controller::state::ControllerState,
    pass::{Attention, ChildEvent, Hearing, Ignored, Loan, Sight},
    schedule::Priority,
    values::cause::Cause,
};

fn cause_of(ChildEvent { handle, old, new, .. }: &ChildEvent) -> Cause {
    handle.informer().cause_of(&Event::Object {
        old: old.as_ref(),
        new: new.as_ref(),
        origin: Origin::Changed,
    })
}

impl ControllerState {
    /// Queues an object because something else has changed.
    pub(super) fn wake(&self, work: Work, cause: &Cause) {
        self.memories.note_outside_change(&work);
        self.enqueue(work, Priority::High, cause);
    }

    /// False if the owner is to be woken.
    pub(super) fn puts_aside(&self, owner: &Work, event: impl Fn() -> ChildEvent) -> bool {
        let Some(memory) = self.memories.existing(owner) else { return false };
        let hearing = memory.attention.lock().hear(&event);
        let sight = match hearing {
            Hearing::Wake => return false,
            Hearing::Later => return true,
            Hearing::Compare(sight) => sight,
        };
        let event = event();
        let settled =
            event.new.as_ref().and_then(|child| memory.children.lock().settled(event.handle.id(), child));
        sight.ignores(&event, settled).inspect(|why| self.note_ignored(owner, &event, *why)).is_some()
    }

    fn note_ignored(&self, owner: &Work, event: &ChildEvent, why: Ignored) {
        self.metrics.count_ignored(why);
        if let Some(recorder) = &self.recorder {
            recorder.ignored(self, owner, &cause_of(event));
        }
    }
}

/// Lasts as long as a pass. However that ends, the events that it has held back are then heard again.
pub(super) struct Deferral<'a> {
    controller: &'a ControllerState,
    loan: &'a Loan,
    pub sight: Option<Sight>,
}

impl<'a> Deferral<'a> {
    pub fn new(controller: &'a ControllerState, loan: &'a Loan) -> Self {
        *loan.memory.attention.lock() = Attention::Beginning;
        Self { controller, loan, sight: None }
    }
}

impl Drop for Deferral<'_> {
    fn drop(&mut self) {
        let Self { controller, loan, sight } = self;
        let events = loan.memory.attention.lock().end_pass(sight.take());
        for event in events {
            // An owner that has gone meanwhile has been queued for that.
            if !controller.puts_aside(&loan.work, || event.clone())
                && controller.memories.is_cached(&loan.work)
            {
                controller.wake(loan.work.clone(), &cause_of(&event));
            }
        }
    }
}
