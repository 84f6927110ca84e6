//! What an operator that holds state relies on: `once`, `initial`, `replace`, edits, `write_status` and leaders' tasks.

use dynwatch_model::{Event, Key, items, text, uid};
use serde_json::{Value, json};

use super::settled::{Check, ensure};
use crate::{
    apps::{Making, SPARES, children, edit_label, theirs, wants_edit},
    operator::TASK,
    state::State,
};

/// All of an object that an edit of labels must leave alone.
fn all_but_labels(object: &Value) -> Value {
    let metadata = &object["metadata"];
    json!([
        object["spec"],
        metadata["annotations"],
        metadata["ownerReferences"],
        metadata["deletionTimestamp"]
    ])
}

impl State {
    /// What a write of the operator's has come to in etcd.
    pub(super) fn check_state_is_kept(&mut self, replica: usize, Event { key, old, new, .. }: &Event) {
        let (kept, count): (fn(&Value) -> Value, _) = match Making::of(key) {
            _ if *key == theirs() => (all_but_labels, "edits"),
            _ if old.is_none() || new.is_none() => return,
            Making::Once => (|child| child["spec"].clone(), "writes to a child that is made once"),
            Making::WithInitialSize => {
                (|child| child["spec"]["size"].clone(), "writes past an initial field")
            }
            _ => return,
        };
        self.trace.count(count);
        let [old, new] = [old, new].map(|object| object.as_deref().map(kept));
        if old != new {
            self.trace.broken(format!("r{replica} takes {key} from {} to {}", json!(old), json!(new)), None);
        }
    }

    /// `write_status` has succeeded, so the operator goes on to make something under this ID.
    pub fn check_id_is_used(&mut self, replica: usize, app: &Value, id: u64) {
        let (name, history) = (text(&app["metadata"]["name"]), &mut self.history);
        self.trace.count("statuses written in a pass");
        let earlier = history.used_ids.insert(uid(app).into(), id).unwrap_or(id);
        // An ID is the tick at which it was given.
        if history.is_restored_since(id.min(earlier)) {
            return;
        }
        if !history.stored_ids.contains(&(uid(app).into(), id)) {
            self.trace
                .broken(format!("r{replica} is told that the ID of {name} is stored, and it is not"), None);
        } else if earlier != id {
            self.trace.broken(format!("r{replica} uses a second ID for {name}"), None);
        }
    }

    /// The App's condition and its edit are there while it wants them, and only then.
    pub(super) fn check_comes_and_goes(&self, key: &Key, app: &Value) -> Check {
        let n = app["spec"]["n"].as_u64().unwrap_or_default();
        let says_odd = items(&app["status"]["conditions"]).iter().any(|condition| condition["type"] == "Odd");
        ensure(says_odd == (n % 2 == 1), || format!("the condition Odd of {key} does not fit {n}"))?;
        let Some(stored) = self.model.etcd.get(&theirs()).filter(|_| self.is_served(SPARES)) else {
            return Ok(());
        };
        let label = &stored["metadata"]["labels"][edit_label(&key.name)];
        ensure(*label == json!(wants_edit(app).then(|| n.to_string())), || {
            format!("the edit of {key} is {label}")
        })
    }

    pub(super) fn check_task_runs(&self, leader: usize) -> Check {
        let runners =
            self.running().into_iter().filter(|replica| self.replicas[*replica].seen.is_running(TASK));
        ensure(runners.eq([leader]), || format!("r{leader} leads, and is not the one to run the task"))
    }

    /// Whether the owner has asked for another immutable value than the child has, at some time since that tick.
    pub(super) fn needs_replacing(&self, owner: &str, child: &Value, since: u64) -> bool {
        let Some(frozen) = child["spec"]["frozen"].as_u64() else { return false };
        self.history.frozen_since.get(owner).is_none_or(|(wanted, tick)| *wanted != frozen || *tick > since)
    }

    pub(super) fn take_in_state(&mut self, app: &Value, tick: u64) {
        let history = &mut self.history;
        history.stored_ids.extend(app["status"]["id"].as_u64().map(|id| (uid(app).into(), id)));
        if let Some(frozen) = children(app).iter().find_map(|child| child.spec["frozen"].as_u64())
            && history.frozen_since.get(uid(app)).is_none_or(|(before, _)| *before != frozen)
        {
            history.frozen_since.insert(uid(app).into(), (frozen, tick));
        }
    }
}
