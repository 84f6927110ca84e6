use std::sync::Arc;

use serde::Serialize;

use super::core::Core;
use crate::{
    Manager, State,
    cluster::{ErasedSource, Informer, Namespaces, Selection},
};

/// Who is to read a report.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Audience {
    /// The program itself, and those who may see the history.
    Trusted,
    /// It must name no tenant's object.
    Anyone,
}

impl Audience {
    /// The server's message about a failure can name any object. Ours names the watch's namespaces and selectors.
    pub fn sees_message(self, informer: &Informer, state: State) -> bool {
        let is_authors =
            !informer.identity.is_claimed && !matches!(informer.identity.namespaces, Namespaces::Set(_));
        self == Self::Trusted || (is_authors && !matches!(state, State::Stale | State::Failing))
    }
}

/// One watch at one moment. It serializes as `/debug/watches` shows it, and holds no object's contents. It can name
/// objects that passes have read, which that page shows only to those who may see the history.
#[derive(Clone, Debug, Serialize)]
pub struct WatchStatus {
    watch: String,
    state: State,
    message: String,
    version: Option<String>,
    objects: usize,
    bytes: usize,
    users: Vec<String>,
    claimed: bool,
    claims: usize,
}

impl WatchStatus {
    /// The kind, followed by any selectors and namespaces. It is unique in the manager, and is the `watch`
    /// label of a declared watch's metrics.
    pub fn watch(&self) -> &str {
        &self.watch
    }

    /// The state. With several namespaces, it is the worst of theirs.
    pub fn state(&self) -> State {
        self.state
    }

    /// As [`Availability::message`](crate::Availability::message).
    pub fn message(&self) -> &str {
        &self.message
    }

    /// The version being watched.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// How many objects are cached.
    pub fn objects(&self) -> usize {
        self.objects
    }

    /// The size of their JSON, without `managedFields` and after any compression.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The names of the controllers that have declared it, or have claims on it.
    pub fn users(&self) -> &[String] {
        &self.users
    }

    /// Whether it runs only because passes have [read](crate::Context::get) or [owned](crate::Context::owns) its kind.
    pub fn is_claimed(&self) -> bool {
        self.claimed
    }

    /// How many such reads and owners it serves.
    pub fn claims(&self) -> usize {
        self.claims
    }
}

impl Manager {
    /// Each watch, oldest first.
    pub fn watch_statuses(&self) -> Vec<WatchStatus> {
        self.core().watch_statuses(Audience::Trusted)
    }
}

pub(super) fn label(informer: &Informer) -> String {
    let (identity, selection) = (&informer.identity, &informer.identity.selection);
    let namespaces = match &identity.namespaces {
        Namespaces::All => String::new(),
        Namespaces::Fixed(names) => Vec::from_iter(names.iter().cloned()).join(","),
        Namespaces::Set(set) => format!("set-{}", set.number()),
    };
    let only = match selection {
        Selection { changes_only: true, .. } => "changes".into(),
        Selection { metadata_only: true, .. } => "metadata".into(),
        Selection { trim, .. } => trim.as_ref().map(ToString::to_string).unwrap_or_default(),
    };
    let parts = [
        ("labels", selection.labels.to_string()),
        ("fields", selection.fields.to_string()),
        ("namespaces", namespaces),
        ("only", only),
        ("stored", if selection.compress { "compressed".into() } else { String::new() }),
        ("for", if identity.is_claimed { "claims".into() } else { String::new() }),
    ];
    parts
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .fold(identity.kind.to_string(), |label, (name, value)| format!("{label} {name}={value}"))
}

impl Core {
    pub fn watch_statuses(&self, audience: Audience) -> Vec<WatchStatus> {
        let controllers: Vec<_> = self
            .controllers()
            .into_iter()
            .map(|controller| (ErasedSource::ids(controller.settings.sources().iter()), controller))
            .collect();
        let taps = self.runtime.cluster.claimed.taps();
        let status = |informer: Arc<Informer>| {
            let tap = taps.get(&informer.id());
            let (claims, mut claimants) = tap.map(|tap| tap.claimants()).unwrap_or_default();
            let (fetched, fetched_bytes) = tap.map(|tap| tap.fetched()).unwrap_or_default();
            let (view, users) =
                (informer.view(), controllers.iter().filter(|(used, _)| used.contains(&informer.id())));
            claimants.extend(users.map(|(_, controller)| controller.settings.name.clone()));
            let is_private = informer.identity.is_claimed && audience == Audience::Anyone;
            let message =
                if audience.sees_message(&informer, view.state()) { view.availability.message() } else { "" };
            WatchStatus {
                watch: if is_private {
                    format!("{} for=claims", informer.identity.kind)
                } else {
                    label(&informer)
                },
                state: view.state(),
                message: message.into(),
                version: view.availability.version().map(Into::into),
                objects: view.lanes.values().map(|lane| lane.store.len(None)).sum::<usize>() + fetched,
                bytes: informer.stored_bytes() + fetched_bytes,
                users: claimants.into_iter().collect(),
                claimed: informer.identity.is_claimed,
                claims,
            }
        };
        self.runtime.cluster.registry.informers().into_iter().map(status).collect()
    }
}
