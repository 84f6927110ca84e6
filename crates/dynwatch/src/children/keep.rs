//! Children that are marked to be kept.
//!
//! The garbage collector would delete one with its owner, so it loses its reference. It names the owner in annotations
//! instead, and so is still repaired and judged. When the mark goes, the reference comes back.

use std::sync::Arc;

use kube::core::PartialObjectMeta;

use super::{ChildWriter, Declared, adopt::ownership_patch, ownership::WITHHELD};
use crate::{
    Error, Owner, State,
    cluster::{ErasedHandle, ErasedSource},
    object::{Link, Record, managed::SHARED_MARK},
    reads::Reader,
    request::{Author, Place, as_manager},
    values::error::Result,
};

/// Whether a child that names `owner` has a reference though it is kept, or lacks it though it no longer is.
fn is_misattached(child: &Record, owner: &Record, author: &Author) -> bool {
    let Some(link) = child.owners().find(|named| named.uid == owner.uid()).map(|named| named.link) else {
        return false;
    };
    let is_due = match link {
        Link::Annotation => child.annotation(WITHHELD).is_some() && !child.is_kept(),
        Link::Controller | Link::Reference => child.is_kept(),
    };
    let is_ours = || match link {
        Link::Reference => child.has_mark(SHARED_MARK).unwrap_or_else(|| child.controller().is_none()),
        Link::Controller | Link::Annotation => author.has_marked(child) != Some(false),
    };
    is_due && !child.is_deleting() && is_ours()
}

pub(crate) fn misattached(
    declared: &Declared,
    reader: &Reader,
    author: &Author,
    owner: &Record,
) -> Vec<(Arc<ErasedHandle>, Record)> {
    let mut found = Vec::new();
    for handle in declared.owned.iter().flat_map(ErasedSource::members).chain(reader.child_watches()) {
        let view = handle.view();
        let children = match owner.namespace() {
            "" => view.readable_stores().flat_map(|store| store.owned_by_uid(owner.uid())).collect(),
            home => view
                .lane(home)
                .ok()
                .flatten()
                .filter(|lane| lane.state().is_readable())
                .map(|lane| lane.store.owned_by_uid(owner.uid()))
                .unwrap_or_default(),
        };
        let due = children.into_iter().filter(|child| is_misattached(child, owner, author));
        found.extend(due.map(|child| (handle.clone(), child)));
    }
    found
}

impl ChildWriter<'_> {
    /// Takes the reference off each child that is kept, and gives it back to each that no longer is. False if one has
    /// changed meanwhile, whose event will bring another try.
    pub async fn detach_kept(&self) -> Result<bool> {
        let Ok(owner) = self.scope.object() else { return Ok(true) };
        let mut result = Ok(());
        let mut is_done = true;
        for (handle, child) in misattached(self.declared, self.reads.reader, &self.scope.author, owner) {
            let written = Box::pin(self.reattach(&handle, &child, &Owner::of(owner))).await;
            is_done &= !written.as_ref().is_err_and(Error::is_conflict);
            result =
                result.and(self.bear_refusal(written, "a child that is to be kept may go with its owner"));
        }
        result.map(|()| is_done)
    }

    /// Like [`Self::detach_kept`], for a pass in which no reconciler names the owner's kinds. Also false while a watch is
    /// starting, and the pass then waits for that.
    pub async fn detach_all_kept(&self) -> Result<bool> {
        let mut has_seen_all = true;
        for view in self.owned_kinds()?.iter().flat_map(ErasedSource::members).map(|handle| handle.view()) {
            if self.lanes_with_children(&view).is_ok_and(|lanes| {
                lanes.iter().any(|lane| matches!(lane.state(), State::Probing | State::Syncing))
            }) {
                self.scope.wakeups.wait_for(view.wait);
                has_seen_all = false;
            }
        }
        Ok(self.detach_kept().await? && has_seen_all)
    }

    async fn reattach(&self, handle: &ErasedHandle, child: &Record, owner: &Owner) -> Result<()> {
        let before: PartialObjectMeta = child.parse()?;
        let mut after = before.clone();
        let is_controlled = child.controller().is_some_and(|named| named.uid == owner.uid());
        match child.is_kept() {
            true => owner.withhold(&mut after, is_controlled)?,
            false => owner.stop_withholding(&mut after)?,
        }
        let place = Place::find(handle, child.key())?;
        let patch = ownership_patch(child, before.metadata, after.metadata);
        match self.scope.sender.merge(&place, &as_manager(&self.scope.author.field_manager), &patch).await {
            Err(error) if error.is_object_gone() => return Ok(()),
            answer => place.wrote(&answer?)?,
        };
        let fate = if child.is_kept() {
            "is marked to be kept, and will outlive its owner"
        } else {
            "will go with its owner again"
        };
        tracing::info!("{child:?} {fate}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{
        Partial,
        children::samples::{applied, author, owner, with},
        testing::{record, seeded},
    };

    #[test]
    fn only_our_own_kept_children_lose_their_reference() {
        let plain =
            json!([{"apiVersion": "example.com/v1", "kind": "Widget", "name": "owner", "uid": "owner"}]);
        for (keep, mark, is_controlled, expected) in [
            ("true", Some("m/c"), true, true),
            ("true", None, true, true),
            ("false", Some("m/c"), true, false),
            ("true", Some("m/other"), true, false),
            ("true", Some("shared"), false, true),
            ("true", Some("m/other"), false, false),
        ] {
            let mut metadata = json!({"annotations": {"dynwatch/keep": keep, "dynwatch/applied-by": mark}});
            if !is_controlled {
                metadata["ownerReferences"] = plain.clone();
            }
            let child = record(&with(applied(json!({}), 1), json!({"metadata": metadata})));
            assert_eq!(is_misattached(&child, &owner(json!({})), &author()), expected, "{metadata}");
        }
    }

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn one_write_makes_the_reference_follow_the_mark(marks in prop::collection::vec(any::<bool>(), 1..8)) {
            let stored = owner(json!({}));
            let mut child = Partial::new(applied(json!({}), 1));
            for is_kept in marks {
                child.0["metadata"]["annotations"]["dynwatch/keep"] = is_kept.to_string().into();
                match (is_misattached(&record(&child.0), &stored, &author()), is_kept) {
                    (true, true) => Owner::of(&stored).withhold(&mut child, true)?,
                    (true, false) => Owner::of(&stored).stop_withholding(&mut child)?,
                    (false, _) => {}
                }
                let now = record(&child.0);
                prop_assert!(!is_misattached(&now, &stored, &author()) && now.controller().is_some_and(|named| named.is(&stored)));
                prop_assert_eq!(child.0["metadata"]["ownerReferences"].is_null(), is_kept);
            }
        }
    }
}
