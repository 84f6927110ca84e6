//! On whose behalf a pass writes, and changes to the metadata of that object.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use serde_json::{Value, json};

use super::{
    events::Events,
    objects::{as_manager, metadata_patch},
    place::Place,
    sender::Sender,
    tether::Tether,
};
use crate::{
    Error,
    base::skips::{Skipped, Skips},
    cluster::{ErasedHandle, Work},
    object::{CREATED_AS, Record},
    schedule::Wakeups,
    values::error::Result,
};

const CONFLICT_RETRIES: usize = 4;

/// The names under which one controller writes. All are stored in the cluster.
pub(crate) struct Author {
    pub field_manager: String,
    /// Those of the operator that this one has replaced.
    pub former_managers: Vec<String>,
    /// The value of `dynwatch/applied-by`. Unlike the field manager, it cannot be overridden.
    pub mark: String,
    /// The finalizer that holds an owner of annotated children, and the label on children of kinds that a pass names.
    pub qualified_name: String,
    pub(super) events: Events,
}

impl Author {
    /// `slug` is the controller's name as it can stand in a finalizer.
    pub fn new(manager: &str, controller: &str, slug: &str, field_manager: Option<String>) -> Self {
        let mark = format!("{manager}/{controller}");
        Self {
            field_manager: field_manager.unwrap_or_else(|| mark.clone()),
            former_managers: Vec::new(),
            mark,
            qualified_name: format!("{manager}.dynwatch/{slug}"),
            events: Events::new(format!("{manager}/{slug}")),
        }
    }

    /// `None` if the object has no mark.
    pub fn has_marked(&self, object: &Record) -> Option<bool> {
        object.has_mark(&self.mark)
    }

    /// A copy has the mark too, but no entry of ours in its `managedFields`, and another name than it was created as. The mark
    /// is the default field manager, which the controller may have had before.
    pub fn has_applied(&self, object: &Record) -> bool {
        let appliers = object.appliers();
        let is_own_key = |key: String| key.split_once('/') == Some((object.namespace(), object.name()));
        [&self.field_manager, &self.mark].iter().any(|manager| appliers.digest(manager).is_some())
            || (object.annotation(CREATED_AS).is_some_and(is_own_key)
                && self.has_marked(object) == Some(true))
    }
}

/// The object that a pass is for.
pub(crate) struct Primary {
    pub handle: Arc<ErasedHandle>,
    /// As the pass was given it.
    pub given: Record,
    /// With the pass's own changes to it. The lock is held over each such write, so they are made one at a time.
    pub latest: tokio::sync::Mutex<Record>,
    is_outdated: AtomicBool,
    lacks_event: AtomicBool,
}

impl Primary {
    pub fn place(&self) -> Result<Place> {
        Place::find(&self.handle, self.given.key())
    }

    /// We write on top of a change that this pass never saw. Another pass is due: after a relist, no event would report
    /// that change.
    pub fn note_unseen_change(&self) {
        self.is_outdated.store(true, Relaxed);
        self.note_held_event(true);
    }

    /// Whether the pass has judged by an older state than a write has found.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Relaxed)
    }

    pub fn note_held_event(&self, is_held: bool) {
        self.lacks_event.fetch_or(is_held, Relaxed);
    }

    /// True, once, after someone else's change whose event will cause no pass.
    pub fn take_held_event(&self) -> bool {
        self.lacks_event.swap(false, Relaxed)
    }
}

/// What each job of a pass works with.
pub(crate) struct Scope {
    pub author: Arc<Author>,
    pub sender: Sender,
    pub work: Work,
    pub wakeups: Wakeups,
    /// `None` after a deletion, and for a world's objects that have no owner.
    primary: Option<Primary>,
}

impl Scope {
    pub fn new(author: Arc<Author>, mut sender: Sender, work: Work, object: Option<Record>) -> Self {
        sender.tether = work
            .handle
            .as_ref()
            .zip(object.as_ref())
            .and_then(|(handle, object)| Tether::new(handle, object));
        let primary = work.handle.clone().zip(object).map(|(handle, given)| Primary {
            handle,
            latest: given.clone().into(),
            given,
            is_outdated: false.into(),
            lacks_event: false.into(),
        });
        Self { author, sender, work, wakeups: Wakeups::default(), primary }
    }

    pub fn primary(&self) -> Result<&Primary> {
        self.primary.as_ref().ok_or_else(|| Error::invalid("call", "", "the object has been deleted"))
    }

    /// As the pass was given it.
    pub fn object(&self) -> Result<&Record> {
        Ok(&self.primary()?.given)
    }

    pub fn skips(&self) -> &Arc<Skips> {
        &self.sender.layers.transport.skips
    }

    /// True on a standby, which is to leave out `what`.
    pub fn leaves_to_leader(&self, what: &str) -> bool {
        let line = || format!("{} leaves {what} to the leader", self.author.mark);
        self.skips().note(Skipped::Standby, usize::from(self.sender.is_standby), line);
        self.sender.is_standby
    }

    /// In one write, so that the object is held all along.
    pub async fn swap_finalizers(&self, unwanted: &[String], wanted: Option<&String>) -> Result<()> {
        let change = |object: &Record| {
            let before = object.finalizers();
            let mut finalizers = Vec::from_iter(
                before.iter().filter(|name| !unwanted.contains(name) || Some(*name) == wanted),
            );
            finalizers.extend(wanted.filter(|name| !before.contains(name)));
            Ok((!finalizers.iter().copied().eq(&before)).then(|| json!({"finalizers": finalizers})))
        };
        self.patch_metadata(wanted.is_some(), change).await
    }

    /// `change` gives the fields of the metadata to set, or `None` if the object is as wanted.
    ///
    /// It is a patch with the resourceVersion: an apply would erase this manager's other fields, and would create the
    /// object again if it had just gone.
    pub async fn patch_metadata(
        &self,
        is_adding: bool,
        mut change: impl FnMut(&Record) -> Result<Option<Value>>,
    ) -> Result<()> {
        let primary = self.primary()?;
        let mut object = primary.latest.lock().await;
        let mut retries = 0..CONFLICT_RETRIES;
        while let Some(metadata) = change(&object)? {
            let place = primary.place()?;
            let patch = metadata_patch(&object, metadata);
            let patched =
                match self.sender.merge(&place, &as_manager(&self.author.field_manager), &patch).await {
                    Err(error) if error.is_object_gone() && !is_adding => return Ok(()),
                    // Adding is right whatever else has changed. Removing is not: the change may call for more clean-up.
                    Err(error) if error.is_conflict() && is_adding && retries.next().is_some() => {
                        let stored = self.sender.get_record(&place).await?;
                        *object = stored
                            .filter(|stored| stored.uid() == object.uid() && !stored.is_deleting())
                            .ok_or(error)?;
                        primary.note_unseen_change();
                        continue;
                    }
                    answer => place.wrote(&answer?)?,
                };
            // Removing the last finalizer deletes the object, and the answer does not say so otherwise.
            if patched.is_deleting() && patched.resource_version() == object.resource_version() {
                place.store.deleted(&patched);
            }
            *object = patched;
            break;
        }
        Ok(())
    }
}
