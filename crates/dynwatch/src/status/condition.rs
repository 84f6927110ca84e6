use serde_json::{Value, json};

use crate::{
    Error,
    base::{names::check_qualified, text::cut},
    values::error::Result,
};

/// The limits of `metav1.Condition`.
const MAX_MESSAGE: usize = 32768;
const MAX_REASON: usize = 1024;

/// A status condition, for [`Context::set_condition`](crate::Context::set_condition), which adds
/// `observedGeneration` and a `lastTransitionTime` that moves only with the status.
///
/// ```
/// # use dynwatch::Condition;
/// let failing = Condition::new("BackedUp", false, "BucketMissing", "create the bucket `shop`");
/// let unknown = Condition::new("BackedUp", None, "Checking", "");
/// assert_eq!((failing.status(), unknown.status()), (Some(false), None));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    type_: String,
    status: Option<bool>,
    reason: String,
    message: String,
    has_generation: bool,
}

impl Condition {
    /// `status` is `true`, `false`, or `None` for Unknown. `reason` is one CamelCase word. The message is
    /// cut to 32,768 bytes. A malformed type or reason fails the pass that sets it.
    pub fn new(
        type_: &str,
        status: impl Into<Option<bool>>,
        reason: &str,
        message: impl Into<String>,
    ) -> Self {
        Self {
            type_: type_.trim().into(),
            status: status.into(),
            reason: reason.trim().into(),
            message: cut(message.into(), MAX_MESSAGE),
            has_generation: true,
        }
    }

    /// Leaves out `observedGeneration`, for a CRD whose conditions have no such field. The server would refuse it
    /// there.
    #[must_use]
    pub fn without_generation(self) -> Self {
        Self { has_generation: false, ..self }
    }

    /// The type, such as `Ready`.
    pub fn type_(&self) -> &str {
        &self.type_
    }

    /// `None` is Unknown.
    pub fn status(&self) -> Option<bool> {
        self.status
    }

    /// The reason.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The message.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(super) fn to_json(&self, generation: Option<i64>) -> Result<Value> {
        check_type(&self.type_)?;
        let reason = &self.reason;
        let is_word = reason.starts_with(|c: char| c.is_ascii_alphabetic())
            && reason.chars().all(|c| c.is_ascii_alphanumeric() || "_,:".contains(c))
            && !reason.ends_with([',', ':']);
        if !is_word || reason.len() > MAX_REASON {
            return Err(Error::invalid("condition reason", reason, "write one CamelCase word"));
        }
        let status = self.status.map_or("Unknown", |status| if status { "True" } else { "False" });
        let mut condition =
            json!({"type": self.type_, "status": status, "reason": reason, "message": self.message});
        if let Some(generation) = generation.filter(|_| self.has_generation) {
            condition["observedGeneration"] = generation.into();
        }
        Ok(condition)
    }
}

pub(super) fn check_type(type_: &str) -> Result<()> {
    check_qualified(type_).map_err(|why| Error::invalid("condition type", type_, format!("it {why}")))
}

/// The schema of a list of conditions that is merged by type, so that other controllers can add their own. It needs the
/// `schemars` feature.
///
/// ```
/// #[derive(schemars::JsonSchema)]
/// struct Status {
///     #[serde(default)]
///     #[schemars(schema_with = "dynwatch::conditions_schema")]
///     conditions: Vec<k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition>,
/// }
/// ```
#[cfg(feature = "schemars")]
pub fn conditions_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    type Conditions = Vec<k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition>;
    let mut schema = <Conditions as schemars::JsonSchema>::json_schema(generator);
    schema.insert("x-kubernetes-list-type".into(), "map".into());
    schema.insert("x-kubernetes-list-map-keys".into(), ["type"].into());
    schema
}
