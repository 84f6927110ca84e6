//! What the machine is told, and what it orders.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use crate::values::{served::Served, standing::Standing};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CrdStamp {
    pub uid: Box<str>,
    pub generation: i64,
    /// The resourceVersion. A restore of etcd takes generations back, so two edits can share one.
    pub revision: u64,
    pub terminating: bool,
}

/// A group's CRDs, by plural.
pub(crate) type Crds = BTreeMap<String, CrdStamp>;

#[derive(Clone, Debug)]
pub(crate) struct Trouble {
    pub forbidden: bool,
    pub message: String,
}

/// A part of discovery that could not be read.
#[derive(Clone, Debug)]
pub(crate) struct Gap {
    pub trouble: Trouble,
    /// The server lists the version but cannot describe it, as for a dead aggregated API.
    pub listed: bool,
}

/// What discovery says about the kind. Any server may have answered.
#[derive(Clone, Debug)]
pub(crate) struct Lookup {
    pub asked: Instant,
    pub answered: Instant,
    /// The accepted versions that are served, best first.
    pub served: Vec<Arc<Served>>,
    pub gap: Option<Gap>,
    /// What is served instead, for the message.
    pub offer: String,
    pub in_other_versions: bool,
    /// Every CRD of the group is known to be of another kind.
    pub ruled_out: bool,
    /// `None` while the CRD watch is down or forbidden.
    pub crds: Option<Arc<Crds>>,
    /// From the group's latest inquiry.
    pub evidence: Option<Evidence>,
}

/// What an inquiry has found out about the kind.
#[derive(Clone, Debug)]
pub(crate) struct Evidence {
    pub asked: Instant,
    /// That of the server whose discovery the next three fields are from.
    pub standing: Standing,
    pub is_served: bool,
    pub gap: Option<Gap>,
    pub in_other_versions: bool,
    /// By plural, for those that were asked about.
    pub crds: BTreeMap<String, CrdAnswer>,
}

/// What a consistent read says of a CRD. Any server answers that truly, or not at all.
#[derive(Clone, Debug)]
pub(crate) enum CrdAnswer {
    Gone,
    ServesAccepted,
    ServesNoneAccepted,
    Unanswered(String),
    /// There are no rights on CRDs, or the CRD is not established.
    Unknowable,
}

#[derive(Debug)]
pub(crate) enum Input {
    Lookup(Box<Lookup>),
    /// A page of a list came in.
    Listed,
    Watching,
    /// The watch has ended in a routine way.
    Closed,
    /// The server closed the watch cleanly before its time-out.
    EndedEarly,
    NotFound,
    /// A 403, from a server of this standing. The text says what to grant.
    Refused(String, Standing),
    /// Any other failure of a list.
    ListFailed(String),
    /// Any other failure of a watch.
    WatchFailed(String),
    /// The other version is listed, swapped in and watched.
    Switched(Arc<Served>),
    /// The switch goes on trying.
    SwitchFailed(String),
    Timer,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Order {
    /// Begin a new life: list from scratch, and diff against whatever an earlier life left.
    Start(Arc<Served>),
    /// List and watch another version beside the current one, then swap. `None` gives a switch up.
    Switch(Option<Arc<Served>>),
    Relist,
    /// Cut the backoff short: what failed is likely to work now.
    Retry,
    /// Ask the resource itself whether it is still there, and report a 404.
    Confirm,
    /// Stop, and drop the objects.
    Stop(Ending),
    /// Ask discovery again.
    Probe,
    /// Get [`Evidence`], also about the CRD of what is being watched.
    Inquire,
}

/// What has become of the objects of a kind that is no longer served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Deleted,
    /// The kind has other versions, or still has its CRD.
    LivesOn,
    /// No event has told of their deletion, and no CRD does. An APIService may have gone, or a CRD serves no version.
    Unexplained,
}
