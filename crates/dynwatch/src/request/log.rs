//! What a pass has written or skipped, in names and paths alone.

use std::{fmt, sync::Arc};

use http::{Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use serde::Serialize;

use super::place::Place;
use crate::{
    Effect, Error, Key,
    base::text::one_line,
    object::Record,
    values::{difference::add_paths, error::Result},
};

const MAX_WRITES: usize = 32;

/// What a [`PastPass`](crate::PastPass) has written, or has not.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PastWrite {
    /// What came of it.
    pub effect: Effect,
    /// The name of the object's kind.
    pub kind: String,
    /// The object.
    #[serde(serialize_with = "Key::as_text")]
    pub key: Key,
    /// Its cluster; `None` for the manager's own.
    #[serde(serialize_with = "Key::as_optional_text", skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Key>,
    /// The paths of the fields that it changed, or that the server refused. After 16, the last is `...`.
    pub fields: Vec<String>,
    /// Why it was skipped or has failed; else empty.
    pub reason: String,
}

impl PastWrite {
    pub(super) fn new(effect: Effect, kind: &str, key: Key) -> Self {
        Self { effect, kind: kind.into(), key, cluster: None, fields: Vec::new(), reason: String::new() }
    }

    fn at(place: &Place, effect: Effect) -> Self {
        Self { cluster: place.cluster().cloned(), ..Self::new(effect, &place.served.kind, place.key.clone()) }
    }

    /// The server's message is left out, since it quotes the values that it refuses.
    fn failed(place: &Place, error: &Error) -> Self {
        let mut write = Self::at(place, Effect::Fail);
        match error {
            Error::Api(refusal) => {
                let status = refusal.status();
                let causes = status.details.iter().flat_map(|details| &details.causes);
                let fields = causes.map(|cause| one_line(&cause.field)).filter(|field| !field.is_empty());
                add_paths(&mut write.fields, fields);
                write.because(&format!("the server answered {} {}", status.code, status.reason))
            }
            Error::NotLeader { .. } | Error::PassEnded | Error::Unavailable(_) => {
                write.because(&error.to_string())
            }
            _ => write.because("the server gave no answer"),
        }
    }

    fn because(self, reason: &str) -> Self {
        Self { reason: one_line(reason), ..self }
    }
}

impl fmt::Display for PastWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:7} {}", self.effect, one_line(&format!("{} {}", self.kind, self.key)))?;
        self.cluster.iter().try_for_each(|cluster| write!(f, " in the cluster {cluster}"))?;
        if !self.fields.is_empty() {
            write!(f, " ({})", self.fields.join(", "))?;
        }
        if self.reason.is_empty() { Ok(()) } else { write!(f, ": {}", self.reason) }
    }
}

#[derive(Default)]
pub(crate) struct Writes {
    pub kept: Vec<PastWrite>,
    /// How many did not fit.
    pub more: usize,
    pub has_pruned: bool,
}

/// Its clones add to the same list. The default one keeps nothing, and costs nothing.
#[derive(Clone, Default)]
pub(crate) struct WriteLog(Option<Arc<Mutex<Writes>>>);

impl WriteLog {
    pub fn new(is_kept: bool) -> Self {
        Self(is_kept.then(Arc::default))
    }

    pub(super) fn add(&self, describe: impl FnOnce() -> PastWrite) {
        let Some(writes) = &self.0 else { return };
        let write = describe();
        let Writes { kept, more, has_pruned } = &mut *writes.lock();
        *has_pruned |= write.effect == Effect::Prune;
        if kept.len() >= MAX_WRITES {
            *more += 1;
            // A hundred children that are as wanted must not hide the one that was written.
            let skipped = kept.iter().rposition(|known| known.effect == Effect::Skip);
            let Some(skipped) = skipped.filter(|_| write.effect != Effect::Skip) else { return };
            kept.remove(skipped);
        }
        kept.push(write);
    }

    pub fn skip(&self, place: &Place, reason: &str) {
        self.add(|| PastWrite::at(place, Effect::Skip).because(reason));
    }

    pub fn skip_object(&self, object: &Record, reason: &str) {
        self.add(|| PastWrite::new(Effect::Skip, object.kind(), object.key()).because(reason));
    }

    /// `None` for a read or a dry run.
    pub(super) fn begin<'a, B>(&self, place: &'a Place, request: &Request<B>) -> Option<OpenLine<'a>> {
        let is_dry =
            || request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "dryRun=All"));
        (self.0.is_some() && request.method() != Method::GET && !is_dry()).then(|| OpenLine {
            place,
            intent: request.extensions().get().copied().unwrap_or(Effect::Update),
            before: place.cached(),
        })
    }

    pub fn take(&self) -> Writes {
        self.0.as_ref().map(|writes| std::mem::take(&mut *writes.lock())).unwrap_or_default()
    }
}

/// The line of a write that is under way.
pub(super) struct OpenLine<'a> {
    place: &'a Place,
    intent: Effect,
    before: Option<Record>,
}

impl OpenLine<'_> {
    pub fn end(self, answer: &Result<Response<Vec<u8>>>) -> PastWrite {
        let Self { place, intent, before } = self;
        let answer = match answer {
            Ok(answer) if answer.status() == StatusCode::CREATED => {
                return PastWrite::at(place, Effect::Create);
            }
            Ok(answer) => answer,
            Err(error) => return PastWrite::failed(place, error),
        };
        let after =
            matches!(intent, Effect::Update | Effect::Status).then(|| place.record(answer.body()).ok());
        let fields = match before.zip(after.flatten()) {
            Some((before, after)) if before.kind() != after.kind() => vec!["scale".into()],
            // The write that removes the last finalizer keeps the resourceVersion too.
            Some((before, after))
                if before.resource_version() == after.resource_version() && !after.is_deleting() =>
            {
                return PastWrite::at(place, Effect::Skip).because("it was sent, and has changed nothing");
            }
            Some((before, after)) => before.fields_unlike(&after),
            None => Vec::new(),
        };
        PastWrite { fields, ..PastWrite::at(place, intent) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_a_write_takes_the_place_of_a_skip() {
        let log = WriteLog::new(true);
        for effect in [[Effect::Skip; 40].as_slice(), &[Effect::Update, Effect::Skip]].concat() {
            log.add(|| PastWrite::new(effect, "Pod", Key::new("", "a")));
        }
        let Writes { kept, more, .. } = log.take();
        assert_eq!((kept.len(), kept[31].effect, more), (32, Effect::Update, 10));
    }
}
