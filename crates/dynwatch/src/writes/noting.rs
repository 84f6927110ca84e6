//! Describes writes for the history, in names and paths alone.

use http::{Response, StatusCode};

use super::{Scope, request::Place};
use crate::{
    Effect, Error, PastWrite,
    base::text::one_line,
    informer::changed_fields,
    object::Record,
    values::{difference::add_paths, error::Result},
};

pub(super) const AS_WANTED: &str = "it is as wanted";
pub(super) const IN_A_LOOP: &str = "it is part of a loop, and put off";

impl Scope {
    pub(super) fn note_skip(&self, place: &Place, reason: &str) {
        self.trail.note(|| about(place, Effect::Skip).because(reason));
    }

    pub(crate) fn note_skip_of(&self, object: &Record, reason: &str) {
        self.trail.note(|| PastWrite::new(Effect::Skip, object.kind(), object.key()).because(reason));
    }
}

fn about(place: &Place, effect: Effect) -> PastWrite {
    PastWrite::new(effect, &place.served.kind, place.key.clone())
}

/// `before` is what the cache showed when the request was sent.
pub(super) fn describe(
    place: &Place,
    intent: Effect,
    before: Option<&Record>,
    answer: &Result<Response<Vec<u8>>>,
) -> PastWrite {
    let answer = match answer {
        Ok(answer) if answer.status() == StatusCode::CREATED => return about(place, Effect::Create),
        Ok(answer) => answer,
        Err(error) => return failed(about(place, Effect::Fail), error),
    };
    let after = matches!(intent, Effect::Update | Effect::Status).then(|| place.record(answer.body()).ok());
    match before.zip(after.flatten()) {
        Some((before, after)) if before.kind() != after.kind() => {
            PastWrite { fields: vec!["scale".into()], ..about(place, intent) }
        }
        // The write that removes the last finalizer keeps the resourceVersion too.
        Some((before, after))
            if before.resource_version() == after.resource_version() && !after.is_deleting() =>
        {
            about(place, Effect::Skip).because("it was sent, and has changed nothing")
        }
        Some((before, after)) => PastWrite { fields: changed_fields(before, &after), ..about(place, intent) },
        None => about(place, intent),
    }
}

/// The server's message is left out, since it quotes the values that it refuses.
pub(super) fn failed(mut write: PastWrite, error: &Error) -> PastWrite {
    match error {
        Error::Api(refusal) => {
            let status = refusal.status();
            let causes = status.details.iter().flat_map(|details| &details.causes);
            add_paths(
                &mut write.fields,
                causes.map(|cause| one_line(&cause.field)).filter(|field| !field.is_empty()),
            );
            write.because(&format!("the server answered {} {}", status.code, status.reason))
        }
        Error::NotLeader | Error::PassEnded => write.because(&error.to_string()),
        _ => write.because("the server gave no answer"),
    }
}
