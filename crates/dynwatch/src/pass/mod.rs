//! One pass over one object.
//!
//! A `Pass` holds the state of each job: reads, guards, children, status and loops. What a job keeps for the next pass is its part
//! of the object's `Memory`. Users call the jobs through a `Context`. The pass ends in a `PassReport`,
//! and its `sight` decides which events get the object's `attention` until the next.

mod announce;
mod apply;
mod attention;
mod context;
mod delete;
mod dependencies;
mod edit_group;
mod failure;
mod in_cluster;
mod memories;
mod prune;
mod report;
mod sight;
mod table;

use std::sync::Arc;

pub(crate) use announce::GuardReport;
pub use apply::{Applied, Apply};
pub(crate) use attention::{Attention, ChildEvent, Hearing, Ignored, Sight};
pub use context::Context;
pub use delete::Delete;
pub(crate) use dependencies::{dependencies_condition, lacking};
pub use edit_group::EditGroup;
pub use failure::{Action, Failure, Terminal};
pub(crate) use in_cluster::cluster_name;
use kube::Client;
pub(crate) use memories::{DELETION_BACKLOG, Loan, Memories, Memory};
use parking_lot::Mutex;
pub(crate) use report::{Ending, PassReport, Setback};

use crate::{
    Causes,
    children::{ChildState, ChildWriter, Declared, Looks},
    cluster::{ErasedSource, Work},
    guards::{GuardState, Guarding, Guards},
    loops::{LoopReport, Loops, Pacing},
    object::Record,
    reads::{ClaimLimits, Reader, Reads, Tally},
    request::{Author, Layers, Scope, Sender, WriteLog},
    status::{StatusState, StatusWriter},
};

/// What all passes of one controller have in common.
pub(crate) struct PassSetup {
    pub author: Arc<Author>,
    pub layers: Arc<Layers>,
    pub client: Client,
    pub reader: Reader,
    pub declared: Declared,
    pub guards: Guards,
    pub required: Vec<ErasedSource>,
    pub pacing: Pacing,
}

impl PassSetup {
    /// Whether the controller has declared a kind to own, or one that a pass may name for that.
    pub fn owns_any(&self) -> bool {
        !self.declared.owned.is_empty() || self.reader.permits.let_own_some()
    }
}

/// What a pass begins with. A world gives the same to the pass of each object.
#[derive(Clone)]
pub(crate) struct PassStart {
    pub setup: Arc<PassSetup>,
    pub causes: Causes,
    pub log: WriteLog,
    /// [`Declared::answers`], from before the pass read anything.
    pub answers: u64,
    /// From [`Guards::begin_pass`].
    pub kind_changes: u64,
    pub is_standby: bool,
}

/// How much of the object's work a pass has done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coverage {
    /// It has applied all that it wants.
    All,
    Some,
    /// It has only sent a status that an earlier one had left.
    Status,
}

pub(crate) struct Pass {
    pub scope: Scope,
    setup: Arc<PassSetup>,
    causes: Causes,
    answers: u64,
    kind_changes: u64,
    has_outside_change: bool,
    memory: Arc<Memory>,
    reads: Mutex<Tally>,
    guards: Mutex<GuardState>,
    children: Mutex<ChildState>,
    status: Mutex<StatusState>,
    loops: Mutex<LoopReport>,
    looks: Arc<Looks>,
}

impl Pass {
    pub fn new(
        start: PassStart,
        work: Work,
        object: Option<Record>,
        memory: Arc<Memory>,
        limits: ClaimLimits,
    ) -> Self {
        let PassStart { setup, causes, log, answers, kind_changes, is_standby } = start;
        let mut sender = Sender::new(setup.layers.clone(), log);
        sender.is_standby = is_standby;
        memory.claims.lock().obstacles = Vec::new();
        let has_outside_change = std::mem::take(&mut memory.loops.lock().has_outside_change);
        Self {
            scope: Scope::new(setup.author.clone(), sender, work, object),
            setup,
            causes,
            answers,
            kind_changes,
            has_outside_change,
            memory,
            reads: Tally::new(limits).into(),
            guards: Mutex::default(),
            children: Mutex::default(),
            status: Mutex::default(),
            loops: Mutex::default(),
            looks: Arc::default(),
        }
    }

    pub fn reads(&self) -> Reads<'_> {
        Reads {
            scope: &self.scope,
            reader: &self.setup.reader,
            held: &self.memory.claims,
            tally: &self.reads,
        }
    }

    pub fn guarding(&self) -> Guarding<'_> {
        Guarding {
            scope: &self.scope,
            reads: self.reads(),
            guards: &self.setup.guards,
            memory: &self.memory.guards,
            state: &self.guards,
            kind_changes: self.kind_changes,
        }
    }

    pub fn children(&self) -> ChildWriter<'_> {
        ChildWriter {
            scope: &self.scope,
            loops: self.loops(),
            reads: self.reads(),
            guarding: self.guarding(),
            declared: &self.setup.declared,
            memory: &self.memory.children,
            state: &self.children,
            answers: self.answers,
        }
    }

    pub fn status(&self) -> StatusWriter<'_> {
        StatusWriter {
            scope: &self.scope,
            loops: self.loops(),
            memory: &self.memory.status,
            state: &self.status,
            has_outside_change: self.has_outside_change,
        }
    }

    fn loops(&self) -> Loops<'_> {
        Loops {
            scope: &self.scope,
            pacing: self.setup.pacing,
            memory: &self.memory.loops,
            report: &self.loops,
        }
    }

    /// Refuses further writes. It is also called when a pass is cancelled, whose status must not be lost.
    pub fn end(&self) {
        if self.scope.sender.end() {
            self.status().keep();
            self.reads().leave_seat();
        }
    }

    /// Ends the pass, and has the memory take in what it has found.
    pub async fn finish(&self, coverage: Coverage) -> PassReport {
        let report = PassReport {
            loops: std::mem::take(&mut self.loops.lock()),
            waits: self.scope.wakeups.take_waits(),
            requeue_after: self.scope.wakeups.time_left(),
            lacking_cluster: self.children().unseen_cluster(),
            ..PassReport::default()
        };
        let fight = self.memory.loops.lock().count_turn(&report.loops, self.scope.object().ok());
        if let Some(fight) = fight {
            Box::pin(self.loops().announce(fight)).await;
        }
        self.end();
        if coverage != Coverage::Status {
            self.memory.loops.lock().count_rewrites(&report.loops);
        }
        if coverage == Coverage::All {
            self.children().forget_unwanted();
        }
        self.children().release_watches();
        report
    }
}
