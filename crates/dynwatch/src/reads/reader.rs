//! Finds the watch that is to answer a question of one controller.

use std::sync::{Arc, Weak, atomic::Ordering::Relaxed};

use kube::core::Expression;
use parking_lot::Mutex;

use super::{Travel, permit::Permits};
use crate::{
    Error, Kind,
    cluster::{
        Alarm, Cluster, ErasedHandle, ErasedSource, Identity, Informer, Namespaces, Passport, Question,
        ReadinessRule, Registry, Selection, Subscription, Tap, WakeListener, WakeReason, Work,
    },
    object::Record,
    values::{cause::Cause, error::Result, selector::Fields},
};

pub(crate) struct Reader {
    pub cluster: Arc<Cluster>,
    /// Only the reader of the manager's own cluster has it.
    pub travel: Option<Travel>,
    pub permits: Permits,
    declared: Vec<ErasedSource>,
    pub(super) alarm: Arc<Alarm>,
    /// The key of the label that children of kinds named in a pass have. Their watches select by it.
    child_label: String,
    /// Each with the readiness rule that a pass has last given for its kind.
    child_taps: Mutex<Vec<(Weak<Tap>, Option<ReadinessRule>)>>,
}

impl Reader {
    pub fn new(
        cluster: Arc<Cluster>,
        travel: Option<Travel>,
        controller: &str,
        permits: Permits,
        declared: Vec<ErasedSource>,
        child_label: String,
    ) -> Self {
        let alarm = Alarm { controller: controller.into(), listeners: Default::default(), claims: 0.into() };
        let permits = permits.confined(&cluster.registry.namespaces);
        Self {
            cluster,
            travel,
            permits,
            declared,
            alarm: alarm.into(),
            child_label,
            child_taps: Mutex::default(),
        }
    }

    /// The same controller's, for another cluster.
    pub(super) fn in_cluster(&self, cluster: Arc<Cluster>) -> Self {
        Self {
            permits: self.permits.clone().confined(&cluster.registry.namespaces),
            cluster,
            travel: None,
            declared: Vec::new(),
            alarm: self.alarm.clone(),
            child_label: self.child_label.clone(),
            child_taps: Mutex::default(),
        }
    }

    pub fn passport(&self) -> Option<&Passport> {
        self.cluster.passport()
    }

    /// Whether the watch is of this reader's cluster.
    pub fn is_for(&self, handle: &ErasedHandle) -> bool {
        Arc::ptr_eq(handle.transport(), &self.cluster.transport)
    }

    pub fn registry(&self) -> &Arc<Registry> {
        &self.cluster.registry
    }

    /// Hears of each key for which something claimed has changed.
    pub fn listen(&self, listener: Arc<WakeListener>) -> Subscription {
        self.alarm.listeners.add(listener)
    }

    /// As if something that `work` has claimed had changed.
    pub fn wake(&self, work: &Work, cause: &Cause) {
        self.alarm.wake(work, WakeReason::Input, cause, None);
    }

    pub fn claims(&self) -> usize {
        self.alarm.claims.load(Relaxed)
    }

    /// For a watch that the controller has declared. Here and below, `asker` is the namespace of the object being reconciled.
    pub fn tap_on(&self, handle: &ErasedHandle, asker: &str) -> Result<Arc<Tap>> {
        self.cluster.claimed.tap(handle.informer().identity.clone(), asker)
    }

    /// For an object of the kind of `handle`, which may not select it. The rights for that watch are enough, and it takes
    /// none of the few watches that reads have for themselves.
    pub(super) fn tap_beside(&self, handle: &ErasedHandle, object: &Record, asker: &str) -> Result<Arc<Tap>> {
        if handle.view().find(object.namespace(), object.name()).is_some() {
            return self.tap_on(handle, asker);
        }
        let Identity { kind, selection, namespaces, .. } = handle.informer().identity.clone();
        // A role may allow that one name only.
        let fields = selection.fields.only_name().map(Fields::named).unwrap_or_default();
        let selection = Selection { fields, metadata_only: true, changes_only: true, ..Selection::default() };
        self.cluster.claimed.tap(Identity { kind, selection, namespaces, is_claimed: true }, asker)
    }

    /// `home` are the namespaces in which the controller is known to have some rights.
    pub fn tap_for(
        &self,
        kind: &Kind,
        question: &Question,
        home: &Namespaces,
        asker: &str,
    ) -> Result<Arc<Tap>> {
        let mut declared = None;
        for source in &self.declared {
            source.each_of_group(kind.group(), |handle| {
                if declared.is_none() && self.is_for(handle) && covers(handle, kind, question) {
                    declared = Some(handle.informer().identity.clone());
                }
            });
        }
        if let Some(identity) = declared {
            return self.cluster.claimed.tap(identity, asker);
        }
        let namespaces = match self.permits.to_read(kind, question) {
            // A role for one name would not allow the shared watch.
            Some(permit) if permit.name.is_some() => {
                let selection = Selection { labels: Default::default(), ..question.selection.clone() };
                let namespaces = permit.namespaces.clone();
                let identity = Identity { kind: kind.clone(), selection, namespaces, is_claimed: true };
                return self.cluster.claimed.tap(identity, asker);
            }
            Some(permit) => &permit.namespaces,
            None if !self.permits.kinds.is_empty() => {
                return Err(self.refusal(kind, "may_read` for that kind, version, namespace and name"));
            }
            None if home.contains(&question.namespace) => home,
            None => &Namespaces::All,
        };
        self.cluster.claimed.tap_for(kind, question, namespaces, asker)
    }

    fn refusal(&self, kind: &Kind, lacks: &str) -> Error {
        Error::invalid(
            "kind",
            &kind.to_string(),
            format!("the controller {} has no `{lacks}", self.alarm.controller),
        )
    }

    /// The namespaces in which children of this kind are watched.
    pub fn child_namespaces<'a>(&'a self, kind: &Kind, home: &'a Namespaces) -> Result<&'a Namespaces> {
        match self.permits.to_own(kind) {
            Some(permit) => Ok(&permit.namespaces),
            None if self.permits.owns_any_kind => Ok(home),
            None => Err(self.refusal(kind, "may_own` for that kind and version, and no `may_own_any`")),
        }
    }

    pub fn tap_for_children(
        &self,
        kind: Kind,
        metadata_only: bool,
        namespaces: &Namespaces,
        asker: &str,
    ) -> Result<Arc<Tap>> {
        let labels = Expression::Exists(self.child_label.clone()).into();
        let selection = Selection { labels, metadata_only, ..Selection::default() };
        let identity = Identity { kind, selection, namespaces: namespaces.clone(), is_claimed: true };
        let tap = self.cluster.claimed.tap(identity, asker)?;
        let weak = Arc::downgrade(&tap);
        let mut known = self.child_taps.lock();
        if !known.iter().any(|(known, _)| known.ptr_eq(&weak)) {
            known.retain(|(known, _)| known.strong_count() > 0);
            known.push((weak, None));
        }
        Ok(tap)
    }

    /// The taps on children of an API group that are claimed now.
    pub fn child_taps(&self, group: &str) -> Vec<Arc<Tap>> {
        self.all_child_taps()
            .into_iter()
            .filter(|tap| tap.informer().identity.kind.group() == group)
            .collect()
    }

    pub fn note_readiness_rule(&self, tap: &Arc<Tap>, rule: &ReadinessRule) {
        let mut known = self.child_taps.lock();
        let slot = known.iter_mut().find(|(known, _)| known.as_ptr() == Arc::as_ptr(tap));
        let replaced = slot.and_then(|(_, noted)| noted.replace(rule.clone()));
        // It is the user's, and so is dropped outside the lock.
        drop((known, replaced));
    }

    /// The watches of all such taps.
    pub fn child_watches(&self) -> Vec<Arc<ErasedHandle>> {
        let known = self.child_taps.lock().clone();
        let watch = |(tap, rule): (Weak<Tap>, _)| {
            Some(ErasedHandle::sharing(tap.upgrade()?.guard.clone(), self.registry(), false, rule))
        };
        known.into_iter().filter_map(watch).collect()
    }

    /// Like [`Self::child_watches`], in the other clusters.
    pub fn child_watches_abroad(&self) -> Vec<Arc<ErasedHandle>> {
        self.travel.iter().flat_map(Travel::readers).flat_map(|reader| reader.child_watches()).collect()
    }

    fn all_child_taps(&self) -> Vec<Arc<Tap>> {
        Vec::from_iter(self.child_taps.lock().iter().filter_map(|(tap, _)| tap.upgrade()))
    }
}

fn covers(handle: &ErasedHandle, kind: &Kind, question: &Question) -> bool {
    let Identity { selection: held, namespaces, .. } = &handle.informer().identity;
    let asked = &question.selection;
    let has_labels = held.labels.selects_all() || held.labels == asked.labels;
    // Only the server knows what a field other than the name selects.
    let has_fields =
        held.fields == asked.fields || (held.fields.is_empty() && question.only_name().is_some());
    has_labels
        && has_fields
        && (asked.metadata_only || held.has_whole_objects())
        && is_watch_of(handle.informer(), kind)
        && (namespaces.contains(&question.namespace) || !handle.view().stores.namespaced)
}

/// A watch that names the kind in another way will do while it serves the version that is wanted most.
fn is_watch_of(informer: &Informer, kind: &Kind) -> bool {
    let view = informer.view();
    let served = view.served().filter(|served| view.state().is_readable() && served.is_named_by(kind));
    informer.identity.kind == *kind
        || served.is_some_and(|served| kind.versions().first().is_none_or(|best| *best == served.version))
}
