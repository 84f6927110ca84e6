//! The faults to try, which follow from what the clean runs did.

use std::{collections::BTreeMap, fmt};

use http::Method;
use serde_json::Value;

use super::outcome::{Recording, Reference};
use crate::{Error, Result, manifest::text, target::Id};

const FIELDS_SHOWN: usize = 3;

/// What a write of the operator is known by in every run. Its position is not enough, as passes run side by side.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Write {
    pub method: Method,
    pub id: Id,
    pub subresource: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    /// The write never arrives. This falls between a step outside the cluster and the write that records it.
    CrashBefore,
    CrashAfter,
    LostAnswer,
    Edit,
}

/// Steps and writes are counted from 1.
#[derive(Clone, Debug)]
pub(super) enum Trial {
    AtWrite { mishap: Mishap, write: Write, occurrence: usize, changed: Vec<String> },
    HoldWatch { resource: String, step: usize },
    Reinstall { crd: String, step: usize },
}

impl Trial {
    /// Only what has happened in both clean runs can be counted on to happen again.
    pub fn all(
        [first, second]: &[Recording; 2],
        reference: &Reference,
        optional: &[Value],
    ) -> Result<Vec<Self>> {
        let [writes, again] = [first, second]
            .map(|run| Vec::from_iter(run.writes.iter().map(|write| reference.names.of_write(write))));
        if writes.is_empty() {
            let hint = "check its rights, and that `quiet` is longer than its pauses";
            return Err(Error::Setup(format!(
                "cannot explore: the operator wrote nothing in a clean run; {hint}"
            )));
        }
        let (mut trials, mut counts) = (Vec::new(), BTreeMap::new());
        for (position, write) in writes.iter().enumerate() {
            let occurrence = *counts.entry(write).and_modify(|count| *count += 1).or_insert(1);
            if again.iter().filter(|other| *other == write).count() >= occurrence {
                let mishaps = [Mishap::CrashBefore, Mishap::CrashAfter, Mishap::LostAnswer, Mishap::Edit];
                trials.extend(mishaps.map(|mishap| Self::AtWrite {
                    mishap,
                    write: write.clone(),
                    occurrence,
                    changed: first.changed.get(&position).cloned().unwrap_or_default(),
                }));
            }
        }
        for (step, resource) in first.events.intersection(&second.events).cloned() {
            trials.push(Self::HoldWatch { resource, step });
        }
        for crd in optional.iter().map(|crd| text(&crd["metadata"]["name"])) {
            let (before, steps) = (trials.len(), first.installed.iter().filter(|(_, name)| name == crd));
            trials.extend(steps.map(|(step, _)| Self::Reinstall { crd: crd.into(), step: *step }));
            if trials.len() == before {
                return Err(Error::Setup(format!(
                    "cannot explore: the optional CRD {crd:?} is never installed"
                )));
            }
        }
        Ok(trials)
    }

    /// Only one mishap can befall a write.
    pub fn excludes(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::AtWrite { write, occurrence, .. },
                Self::AtWrite { write: same, occurrence: again, .. },
            ) => (write, occurrence) == (same, again),
            _ => false,
        }
    }

    /// Follows the name, to tell one write to an object from the next. It is no part of the name, since it may vary.
    pub fn remark(&self) -> String {
        match self {
            Self::AtWrite { changed, .. } if !changed.is_empty() => {
                let more = if changed.len() > FIELDS_SHOWN { " and more" } else { "" };
                format!(", which changes {}{more}", changed[..changed.len().min(FIELDS_SHOWN)].join(", "))
            }
            _ => String::new(),
        }
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtWrite { mishap, write: Write { method, id, subresource }, occurrence, .. } => {
                let mishap = match mishap {
                    Mishap::CrashBefore => "crash before",
                    Mishap::CrashAfter => "crash after",
                    Mishap::LostAnswer => "lose the answer to",
                    Mishap::Edit => "edit before",
                };
                let slash = if subresource.is_empty() { "" } else { "/" };
                write!(f, "{mishap} {method} {id}{slash}{subresource} (#{occurrence})")
            }
            Self::HoldWatch { resource, step } => write!(f, "hold the watch of {resource} (step {step})"),
            Self::Reinstall { crd, step } => write!(f, "remove and install {crd} (step {step})"),
        }
    }
}
