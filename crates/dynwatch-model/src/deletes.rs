//! Deletes, of one object or of many.

use serde_json::{Value, json};

use crate::{
    Answer, CRDS, Kind, Model, NAMESPACES, Request,
    built_in::rules,
    is_deleting, items,
    selectors::Selection,
    uid,
    writes::{count_generation, fails},
};

pub(crate) const ORPHAN: &str = "orphan";
pub(crate) const FOREGROUND: &str = "foregroundDeletion";

impl Kind {
    /// A CRD or a namespace stays until the collector has emptied it.
    pub(crate) fn must_outlast_deletion(&self, object: &Value) -> bool {
        matches!(self.built_in_name(), CRDS | NAMESPACES)
            || !items(&object["metadata"]["finalizers"]).is_empty()
    }
}

impl Model {
    pub fn delete(&mut self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        let key = kind.key(request);
        let old = self.stored(kind, request)?;
        let preconditions = &request.body["preconditions"];
        if ["uid", "resourceVersion"].iter().any(|field| fails(preconditions, field, old)) {
            return Err(kind.conflict(&key.name));
        }
        // With options in the body, the server reads none from the URL.
        let (is_dry, policy) = match &request.body {
            Value::Null => {
                (request.parameter("dryRun") == "All", Some(request.parameter("propagationPolicy")))
            }
            body => (body["dryRun"][0] == "All", body["propagationPolicy"].as_str()),
        };
        let mut finalizers = items(&old["metadata"]["finalizers"]).to_vec();
        let is_chosen_already = finalizers.iter().any(|name| name == ORPHAN || name == FOREGROUND);
        let default = rules::propagation(kind.built_in_name()).filter(|_| !is_chosen_already);
        if let Some(policy) =
            policy.filter(|policy| !policy.is_empty() && kind.built_in_name() != CRDS).or(default)
        {
            for (finalizer, its_policy) in [(ORPHAN, "Orphan"), (FOREGROUND, "Foreground")] {
                finalizers.retain(|name| name != finalizer);
                finalizers.extend((policy == its_policy).then(|| finalizer.into()));
            }
        }
        let mut new = old.clone();
        if old["metadata"].get("finalizers").is_some() || !finalizers.is_empty() {
            new["metadata"]["finalizers"] = finalizers.into();
        }
        if !kind.must_outlast_deletion(&new) {
            // A real server refuses this precondition, even the right one, when the policy takes the last finalizer off.
            if old["metadata"].get("finalizers").is_some() && preconditions["resourceVersion"].is_string() {
                return Err(kind.conflict(&key.name));
            }
            let answer = match rules::delete_gives_object(kind.built_in_name()) {
                true => kind.show(old, &request.version, false),
                false => {
                    json!({"kind": "Status", "status": "Success", "details": {"name": key.name, "uid": uid(old)}})
                }
            };
            if !is_dry {
                self.etcd.remove(&key);
            }
            return Ok(Answer::ok(answer));
        }
        if !is_deleting(old) {
            new["metadata"]["deletionTimestamp"] = self.timestamp();
            match kind.built_in_name() {
                NAMESPACES => new["status"]["phase"] = "Terminating".into(),
                CRDS => {}
                _ => {
                    new["metadata"]["deletionGracePeriodSeconds"] = 0.into();
                    if new["metadata"].get("generation").is_some() {
                        count_generation(&mut new);
                    }
                }
            }
        }
        if is_dry {
            return Ok(Answer::ok(kind.show(&new, &request.version, false)));
        }
        if new != *old {
            self.etcd.put(key, new);
        }
        self.get(kind, request)
    }

    pub(crate) fn delete_many(&mut self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        let selection = Selection::of(request)?;
        let doomed = self.etcd.of(&kind.collection).filter(|(key, object)| selection.selects(key, object));
        let doomed = Vec::from_iter(doomed.map(|(key, _)| key.clone()));
        let list = self.list(kind, request)?;
        for key in doomed {
            let mut single = request.clone();
            single.namespace = key.namespace;
            single.name = key.name;
            self.delete(kind, &single)?;
        }
        Ok(list)
    }
}
