//! A container's variables, and the downward API.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{items, replica::Pod, unsupported, volumes::data_of};
use crate::{Error, Result, manifest::text};

/// `stored` is the Pod as the server has it.
pub(super) async fn variables(pod: &Pod, stored: &Value) -> Result<BTreeMap<String, String>> {
    let server = pod.cluster.config().cluster_url;
    let mut variables = BTreeMap::from([
        ("HOSTNAME".into(), pod.name.clone()),
        ("KUBERNETES_SERVICE_HOST".into(), server.host().unwrap_or_default().into()),
        ("KUBERNETES_SERVICE_PORT".into(), server.port_u16().unwrap_or(443).to_string()),
    ]);
    let as_text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    for source in items(&pod.container()["envFrom"]) {
        let (kind, reference) =
            source.get("secretRef").map_or(("ConfigMap", &source["configMapRef"]), |it| ("Secret", it));
        let data = data_of(pod, kind, &reference["name"], reference).await?;
        variables.extend(
            data.into_iter()
                .map(|(key, value)| (format!("{}{key}", text(&source["prefix"])), as_text(value))),
        );
    }
    for variable in items(&pod.container()["env"]) {
        let source = variable["valueFrom"].as_object().and_then(|sources| sources.iter().next());
        let value = match source.map(|(type_, reference)| (type_.as_str(), reference)) {
            None => expand(text(&variable["value"]), &variables),
            Some((type_ @ ("secretKeyRef" | "configMapKeyRef"), reference)) => {
                let kind = if type_ == "secretKeyRef" { "Secret" } else { "ConfigMap" };
                match data_of(pod, kind, &reference["name"], reference).await?.remove(text(&reference["key"]))
                {
                    Some(value) => as_text(value),
                    None if reference["optional"] == true => continue,
                    None => {
                        return Err(Error::Setup(format!(
                            "the {kind} {} has no key {}",
                            reference["name"], reference["key"]
                        )));
                    }
                }
            }
            Some(_) => downward(stored, &variable["valueFrom"])?,
        };
        variables.insert(text(&variable["name"]).into(), value);
    }
    Ok(variables)
}

/// The value of a `fieldRef` or a `resourceFieldRef` in `source`.
pub(super) fn downward(stored: &Value, source: &Value) -> Result<String> {
    if let Some(reference) = source.get("resourceFieldRef") {
        return resource(stored, reference);
    }
    let path = source["fieldRef"]["fieldPath"]
        .as_str()
        .ok_or_else(|| unsupported(format_args!("a value from {source}")))?;
    let (path, key) = path
        .strip_suffix("']")
        .and_then(|path| path.split_once("['"))
        .map_or((path, None), |(path, key)| (path, Some(key)));
    let field = path.split('.').chain(key).fold(stored, |value, name| &value[name]);
    Ok(match field.as_object() {
        Some(all) => Vec::from_iter(all.iter().map(|(key, value)| format!("{key}={value}"))).join("\n"),
        None => text(field).into(),
    })
}

/// In units of the divisor, rounded up.
fn resource(stored: &Value, reference: &Value) -> Result<String> {
    let (bound, name) = text(&reference["resource"]).split_once('.').unwrap_or_default();
    // A kubelet would take a missing limit from its node.
    let amount = quantity(text(&stored["spec"]["containers"][0]["resources"][bound][name]))
        .or((bound == "requests").then_some(0.0));
    let amount =
        amount.ok_or_else(|| unsupported(format_args!("{bound}.{name} of a container that has none")))?;
    let divisor = quantity(text(&reference["divisor"])).filter(|divisor| *divisor > 0.0).unwrap_or(1000.0);
    Ok((amount / divisor).ceil().to_string())
}

/// In thousandths, which are whole numbers in what the server has stored.
fn quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[number.len()..];
    let power = |units: [&str; 7], base: f64| {
        Some(1000.0 * base.powi(units.iter().position(|known| *known == unit)? as i32))
    };
    let factor = power(["", "k", "M", "G", "T", "P", "E"], 1000.0)
        .or(power(["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"], 1024.0));
    Some(number.parse::<f64>().ok()? * factor.or((unit == "m").then_some(1.0))?)
}

/// Replaces `$(NAME)` if there is such a variable, and `$$` by `$`.
pub(super) fn expand(text: &str, variables: &BTreeMap<String, String>) -> String {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        expanded += before;
        rest = match after.strip_prefix('(').and_then(|inside| inside.split_once(')')) {
            Some((name, after)) => {
                expanded += &variables.get(name).cloned().unwrap_or_else(|| format!("$({name})"));
                after
            }
            None => {
                expanded.push('$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn references_are_expanded_once_unless_they_are_escaped_or_unknown() {
        let variables = BTreeMap::from([("A".into(), "$(B)".into()), ("B".into(), "b".into())]);
        for (text, expected) in [
            ("$(B)-$(A)", "b-$(B)"),
            ("$$(B)", "$(B)"),
            ("$$$(B)", "$b"),
            ("$(C)$B$", "$(C)$B$"),
            ("$(B", "$(B"),
            ("a$$b", "a$b"),
        ] {
            assert_eq!(expand(text, &variables), expected);
        }
    }

    #[test]
    fn the_downward_api_gives_fields_keys_maps_and_resources() {
        let resources = json!({"limits": {"cpu": "1500m", "memory": "1Gi"}});
        let pod = json!({"metadata": {"name": "a", "labels": {"x.io/y": "1", "z": "2"}}, "spec": {"containers": [{"resources": resources}]}});
        let field = |path| json!({"fieldRef": {"fieldPath": path}});
        let resource = |name, divisor| json!({"resourceFieldRef": {"resource": name, "divisor": divisor}});
        for (source, expected) in [
            (field("metadata.name"), "a"),
            (field("metadata.labels['x.io/y']"), "1"),
            (field("metadata.annotations['none']"), ""),
            (field("metadata.labels"), "x.io/y=\"1\"\nz=\"2\""),
            (resource("limits.cpu", "0"), "2"),
            (resource("limits.cpu", "1m"), "1500"),
            (resource("limits.memory", "1Mi"), "1024"),
            (resource("requests.ephemeral-storage", "0"), "0"),
        ] {
            assert_eq!(downward(&pod, &source).unwrap(), expected);
        }
    }
}
