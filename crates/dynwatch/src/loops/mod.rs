//! Whether a write is part of a loop, and who is at the other end. `pace` has the delays.
//!
//! A pass gathers its `LoopReport` while it writes. When it has ended, the object's `LoopMemory` reads that.

mod pace;

use std::time::{Duration, Instant};

pub(crate) use pace::{Fight, spec_mark};
use parking_lot::Mutex;

use self::pace::Pace;
use crate::{
    base::clock,
    object::Record,
    request::{Place, Scope},
    values::error::Result,
};

/// After so many passes in a row that rewrite an untouched child, each is only answering the last one's write.
const REWRITES_BEFORE_LOOP: u8 = 8;
/// Likewise for a child whose own controller answers each write. A roll-out looks like that for a while.
const ANSWERED_REWRITES_BEFORE_LOOP: u8 = 64;

/// What waits when writes go round in a loop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pacing {
    WholePasses,
    /// For passes over many objects, where one fight must not hold up the others.
    SingleWrites,
}

/// A write to a child in which nobody else has changed our fields since we last wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rewrite {
    Untouched,
    /// Someone has changed other fields, such as its status.
    Answered,
}

/// What a write means for the pace of its owner.
pub(crate) enum LoopStep {
    None,
    /// With the fight to report, if this is the turn that does.
    Turn(Option<Fight>),
    /// It must not be sent in this pass.
    PutOff,
}

/// What one pass has found.
#[derive(Default)]
pub(crate) struct LoopReport {
    /// A pass counts once, however many of its writes are part of the loop.
    first_turn: Option<Instant>,
    fight: Option<Box<Fight>>,
    has_rewritten: bool,
    has_put_off: bool,
}

/// What outlasts a pass.
#[derive(Default)]
pub(crate) struct LoopMemory {
    pace: Option<Box<Pace>>,
    /// How many passes in a row have made a [`Rewrite`].
    rewrites: u8,
    /// Something other than the object itself has changed since the last pass began.
    pub has_outside_change: bool,
}

impl LoopMemory {
    pub fn is_empty(&self) -> bool {
        self.pace.is_none()
    }

    /// The pace of a loop that is still going on.
    fn pace(&mut self, object: Option<&Record>, now: Instant) -> Option<&mut Pace> {
        self.pace.take_if(|pace| pace.is_over(spec_mark(object), now));
        self.pace.as_deref_mut()
    }

    /// How long the next turn must wait.
    pub fn pause(&mut self, object: Option<&Record>, now: Instant) -> Option<Duration> {
        let pause = self.pace(object, now)?.resumes_at().saturating_duration_since(now);
        (!pause.is_zero()).then_some(pause)
    }

    pub fn fight(&self, now: Instant) -> Option<Fight> {
        self.pace.as_ref().filter(|pace| !pace.is_calm(now))?.fight.clone()
    }

    /// Gives a fight that has not been reported before.
    pub fn count_turn(&mut self, report: &LoopReport, object: Option<&Record>) -> Option<Fight> {
        let time = report.first_turn?;
        self.pace(object, time);
        let pace = self.pace.get_or_insert_with(|| Pace::new(spec_mark(object), time).into());
        pace.count_turn(time);
        let fight = report.fight.as_deref().filter(|_| pace.fight.is_none())?;
        Some(pace.fight.insert(fight.clone()).clone())
    }

    pub fn count_rewrites(&mut self, report: &LoopReport) {
        self.rewrites = if report.has_rewritten { self.rewrites.saturating_add(1) } else { 0 };
    }

    /// Something has changed from which a new body may follow, so that is no answer to our last write.
    pub fn note_new_input(&mut self) {
        self.rewrites = 0;
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Loops<'a> {
    pub scope: &'a Scope,
    pub pacing: Pacing,
    pub memory: &'a Mutex<LoopMemory>,
    pub report: &'a Mutex<LoopReport>,
}

impl Loops<'_> {
    /// Whether so many have come in a row that this one only follows from the last.
    pub fn is_turn(&self, rewrite: Rewrite) -> bool {
        self.report.lock().has_rewritten = true;
        let limit = match rewrite {
            Rewrite::Untouched => REWRITES_BEFORE_LOOP,
            Rewrite::Answered => ANSWERED_REWRITES_BEFORE_LOOP,
        };
        self.memory.lock().rewrites >= limit
    }

    /// Before a write that is a turn. `name_fight` is awaited only if it is time to report one.
    pub async fn begin_turn(
        &self,
        place: &Place,
        name_fight: impl Future<Output = Result<Option<Fight>>>,
    ) -> Result<LoopStep> {
        if self.report.lock().first_turn.is_some() {
            return Ok(LoopStep::Turn(None));
        }
        let object = self.scope.object().ok();
        let now = clock::now();
        let pause = self.memory.lock().pause(object, now);
        if let Some(pause) = pause.filter(|_| self.pacing == Pacing::SingleWrites) {
            self.report.lock().has_put_off = true;
            self.scope.wakeups.wake_at(now + pause);
            self.scope.sender.log.skip(place, "it is part of a loop, and put off");
            return Ok(LoopStep::PutOff);
        }
        let wants_report = self.memory.lock().pace(object, now).is_some_and(|pace| pace.wants_report());
        Ok(LoopStep::Turn(if wants_report { Box::pin(name_fight).await? } else { None }))
    }

    /// After a write that has changed something.
    pub fn count(&self, step: LoopStep) {
        let LoopStep::Turn(fight) = step else { return };
        let mut report = self.report.lock();
        report.first_turn.get_or_insert_with(clock::now);
        report.fight = report.fight.take().or(fight.map(Box::new));
    }

    pub fn has_put_off(&self) -> bool {
        self.report.lock().has_put_off
    }

    pub async fn announce(&self, fight: Fight) {
        self.scope.warn("WriteLoop", format!("{fight}, so writes are slowed down")).await;
    }
}
