//! Generates the model's table of built-in kinds, from a server's discovery and OpenAPI documents.
//!
//! Each kind in `built_in.yaml` gets its schema, so none is modelled that is not compared.

use std::collections::BTreeMap;

use super::*;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/crates/dynwatch-model/src/built_in/table.json");
const KEPT: [&str; 4] =
    ["type", "x-kubernetes-list-type", "x-kubernetes-list-map-keys", "x-kubernetes-map-type"];

/// As in `core.v1.Pod`.
fn short_name(name: &str) -> String {
    let parts = Vec::from_iter(name.split('.'));
    parts[parts.len().saturating_sub(3)..].join(".")
}

/// Leaves only what merging, pruning and defaults go by, and adds the definitions that it refers to.
fn reduce(schema: &Value, all: &Value, definitions: &mut BTreeMap<String, Value>) -> Value {
    let mut reduced =
        Value::from_iter(KEPT.iter().filter_map(|name| Some((*name, schema.get(name)?.clone()))));
    // An empty string is given as the default also of fields that Go leaves out.
    if let Some(default) = schema.get("default").filter(|default| *default != "") {
        reduced["default"] = default.clone();
    }
    if let Some(reference) = schema.get("$ref").or(schema["allOf"][0].get("$ref")) {
        reduced["$ref"] = define(text(reference).rsplit('/').next().unwrap(), all, definitions).into();
    }
    for name in ["items", "additionalProperties"].into_iter().filter(|name| schema[name].is_object()) {
        reduced[name] = reduce(&schema[name], all, definitions);
    }
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        reduced["properties"][name] = reduce(field, all, definitions);
    }
    // Such as `fieldsV1`, which may hold anything.
    if reduced == json!({"type": "object"}) {
        reduced["x-kubernetes-preserve-unknown-fields"] = true.into();
    }
    reduced
}

fn define(name: &str, all: &Value, definitions: &mut BTreeMap<String, Value>) -> String {
    let short = short_name(name);
    if !definitions.contains_key(&short) {
        // It may refer to itself.
        definitions.insert(short.clone(), Value::Null);
        let reduced = reduce(&all[name], all, definitions);
        definitions.insert(short.clone(), reduced);
    }
    short
}

async fn generate(client: &kube::Client) -> Result<String> {
    let modelled = samples("built_in.yaml")?;
    let groups = get(client, "/apis").await?;
    let built_in = items(&groups["groups"])
        .iter()
        .filter(|group| !text(&group["name"]).contains('.') || text(&group["name"]).ends_with(".k8s.io"));
    let versions =
        built_in.flat_map(|group| items(&group["versions"])).map(|version| text(&version["groupVersion"]));
    let mut rows = Vec::new();
    let mut definitions = BTreeMap::new();
    for api_version in ["v1"].into_iter().chain(versions) {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let list = get(client, &root_of(api_version)).await?;
        let resources = items(&list["resources"]);
        let of_version =
            Vec::from_iter(modelled.iter().filter(|sample| sample.base["apiVersion"] == api_version));
        let document = match of_version.is_empty() {
            true => Value::Null,
            false => get(client, &format!("/openapi/v3{}", root_of(api_version))).await?,
        };
        let schemas = &document["components"]["schemas"];
        for resource in resources.iter().filter(|resource| !text(&resource["name"]).contains('/')) {
            let (plural, kind) = (text(&resource["name"]), &resource["kind"]);
            let subresources = resources
                .iter()
                .filter_map(|other| text(&other["name"]).strip_prefix(plural)?.strip_prefix('/'));
            let mut row = json!({
                "group": group, "version": version, "kind": kind, "plural": plural, "namespaced": resource["namespaced"],
                "verbs": resource["verbs"], "categories": items(&resource["categories"]), "subresources": Vec::from_iter(subresources),
            });
            if of_version.iter().any(|sample| sample.base["kind"] == *kind) {
                let identity = json!([{"group": group, "version": version, "kind": kind}]);
                let mut all = schemas.as_object().unwrap().iter();
                let (name, _) =
                    all.find(|(_, schema)| schema["x-kubernetes-group-version-kind"] == identity).unwrap();
                row["definition"] = define(name, schemas, &mut definitions).into();
            }
            rows.push(row.to_string());
        }
    }
    rows.sort();
    let definitions = Vec::from_iter(definitions.iter().map(|(name, schema)| format!("{name:?}:{schema}")));
    Ok(format!(
        "{{\"kinds\":[\n{}\n],\"definitions\":{{\n{}\n}}}}\n",
        rows.join(",\n"),
        definitions.join(",\n")
    ))
}

#[tokio::test]
async fn the_table_of_built_in_kinds_is_what_the_server_describes() -> Result<()> {
    // One of its own, since other tests install CRDs in groups that look built in.
    let cluster = Cluster::start().await?;
    let generated = generate(&cluster.client()?).await?;
    if std::env::var_os("WRITE_TABLE").is_some() {
        std::fs::write(FILE, &generated)?;
    }
    assert!(generated.contains(r#""apps.v1.Deployment":"#));
    if is_modelled_version(&cluster).await? {
        assert!(std::fs::read_to_string(FILE)? == generated, "run this test with WRITE_TABLE=1");
    }
    Ok(())
}
