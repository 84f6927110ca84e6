//! The condition `DependenciesReady`.

use crate::{Availability, Condition, State, cluster::ErasedSource};

/// The availability of each watch that is not known to be installed.
pub(crate) fn lacking<'a>(sources: impl IntoIterator<Item = &'a ErasedSource>) -> Vec<Availability> {
    let all =
        sources.into_iter().flat_map(ErasedSource::members).map(|handle| handle.view().availability.clone());
    all.filter(|availability| !availability.state().is_readable()).collect()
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
