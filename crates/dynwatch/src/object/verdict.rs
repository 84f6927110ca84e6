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
    /// It is ready only if its kind has no status, which the object does not tell; see [`Self::in_kind`].
    awaits_status: Option<Duration>,
}

impl From<Readiness> for Verdict {
    fn from(readiness: Readiness) -> Self {
        Self { readiness, is_history: false, lasts: None, awaits_status: None }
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
    /// Enough of an object to judge it again, as its verdict goes by the time.
    Unsettled(Value),
}

impl Verdict {
    fn of(object: &Value) -> Self {
        // `lasts` comes first, or the time could run out between the two.
        let (lasts, readiness) = (readiness::lasts(object), readiness::judge(object));
        let awaits_status = readiness::first_status_due(object).filter(|_| readiness == Readiness::Ready);
        Self { lasts, readiness, is_history: readiness::is_history(object), awaits_status }
    }

    /// `has_status` is asked whether the object's kind has a status subresource.
    pub fn in_kind(mut self, has_status: impl FnOnce() -> bool) -> Self {
        if let Some(left) = self.awaits_status.take().filter(|_| has_status()) {
            (self.readiness, self.lasts) =
                (Readiness::Progressing("it has no status yet".into()), Some(left));
        }
        self
    }

    fn goes_by_time(&self) -> bool {
        self.lasts.or(self.awaits_status).is_some()
    }

    /// For [`Record::verdict`], of an object that is about to be trimmed.
    pub(super) fn preserve(object: &Value) -> String {
        let verdict = Self::of(object);
        let (goes_by_time, is_history) = (verdict.goes_by_time(), verdict.is_history);
        let preserved = match verdict.readiness {
            _ if goes_by_time => {
                let pick = |from: &Value, fields: [&str; 3]| -> Value {
                    fields.into_iter().map(|field| (field, from[field].clone())).collect()
                };
                let mut judged = pick(object, ["apiVersion", "kind", "status"]);
                judged["metadata"] = pick(&object["metadata"], JUDGED_METADATA);
                Preserved::Unsettled(judged)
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
            Preserved::Unsettled(object) => Self::of(&object),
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
        if verdict.readiness == Readiness::Ready && !verdict.goes_by_time() {
            self.set(Flag::Ready);
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{base::clock, testing::record};

    #[tokio::test(start_paused = true)]
    async fn only_a_new_object_of_a_kind_with_a_status_waits_for_its_first_also_when_trimmed() {
        let metadata = json!({"name": "a", "uid": "a", "creationTimestamp": clock::timestamp().to_string()});
        let new = json!({"apiVersion": "example.com/v1", "kind": "Database", "metadata": metadata});
        let mut answered = new.clone();
        answered["status"] = json!({});
        let [new, answered] = [new, answered].map(|object| (record(&object), Verdict::preserve(&object)));
        let judge = |(record, preserved): &(Record, String), has_status: bool| {
            let trimmed = Verdict::from(serde_json::from_str::<Preserved>(preserved).unwrap());
            let [whole, trimmed] = [record.verdict(), trimmed].map(|verdict| verdict.in_kind(|| has_status));
            assert_eq!(whole.readiness, trimmed.readiness);
            (whole.readiness.word(), whole.lasts)
        };
        assert_eq!([judge(&answered, true), judge(&new, false)], [("ready", None); 2]);
        let (word, lasts) = judge(&new, true);
        assert_eq!(word, "progressing");
        tokio::time::advance(lasts.unwrap() + Duration::from_secs(1)).await;
        assert_eq!(judge(&new, true), ("ready", None));
    }
}
