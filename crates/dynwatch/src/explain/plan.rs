//! A plan as users get it, and how it prints.

use std::{collections::BTreeMap, fmt, process::ExitCode};

use serde::Serialize;

use crate::{Key, PlanFinalizer, PlannedChange, base::text::one_line};

/// What a manager would do to the cluster. It comes from [`Manager::plan`](crate::Manager::plan), prints as a diff with
/// a summary, and serializes as JSON.
///
/// The data and annotations of a Secret show as `(hidden)`. So does a value of six bytes or more that a pass has
/// copied from a Secret into another kind. All other values are shown.
///
#[doc = include_str!("../../reference/plan.md")]
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Plan {
    /// Sorted by cluster, namespace, name and kind. Events are left out.
    pub changes: Vec<PlannedChange>,
    /// With any of these, the changes may not be all.
    pub failures: Vec<PlanFailure>,
    /// What guards would hold back. A running operator lets some of it go in time.
    pub held: Vec<PlanHold>,
    /// They may be those of other programs, so they do not count for the [exit code](Self::exit_code).
    pub unanswered_finalizers: Vec<PlanFinalizer>,
    /// How many objects and worlds were reconciled.
    pub reconciled: usize,
}

/// A pass that has failed in a [`Plan`], a watch that could not be read, or a CRD that could not be installed.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PlanFailure {
    /// The controller's name; `None` for a CRD or a cluster.
    pub controller: Option<String>,
    /// The object; `None` for a watch or a world.
    #[serde(serialize_with = "Key::as_optional_text")]
    pub key: Option<Key>,
    /// The text of the error.
    pub reason: String,
}

/// What one guard would hold back for one owner in a [`Plan`].
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PlanHold {
    /// The controller's name.
    pub controller: String,
    /// The owner.
    #[serde(serialize_with = "Key::as_text")]
    pub key: Key,
    /// `data`, `brake`, `rollout` or `keep`.
    pub guard: String,
    /// Which children, and why, in words.
    pub reason: String,
    /// The `kubectl` command that releases them.
    pub command: String,
}

impl fmt::Display for PlanHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { controller, reason, command, .. } = self;
        write!(
            f,
            "held for {}: the controller {controller} {reason}\n  {command}",
            one_line(&self.key.to_string())
        )
    }
}

impl Plan {
    /// 0 if nothing would change, 3 if something would or is held, and 1 if anything has failed. So an error from `main` counts as
    /// a failure too, and 2 is left for a wrong command line.
    pub fn exit_code(&self) -> ExitCode {
        match (self.failures.is_empty(), self.changes.is_empty() && self.held.is_empty()) {
            (false, _) => ExitCode::FAILURE,
            (true, false) => 3.into(),
            (true, true) => ExitCode::SUCCESS,
        }
    }
}

impl fmt::Display for PlanFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key =
            self.key.as_ref().map(|key| format!(" for {}", one_line(&key.to_string()))).unwrap_or_default();
        match &self.controller {
            None => write!(f, "failure{key}: {}", self.reason),
            Some(controller) => write!(f, "failure of the controller {controller}{key}: {}", self.reason),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counts = BTreeMap::new();
        for change in &self.changes {
            counts.entry(change.effect as u8).or_insert((change.effect, 0)).1 += 1;
            writeln!(f, "{change}")?;
        }
        self.held.iter().try_for_each(|hold| writeln!(f, "{hold}"))?;
        self.unanswered_finalizers.iter().try_for_each(|finalizer| writeln!(f, "{finalizer}"))?;
        self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}"))?;
        let counts = Vec::from_iter(counts.values().map(|(effect, count)| format!("{count} {effect}")));
        let changes = if counts.is_empty() { "none".into() } else { counts.join(", ") };
        write!(f, "Reconciled: {}. Failures: {}. Changes: {changes}.", self.reconciled, self.failures.len())?;
        let further = [
            ("Restarts", self.changes.iter().filter(|change| change.restarts).count()),
            ("Held", self.held.len()),
            ("Unanswered finalizers", self.unanswered_finalizers.len()),
        ];
        further
            .iter()
            .filter(|(_, count)| *count > 0)
            .try_for_each(|(what, count)| write!(f, " {what}: {count}."))
    }
}
