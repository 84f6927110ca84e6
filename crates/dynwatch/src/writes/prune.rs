//! Deleting children.

use std::sync::Arc;

use super::{Scope, request::Place, scope::ChildId};
use crate::{
    Error, State,
    error::Result,
    informer::{LaneView, View},
    object::Record,
    watch::{Group, Member},
};

impl Scope {
    /// The lanes that can hold children of the object being reconciled.
    ///
    /// Only annotated children lie outside its namespace, so other namespaces' trouble does not count
    /// unless it has some.
    pub fn lanes_with_children<'a>(&self, view: &'a View) -> Result<Vec<&'a LaneView>> {
        let subject = self.subject()?;
        let latest = subject.latest.try_lock().map(|latest| latest.finalizers());
        let has_annotated =
            latest.is_ok_and(|finalizers| finalizers.contains(&self.writer.children_finalizer));
        match subject.given.namespace() {
            namespace if namespace.is_empty() || has_annotated => {
                view.check_namespaces_known()?;
                Ok(view.lanes.values().collect())
            }
            namespace => Ok(Vec::from_iter(view.lane(namespace)?)),
        }
    }

    /// Spares a child from pruning in this pass.
    pub fn keep(&self, child: &Record) {
        self.ledger.lock().wanted.insert(ChildId::of(child));
    }

    /// This controller's children that the pass neither applied nor kept; none after a failed apply.
    pub fn unwanted(&self, kinds: &[Group]) -> Result<Vec<(Arc<Member>, Record)>> {
        let mut unwanted = Vec::new();
        if self.ledger.lock().unfinished > 0 {
            return Ok(unwanted);
        }
        for member in kinds.iter().flat_map(Group::members) {
            self.writer.check_owned(&member)?;
            for child in self.controlled_children(&member, &[State::Ready])?.0 {
                let is_wanted = self.ledger.lock().wanted.contains(&ChildId::of(&child));
                if !is_wanted && self.writer.has_marked(&child) == Some(true) {
                    unwanted.push((member.clone(), child));
                }
            }
        }
        Ok(unwanted)
    }

    pub async fn prune(&self, kinds: &[Group]) -> Result<()> {
        let unwanted = self.unwanted(kinds)?;
        if unwanted.is_empty() {
            return Ok(());
        }
        self.check_owner_is_current().await?;
        let mut first_error = None;
        for (member, child) in unwanted {
            first_error = first_error.or(self.delete(&member, &child).await.err());
        }
        first_error.map_or(Ok(()), Err)
    }

    /// What is unwanted was judged from the cached owner, which may lag behind its children: another
    /// replica can have made them for a newer spec.
    async fn check_owner_is_current(&self) -> Result<()> {
        let subject = self.subject()?;
        let (owner, place) =
            (subject.latest.lock().await, Place::find(&subject.member, subject.given.key())?);
        let stored = self.requests().get(&place).await?.map(|body| place.record(&body)).transpose()?;
        stored
            .filter(|stored| stored.resource_version() == owner.resource_version())
            .map(drop)
            .ok_or_else(|| Error::conflict(place.doing("prune the children of")))
    }

    /// Those in lanes whose state is `trusted`, and whether that was all lanes. If not, the pass is run
    /// again when the watch changes.
    pub(super) fn controlled_children(
        &self,
        member: &Member,
        trusted: &[State],
    ) -> Result<(Vec<Record>, bool)> {
        let (view, uid, mut children) = (member.view(), self.object()?.uid(), Vec::new());
        let lanes = self.lanes_with_children(&view);
        let mut complete = lanes.is_ok();
        for lane in lanes.unwrap_or_default() {
            match lane.state() {
                State::Absent => {}
                state if trusted.contains(&state) => children.extend(lane.store.owned_by_uid(uid)),
                _ => complete = false,
            }
        }
        if !complete {
            self.wait_for(view.wait);
        }
        children
            .retain(|child| !child.is_deleting() && child.controller().is_some_and(|owner| owner.uid == uid));
        Ok((children, complete))
    }

    /// Deletes exactly this state of an object.
    pub async fn delete(&self, member: &Member, object: &Record) -> Result<()> {
        self.writer.check_owned(member)?;
        let place = match Place::find(member, object.key()) {
            Err(Error::Unavailable(unavailable)) if unavailable.state() == State::Absent => return Ok(()),
            place => place?,
        };
        if (object.group(), object.kind()) != (&place.served.group, &place.served.kind) {
            return Err(Error::invalid(
                "object to delete",
                &format!("{object:?}"),
                format!("the watch is of {}", member.kind()),
            ));
        }
        self.requests().delete(&place, object).await?;
        tracing::info!("deleted {object:?}");
        Ok(())
    }
}
