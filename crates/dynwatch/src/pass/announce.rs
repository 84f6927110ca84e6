//! Tells people what the guards have done in a pass: in the log, an Event and the owner's conditions.

use std::time::Duration;

use serde_json::Value;

use super::Pass;
use crate::{
    Condition, Error,
    base::{clock, skips::Skipped, text::one_line},
    guards::{HELD, Settled},
    object::{Record, hash, orders::PAUSED},
    status::stored_condition,
};

const PAUSED_TYPE: &str = "Paused";
const STRANDED: &str = "Stranded";
/// A pass that prunes so many children is announced. So is one that prunes several and leaves none.
const MANY_PRUNED: usize = 10;
const CONDITION_RETRY: Duration = Duration::from_secs(15);
const AFTER_REFUSAL: Duration = Duration::from_secs(600);

/// What a pass leaves to its report.
#[derive(Default)]
pub(crate) struct GuardReport {
    pub is_holding: bool,
    /// Another pass will do what this one has held.
    pub is_confirmed: bool,
}

/// The conditions to set, and the types to remove.
#[derive(Debug, Default)]
struct Corrections(Vec<Condition>, Vec<&'static str>);

impl Corrections {
    /// A condition of that type is someone else's, and is left alone, unless its message begins with `signature`.
    fn add(
        &mut self,
        owner: &Record,
        type_: &'static str,
        signature: &str,
        wanted: Option<(String, String)>,
    ) {
        let stored = stored_condition(owner, type_);
        let message = stored.as_ref().map(|stored: &Value| stored["message"].as_str().unwrap_or_default());
        match (message, wanted) {
            (Some(message), _) if !message.starts_with(signature) => {}
            (Some(_), None) => self.1.push(type_),
            // Without a generation, which the schema may lack.
            (_, Some((reason, text))) if message != Some(&text) => {
                self.0.push(Condition::new(type_, true, &reason, text).without_generation())
            }
            _ => {}
        }
    }
}

/// Whether the kind's schema or the operator's role has no place for a condition.
fn is_lasting(error: &Error) -> bool {
    error.is_denied() || (error.has_code(500) && error.to_string().contains("not declared in schema"))
}

impl Pass {
    pub fn is_paused(&self) -> bool {
        self.setup.guards.options.is_pausable
            && self.scope.object().is_ok_and(|owner| owner.is_paused() && !owner.is_deleting())
    }

    /// After the status has been written. True if that has held back an event, as for [`crate::status::StatusWriter::write`].
    pub async fn announce(&self) -> (GuardReport, bool) {
        let Ok(primary) = self.scope.primary() else { return Default::default() };
        if !self.setup.owns_any() && !self.setup.guards.options.is_pausable {
            return Default::default();
        }
        let settled = self.guarding().settle();
        let is_paused = self.is_paused();
        if std::mem::replace(&mut self.memory.guards.lock().is_paused, is_paused) != is_paused {
            tracing::info!(
                "{} is {}",
                one_line(&primary.given.to_string()),
                if is_paused { "paused" } else { "no longer paused" }
            );
        }
        if settled.is_confirmed {
            self.scope.wakeups.wake_after(Duration::ZERO);
        }
        for (reason, note) in self.news(&settled) {
            Box::pin(self.scope.warn(reason, note)).await;
        }
        let latest = primary.latest.lock().await.clone();
        let mut corrections = self.corrections(&latest, &settled, is_paused);
        if self.setup.reader.permits.let_own_some()
            && !is_paused
            && primary.place().is_ok_and(|place| place.cached().is_some())
        {
            Box::pin(self.announce_stranded(&latest, &mut corrections)).await;
        }
        if !(corrections.0.is_empty() && corrections.1.is_empty()) {
            Box::pin(self.correct(corrections)).await;
        }
        (
            GuardReport { is_holding: !settled.notices.is_empty(), is_confirmed: settled.is_confirmed },
            primary.take_held_event(),
        )
    }

    async fn announce_stranded(&self, owner: &Record, corrections: &mut Corrections) {
        let Some(text) = self.children().stranded(owner) else { return };
        let before =
            std::mem::replace(&mut self.memory.children.lock().stranded, text.as_deref().map(Into::into));
        if let Some(text) = text.as_ref().filter(|text| before.as_deref() != Some(text)) {
            self.scope.warn(STRANDED, text.clone()).await;
        }
        let signature = format!("{} ", self.scope.author.mark);
        corrections.add(owner, STRANDED, &signature, text.map(|text| ("ClusterUnusable".into(), text)));
    }

    fn news(&self, settled: &Settled) -> Vec<(&'static str, String)> {
        let controller = &self.scope.author.mark;
        let new = settled.notices.iter().filter(|notice| notice.is_new && !settled.is_confirmed);
        let mut news = Vec::from_iter(new.map(|notice| (HELD, notice.text(controller))));
        let Settled { pruned, wanted, .. } = *settled;
        if pruned >= MANY_PRUNED || (pruned > 1 && wanted == 0) {
            let owner = &self.scope.work;
            news.push((
                "Pruned",
                format!("{controller} has pruned {pruned} children of {owner}, which now wants {wanted}"),
            ));
        }
        news
    }

    fn corrections(&self, owner: &Record, settled: &Settled, is_paused: bool) -> Corrections {
        let mut corrections = Corrections::default();
        let controller = &self.scope.author.mark;
        if settled.is_all || !settled.notices.is_empty() {
            let reasons = Vec::from_iter(settled.notices.iter().map(|notice| format!("{:?}", notice.guard)));
            let texts = Vec::from_iter(settled.notices.iter().map(|notice| notice.text(controller)));
            let wanted = (!texts.is_empty()).then(|| (reasons.join(","), texts.join("\n")));
            corrections.add(owner, HELD, &format!("{controller} "), wanted);
        }
        if self.setup.guards.options.is_pausable {
            let wanted =
                is_paused.then(|| ("Annotated".into(), format!("{PAUSED} is set, so nothing is reconciled")));
            corrections.add(owner, PAUSED_TYPE, PAUSED, wanted);
        }
        corrections
    }

    async fn correct(&self, corrections: Corrections) {
        let Ok(place) = self.scope.primary().and_then(|primary| primary.place()) else { return };
        let id = hash(&format!("{corrections:?}"));
        // A condition that the cache does not show would never be removed.
        let can_show = place.served.has_status && place.selection().has_whole_status();
        let was_refused = self
            .memory
            .guards
            .lock()
            .refused
            .is_some_and(|(refused, until)| refused == id && clock::now() < until);
        // The rest of the status goes first, and its retry brings another pass.
        if !can_show || was_refused || self.memory.status.lock().has_unsent() {
            return;
        }
        let Err(error) = self.status().write_aside(&corrections.0, &corrections.1).await else { return };
        if is_lasting(&error) {
            self.memory.guards.lock().refused = Some((id, clock::now() + AFTER_REFUSAL));
        } else {
            self.scope.wakeups.wake_after(CONDITION_RETRY);
        }
        let line = || format!("the status cannot say what is held or paused: {error}");
        self.scope.skips().note(Skipped::Status, usize::from(!error.is_conflict()), line);
    }
}
