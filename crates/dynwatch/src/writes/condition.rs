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
        }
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
        check_qualified(&self.type_)
            .map_err(|why| Error::invalid("condition type", &self.type_, format!("it {why}")))?;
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
        if let Some(generation) = generation {
            condition["observedGeneration"] = generation.into();
        }
        Ok(condition)
    }
}
