//! Wakes an owner when the object that stands in its child's way goes, or changes hands.

use std::sync::Arc;

use super::{Scope, request::Place};
use crate::{
    base::skips::Skipped,
    informer::Event,
    object::Record,
    queue::Work,
    server::{Delivery, Feed, Query, Report, Selection},
    values::{
        cause::{Cause, CauseType},
        selector::Fields,
    },
    watch::ErasedHandle,
};

/// How many objects outside its watches one controller looks out for. Each takes a connection.
pub(crate) const CONNECTIONS: usize = 16;

fn still_stands(obstacle: &Record, now: Option<&Record>) -> bool {
    now.is_some_and(|now| now.uid() == obstacle.uid() && now.owners().eq(obstacle.owners()))
}

/// The lookout lasts until the owner's next pass.
pub(super) fn post(scope: &Scope, handle: &ErasedHandle, place: &Place, obstacle: Record) {
    let writer = &scope.writer;
    let subject = scope.subject().ok().filter(|_| writer.world_limit.is_none());
    let (work, queue) = (
        subject.map_or_else(Work::world, |subject| Work::object(&subject.handle, &subject.given)),
        writer.wake.clone(),
    );
    let (kind, key) = (handle.kind().clone(), obstacle.key());
    let wake = move |now: Option<&Record>| {
        let type_ = if now.is_some() { CauseType::Updated } else { CauseType::Deleted };
        queue(work.clone(), &Cause::of_object(type_, &kind, key.clone()));
    };

    let lookout: Box<dyn Send + Sync> = if place.cached().is_some() {
        let (watched, wake_later) = (obstacle.clone(), wake.clone());
        let listening = handle.informer().listeners.add(Arc::new(move |event| {
            if let Event::Object { old: Some(old), new, .. } = event
                && old.uid() == watched.uid()
                && !still_stands(&watched, *new)
            {
                wake_later(*new);
            }
        }));
        if place.cached().is_none() {
            wake(None);
        }
        Box::new(listening)
    } else if let Ok(permit) = writer.lookouts.clone().try_acquire_owned() {
        let selection =
            Selection { fields: Fields::named(obstacle.name()), metadata_only: true, ..Selection::default() };
        let query = Query { served: place.served.clone(), namespace: obstacle.namespace().into(), selection };
        let mut feed = Feed::new(writer.transport.clone(), query);
        let skips = writer.tasks.skips.clone();
        let watching = async move {
            let _permit = permit;
            let mut take = |delivery: Delivery<'_>| match delivery {
                Delivery::Page(found) if !still_stands(&obstacle, found.first()) => wake(found.first()),
                Delivery::Changed(now) if !still_stands(&obstacle, Some(&now)) => wake(Some(&now)),
                Delivery::Deleted(_) => wake(None),
                _ => {}
            };
            loop {
                if let Report::Failed { fault, .. } = feed.step(&mut take).await {
                    let line = || {
                        format!("cannot look out for {obstacle}, so an owner waits out its backoff: {fault}")
                    };
                    skips.note(Skipped::Lookout, 1, line);
                }
            }
        };
        Box::new(writer.tasks.spawn("a lookout", watching).drop_guard())
    } else {
        let line = || {
            format!(
                "more than {CONNECTIONS} unwatched objects stand in the way of {}; owners wait out their backoff",
                writer.mark
            )
        };
        return writer.tasks.skips.note(Skipped::Lookout, 1, line);
    };
    scope.memory.lock().lookouts.push(lookout);
}
