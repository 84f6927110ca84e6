//! Holds back a new Pod template until it is its owner's turn.

use super::Application;
use crate::{
    Error, Readiness,
    children::{Relation, decide::Wanted},
    guards::{Guard, Hold, Stamp, Update, pod_template},
    object::Record,
    request::forced_apply,
    values::error::Result,
};

pub(super) enum Gate {
    /// The child is no workload, or the controller has no roll-out.
    None,
    Open(Stamp),
    /// Like `Open`, and the write has taken a turn.
    Turn(Stamp),
    Held,
}

impl Application<'_> {
    pub(super) async fn gate(&self, wanted: &Wanted<'_>, existing: Option<&Record>) -> Result<Gate> {
        let guarding = self.children.guarding;
        let rolls = guarding.guards.options.rollout.is_some() && self.tie.relation == Relation::Controlled;
        let Some(new) = pod_template(&wanted.fields).filter(|_| rolls).map(Stamp::of_template) else {
            return Ok(Gate::None);
        };
        if self.place.selection().metadata_only && self.handle.readiness.is_none() {
            let reason = "a roll-out must know when it is ready, and its watch has only the metadata";
            return Err(Error::invalid("workload", &self.place.key.to_string(), reason));
        }
        let rolled = Stamp { is_rolled: true, ..new };
        // It is created in a turn if it replaces the old one.
        let Some(existing) = existing else {
            return Ok(if guarding.has_turn() { Gate::Turn(rolled) } else { Gate::Open(new) });
        };

        let hold = Hold::new(Guard::Rollout, &new.to_string(), existing);
        let before = Stamp::on(existing);
        let is_edited = guarding.is_edited();
        let has_new_template = match before {
            Some(before) => before.hash != new.hash,
            None => {
                is_edited || guarding.was_held(&hold) || Box::pin(self.would_change_template(wanted)).await?
            }
        };
        let was_rolled = before.is_some_and(|before| before.is_rolled);
        let is_ready = self.handle.judge(existing).readiness == Readiness::Ready;
        Ok(match (Update { has_new_template, is_edited, was_rolled, is_ready }).without_turn() {
            Some(is_rolled) => Gate::Open(Stamp { is_rolled, ..new }),
            None if guarding.is_confirmed(&hold) || guarding.take_turn() => Gate::Turn(rolled),
            None => {
                guarding.hold(hold);
                Gate::Held
            }
        })
    }

    /// For a workload from before the controller had a roll-out. Only the server knows which defaults it would add.
    async fn would_change_template(&self, wanted: &Wanted<'_>) -> Result<bool> {
        let params = forced_apply(wanted.manager).dry_run();
        let trial = match self.sender().apply(self.place, &params, wanted.body).await {
            Err(error) if error.has_code(422) => return Ok(true),
            answer => self.place.json(&answer?)?,
        };
        let stored = self.sender().get_json(self.place).await?.unwrap_or_default();
        Ok(pod_template(&trial) != pod_template(&stored))
    }
}
