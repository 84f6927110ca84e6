//! What a run has done and left, and how that differs from the clean runs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::trial::Write;
use crate::{
    flat::{Fields, fields, shown},
    target::Id,
};

/// Stands for a name that is new in each run.
const ANY_NAME: &str = "*";
/// Stands among the fields of an object that was there before the run.
const OLD_OBJECT: &str = "the object";

pub(super) type Objects = BTreeMap<Id, Fields>;

/// The paths that differ, each up to its first list, so that a condition counts once.
pub(super) fn changed_paths(before: &Value, after: &Value) -> Vec<String> {
    let [before, after] = [before, after].map(|object| BTreeSet::from_iter(fields(object)));
    let paths = before.symmetric_difference(&after).filter_map(|(path, _)| path.split('[').next());
    BTreeSet::from_iter(paths).into_iter().map(String::from).collect()
}

/// What a run has made of an object. `None` if that is nothing, or what was there before.
pub(super) fn changes(original: Option<&Value>, object: Option<&Value>) -> Option<Fields> {
    let Some(original) = original else { return object.map(fields) };
    // An object that has been put back has a new UID.
    let [before, mut now] = [Some(original), object].map(|object| {
        object
            .map(fields)
            .into_iter()
            .flatten()
            .filter(|(path, _)| path != "metadata.uid")
            .collect::<Fields>()
    });
    (before != now).then(|| {
        now.insert(OLD_OBJECT.into(), if object.is_some() { "changed" } else { "deleted" }.into());
        now
    })
}

#[derive(Clone, Default)]
pub(super) struct Recording {
    pub writes: Vec<Write>,
    /// By position in `writes`, the paths that an update has changed.
    pub changed: BTreeMap<usize, Vec<String>>,
    pub deletions: Vec<Id>,
    /// By object, UID and field, each value that a write has left.
    pub values: BTreeMap<(Id, String, String), BTreeSet<String>>,
    /// By step, the resources whose watches had events.
    pub events: BTreeSet<(usize, String)>,
    /// By step, the optional CRDs that were there at its end.
    pub installed: BTreeSet<(usize, String)>,
    /// The objects at the end of each step.
    pub states: Vec<Objects>,
}

impl Recording {
    fn named(&self) -> BTreeSet<&Id> {
        let written = self.writes.iter().map(|write| &write.id);
        written
            .chain(self.values.keys().map(|(id, ..)| id))
            .chain(self.states.iter().flat_map(Objects::keys))
            .collect()
    }

    /// The most values that a field has had in one life of its object.
    fn value_counts(&self) -> BTreeMap<(&Id, &String), usize> {
        let mut counts = BTreeMap::<_, usize>::new();
        for ((id, _, path), values) in &self.values {
            let count = counts.entry((id, path)).or_default();
            *count = values.len().max(*count);
        }
        counts
    }
}

/// Tells the names that the clean runs share from generated ones.
#[derive(Clone, Default)]
pub(super) struct Names {
    stable: BTreeSet<Id>,
    /// The resources that have objects with other names.
    generated: BTreeSet<String>,
    /// Set if the clean runs have namespaces besides these, which they share.
    stable_namespaces: Option<BTreeSet<String>>,
}

impl Names {
    fn new(clean: &[Recording; 2]) -> Self {
        let [first, second] = clean
            .each_ref()
            .map(|run| BTreeSet::from_iter(run.named().iter().map(|id| id.namespace.clone())));
        let mut names =
            Self { stable_namespaces: (first != second).then(|| &first & &second), ..Self::default() };
        let [first, second] =
            clean.each_ref().map(|run| BTreeSet::from_iter(run.named().into_iter().map(|id| names.of(id))));
        names.generated = first.symmetric_difference(&second).map(|id| id.resource.clone()).collect();
        names.stable = &first & &second;
        names
    }

    /// The objects that can be told apart by their names, or are the only one of their sort with a generated name.
    fn identify<'a>(&self, objects: &'a Objects) -> BTreeMap<Id, &'a Fields> {
        let counts = self.count(objects.keys());
        objects.iter().map(|(id, fields)| (self.of(id), fields)).filter(|(id, _)| counts[id] == 1).collect()
    }

    fn of(&self, id: &Id) -> Id {
        let mut id = id.clone();
        if self
            .stable_namespaces
            .as_ref()
            .is_some_and(|stable| !id.namespace.is_empty() && !stable.contains(&id.namespace))
        {
            id.namespace = ANY_NAME.into();
        }
        let is_generated = self.generated.contains(&id.resource) && !self.stable.contains(&id);
        if is_generated { Id { name: ANY_NAME.into(), ..id } } else { id }
    }

    pub fn of_write(&self, write: &Write) -> Write {
        Write { id: self.of(&write.id), ..write.clone() }
    }

    fn count<'a>(&self, ids: impl IntoIterator<Item = &'a Id>) -> BTreeMap<Id, usize> {
        let mut counts = BTreeMap::new();
        ids.into_iter().for_each(|id| *counts.entry(self.of(id)).or_default() += 1);
        counts
    }
}

/// What the two clean runs agree on.
pub(super) struct Reference {
    pub names: Names,
    clean: [Recording; 2],
    ignored: Vec<String>,
}

impl Reference {
    pub fn new(clean: &[Recording; 2], ignored: Vec<String>) -> Self {
        let names = Names::new(clean);
        Self { names, clean: clean.clone(), ignored }
    }

    fn is_ignored(&self, path: &str) -> bool {
        let is_below = |rest: &str| rest.is_empty() || rest.starts_with(['.', '[']);
        self.ignored.iter().any(|field| path.strip_prefix(field.as_str()).is_some_and(is_below))
    }

    /// How the objects differ from those at the end of a step, which is counted from 1.
    pub fn compare_objects(&self, step: usize, objects: &Objects) -> Vec<String> {
        let [first, second] = self.clean.each_ref().map(|run| &run.states[step - 1]);
        let [found, counts, again] = [objects, first, second].map(|objects| self.names.count(objects.keys()));
        let [objects, first, second] = [objects, first, second].map(|objects| self.names.identify(objects));
        let fate = |objects: &BTreeMap<Id, &Fields>, id| {
            objects.get(id).and_then(|fields| fields.get(OLD_OBJECT)).cloned()
        };
        let mut lines = Vec::new();
        for id in BTreeSet::from_iter(found.keys().chain(counts.keys())) {
            let [found, count, again] =
                [&found, &counts, &again].map(|counts| counts.get(id).copied().unwrap_or(0));
            match found {
                _ if (count.min(again)..=count.max(again)).contains(&found) => {}
                _ if id.name == ANY_NAME => {
                    lines.push(format!("{id}: there are {found}, and {count} in a clean run"))
                }
                0 => lines.push(match fate(&first, id) {
                    Some(fate) => format!("{id}: is as it was, but {fate} in a clean run"),
                    None => format!("{id}: is missing"),
                }),
                _ => lines.push(match fate(&objects, id) {
                    Some(fate) => format!("{id}: is {fate}, but not in a clean run"),
                    None => format!("{id}: exists, but not in a clean run"),
                }),
            }
        }
        for (id, found) in &objects {
            let Some((first, second)) = first.get(id).zip(second.get(id)) else { continue };
            for path in BTreeSet::from_iter(found.keys().chain(first.keys())) {
                let [found, clean, again] = [found, first, second].map(|fields| fields.get(path));
                // Of a field that differs between the clean runs, only its presence can be compared.
                let is_masked =
                    clean != again && [clean, again].iter().any(|clean| clean.is_some() == found.is_some());
                if found != clean && !is_masked && !self.is_ignored(path) {
                    let [found, clean] = [found, clean].map(|value| shown(id, path, value));
                    lines.push(format!("{id}: {path} is {found}, and {clean} in a clean run"));
                }
            }
        }
        lines
    }

    /// What a run has done on its way that no later write can make good.
    pub fn compare_histories(&self, run: &Recording) -> Vec<String> {
        let ([first, second], mut lines) = (&self.clean, Vec::new());
        let deletions = [first, second].map(|clean| self.names.count(&clean.deletions));
        for (id, count) in self.names.count(&run.deletions) {
            match deletions.iter().filter_map(|counts| counts.get(&id)).max() {
                None => lines.push(format!("{id}: was deleted, but not in a clean run")),
                Some(clean) if count > *clean => {
                    lines.push(format!("{id}: was deleted {count} times, and {clean} in a clean run"));
                }
                Some(_) => {}
            }
        }

        let is_generated = |id: &Id, path: &String| {
            let mut states = first.states.iter().zip(&second.states);
            states.any(|(first, second)| {
                let [first, second] = [first, second].map(|objects| objects.get(id)?.get(path));
                first.zip(second).is_some_and(|(first, second)| first != second)
            })
        };
        let clean_counts = [first, second].map(Recording::value_counts);
        for ((id, path), count) in run.value_counts() {
            let clean =
                clean_counts.iter().filter_map(|counts| counts.get(&(id, path))).max().copied().unwrap_or(1);
            if count > clean && is_generated(id, path) && !self.is_ignored(path) {
                lines.push(format!("{id}: {path} was given {count} values, and {clean} in a clean run"));
            }
        }
        lines
    }
}
