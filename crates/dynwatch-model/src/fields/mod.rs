//! Server-side apply and `managedFields`.

mod merge;
mod paths;

use serde_json::{Value, json};

use self::paths::{Path, Set, flatten, read_set, write_set};
use crate::{Answer, items, schema::Schema, text};

/// The fields that a write has added or given another value, and those that it has removed.
struct Changes {
    written: Set,
    removed: Set,
}

impl Changes {
    fn between(schema: &Schema, old: &Value, new: &Value) -> Self {
        let [old, new] = [old, new].map(|object| flatten(schema, object));
        let is_written =
            |path: &&Path| old.get(*path).is_none_or(|old| old.own_value() != new[*path].own_value());
        Self {
            written: new.keys().filter(is_written).cloned().collect(),
            removed: old.keys().filter(|path| !new.contains_key(*path)).cloned().collect(),
        }
    }
}

/// Who writes, as the head of an entry in `managedFields`.
#[derive(Clone)]
pub struct Writer {
    pub is_update: bool,
    pub time: String,
    pub manager: String,
    pub api_version: String,
    pub subresource: String,
}

impl Writer {
    fn is(&self, other: &Self) -> bool {
        (self.is_update, &self.manager, &self.subresource)
            == (other.is_update, &other.manager, &other.subresource)
            && (!self.is_update || self.api_version == other.api_version)
    }
}

/// The entries of `managedFields`.
pub struct Managers(Vec<(Writer, Set)>);

impl Managers {
    pub fn of(object: &Value) -> Self {
        let entry = |entry: &Value| {
            let [time, manager, api_version, subresource] =
                ["time", "manager", "apiVersion", "subresource"].map(|field| text(&entry[field]).to_owned());
            let mut set = Set::new();
            read_set(&entry["fieldsV1"], "", &mut set);
            (
                Writer { is_update: entry["operation"] == "Update", time, manager, api_version, subresource },
                set,
            )
        };
        Self(items(&object["metadata"]["managedFields"]).iter().map(entry).collect())
    }

    /// Whether any manager holds a field that `part` has a value for.
    pub fn hold_some_of(&self, schema: &Schema, part: &Value) -> bool {
        let holds = |path: &Path| self.0.iter().any(|(_, set)| set.contains(path));
        flatten(schema, part).iter().any(|(path, field)| !field.is_granular && holds(path))
    }

    /// In a write of `scale`, a real server loses that an update of more than the replicas has set them. `part` has them.
    pub fn forget_replicas(&mut self, schema: &Schema, part: &Value) {
        let fields = flatten(schema, part);
        for (_, set) in self.0.iter_mut().filter(|(writer, set)| writer.is_update && set.len() > 1) {
            set.retain(|path| fields.get(path).is_none_or(|field| field.is_granular));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the writer's entry out.
    fn take(&mut self, writer: &Writer) -> Option<(Writer, Set)> {
        self.0.extract_if(.., |(other, _)| other.is(writer)).next()
    }

    fn dispossess(&mut self, Changes { written, removed }: &Changes) {
        for (_, set) in &mut self.0 {
            set.retain(|path| !written.contains(path) && !removed.contains(path));
        }
    }

    /// Notes an update or a patch.
    pub fn update(&mut self, schema: &Schema, writer: Writer, old: &Value, new: &Value) {
        let changes = Changes::between(schema, old, new);
        self.dispossess(&changes);
        if !changes.written.is_empty() {
            let before = self.take(&writer).into_iter().flat_map(|(_, set)| set);
            self.0.push((writer, before.chain(changes.written).collect()));
        }
    }

    fn check_conflicts(&self, changes: &Changes) -> Result<(), Answer> {
        let mut refusal = Answer::refusal(409, "Conflict", "");
        let mut conflicts = Vec::new();
        for (other, set) in &self.0 {
            for field in set.intersection(&changes.written).map(|path| paths::show(path)) {
                let message = format!("conflict with {:?}", other.manager);
                refusal = refusal.caused_by("FieldManagerConflict", &field, &message);
                conflicts.push(format!("{message}: {field}"));
            }
        }
        if conflicts.is_empty() {
            Ok(())
        } else {
            Err(refusal.saying(format!("Apply failed: {}", conflicts.join(", "))))
        }
    }

    /// Gives the object after an apply. `normalise` makes of it what is stored.
    pub fn apply(
        &mut self,
        schema: &Schema,
        mut writer: Writer,
        [old, applied]: [&Value; 2],
        is_forced: bool,
        normalise: impl FnOnce(&mut Value) -> Result<(), Answer>,
    ) -> Result<Value, Answer> {
        let claimed = flatten(schema, applied).into_iter().filter(|(_, field)| field.is_claimed_by_apply());
        let set = Set::from_iter(claimed.map(|(path, _)| path));
        let before = self.take(&writer);
        let mut new = old.clone();
        merge::merge(schema, &mut new, applied);
        let mut dropped = Vec::new();
        if let Some((_, before)) = before.as_ref().filter(|(_, before)| *before != set) {
            let holders = || self.0.iter().map(|(_, set)| set).chain([&set]);
            let unheld = flatten(schema, &new).into_iter().filter(|(path, field)| {
                field.is_held_by(path, before) && !holders().any(|set| field.is_held_by(path, set))
            });
            dropped.extend(unheld.map(|(path, _)| path));
            dropped.iter().for_each(|path| paths::remove(schema, &mut new, path));
        }
        if !self.0.is_empty() {
            let changes = Changes::between(schema, old, &new);
            if !is_forced {
                self.check_conflicts(&changes)?;
            }
            self.dispossess(&changes);
        }
        dropped.iter().for_each(|path| paths::null_emptied_parent(schema, &mut new, path));
        normalise(&mut new)?;
        if let Some((before, _)) = before.filter(|_| new == *old) {
            writer.time = before.time;
        }
        self.0.push((writer, set));
        Ok(new)
    }

    pub fn store_in(mut self, object: &mut Value) {
        self.0.retain(|(_, set)| !set.is_empty());
        self.0.sort_by_cached_key(|(writer, _)| {
            let Writer { is_update, time, manager, api_version, subresource } = writer.clone();
            (is_update, time, manager, api_version, subresource)
        });
        let entry = |(writer, set): &(Writer, Set)| {
            let mut entry = json!({
                "manager": writer.manager, "operation": if writer.is_update { "Update" } else { "Apply" },
                "apiVersion": writer.api_version, "fieldsType": "FieldsV1",
            });
            entry["fieldsV1"] = write_set(set);
            for (name, value) in [("subresource", &writer.subresource), ("time", &writer.time)] {
                if !value.is_empty() {
                    entry[name] = value.clone().into();
                }
            }
            entry
        };
        object["metadata"]["managedFields"] = self.0.iter().map(entry).collect();
    }
}
