//! A history as users get it, and how it prints.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use k8s_openapi::jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::{Causes, Effect, Key, base::text::one_line};

/// One object's last passes under one controller, and where it stands now. It comes from
/// [`Manager::history`](crate::Manager::history), prints as text and serializes as JSON.
///
/// It holds names and the paths of fields, never their values. So it lacks the text of errors, which is in the log.
/// What it says in words is for people, and may be reworded.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct History {
    /// The controller's name.
    pub controller: String,
    /// The name of the object's kind; `None` for a world.
    pub kind: Option<String>,
    /// The object, or for a world the controller's name.
    #[serde(serialize_with = "Key::as_text")]
    pub key: Key,
    /// Oldest first.
    pub passes: Vec<PastPass>,
    /// What its next pass waits for, in words.
    pub waits_for: Vec<String>,
    /// The lines of its [tree of children](crate::Children), without the reasons why they are not ready.
    pub children: Vec<String>,
}

/// A pass in a [`History`].
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PastPass {
    /// When it began.
    #[serde(serialize_with = "as_timestamp")]
    pub began: SystemTime,
    /// How long it was queued.
    #[serde(rename = "waitedSeconds", serialize_with = "as_seconds")]
    pub waited: Duration,
    /// How long it ran.
    #[serde(rename = "ranSeconds", serialize_with = "as_seconds")]
    pub ran: Duration,
    /// Why it ran.
    pub causes: Causes,
    /// Up to 32, in order. What it has sent through [the client](crate::Context::client) is not among them.
    pub writes: Vec<PastWrite>,
    /// How many more there were. Skips are left out first.
    pub more_writes: usize,
    /// How it ended, in words.
    pub ending: String,
}

/// What a [`PastPass`] has written, or has not.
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
    /// The paths of the fields that it changed, or that the server refused. After 16, the last is `...`.
    pub fields: Vec<String>,
    /// Why it was skipped or has failed; else empty.
    pub reason: String,
}

impl PastWrite {
    pub(crate) fn new(effect: Effect, kind: &str, key: Key) -> Self {
        Self { effect, kind: kind.into(), key, fields: Vec::new(), reason: String::new() }
    }

    pub(crate) fn because(self, reason: &str) -> Self {
        Self { reason: one_line(reason), ..self }
    }
}

fn timestamp(time: SystemTime) -> String {
    format!("{:.3}", Timestamp::try_from(time).unwrap_or(Timestamp::MAX))
}

fn as_timestamp<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&timestamp(*time))
}

fn as_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}

impl fmt::Display for PastWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:7} {}", self.effect, one_line(&format!("{} {}", self.kind, self.key)))?;
        if !self.fields.is_empty() {
            write!(f, " ({})", self.fields.join(", "))?;
        }
        if self.reason.is_empty() { Ok(()) } else { write!(f, ": {}", self.reason) }
    }
}

impl fmt::Display for PastPass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { waited, ran, ending, .. } = self;
        write!(f, "{}  waited {waited:.0?}, ran {ran:.0?}, {ending}", timestamp(self.began))?;
        self.causes.iter().try_for_each(|cause| write!(f, "\n  because {cause}"))?;
        if self.causes.more() > 0 {
            write!(f, "\n  because of {} more events", self.causes.more())?;
        }
        self.writes.iter().try_for_each(|write| write!(f, "\n  {write}"))?;
        if self.more_writes > 0 { write!(f, "\n  and {} more", self.more_writes) } else { Ok(()) }
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            None => write!(f, "The world of the controller {}", self.controller)?,
            Some(kind) => write!(
                f,
                "{kind} {}, under the controller {}",
                one_line(&self.key.to_string()),
                self.controller
            )?,
        }
        self.passes.iter().try_for_each(|pass| write!(f, "\n{pass}"))?;
        self.waits_for.iter().try_for_each(|what| write!(f, "\nWaits for {what}"))?;
        self.children.iter().try_for_each(|line| write!(f, "\n{line}"))
    }
}
