//! Judges an object by the rule of its watch.

use super::ErasedHandle;
use crate::{
    Readiness,
    object::{Record, Verdict, readiness},
};

impl ErasedHandle {
    pub fn judge(&self, record: &Record) -> Verdict {
        match &self.readiness {
            _ if record.is_deleting() => Readiness::Terminating.into(),
            Some(rule) => {
                // The rule may build on the built-in one, which goes by the time only for Pods.
                let lasts = (record.kind() == "Pod").then(|| record.verdict().lasts).flatten();
                let judged = self.informer().panics.contain("a readiness rule", record, || rule(record));
                let readiness =
                    judged.unwrap_or_else(|| Readiness::Unknown("its readiness rule panicked".into()));
                let mut verdict = Verdict::from(readiness);
                verdict.lasts = lasts;
                verdict
            }
            None if readiness::is_inert(record.group(), record.kind()) => Readiness::Ready.into(),
            None if self.informer().identity.selection.metadata_only => {
                Readiness::Unknown("only its metadata is watched".into()).into()
            }
            None => record.verdict().in_kind(|| self.view().served().is_some_and(|served| served.has_status)),
        }
    }
}
