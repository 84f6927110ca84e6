//! Puts an object's history together: its past from the archive, and its present from the queue and the caches.

use std::sync::Arc;

use parking_lot::Mutex;

use super::archive::{Archive, Subject};
use crate::{
    Causes, Children, History, Key, PastPass,
    base::{clock, text::one_line},
    cluster::{ErasedSource, Work},
    controller::{ControllerState, Granularity, Recorder, Role, Runtime},
    pass::{Pass, PassReport},
    reads::ClaimLimits,
    schedule::Position,
    values::cause::Cause,
};

/// The last passes of a manager's controllers.
#[derive(Clone)]
pub(crate) struct Chronicle(pub Arc<Mutex<Archive<PastPass>>>);

/// What a key's passes are filed under.
fn subject(controller: &ControllerState, work: &Work) -> Subject {
    let watch = work.handle.as_ref().map(|handle| handle.id());
    let key = watch.map_or_else(|| Key::new("", &controller.settings.name), |_| work.key.clone());
    Subject { key, controller: controller.id, watch }
}

impl Recorder for Chronicle {
    fn passed(&self, controller: &ControllerState, work: &Work, report: &PassReport) {
        self.0.lock().add(subject(controller, work), PastPass::of(report));
    }

    fn ignored(&self, controller: &ControllerState, work: &Work, event: &Cause) {
        if let Some(last) = self.0.lock().last_of(&subject(controller, work)) {
            last.ignored.add(event);
        }
    }
}

impl Chronicle {
    pub fn new(per_object: usize, in_all: usize) -> Self {
        Self(Arc::new(Archive::new(per_object, in_all).into()))
    }

    pub fn histories(&self, runtime: &Runtime, controller: &ControllerState, key: &Key) -> Vec<History> {
        let primaries = controller.settings.with(&[Role::Primary]).flat_map(ErasedSource::members);
        let works = match controller.settings.granularity {
            Granularity::Object => {
                primaries.map(|handle| Work { handle: Some(handle), key: key.clone() }).collect()
            }
            Granularity::World { .. } => vec![Work::world()],
        };
        let history = |work: Work| {
            let subject = Some(subject(controller, &work)).filter(|subject| subject.key == *key)?;
            let passes = Vec::from_iter(self.0.lock().of(&subject).cloned());
            let is_cached = controller.memories.is_cached(&work);
            (is_cached || !passes.is_empty()).then(|| History {
                controller: controller.settings.name.clone(),
                cluster: controller.cluster().cloned(),
                kind: work.handle.as_ref().map(|handle| handle.kind().name().into()),
                key: subject.key,
                passes,
                waits_for: waits_for(runtime, controller, &work, is_cached),
                children: children(controller, &work).unwrap_or_default(),
            })
        };
        works.into_iter().filter_map(history).collect()
    }
}

fn waits_for(runtime: &Runtime, controller: &ControllerState, work: &Work, is_cached: bool) -> Vec<String> {
    let mut waits = match runtime.dispatcher.position(controller.id, work) {
        Position::Idle if is_cached => vec!["a change, or the resync".into()],
        Position::Idle => vec!["a new object of this name".into()],
        Position::Queued(causes)
            if !runtime.layers.authority.is_open() && !controller.settings.is_on_every_replica =>
        {
            vec![format!("the Lease, to run for: {causes}")]
        }
        Position::Queued(causes) => vec![format!("its turn, to run for: {causes}")],
        Position::Running(time) => vec![format!("the end of a pass that has run for {time:.0?}")],
        Position::Waiting { left, causes, watches } => {
            let informers = runtime.informers().into_iter();
            let awaited = informers.filter(|informer| watches.contains(&informer.id())).map(|informer| {
                format!("a change of {}, which is {}", informer.identity.kind, informer.view().state())
            });
            awaited.chain([format!("a delay of {left:.0?}, to run for: {causes}")]).collect()
        }
    };
    waits.extend(
        controller.memories.fight(work, clock::now()).map(|fight| format!("the end of a loop: {fight}")),
    );
    let mut notices = match work.handle {
        Some(_) => controller.memories.with_guards(work, |memory| memory.notices()).unwrap_or_default(),
        None => controller.memories.scan_guards(|_, memory| Some(memory.notices())).concat(),
    };
    notices.sort_by(|a, b| a.owner.cmp(&b.owner));
    for notice in notices {
        waits.push(format!("a release: {}", notice.text(&controller.setup.author.mark)));
        let for_all = controller.setup.guards.command_for_all(notice.guard);
        waits.extend(for_all.map(|command| format!("a release of all owners, instead: {command}")));
    }
    waits.extend(controller.memories.stranded(work).map(|text| format!("a cluster: {text}")));
    if controller.memories.with_guards(work, |memory| memory.is_paused) == Some(true) {
        waits.push("the end of its pause".into());
    }
    waits.iter().map(|what| one_line(what)).collect()
}

fn children(controller: &ControllerState, work: &Work) -> Option<Vec<String>> {
    let object = work.handle.as_ref()?.view().find(work.key.namespace(), work.key.name())?;
    let start = controller.start_of_look(&Causes::default());
    // With a memory of its own, so that looking changes nothing for the next pass.
    let pass = Pass::new(start, work.clone(), Some(object), Arc::default(), ClaimLimits::OF_OBJECT);
    let children = pass.children();
    Some(Children::find(children, &children.running_watches().ok()?, &Arc::default()).ok()?.outline())
}
