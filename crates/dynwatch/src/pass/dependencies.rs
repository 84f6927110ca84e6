//! The condition `DependenciesReady`.

use crate::{
    Availability, Condition, State,
    base::text::some_of,
    cluster::ErasedSource,
    fleet::{Lack, LackReason},
    object::Record,
    status::stored_condition,
};

const NAMED_IN_MESSAGE: usize = 10;

/// The availability of each watch that is not known to be installed.
pub(crate) fn lacking<'a>(sources: impl IntoIterator<Item = &'a ErasedSource>) -> Vec<Availability> {
    let all =
        sources.into_iter().flat_map(ErasedSource::members).map(|handle| handle.view().availability.clone());
    all.filter(|availability| !availability.state().is_readable()).collect()
}

/// The stored condition, while kinds that it calls absent are only being probed again. Each start of the operator would
/// otherwise write Unknown, and then False once more.
pub(super) fn still_missing(lacking: &[Availability], object: &Record) -> Option<Condition> {
    lacking.iter().find(|lack| lack.state() == State::Probing)?;
    let stored = stored_condition(object, "DependenciesReady")?;
    let message = stored["message"]
        .as_str()
        .filter(|_| stored["observedGeneration"].as_i64() == object.generation())?;
    let was_absent = |lack: &Availability| {
        matches!(lack.state(), State::Probing | State::Absent)
            && message.contains(&format!("{} is {}", lack.kind(), State::Absent))
    };
    lacking
        .iter()
        .all(was_absent)
        .then(|| Condition::new("DependenciesReady", false, "KindsMissing", message))
}

pub(crate) fn dependencies_condition(lacking: &[Availability]) -> Condition {
    let (status, reason) = match lacking.iter().any(|availability| availability.state() == State::Absent) {
        true => (Some(false), "KindsMissing"),
        false if lacking.is_empty() => (Some(true), "KindsInstalled"),
        false => (None, "KindsUnknown"),
    };
    let causes: Vec<String> = lacking.iter().map(ToString::to_string).collect();
    Condition::new("DependenciesReady", status, reason, causes.join("; "))
}

/// `None` unless a cluster is lacking.
pub(super) fn clusters_condition(clusters: &[Lack], kinds: &[Availability]) -> Option<Condition> {
    let (status, reason) = match clusters.iter().any(|lack| lack.reason == LackReason::Absent) {
        _ if clusters.is_empty() => return None,
        true => (Some(false), "ClustersMissing"),
        false => (kinds.iter().any(|kind| kind.state() == State::Absent).then_some(false), "ClustersUnknown"),
    };
    let causes =
        Vec::from_iter(clusters.iter().map(ToString::to_string).chain(kinds.iter().map(ToString::to_string)));
    Some(Condition::new("DependenciesReady", status, reason, some_of(&causes, NAMED_IN_MESSAGE, "; ")))
}
