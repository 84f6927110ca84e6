//! Everything that changes the cluster, and the guards around it.

mod adopt;
mod annotated;
mod applied;
mod apply;
mod condition;
mod desired;
mod fields;
mod finalizer;
mod own_writes;
mod ownership;
mod prune;
mod request;
mod scope;
mod status;

use std::{collections::HashSet, sync::Arc, time::Instant};

pub use adopt::{Adoption, AdoptionOutcome, AdoptionReport};
pub(crate) use adopt::{Direction, change_ownership};
pub use applied::{Applied, ApplyOutcome};
pub use apply::Apply;
pub use condition::Condition;
pub use desired::{Desired, Partial};
pub(crate) use own_writes::OwnWrites;
pub use ownership::{Ownable, Owner};
use parking_lot::{Mutex, RwLock};
pub(crate) use request::Requests;
pub(crate) use scope::{Memory, Scope};

use crate::{
    Error,
    error::Result,
    object::{OWNER_KEY, OWNER_KIND, OWNER_UID, Record},
    server::Transport,
    watch::{Group, Member},
};

/// The annotation that names the controller which applied an object, and so may prune it.
const APPLIED_BY: &str = "dynwatch/applied-by";
/// All that a child loses when it is released.
const OWNERSHIP_ANNOTATIONS: [&str; 4] = [OWNER_KEY, OWNER_KIND, OWNER_UID, APPLIED_BY];

/// Whether this replica may write.
#[derive(Debug)]
pub(crate) enum Gate {
    NoElection,
    /// Checked against the clock at each write, so that a paused process cannot write late.
    Until(RwLock<Option<Instant>>),
}

impl Gate {
    pub fn is_open(&self) -> bool {
        match self {
            Self::NoElection => true,
            Self::Until(until) => until.read().is_some_and(|until| Instant::now() < until),
        }
    }

    pub fn open_until(&self, time: Option<Instant>) {
        if let Self::Until(until) = self {
            *until.write() = time;
        }
    }
}

/// What one controller writes with.
pub(crate) struct Writer {
    pub transport: Arc<Transport>,
    pub gate: Arc<Gate>,
    pub field_manager: String,
    /// The value of [`APPLIED_BY`]. Unlike the field manager, it cannot be overridden.
    pub mark: String,
    /// Holds an owner until its annotated children are deleted.
    pub children_finalizer: String,
    pub owned: Vec<Group>,
    pub has_cleanup: bool,
    pub own_writes: OwnWrites,
    /// The UIDs of owners whose deletion is to spare their children. The garbage collector takes its
    /// `orphan` finalizer away within moments, so a pass may come too late to see it.
    pub orphaning: Mutex<HashSet<String>>,
}

impl Writer {
    /// Takes in an event of an object that the controller reconciles or reports on.
    pub fn note(&self, object: &Record, exists: bool) {
        if !exists {
            self.own_writes.forget(object);
            self.orphaning.lock().remove(object.uid());
        } else if object.is_deleting() && object.finalizers().iter().any(|finalizer| finalizer == "orphan") {
            self.orphaning.lock().insert(object.uid().into());
        }
    }

    pub fn check_owned(&self, member: &Member) -> Result<()> {
        let reason = || format!("the controller {} must declare that watch with `owns`", self.mark);
        let declared = self.owned.iter().any(|group| group.contains(member));
        declared.then_some(()).ok_or_else(|| Error::invalid("write to", &member.kind().to_string(), reason()))
    }

    fn has_marked(&self, record: &Record) -> Option<bool> {
        marked_as(record, &self.mark)
    }
}

/// `None` if the object has no mark.
fn marked_as(record: &Record, mark: &str) -> Option<bool> {
    record.annotations().get(APPLIED_BY).map(|found| found == mark)
}
