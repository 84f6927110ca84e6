//! The server refuses every apply to an object whose `managedFields` name a version that its CRD has dropped.

use serde_json::Value;

use super::{objects::UnseenRemovals, place::Place, sender::Sender};
use crate::{Error, object::ManagedFields, values::error::Result};

/// The server has no code for it.
fn dropped_version(error: &Error) -> Option<&str> {
    let Error::Api(refusal) = error else { return None };
    let (_, version) = refusal.status().message.rsplit_once("convert CR to an invalid group/version: ")?;
    error.has_code(500).then_some(version)
}

impl Sender {
    /// Takes the answer to an apply. If that was refused so, it mends the object, and asks for another try.
    pub(super) async fn mending(
        &self,
        place: &Place,
        manager: &str,
        answer: Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let Some(dropped) = answer.as_ref().err().and_then(dropped_version) else { return answer };
        match Box::pin(self.move_entries(place, manager, dropped)).await {
            Ok(true) => Err(Error::outdated(place.doing("apply"))),
            Err(error) if !error.is_denied() => Err(error),
            _ => answer,
        }
    }

    /// Moves entries to the watch's version, where they keep the fields whose paths are the same. False if that fails.
    async fn move_entries(&self, place: &Place, manager: &str, dropped: &str) -> Result<bool> {
        let has_dropped = |object: &Value| {
            ManagedFields::of(object).entries.iter().any(|entry| entry["apiVersion"] == dropped)
        };
        let Some(mut stored) = self.get_json(place).await?.filter(has_dropped) else { return Ok(false) };
        // A refusal names only one version, and the server ignores the patch while another is left.
        for moves_all in [false, true] {
            let mut entries = ManagedFields::of(&stored).entries.to_vec();
            for entry in entries
                .iter_mut()
                .filter(|entry| entry.is_object() && (moves_all || entry["apiVersion"] == dropped))
            {
                entry["apiVersion"] = place.served.api_version().into();
            }
            let answer =
                self.set_managed_fields(place, manager, &stored, entries, UnseenRemovals(Vec::new())).await?;
            let record = place.wrote(&answer)?;
            stored = place.json(&answer)?;
            if !has_dropped(&stored) {
                tracing::info!(
                    "moved the managedFields of {record:?} from {dropped}, which its CRD no longer has"
                );
                return Ok(true);
            }
        }
        Ok(false)
    }
}
