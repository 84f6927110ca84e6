//! Judges an object by the rule of its watch.

use std::time::Duration;

use super::ErasedHandle;
use crate::{
    Readiness,
    object::{Record, readiness},
};

pub(crate) struct Verdict {
    pub readiness: Readiness,
    /// The object has run to its end, as a failed Pod has.
    pub is_history: bool,
    /// After this time it may be judged otherwise, though it has not changed.
    pub lasts: Option<Duration>,
}

impl From<Readiness> for Verdict {
    fn from(readiness: Readiness) -> Self {
        Self { readiness, is_history: false, lasts: None }
    }
}

impl ErasedHandle {
    pub fn judge(&self, record: &Record) -> Verdict {
        match &self.readiness {
            _ if record.is_deleting() => Readiness::Terminating.into(),
            Some(rule) => {
                // The rule may build on the built-in one, which goes by the time only for Pods.
                let pod = (record.kind() == "Pod").then(|| record.parse().ok()).flatten();
                let lasts = pod.as_ref().and_then(readiness::lasts);
                let judged = self.informer().panics.contain("a readiness rule", record, || rule(record));
                let readiness =
                    judged.unwrap_or_else(|| Readiness::Unknown("its readiness rule panicked".into()));
                Verdict { lasts, ..readiness.into() }
            }
            None if readiness::is_inert(record.group(), record.kind()) => Readiness::Ready.into(),
            None if self.informer().identity.selection.metadata_only => {
                Readiness::Unknown("only its metadata is watched".into()).into()
            }
            None => match record.parse() {
                // `lasts` comes first, or the time could run out between the two.
                Ok(object) => Verdict {
                    lasts: readiness::lasts(&object),
                    readiness: readiness::judge(&object),
                    is_history: readiness::is_history(&object),
                },
                Err(error) => Readiness::Unknown(error.to_string()).into(),
            },
        }
    }
}
