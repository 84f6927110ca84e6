//! Objects that run Pods.

use serde_json::Value;

/// The part of an object whose change restarts Pods.
pub(crate) fn pod_template(object: &Value) -> Option<&Value> {
    let template = &object["spec"]["template"];
    match object["kind"].as_str() {
        Some("Pod") => object.get("spec"),
        _ => template["spec"]["containers"].is_array().then_some(template),
    }
}

/// Whether Pods that run for `before` give way to new ones.
pub(crate) fn restarts(before: &Value, after: &Value, is_replaced: bool) -> bool {
    let images = |pod: &Value| {
        let containers = pod["spec"]["containers"].as_array().into_iter().flatten();
        Vec::from_iter(containers.map(|container| container["image"].clone()))
    };
    pod_template(before).is_some()
        && match before["kind"].as_str() {
            _ if is_replaced => true,
            Some("Pod") => images(before) != images(after),
            // Their templates are only for later Pods.
            Some("ReplicaSet" | "ReplicationController") => false,
            _ => pod_template(before) != pod_template(after),
        }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_new_template_image_or_object_restarts_pods() {
        let object = |kind: &str, image: u8, rest: u8| {
            let pod = json!({"containers": [{"image": image}]});
            let mut spec = if kind == "Pod" { pod } else { json!({"template": {"spec": pod}}) };
            spec["rest"] = rest.into();
            json!({"kind": kind, "spec": spec})
        };
        for (kind, with_image) in [("Deployment", true), ("Pod", true), ("ReplicaSet", false)] {
            let verdicts = [(2, 1, false), (1, 2, false), (1, 1, true)].map(|(image, rest, is_replaced)| {
                restarts(&object(kind, 1, 1), &object(kind, image, rest), is_replaced)
            });
            assert_eq!(verdicts, [with_image, false, true], "{kind}");
        }
        assert!(!restarts(&json!({"kind": "Service"}), &json!({"kind": "Service"}), true));
    }
}
