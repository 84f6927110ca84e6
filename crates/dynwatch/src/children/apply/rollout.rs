//! Holds back a new Pod template until it is its owner's turn.

use serde_json::Value;

use super::{Application, succession::Succession};
use crate::{
    Error, Readiness,
    children::{Relation, decide::Wanted},
    guards::{Guard, Hold, Stamp, Update},
    object::Record,
    request::forced_apply,
    values::{error::Result, workload::pod_template},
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
            Some(before) if before.hash != new.hash => true,
            Some(_) if self.children.scope.author.former_managers.is_empty() => false,
            Some(_) => Box::pin(self.would_lose_some_of_template(wanted, existing)).await?,
            None => {
                is_edited
                    || guarding.was_held(&hold)
                    || Box::pin(self.would_change_template(wanted, existing)).await?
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
    async fn would_change_template(&self, wanted: &Wanted<'_>, existing: &Record) -> Result<bool> {
        let Some(trial) = self.try_apply(wanted).await? else { return Ok(true) };
        let stored = self.sender().get_json(self.place).await?.unwrap_or_default();
        let result = self.try_succession(existing, &stored, &trial).await?.unwrap_or(trial);
        Ok(pod_template(&result) != pod_template(&stored))
    }

    /// Whether what a former field manager has set in it would go. A repair of our own fields takes no turn.
    async fn would_lose_some_of_template(&self, wanted: &Wanted<'_>, existing: &Record) -> Result<bool> {
        let Some(trial) = self.try_apply(wanted).await? else { return Ok(false) };
        let stored = self.sender().get_json(self.place).await?.unwrap_or_default();
        let result = self.try_succession(existing, &stored, &trial).await?;
        Ok(result.is_some_and(|result| pod_template(&result) != pod_template(&trial)))
    }

    /// `None` if the result would be invalid.
    async fn try_apply(&self, wanted: &Wanted<'_>) -> Result<Option<Value>> {
        match self.sender().apply(self.place, &forced_apply(wanted.manager).dry_run(), wanted.body).await {
            Err(error) if error.has_code(422) => Ok(None),
            answer => self.place.json(&answer?).map(Some),
        }
    }

    /// `None` if nothing of a predecessor's would go.
    async fn try_succession(
        &self,
        existing: &Record,
        stored: &Value,
        trial: &Value,
    ) -> Result<Option<Value>> {
        let takeover = self.takeover(Some(existing));
        let Some(mut succession) = Succession::of(stored, takeover.claim) else { return Ok(None) };
        let answer = takeover.remove_leftovers(stored, trial, &mut succession, true).await?;
        answer.map(|answer| self.place.json(&answer)).transpose()
    }
}
