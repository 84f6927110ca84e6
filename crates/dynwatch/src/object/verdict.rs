//! What the built-in rules of readiness say of a record, also of one that has been trimmed.

use std::{borrow::Cow, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    raw,
    readiness::{self, JUDGED_METADATA, JUDGED_SPEC},
    record::{Flag, Record},
};
use crate::{Readiness, base::text::without_values};

#[derive(PartialEq)]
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

/// What a trimmed record holds in place of the fields that the rules read.
#[derive(Deserialize, Serialize)]
enum Preserved {
    Ready,
    Progressing(String),
    Failed {
        why: String,
        is_history: bool,
    },
    Terminating,
    Unknown(String),
    /// Enough of a Pod to judge it again, as its verdict goes by the time.
    Unsettled(Value),
}

impl Verdict {
    fn of(object: &Value) -> Self {
        // `lasts` comes first, or the time could run out between the two.
        Self {
            lasts: readiness::lasts(object),
            readiness: readiness::judge(object),
            is_history: readiness::is_history(object),
        }
    }

    /// For [`Record::verdict`], of an object that is about to be trimmed.
    pub(super) fn preserve(object: &Value) -> String {
        let Self { readiness, is_history, lasts } = Self::of(object);
        let preserved = match readiness {
            _ if lasts.is_some() => {
                let judged = ["apiVersion", "kind", "metadata", "status"];
                Preserved::Unsettled(judged.into_iter().map(|field| (field, object[field].clone())).collect())
            }
            Readiness::Ready => Preserved::Ready,
            Readiness::Progressing(why) => Preserved::Progressing(why),
            Readiness::Failed(why) => Preserved::Failed { why, is_history },
            Readiness::Terminating => Preserved::Terminating,
            Readiness::Unknown(why) => Preserved::Unknown(why),
        };
        json!(preserved).to_string()
    }
}

impl From<Preserved> for Verdict {
    fn from(preserved: Preserved) -> Self {
        match preserved {
            Preserved::Ready => Readiness::Ready.into(),
            Preserved::Progressing(why) => Readiness::Progressing(why).into(),
            Preserved::Failed { why, is_history } => Self { is_history, ..Readiness::Failed(why).into() },
            Preserved::Terminating => Readiness::Terminating.into(),
            Preserved::Unknown(why) => Readiness::Unknown(why).into(),
            Preserved::Unsettled(pod) => Self::of(&pod),
        }
    }
}

pub(super) fn judged_parts(json: &str) -> serde_json::Result<Value> {
    let part = |(name, json): (Cow<'_, str>, _)| {
        let part = match &*name {
            "apiVersion" | "kind" | "status" => serde_json::from_str(json),
            "metadata" => raw::parse_some(json, &JUDGED_METADATA),
            "spec" => raw::parse_some(json, &JUDGED_SPEC),
            _ => return None,
        };
        Some(part.map(|part| (name.into_owned(), part)))
    };
    raw::fields(json).into_iter().flatten().filter_map(part).collect()
}

impl Record {
    pub fn verdict(&self) -> Verdict {
        // Each pass judges all its children, and most of them are as ready as they were.
        if self.has(Flag::Ready) {
            return Readiness::Ready.into();
        }
        let verdict = match self.preserved_verdict() {
            "" => judged_parts(&self.json())
                .map(|object| Verdict::of(&object))
                .map_err(|error| without_values(&error)),
            text => {
                serde_json::from_str::<Preserved>(text).map(Into::into).map_err(|error| error.to_string())
            }
        };
        let verdict = verdict.unwrap_or_else(|why| Readiness::Unknown(why).into());
        if verdict.readiness == Readiness::Ready && verdict.lasts.is_none() {
            self.set(Flag::Ready);
        }
        verdict
    }
}
