//! One object as the writes so far would have left it. No I/O.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    merge::{States, merge},
    target::Target,
    write::Write,
};
use crate::{
    Effect, FieldChange, PlannedChange,
    values::{
        difference::{FieldDifference, differences},
        hiding::HIDDEN,
        workload::restarts,
    },
};

/// Its annotations count, since kubectl keeps a copy of the data in one.
const SECRET_PARTS: [&str; 3] = ["data", "stringData", "metadata.annotations"];
/// The first resourceVersion of a planned state. It is later than any real one, so caches show the state and keep it.
const FIRST_VERSION: u64 = 1 << 62;

#[derive(Clone)]
pub(super) struct Shadow {
    pub target: Target,
    /// From before the first write.
    stored: Option<Value>,
    pub planned: Option<Value>,
    /// How the stored object would have gone.
    removal: Option<Effect>,
    /// The last apply, by field manager and subresource.
    applies: BTreeMap<(String, String), Value>,
    /// The field manager whose apply would create the object.
    maker: Option<String>,
    pub has_status_write: bool,
    writes: u64,
}

impl Shadow {
    pub fn new(target: Target, stored: Option<Value>) -> Self {
        Self {
            target,
            planned: stored.clone(),
            stored,
            removal: None,
            applies: BTreeMap::new(),
            maker: None,
            has_status_write: false,
            writes: 0,
        }
    }

    /// Whether some write would have changed the object.
    pub fn is_written(&self) -> bool {
        self.writes > 0
    }

    /// Whether the planned object is still the one that the server has.
    pub fn is_on_server(&self) -> bool {
        self.stored.is_some() && self.removal.is_none()
    }

    pub fn remove(&mut self, how: Effect) {
        self.removal = self.removal.or(self.stored.is_some().then_some(how));
        (self.planned, self.writes) = (None, self.writes + 1);
        self.applies.clear();
    }

    pub fn set(&mut self, mut object: Value) {
        let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) else { return };
        if let Some(planned) = &self.planned {
            let kept = ["uid", "creationTimestamp", "resourceVersion"].into_iter();
            metadata.extend(
                kept.filter_map(|field| Some((field.into(), planned["metadata"].get(field)?.clone()))),
            );
        }
        if self.planned.as_ref() != Some(&object) {
            self.writes += 1;
            object["metadata"]["resourceVersion"] = (FIRST_VERSION + self.writes).to_string().into();
            self.planned = Some(object);
        }
    }

    pub fn stored(&self) -> Option<&Value> {
        self.stored.as_ref()
    }

    /// Whether the one who sends this apply has planned the object's creation.
    pub fn is_made_by(&self, write: &Write) -> bool {
        write.can_create() && write.applier() == self.maker
    }

    /// Takes in a dry run that has made `answer` of `stored`.
    pub fn take(&mut self, stored: &Value, answer: &Value, write: &Write) {
        let subresource = &write.target.subresource;
        let mut asked = write.body.as_object().cloned().unwrap_or_default();
        asked.retain(|field, _| (field == "status") == (subresource == "status"));
        self.has_status_write |= subresource == "status";
        if self.planned.is_none() {
            self.maker = write.applier();
        }
        let asked = Value::Object(asked);
        let earlier = write
            .applier()
            .and_then(|applier| self.applies.insert((applier, subresource.clone()), asked.clone()));
        let stored = Some(stored);
        let answer = Some(answer);
        let planned = self.planned.as_ref();
        let merged = merge(States { stored, planned, answer, asked: [Some(&asked), earlier.as_ref()] });
        self.set(merged.unwrap_or_default());
    }

    /// Takes the replicas from a Scale, and gives the planned one.
    pub fn scale(&mut self, scale: &Value) -> Value {
        let mut planned = self.planned.clone().unwrap_or_default();
        let replicas = scale["spec"]["replicas"].as_i64().unwrap_or_default();
        json_patch::merge(&mut planned, &json!({"metadata": {}, "spec": {"replicas": replicas}}));
        self.set(planned);
        self.planned.as_ref().map(scale_of).unwrap_or_default()
    }

    /// A change of the status is one of its own.
    pub fn changes(&self) -> Vec<PlannedChange> {
        let kind = self.planned.iter().chain(&self.stored).find_map(|object| object["kind"].as_str());
        let states = self.stored.as_ref().zip(self.planned.as_ref());
        let change = |effect, fields| PlannedChange {
            cluster: None,
            effect,
            kind: kind.unwrap_or(&self.target.plural).into(),
            key: self.target.key(),
            fields,
            restarts: matches!(effect, Effect::Update | Effect::Replace)
                && states.is_some_and(|(before, after)| restarts(before, after, effect == Effect::Replace)),
        };
        let effect = match (&self.stored, &self.planned, self.removal) {
            (_, None, removal) => return Vec::from_iter(removal.map(|how| change(how, Vec::new()))),
            (None, ..) => Effect::Create,
            (.., Some(_)) => Effect::Replace,
            _ => Effect::Update,
        };
        let (status, fields): (Vec<_>, _) =
            self.fields().into_iter().partition(|field| is_in(&field.path, "status"));
        match effect {
            Effect::Update => [change(effect, fields), change(Effect::Status, status)]
                .into_iter()
                .filter(|change| !change.fields.is_empty())
                .collect(),
            // The status of a new object is the server's default, unless a later write has set it.
            _ if self.has_status_write => {
                vec![change(effect, fields), change(Effect::Status, status)]
            }
            _ => vec![change(effect, fields)],
        }
    }

    fn fields(&self) -> Vec<FieldChange> {
        let describe = |found: FieldDifference<'_>| {
            let is_secret =
                self.target.is_secret() && SECRET_PARTS.iter().any(|part| is_in(&found.path, part));
            let show = |value: Option<&Value>| {
                value.map(|value| if is_secret { HIDDEN.into() } else { value.clone() })
            };
            FieldChange { before: show(found.before), after: show(found.after), path: found.path }
        };
        differences(self.stored.as_ref(), self.planned.as_ref()).into_iter().map(describe).collect()
    }
}

fn is_in(path: &str, part: &str) -> bool {
    path.strip_prefix(part).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

pub(super) fn scale_of(object: &Value) -> Value {
    let identity = ["name", "namespace", "uid", "resourceVersion"]
        .map(|field| (field, object["metadata"][field].clone()));
    let spec = json!({"replicas": object["spec"]["replicas"]});
    json!({"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": Value::from_iter(identity), "spec": spec})
}
