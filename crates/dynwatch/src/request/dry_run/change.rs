//! What a plan says of one object, and how it prints.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::{Effect, Key, base::text::one_line};

/// The sum of all writes to one object in a [`Plan`](crate::Plan), or of those to its status.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PlannedChange {
    /// What would happen to it.
    pub effect: Effect,
    /// The name of its kind.
    pub kind: String,
    /// The object.
    #[serde(serialize_with = "Key::as_text")]
    pub key: Key,
    /// Its cluster; `None` for the manager's own.
    #[serde(serialize_with = "Key::as_optional_text", skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Key>,
    /// Empty if the object would go.
    pub fields: Vec<FieldChange>,
    /// It is a workload whose Pods would start anew: it would get another Pod template, or be replaced.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub restarts: bool,
}

/// One field of a [`PlannedChange`].
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FieldChange {
    /// As in `spec.containers[web].image`.
    pub path: String,
    /// `None` if the field would be added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Value>,
    /// `None` if it would be removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Value>,
}

impl fmt::Display for PlannedChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.effect, one_line(&format!("{} {}", self.kind, self.key)))?;
        self.cluster.iter().try_for_each(|cluster| write!(f, " in the cluster {cluster}"))?;
        if self.restarts {
            write!(f, "\n  ! its Pods restart")?;
        }
        for FieldChange { path, before, after } in &self.fields {
            for (sign, value) in [('-', before), ('+', after)] {
                // JSON leaves some control characters as they are.
                let shown = value.as_ref().map(|value| value.to_string().replace(char::is_control, " "));
                shown.map_or(Ok(()), |value| write!(f, "\n  {sign} {path}: {value}"))?;
            }
        }
        Ok(())
    }
}
