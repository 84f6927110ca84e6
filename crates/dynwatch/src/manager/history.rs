//! Puts an object's history together: its past from the archive, and its present from the queue and the caches.

use std::sync::Arc;

use super::{Core, Manager};
use crate::{
    Error, History, Key,
    base::{clock, text::one_line},
    controller::{Children, ControllerState, Role, Settings},
    history::Trail,
    queue::{Position, Work},
    values::error::Result,
    watch::{ErasedHandle, ErasedSource},
    writes::{Scope, named_kinds},
};

impl Manager {
    /// The last passes of the objects with this key, what they wait for now, and their children. There is one history
    /// for each controller that has such an object, or has a pass of one on record. A world controller's is under its
    /// name, with the namespace `""`.
    ///
    /// ```
    /// # use dynwatch::{Key, Manager};
    /// # fn show(manager: Manager) -> Result<(), dynwatch::Error> {
    /// for history in manager.history(&Key::new("default", "shop"))? {
    ///     println!("{history}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the manager was built with [`history`](crate::ManagerBuilder::history).
    pub fn history(&self, key: &Key) -> Result<Vec<History>> {
        self.core().check_keeps_history()?;
        Ok(self.core().histories(key))
    }
}

impl Core {
    pub fn check_keeps_history(&self) -> Result<()> {
        let refusal = || Error::invalid("call", "history", "the manager must be built with `history`");
        self.runtime.archive.as_ref().map(drop).ok_or_else(refusal)
    }

    pub fn histories(&self, key: &Key) -> Vec<History> {
        let mut histories = Vec::new();
        for controller in self.controllers() {
            let primaries = controller.settings.with(&[Role::Primary]).flat_map(ErasedSource::members);
            let objects = primaries.map(|handle| Work { handle: Some(handle), key: key.clone() });
            let world = controller.settings.world_writes.map(|_| Work::world());
            let works = objects.chain(world).filter(|work| controller.subject(work).key == *key);
            histories.extend(works.filter_map(|work| self.history_of(&controller, &work)));
        }
        histories
    }

    fn history_of(&self, controller: &ControllerState, work: &Work) -> Option<History> {
        let subject = controller.subject(work);
        let passes = Vec::from_iter(self.runtime.archive.as_ref()?.lock().of(&subject).cloned());
        let is_cached = controller.memories.is_cached(work);
        (is_cached || !passes.is_empty()).then(|| History {
            controller: controller.settings.name.clone(),
            kind: work.handle.as_ref().map(|handle| handle.kind().name().into()),
            key: subject.key,
            passes,
            waits_for: self.waits_for(controller, work, is_cached),
            children: children(controller, work).unwrap_or_default(),
        })
    }

    fn waits_for(&self, controller: &ControllerState, work: &Work, is_cached: bool) -> Vec<String> {
        let mut waits = match self.runtime.dispatcher.position(controller.id, work) {
            Position::Idle if is_cached => vec!["a change, or the resync".into()],
            Position::Idle => vec!["a new object of this name".into()],
            Position::Queued(causes) if !self.runtime.gate.is_open() => {
                vec![format!("the Lease, to run for: {causes}")]
            }
            Position::Queued(causes) => vec![format!("its turn, to run for: {causes}")],
            Position::Running(time) => vec![format!("the end of a pass that has run for {time:.0?}")],
            Position::Waiting { left, causes, watches } => {
                let informers = self.runtime.registry.informers().into_iter();
                let awaited = informers.filter(|informer| watches.contains(&informer.id())).map(|informer| {
                    format!("a change of {}, which is {}", informer.identity.kind, informer.view().state())
                });
                awaited.chain([format!("a delay of {left:.0?}, to run for: {causes}")]).collect()
            }
        };
        waits.extend(
            controller.memories.fight(work, clock::now()).map(|fight| format!("the end of a loop: {fight}")),
        );
        waits.iter().map(|what| one_line(what)).collect()
    }
}

fn children(controller: &ControllerState, work: &Work) -> Option<Vec<String>> {
    let object = work.handle.as_ref()?.view().find(work.key.namespace(), work.key.name())?;
    // With a memory of its own, so that looking changes nothing for the next pass.
    let scope = Scope::new(
        controller.writer.clone(),
        work.clone(),
        Some(object.clone()),
        Arc::default(),
        0,
        Trail::default(),
    );
    let sources = Settings::distinct(controller.settings.with(&[Role::Owned, Role::Descendant]));
    // Only the watches that are running anyway.
    let reader = &controller.writer.reader;
    let taps = reader.all_child_taps().into_iter();
    let mut named = Vec::from_iter(
        taps.map(|tap| ErasedHandle::sharing(tap.guard.clone(), reader.registry(), false, None)),
    );
    named.retain(|handle| named_kinds::is_recorded(&scope, &object, handle));
    Some(Children::find(&scope, &sources, &named).ok()?.outline())
}
