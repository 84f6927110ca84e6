//! The built-in kinds. `table.json` is generated from a real server's discovery and OpenAPI documents, by a test
//! in `tests/kit/likeness`.

pub(crate) mod rules;

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use serde::Deserialize;

use crate::{
    Kind,
    kind::{ScalePaths, Version},
    schema::Schema,
};

const TABLE: &str = include_str!("table.json");

#[derive(Deserialize)]
struct Row {
    group: String,
    version: String,
    kind: String,
    plural: String,
    namespaced: bool,
    verbs: Vec<String>,
    #[serde(default)]
    categories: Vec<String>,
    #[serde(default)]
    subresources: Vec<String>,
    /// `None` for a kind that is not modelled.
    definition: Option<String>,
}

#[derive(Deserialize)]
struct Table {
    kinds: Vec<Row>,
    definitions: BTreeMap<String, Schema>,
}

static PARSED: LazyLock<Table> =
    LazyLock::new(|| serde_json::from_str(TABLE).expect("the table is generated"));

pub(crate) fn definition(name: &str) -> Option<&'static Schema> {
    PARSED.definitions.get(name)
}

/// Those that are not modelled are among them, so that nobody takes them for absent.
pub(crate) fn kinds() -> &'static [Arc<Kind>] {
    static KINDS: LazyLock<Vec<Arc<Kind>>> = LazyLock::new(|| PARSED.kinds.iter().map(kind).collect());
    &KINDS
}

fn kind(row: &Row) -> Arc<Kind> {
    let scale =
        ScalePaths { wanted: ".spec.replicas".into(), found: ".status.replicas".into(), selector: None };
    let version = Version {
        schema: row.definition.as_deref().map(Schema::named).unwrap_or_default().into(),
        subresources: row.subresources.clone(),
        scale: row.subresources.iter().any(|name| name == "scale").then_some(scale),
    };
    let is_modelled = row.definition.is_some();
    Arc::new(Kind {
        group: row.group.clone(),
        plural: row.plural.clone(),
        collection: if is_modelled { row.plural.clone() } else { String::new() },
        name: row.kind.clone(),
        versions: vec![row.version.clone()],
        storage: row.version.clone(),
        shapes: [(row.version.clone(), version)].into(),
        verbs: row.verbs.clone(),
        categories: row.categories.clone(),
        is_namespaced: row.namespaced,
        ..Kind::default()
    })
}
