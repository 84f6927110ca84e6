//! A history as users get it, and how it prints.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use k8s_openapi::jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::{
    Causes, Key, PastWrite,
    base::{clock, text::one_line},
    pass::{Ending, PassReport},
    values::error::Result,
};

/// One object's last passes under one controller, and where it stands now. It comes from
/// [`Manager::history`](crate::Manager::history), prints as text and serializes as JSON.
///
/// It holds names and the paths of fields, never their values. So it lacks the text of errors, which is in the log.
/// What it says in words is for people, and may be reworded.
///
#[doc = include_str!("../../reference/history.md")]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct History {
    /// The controller's name.
    pub controller: String,
    /// The object's cluster; `None` for the manager's own.
    #[serde(serialize_with = "Key::as_optional_text", skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Key>,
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
    /// The events of children that have caused no further pass, since they changed nothing that this one has gone by.
    pub ignored: Causes,
}

impl PastPass {
    /// `report` is of a pass that has just ended.
    pub(crate) fn of(report: &PassReport) -> Self {
        Self {
            began: clock::wall() - report.ran,
            waited: report.waited,
            ran: report.ran,
            causes: report.causes.clone(),
            writes: report.writes.kept.clone(),
            more_writes: report.writes.more,
            ending: describe_ending(report),
            ignored: Causes::default(),
        }
    }
}

/// Without the text of a failure, which may quote anything.
fn describe_ending(report: &PassReport) -> String {
    let is_waiting = report.setbacks.iter().any(|setback| setback.failure.wait().is_some());
    match report.ending() {
        Ending::Success if report.undecoded.is_some() => "did not reach the reconciler",
        Ending::Success | Ending::RequeueAfter => match report.requeue_after {
            Some(delay) => return format!("succeeded, to run again in {delay:.0?}"),
            None => "succeeded",
        },
        Ending::Requeue if report.waits_to_lead() => "was put off until this replica leads",
        Ending::Requeue if is_waiting => "was put off until a watch changes",
        Ending::Requeue => "was put off, since the cluster has changed meanwhile",
        Ending::Error => "failed",
        Ending::Terminal => "failed, and is not retried",
        Ending::Panic => "panicked",
        Ending::Timeout => "timed out",
        Ending::Cancelled => "was cancelled",
    }
    .into()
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

impl fmt::Display for PastPass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { waited, ran, ending, .. } = self;
        write!(f, "{}  waited {waited:.0?}, ran {ran:.0?}, {ending}", timestamp(self.began))?;
        self.causes.iter().try_for_each(|cause| write!(f, "\n  because {cause}"))?;
        if self.causes.more() > 0 {
            write!(f, "\n  because of {} more events", self.causes.more())?;
        }
        self.writes.iter().try_for_each(|write| write!(f, "\n  {write}"))?;
        if self.more_writes > 0 {
            write!(f, "\n  and {} more", self.more_writes)?;
        }
        if self.ignored.is_empty() { Ok(()) } else { write!(f, "\n  then no pass for {}", self.ignored) }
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
        self.cluster.iter().try_for_each(|cluster| write!(f, " in the cluster {cluster}"))?;
        self.passes.iter().try_for_each(|pass| write!(f, "\n{pass}"))?;
        self.waits_for.iter().try_for_each(|what| write!(f, "\nWaits for {what}"))?;
        self.children.iter().try_for_each(|line| write!(f, "\n{line}"))
    }
}
