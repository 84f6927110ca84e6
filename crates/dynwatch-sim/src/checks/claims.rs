//! What an operator relies on whose passes read and own kinds that it has not declared.

use dynwatch_model::{Key, items, uid};
use serde_json::{Value, json};

use super::settled::{Check, ensure};
use crate::{
    apps::{APPS, EXTRAS, INPUTS, TIER, input, names_extras, reads},
    operator::WORLD,
    state::State,
};

const RECORD: &str = "kinds.sim.dynwatch/apps";
/// Sixteen of their own, and one that the other reads share.
const MOST_WATCHES: usize = 17;

impl State {
    /// No `NotFound` for an Input that has been there ever since the process started.
    pub fn check_not_found(&mut self, replica: usize, key: &Key) {
        if self
            .history
            .inputs_since
            .get(key)
            .is_some_and(|since| *since < self.replicas[replica].seen.started)
        {
            self.trace.broken(
                format!("r{replica} is told that there is no {key}, though it was there all along"),
                None,
            );
        }
    }

    /// An apply `in_owners_namespace` never reaches another one.
    pub fn check_stray_is_refused(&mut self, replica: usize, is_refused: bool) {
        if !is_refused {
            self.trace.broken(format!("r{replica} has applied a user's manifest in another namespace"), None);
        }
    }

    /// Notes what a pass was told, and counts the watches that this took.
    pub fn is_told(&mut self, replica: usize, reader: &str, told: Value) {
        let Some(process) = &self.replicas[replica].process else { return };
        let watches = process.manager.watch_statuses();
        let of_inputs = Vec::from_iter(watches.iter().filter(|watch| watch.watch().contains("/Input")));
        if of_inputs.len() > MOST_WATCHES {
            self.trace.broken(format!("r{replica} has {} watches of Inputs", of_inputs.len()), None);
        }
        let is_shared = of_inputs.iter().any(|watch| watch.watch().contains("only=changes"));
        self.trace.count(if is_shared {
            "passes that read, with a shared watch"
        } else {
            "passes that read"
        });
        self.replicas[replica].seen.told.insert(reader.into(), told);
    }

    /// What the operator should make of a read of this object.
    fn truth(&self, key: &Key) -> Value {
        let found = || self.model.etcd.get(key).map_or("NotFound".into(), |object| object["spec"].clone());
        if self.is_served(&key.plural) { found() } else { "NotInstalled".into() }
    }

    /// No wake-up is lost: what the last pass was told is still true.
    pub(super) fn check_was_woken(&self, leader: usize, key: &Key, app: &Value) -> Check {
        let (keys, tier) = reads(app);
        let listed =
            self.model.etcd.of(INPUTS).filter(|(_, input)| input["metadata"]["labels"][TIER] == tier);
        let listed = Vec::from_iter(listed.map(|(key, input)| json!([key.name, input["spec"]])));
        let got = Vec::from_iter(keys.iter().map(|key| self.truth(key)));
        let own = (key.name.as_str(), json!([got, self.is_served(INPUTS).then_some(listed)]));
        let worlds = self.setup.is_world.then(|| (WORLD, self.truth(&input(0))));
        [own].into_iter().chain(worlds).try_for_each(|(reader, truth)| {
            let told = self.replicas[leader].seen.told.get(reader);
            ensure(told == Some(&truth), || {
                format!("{reader} sleeps on {}, and the truth is {truth}", json!(told))
            })
        })
    }

    /// An App has the kind on record while it has such a child, and not once it neither has nor names one.
    pub(super) fn check_record(&self, key: &Key, app: &Value) -> Check {
        let is_apps = |extra: &Value| {
            crate::apps::controller_of(extra) == Some(uid(app))
                || items(&extra["metadata"]["ownerReferences"]).iter().any(|owner| owner["uid"] == uid(app))
        };
        let is_recorded = !app["metadata"]["annotations"][RECORD].is_null();
        let has_some = self.model.etcd.of(EXTRAS).any(|(_, extra)| is_apps(extra));
        let is_right = if names_extras(app) { is_recorded } else { has_some || !is_recorded };
        ensure(is_right || !self.is_served(EXTRAS), || format!("the record of kinds on {key} is wrong"))
    }

    /// No watch runs without a claim, and the leader has no claim that its last passes did not make.
    pub(super) fn check_no_leak(&self, leader: usize) -> Check {
        let apps = self.model.etcd.of(APPS).filter(|(_, app)| self.is_served(APPS) && self.selects(app));
        // Besides the names: the list, Extras in the accepted versions and in any, and a world's own read.
        let most: usize = apps.map(|(_, app)| reads(app).0.len() + 4).sum();
        for (replica, process) in self.processes() {
            let watches = process.manager.watch_statuses();
            if let Some(idle) = watches.iter().find(|watch| watch.is_claimed() && watch.claims() == 0) {
                return Err(format!("r{replica} still runs {}", idle.watch()));
            }
            let claims: usize = watches.iter().map(|watch| watch.claims()).sum();
            ensure(replica != leader || claims <= most, || {
                format!("r{leader} is left with {claims} claims")
            })?;
        }
        Ok(())
    }
}
