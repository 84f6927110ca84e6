//! What holds back a write that cannot be undone.
//!
//! | Question | Decided in |
//! |---|---|
//! | has an edit, or a kind that came or went, asked for it? | `asked` |
//! | would it destroy data? | `data` |
//! | may one more child be pruned unasked? | `brake` |
//! | may one more owner's Pods restart? | `rollout` |
//! | has someone confirmed it? | `confirm` |
//!
//! A controller has one `Guards`, which takes a `census` of its objects. A pass asks through its `Guarding`, and leaves each
//! `hold` in its owner's `memory`. A `review` finds the owners whose turn has come.

mod asked;
mod brake;
mod census;
mod confirm;
pub mod data;
mod guarding;
mod hold;
mod memory;
mod review;
mod rollout;
mod settle;

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize},
};

pub(crate) use guarding::{Completion, GuardState, Guarding, HELD};
pub(crate) use hold::{Guard, Hold, Notice, annotate};
pub(crate) use memory::{GuardMemory, Waiting};
use parking_lot::Mutex;
pub use rollout::Rollout;
pub(crate) use rollout::{Stamp, Update};
pub(crate) use settle::Settled;
use tokio::sync::Notify;

use self::{asked::KindChanges, brake::Brake, census::Census, confirm::Offers, rollout::Turns};
use crate::{
    State,
    base::clock,
    cluster::{ErasedHandle, ErasedSource, View},
    object::hash,
    schedule::Election,
};

/// What a controller's author has chosen.
#[derive(Clone, Default)]
pub(crate) struct GuardOptions {
    /// Each is a `Kind.group`.
    pub disposable: Vec<String>,
    pub rollout: Option<Rollout>,
    pub is_pausable: bool,
}

/// What a controller's owners share.
struct Fleet {
    brake: Brake,
    turns: Turns,
    census: Census,
    /// For confirmations on the Lease, by guard.
    offers: [Offers; Guard::ALL.len()],
}

/// What each pass looks at. It has a lock of its own, so that no pass waits for a census.
#[derive(Default)]
struct Outlook {
    term: Option<u64>,
    answers: Option<u64>,
    kinds: KindChanges,
}

pub(crate) struct Guards {
    pub options: GuardOptions,
    pub election: Option<Arc<Election>>,
    /// Told when a pass holds something new.
    pub more_is_held: Notify,
    /// How many children were pruned that nobody had asked for, and that an edit or a kind had.
    pub pruned: [AtomicU64; 2],
    /// Its writes are real, so those of an earlier process count against the brake.
    follows_others: bool,
    wanted: Arc<AtomicUsize>,
    outlook: Mutex<Outlook>,
    fleet: Mutex<Fleet>,
}

/// `None` while that is not known.
fn how_served(view: &View) -> Option<u64> {
    let is_installed = view.state().installed()?;
    Some(hash(&view.served().filter(|_| is_installed).map(|served| &served.version)))
}

/// Whether a watch has yet to show its objects.
fn is_starting(watch: &ErasedHandle) -> bool {
    matches!(watch.view().state(), State::Probing | State::Syncing)
}

impl Guards {
    pub fn new(
        options: GuardOptions,
        owners: Vec<ErasedSource>,
        owned: Vec<ErasedSource>,
        election: Option<Arc<Election>>,
        follows_others: bool,
    ) -> Self {
        let fleet = Fleet {
            brake: Brake::new(),
            turns: Turns::default(),
            census: Census::new(owners, owned),
            offers: Default::default(),
        };
        Self {
            options,
            election,
            more_is_held: Notify::new(),
            pruned: Default::default(),
            follows_others,
            wanted: Arc::default(),
            outlook: Mutex::default(),
            fleet: fleet.into(),
        }
    }

    fn term(&self) -> u64 {
        self.election.as_ref().map_or(0, |election| election.orders.read().term)
    }

    /// Gives how often the `declared` kinds have come, gone or changed. They are looked at only if `answers` is new.
    pub fn begin_pass(&self, declared: &[ErasedSource], answers: u64) -> u64 {
        let term = self.term();
        let mut outlook = self.outlook.lock();
        if outlook.term.replace(term) != Some(term) && self.follows_others {
            self.fleet.lock().brake.begin_term(clock::now());
        }
        if outlook.answers.replace(answers) != Some(answers) {
            let mut states = Vec::new();
            for (position, source) in declared.iter().enumerate() {
                let members = source.members();
                let ids = Vec::from_iter(members.iter().map(|handle| handle.id()));
                states.push((hash(&position), source.check_enumerated().ok().map(|()| hash(&ids))));
                states.extend(members.iter().map(|handle| (handle.id(), how_served(&handle.view()))));
            }
            outlook.kinds.observe(states);
        }
        outlook.kinds.count
    }

    fn confirmation_on_lease(&self, guard: Guard) -> Option<String> {
        self.election.as_ref()?.orders.read().annotations.get(&guard.annotation()).cloned()
    }
}
