//! A body as the server would store it. No I/O.
//!
//! The rules are for the built-in kinds, and each holds only where the stored object shows that it does. A rule that is
//! missing costs a dry run. One that is wrong would hide a change, so a test on a real server tries them.

use serde_json::{Value, json};

use super::{body::is_blank, quantity::are_equal_quantities};
use crate::values::served::Served;

/// Each is the end of a path, with no step for a list's item. The server stores no blank value of these. Many others are
/// stored, such as `privileged: false` and `namespaceSelector: {}`, and mean more than their absence.
const OMITTED: &str = "
    ConfigMap.data ConfigMap.binaryData Secret.data Service.spec.selector
    metadata.annotations metadata.labels selector.matchLabels podSelector.matchLabels resources.limits resources.requests
    spec.paused spec.minReadySeconds spec.publishNotReadyAddresses spec.loadBalancerIP
    spec.hostNetwork spec.hostPID spec.hostIPC spec.hostname spec.subdomain spec.priorityClassName spec.nodeSelector
    containers.stdin containers.stdinOnce containers.tty containers.workingDir env.value
    containers.ports.hostPort containers.ports.hostIP containers.ports.name
    livenessProbe.initialDelaySeconds readinessProbe.initialDelaySeconds startupProbe.initialDelaySeconds httpGet.host
    volumeMounts.readOnly volumeMounts.subPath persistentVolumeClaim.readOnly emptyDir.medium
    tolerations.key tolerations.value tolerations.effect subjects.apiGroup";

const QUANTITIES: &str = "
    limits.* requests.* hard.* capacity.* overhead.* limits.default.* limits.defaultRequest.* limits.max.* limits.min.*
    emptyDir.sizeLimit resourceFieldRef.divisor target.averageValue target.value";

/// The default of a field in a value that an apply sets as a whole, and so holds with its defaults.
fn default_at(path: &[&str]) -> Option<Value> {
    Some(match path {
        [.., "fieldRef" | "volumeClaimTemplates", "apiVersion"] => json!("v1"),
        [.., "resourceFieldRef", "divisor"] => json!("0"),
        [.., "serviceAccountToken", "expirationSeconds"] => json!(3600),
        [.., "volumeClaimTemplates", "kind"] => json!("PersistentVolumeClaim"),
        [.., "volumeClaimTemplates", "metadata", "creationTimestamp"] => Value::Null,
        [.., "volumeClaimTemplates", "spec", "volumeMode"] => json!("Filesystem"),
        [.., "volumeClaimTemplates", "status"] => json!({"phase": "Pending"}),
        [.., "ingress" | "egress" | "subsets", "ports", "protocol"] => json!("TCP"),
        [_, "subjects" | "roleRef", "apiGroup"] => json!("rbac.authorization.k8s.io"),
        [_, "webhooks", "rules", "scope"] => json!("*"),
        _ => return None,
    })
}

/// The kinds of these groups have no free-form part, in which a path could mean something else.
pub(super) fn has_fixed_schema(served: &Served) -> bool {
    let groups = ["admissionregistration", "networking", "rbac.authorization", "storage"];
    matches!(served.group.as_str(), "" | "apps" | "autoscaling" | "batch" | "policy")
        || served.group.strip_suffix(".k8s.io").is_some_and(|name| groups.contains(&name))
}

fn is_among(path: &[&str], patterns: &str) -> bool {
    patterns.split_whitespace().any(|pattern| {
        let mut steps = path.iter().rev();
        pattern.rsplit('.').all(|wanted| steps.next().is_some_and(|step| wanted == "*" || wanted == *step))
    })
}

/// What our entry of `managedFields` would cover in `stored`, if that had come from `body`.
pub(super) fn predict(body: &Value, stored: &Value, served: &Served) -> Value {
    let mut body = body.clone();
    if let Some(fields) = body.as_object_mut().filter(|_| served.has_status) {
        fields.remove("status");
    }
    if has_fixed_schema(served) {
        conform(&mut body, stored, &mut vec![&served.kind]);
    }
    body
}

fn conform<'a>(wanted: &mut Value, stored: &'a Value, path: &mut Vec<&'a str>) {
    match (wanted, stored) {
        // Before 1.34 the server adds this to the metadata of a template.
        (wanted, _) if *wanted == json!({}) && *stored == json!({"creationTimestamp": null}) => {
            wanted.clone_from(stored)
        }
        (Value::Object(fields), Value::Object(stored)) => {
            fields.retain(|name, field| {
                stored.contains_key(name) || !is_omitted(field, &[&path[..], &[name]].concat())
            });
            for (name, found) in stored {
                path.push(name);
                match fields.get_mut(name) {
                    Some(field) => conform(field, found, path),
                    None if default_at(path).as_ref() == Some(found) => {
                        drop(fields.insert(name.clone(), found.clone()))
                    }
                    None => {}
                }
                path.pop();
            }
        }
        (Value::Array(items), Value::Array(stored)) => {
            let is_whole = items.len() == stored.len();
            for (position, item) in items.iter_mut().enumerate() {
                let found = if is_whole { stored.get(position) } else { only_match(item, stored) };
                found.inspect(|found| conform(item, found, path));
            }
        }
        (wanted, Value::Null) if *wanted == json!([]) => *wanted = Value::Null,
        (wanted, _) if are_equal_quantities(wanted, stored) && is_among(path, QUANTITIES) => {
            wanted.clone_from(stored)
        }
        _ => {}
    }
}

fn is_omitted(value: &Value, path: &[&str]) -> bool {
    is_blank(value) && (value.is_array() || is_among(path, OMITTED))
}

/// Among others' items too. A list's keys are plain fields, so ours agrees with `item` in all of those.
fn only_match<'a>(item: &Value, stored: &'a [Value]) -> Option<&'a Value> {
    let is_plain = |field: &Value| !(is_blank(field) || field.is_object() || field.is_array());
    let fields = item.as_object()?.iter().filter(|(_, field)| is_plain(field));
    let mut matches = stored.iter().filter(|other| fields.clone().all(|(name, field)| other[name] == *field));
    matches.next().filter(|_| matches.next().is_none())
}

/// False if the body has a value that the object plainly lacks.
pub(super) fn may_be_in(wanted: &Value, stored: &Value) -> bool {
    match wanted {
        _ if is_blank(wanted) || wanted == stored => true,
        Value::Object(fields) => fields.iter().all(|(name, field)| may_be_in(field, &stored[name])),
        Value::Array(items) => items.iter().enumerate().all(|(position, item)| {
            let mut candidates =
                stored.get(position).into_iter().chain(stored.as_array().into_iter().flatten());
            candidates.any(|other| may_be_in(item, other))
        }),
        _ => are_equal_quantities(wanted, stored),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_holds_only_in_its_place_and_where_the_object_bears_it_out() {
        let mount =
            |path: &str, more: Value| crate::children::samples::with(json!({"mountPath": path}), more);
        let (off, on, unset) = (json!({"readOnly": false}), json!({"readOnly": true}), json!({}));
        let mounts = |items: &[Value]| json!({"volumeMounts": items});
        // With the prediction, if that is not the body.
        for (body, stored, expected) in [
            (json!({"hostPID": false, "args": []}), json!({}), Some(json!({}))),
            (json!({"hostPID": false}), json!({"hostPID": true}), None),
            (json!({"automountServiceAccountToken": false, "namespaceSelector": {}}), json!({}), None),
            (
                json!({"limits": {"cpu": 2}}),
                json!({"limits": {"cpu": "2000m"}}),
                Some(json!({"limits": {"cpu": "2000m"}})),
            ),
            (json!({"env": [{"value": "2"}]}), json!({"env": [{"value": "2000m"}]}), None),
            (
                json!({"fieldRef": {}}),
                json!({"fieldRef": {"apiVersion": "v1"}}),
                Some(json!({"fieldRef": {"apiVersion": "v1"}})),
            ),
            (json!({"fieldRef": {}}), json!({"fieldRef": {"apiVersion": "v2"}}), None),
            (
                mounts(&[mount("/a", off.clone())]),
                mounts(&[mount("/b", unset.clone()), mount("/a", on.clone())]),
                None,
            ),
            (
                mounts(&[mount("/a", off)]),
                mounts(&[mount("/b", on), mount("/a", unset.clone())]),
                Some(mounts(&[mount("/a", unset)])),
            ),
        ] {
            let predicted = |group: &str| {
                let served = Served { group: group.into(), kind: "Pod".into(), ..Served::default() };
                predict(&json!({"spec": body}), &json!({"spec": stored}), &served)["spec"].take()
            };
            assert_eq!(predicted(""), expected.unwrap_or(body.clone()), "{body} in {stored}");
            assert_eq!(predicted("gateway.networking.k8s.io"), body);
        }
    }
}
