//! Why a pass runs.

use std::{
    fmt,
    hash::BuildHasher,
    sync::{Arc, LazyLock},
};

use serde::{Serialize, Serializer, ser::SerializeStruct};

use super::difference::add_paths;
use crate::{Key, Kind, State, base::text::one_line};

const MAX_CAUSES: usize = 8;

/// What sort of thing has caused a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CauseType {
    /// The controller has started, and the object was there.
    Start,
    /// The controller's [resync](crate::Controller::resync) period is over.
    Resync,
    /// The last pass has failed, or has waited in vain for a watch.
    Retry,
    /// A delay is over: one that the last pass asked for, or one after which a child's readiness changes.
    Timer,
    /// A stream from [`Controller::triggered_by`](crate::Controller::triggered_by) has given the key.
    Trigger,
    /// An object was created, or has come into its watch's selectors.
    Added,
    /// An object has changed. Behind the shared watch of [`Context::get`](crate::Context::get), which knows no earlier
    /// states, it may also be new.
    Updated,
    /// An object was deleted, or has left its watch.
    Deleted,
    /// A kind or a cluster has come, gone or changed, or is not known for now.
    Availability,
    /// What a guard has held may go ahead: its turn has come, or it is confirmed.
    Guard,
    /// This replica has become the leader.
    Leader,
}

impl CauseType {
    pub(crate) const ALL: [Self; 11] = {
        use CauseType::*;
        [Start, Resync, Retry, Timer, Trigger, Added, Updated, Deleted, Availability, Guard, Leader]
    };

    pub(crate) fn word(self) -> &'static str {
        [
            "start",
            "resync",
            "retry",
            "timer",
            "trigger",
            "added",
            "updated",
            "deleted",
            "availability",
            "guard",
            "leader",
        ][self as usize]
    }
}

/// One reason for a pass. It prints as in `Service default/shop updated`, `Route is Absent` or `retry`.
#[derive(Clone)]
pub(crate) struct Cause {
    type_: CauseType,
    kind: Option<Kind>,
    key: Option<Key>,
    state: Option<State>,
    fields: Option<Arc<[String]>>,
    /// `None` for the manager's own.
    cluster: Option<Arc<Key>>,
}

impl From<CauseType> for Cause {
    fn from(type_: CauseType) -> Self {
        Self { type_, kind: None, key: None, state: None, fields: None, cluster: None }
    }
}

impl Cause {
    pub(crate) fn of_object(type_: CauseType, kind: &Kind, key: Key) -> Self {
        Self { kind: Some(kind.clone()), key: Some(key), ..type_.into() }
    }

    pub(crate) fn of_kind(kind: &Kind, state: State) -> Self {
        Self { kind: Some(kind.clone()), state: Some(state), ..CauseType::Availability.into() }
    }

    pub(crate) fn of_cluster(name: &Key) -> Self {
        Self::from(CauseType::Availability).in_cluster(Some(&name.clone().into()))
    }

    pub(crate) fn in_cluster(self, name: Option<&Arc<Key>>) -> Self {
        Self { cluster: name.cloned(), ..self }
    }

    pub(crate) fn with_fields(self, fields: Vec<String>) -> Self {
        Self { fields: Some(fields.into()), ..self }
    }

    pub fn type_(&self) -> CauseType {
        self.type_
    }

    /// The paths of the fields that have changed, if the manager keeps a history. After 16, the last is `...`.
    fn fields(&self) -> &[String] {
        self.fields.as_deref().unwrap_or_default()
    }

    /// The same for causes that differ only in their fields.
    fn likeness(&self) -> u64 {
        let kind = self.kind.as_ref().map(|kind| (kind.group(), kind.name()));
        foldhash::quality::FixedState::default().hash_one((
            self.type_ as u8,
            self.state,
            kind,
            &self.key,
            &self.cluster,
        ))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.kind, &self.key, self.state) {
            (Some(kind), _, Some(state)) => write!(f, "{} is {state}", kind.name())?,
            (Some(kind), Some(key), _) => {
                write!(f, "{} {} {}", kind.name(), one_line(&key.to_string()), self.type_.word())?
            }
            _ => f.write_str(self.type_.word())?,
        }
        if let Some(cluster) = &self.cluster {
            write!(f, " {} the cluster {cluster}", if self.kind.is_some() { "in" } else { "of" })?;
        }
        if self.fields().is_empty() { Ok(()) } else { write!(f, " ({})", self.fields().join(", ")) }
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cause({self})")
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut cause = serializer.serialize_struct("Cause", 5 + usize::from(self.cluster.is_some()))?;
        cause.serialize_field("type", &self.type_)?;
        cause.serialize_field("kind", &self.kind.as_ref().map(Kind::name))?;
        cause.serialize_field("key", &self.key.as_ref().map(Key::to_string))?;
        cause.serialize_field("state", &self.state)?;
        cause.serialize_field("fields", self.fields())?;
        if let Some(cluster) = &self.cluster {
            cause.serialize_field("cluster", &cluster.to_string())?;
        }
        cause.end()
    }
}

#[derive(Clone)]
struct CauseList {
    kept: Vec<Cause>,
    /// Of those that are kept. Each event is looked up here, which is quicker than following their keys.
    likenesses: [u64; MAX_CAUSES],
    more: usize,
}

impl CauseList {
    fn new(first: Cause) -> Arc<Self> {
        Arc::new(Self { likenesses: [first.likeness(); MAX_CAUSES], kept: vec![first], more: 0 })
    }
}

/// All that has caused one pass, from [`Context::causes`](crate::Context::causes). It prints as one line.
///
/// The first eight different causes are kept, and the rest counted. They are for people, and may be reworded. A
/// reconciler must do the same whatever they are, since a restart forgets them.
///
/// ```
/// # use dynwatch::{Context, kube::core::DynamicObject};
/// # fn reconcile(cx: Context<DynamicObject>) {
/// println!("{} runs because: {}", cx.key(), cx.causes()); // as in `Service default/shop updated; retry`
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Causes(Option<Arc<CauseList>>);

impl Causes {
    /// In the order in which they first came. A pass has at least one.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Cause> {
        self.0.iter().flat_map(|list| &list.kept)
    }

    /// How many events have come past the limit.
    pub(crate) fn more(&self) -> usize {
        self.0.as_ref().map_or(0, |list| list.more)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn add(&mut self, cause: &Cause) {
        // A first list queues every object, so these are shared.
        static ALONE: LazyLock<[Arc<CauseList>; CauseType::ALL.len()]> =
            LazyLock::new(|| CauseType::ALL.map(|type_| CauseList::new(type_.into())));
        let Some(list) = &mut self.0 else {
            let shared = (cause.kind.is_none() && cause.cluster.is_none())
                .then(|| ALONE[cause.type_ as usize].clone());
            self.0 = Some(shared.unwrap_or_else(|| CauseList::new(cause.clone())));
            return;
        };
        let likeness = cause.likeness();
        match list.likenesses[..list.kept.len()].iter().position(|known| *known == likeness) {
            Some(position)
                if cause.fields().iter().all(|field| list.kept[position].fields().contains(field)) => {}
            Some(position) => {
                let known = &mut Arc::make_mut(list).kept[position];
                let mut fields = known.fields().to_vec();
                add_paths(&mut fields, cause.fields().iter().cloned());
                known.fields = Some(fields.into());
            }
            None if list.kept.len() < MAX_CAUSES => {
                let list = Arc::make_mut(list);
                list.likenesses[list.kept.len()] = likeness;
                list.kept.push(cause.clone());
            }
            None => Arc::make_mut(list).more += 1,
        }
    }

    pub(crate) fn merge(&mut self, later: &Self) {
        if self.is_empty() {
            return self.clone_from(later);
        }
        later.iter().for_each(|cause| self.add(cause));
        if let Some(list) = self.0.as_mut().filter(|_| later.more() > 0) {
            Arc::make_mut(list).more += later.more();
        }
    }

    pub(crate) fn of(cause: impl Into<Cause>) -> Self {
        let mut causes = Self::default();
        causes.add(&cause.into());
        causes
    }
}

impl fmt::Display for Causes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, cause) in self.iter().enumerate() {
            write!(f, "{}{cause}", if position > 0 { "; " } else { "" })?;
        }
        if self.more() > 0 { write!(f, "; and {} more", self.more()) } else { Ok(()) }
    }
}

impl fmt::Debug for Causes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Causes({self})")
    }
}

impl Serialize for Causes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut causes = serializer.serialize_struct("Causes", 2)?;
        causes.serialize_field("first", &Vec::from_iter(self.iter()))?;
        causes.serialize_field("more", &self.more())?;
        causes.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_causes_become_one_and_those_past_the_limit_are_counted() {
        let updated = |name: u8, field: &str| {
            Cause::of_object(CauseType::Updated, &"v1/Pod".parse().unwrap(), Key::new("n", &name.to_string()))
                .with_fields(vec![field.into()])
        };
        let (mut causes, mut later) = (Causes::of(CauseType::Start), Causes::of(updated(0, "b")));
        causes.add(&updated(0, "a"));
        causes.add(&CauseType::Start.into());
        (1..10).for_each(|name| later.add(&updated(name, "a")));
        causes.merge(&later);
        let text = causes.to_string();
        assert!(text.starts_with("start; Pod n/0 updated (a, b); Pod n/1 updated (a);"), "{text}");
        assert!(text.ends_with("Pod n/6 updated (a); and 3 more"), "{text}");
        assert_eq!(Causes::of(CauseType::Start).to_string(), "start");
    }
}
