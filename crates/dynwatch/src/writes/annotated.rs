//! Children that name their owner in annotations. The garbage collector ignores them, so a finalizer
//! holds the owner until they are deleted.

use std::sync::Arc;

use kube::api::Patch;
use serde_json::{Map, Value, json};

use super::{
    OWNERSHIP_ANNOTATIONS, Scope, Writer,
    request::{Place, as_manager},
};
use crate::{
    State,
    error::Result,
    object::{Link, Record},
    watch::{Group, Member},
};

impl Writer {
    fn is_our_annotated(&self, child: &Record) -> bool {
        child.controller().is_some_and(|owner| owner.link == Link::Annotation)
            && self.has_marked(child) != Some(false)
    }

    /// Whether `owner` has annotated children and not yet the finalizer, as after bulk adoption.
    pub fn lacks_children_finalizer(&self, owner: &Record) -> bool {
        let has_some = |member: Arc<Member>| {
            let ours = |child: &Record| self.is_our_annotated(child);
            member.view().readable_stores().any(|store| store.owned_by_uid(owner.uid()).iter().any(ours))
        };
        self.owned.iter().flat_map(Group::members).any(has_some)
            && !owner.finalizers().contains(&self.children_finalizer)
    }
}

impl Scope {
    /// For an object being deleted: deletes (or orphans) the children that the garbage collector ignores,
    /// and then lets the object go. Where some may be unseen, it waits for their watch instead.
    pub async fn release_children(&self) -> Result<()> {
        let finalizer = &self.writer.children_finalizer;
        if !self.object()?.finalizers().contains(finalizer) {
            return Ok(());
        }
        self.writer.note(self.object()?, true);
        let (spare, mut saw_all) = (self.writer.orphaning.lock().contains(self.object()?.uid()), true);
        for group in &self.writer.owned {
            group.check_enumerated()?;
            for member in group.members() {
                let (children, complete) =
                    self.controlled_children(&member, &[State::Ready, State::Terminating])?;
                saw_all &= complete;
                for child in children.iter().filter(|child| self.writer.is_our_annotated(child)) {
                    if spare {
                        self.disown(&member, child).await?
                    } else {
                        self.delete(&member, child).await?
                    }
                }
            }
        }
        if saw_all { self.set_finalizer(finalizer, false).await } else { Ok(()) }
    }

    async fn disown(&self, member: &Member, child: &Record) -> Result<()> {
        let annotations = Map::from_iter(OWNERSHIP_ANNOTATIONS.map(|name| (name.into(), Value::Null)));
        let patch =
            json!({"metadata": {"resourceVersion": child.resource_version(), "annotations": annotations}});
        let (place, params) = (Place::find(member, child.key())?, as_manager(&self.writer.field_manager));
        place.wrote(&self.requests().patch(&place, &params, Patch::Merge(&patch)).await?).map(drop)
    }
}
