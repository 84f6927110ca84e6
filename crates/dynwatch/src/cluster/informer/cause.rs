//! An event as the cause of a pass.

use super::{Event, Informer, Origin};
use crate::{
    object::Record,
    values::cause::{Cause, CauseType},
};

impl Informer {
    /// An object that is only listed or replayed is no news itself, so the cause is then the state of its kind.
    pub fn cause_of(&self, event: &Event<'_>) -> Cause {
        self.cause_here(event).in_cluster(self.transport.passport.as_ref().map(|passport| &passport.name))
    }

    fn cause_here(&self, event: &Event<'_>) -> Cause {
        let kind = &self.identity.kind;
        let of = |type_, object: &Record| Cause::of_object(type_, kind, object.key());
        match *event {
            Event::Availability { view, .. } => Cause::of_kind(kind, view.state()),
            Event::Object { old: Some(old), new: None, origin: Origin::Changed } => {
                of(CauseType::Deleted, old)
            }
            Event::Object { old, new: Some(new), origin: Origin::Changed } => match old {
                Some(old) if self.names_fields => {
                    of(CauseType::Updated, new).with_fields(old.fields_unlike(new))
                }
                None if !self.identity.selection.changes_only => of(CauseType::Added, new),
                _ => of(CauseType::Updated, new),
            },
            Event::Object { .. } => Cause::of_kind(kind, self.view().state()),
        }
    }
}
