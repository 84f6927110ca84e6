//! What a kind's OpenAPI schema says of its fields: which exist, their defaults, and how they merge.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::built_in;

const OBJECT_META: &str = "meta.v1.ObjectMeta";

/// Of a field that may hold anything. Its maps merge by key, and its lists are one value.
static ANYTHING: LazyLock<Schema> = LazyLock::new(Schema::default);

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Schema {
    /// The name of a built-in definition, which has all but the default and the map type.
    #[serde(rename = "$ref")]
    reference: Option<String>,
    #[serde(rename = "type")]
    type_: String,
    properties: BTreeMap<String, Schema>,
    #[serde(deserialize_with = "schema_or_flag")]
    additional_properties: Option<Box<Schema>>,
    items: Option<Box<Schema>>,
    default: Option<Value>,
    nullable: bool,
    required: Vec<String>,
    #[serde(rename = "enum")]
    choices: Vec<Value>,
    #[serde(rename = "x-kubernetes-list-type")]
    list_type: String,
    #[serde(rename = "x-kubernetes-list-map-keys")]
    list_keys: Vec<String>,
    #[serde(rename = "x-kubernetes-map-type")]
    map_type: String,
    #[serde(rename = "x-kubernetes-preserve-unknown-fields")]
    preserves_unknown: bool,
    #[serde(rename = "x-kubernetes-embedded-resource")]
    is_resource: bool,
}

fn schema_or_flag<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Box<Schema>>, D::Error> {
    match Value::deserialize(input)? {
        Value::Bool(is_allowed) => Ok(is_allowed.then(Box::default)),
        schema => Option::deserialize(schema).map_err(serde::de::Error::custom),
    }
}

/// How a value can break its schema.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    Unknown,
    WrongType,
    /// In a list that merges item by item.
    DuplicateItem,
    ItemWithoutKey,
    Missing,
    NotAChoice,
    /// Where the schema neither allows null nor has a default for it.
    Null,
}

impl Flaw {
    pub fn words(self) -> &'static str {
        match self {
            Self::Unknown => "field not declared in schema",
            Self::WrongType => "Invalid value: it has the wrong type",
            Self::DuplicateItem => "duplicate entries for a key",
            Self::ItemWithoutKey => "an element omits a key field",
            Self::Missing => "Required value",
            Self::NotAChoice => "Unsupported value",
            Self::Null => "Invalid value: it is null",
        }
    }
}

impl Schema {
    pub fn named(definition: &str) -> Self {
        Self { reference: Some(definition.into()), ..Self::default() }
    }

    /// From the `openAPIV3Schema` of a CRD's version.
    pub fn of_custom_kind(schema: &Value) -> serde_json::Result<Self> {
        let mut schema = Self { is_resource: true, ..Self::deserialize(schema)? };
        schema.declare_heads();
        Ok(schema)
    }

    /// Whatever a CRD says of these fields, the server goes by its own types.
    fn declare_heads(&mut self) {
        let below = self.properties.values_mut().chain(self.additional_properties.as_deref_mut());
        below.chain(self.items.as_deref_mut()).for_each(Self::declare_heads);
        if self.is_resource {
            let text = || Self { type_: "string".into(), ..Self::default() };
            let head = [("apiVersion", text()), ("kind", text()), ("metadata", Self::named(OBJECT_META))];
            self.properties.extend(head.map(|(name, schema)| (name.into(), schema)));
        }
    }

    fn resolved(&self) -> &Self {
        self.reference.as_deref().map_or(self, |name| built_in::definition(name).unwrap_or(&ANYTHING))
    }

    /// As opposed to the key of a map.
    pub fn declares(&self, name: &str) -> bool {
        self.resolved().properties.contains_key(name)
    }

    fn known_field(&self, name: &str) -> Option<&Self> {
        let schema = self.resolved();
        let takes_anything = schema.preserves_unknown || schema.type_.is_empty();
        let known = schema.properties.get(name).or(schema.additional_properties.as_deref());
        known.or(takes_anything.then(|| &*ANYTHING))
    }

    pub fn field(&self, name: &str) -> &Self {
        self.known_field(name).unwrap_or(&ANYTHING)
    }

    pub fn item(&self) -> &Self {
        self.resolved().items.as_deref().unwrap_or(&ANYTHING)
    }

    /// Whether the parts of this value can have different managers.
    pub fn is_granular(&self, value: &Value) -> bool {
        let schema = self.resolved();
        match value {
            Value::Object(_) => self.map_type != "atomic" && schema.map_type != "atomic",
            Value::Array(_) => matches!(schema.list_type.as_str(), "map" | "set"),
            _ => false,
        }
    }

    fn key_of<'a>(&'a self, item: &'a Value) -> impl Iterator<Item = (&'a String, Option<&'a Value>)> {
        let keys = self.resolved().list_keys.iter();
        keys.map(|name| (name, item.get(name).or(self.item().field(name).default.as_ref())))
    }

    /// What tells an item of this granular list from the others, as `fieldsV1` writes it.
    pub fn item_step(&self, item: &Value) -> String {
        let key = BTreeMap::from_iter(self.key_of(item));
        if key.is_empty() { format!("v:{item}") } else { format!("k:{}", json!(key)) }
    }

    /// Drops unknown fields and nulls, and fills in defaults. Go's types also drop empty lists and maps.
    pub fn conform(&self, value: &mut Value, is_go_type: bool) {
        let schema = self.resolved();
        match value {
            _ if schema.type_.is_empty() && schema.properties.is_empty() => {}
            Value::Array(items) => items.iter_mut().for_each(|item| self.item().conform(item, is_go_type)),
            Value::Object(fields) => {
                fields.retain(|name, field| {
                    self.known_field(name).is_some_and(|below| {
                        let keeps_null = below.nullable || std::ptr::eq(below, &*ANYTHING);
                        keeps_null || !field.is_null()
                    })
                });
                for (name, below) in &schema.properties {
                    if let Some(default) = below.default.as_ref().filter(|_| !fields.contains_key(name)) {
                        fields.insert(name.clone(), default.clone());
                    }
                }
                fields.retain(|name, field| {
                    let below = self.field(name);
                    let is_go_type = is_go_type || below.reference.is_some();
                    below.conform(field, is_go_type);
                    !(is_go_type && below.is_empty_collection(field))
                });
            }
            _ => {}
        }
    }

    /// Only drops unknown fields.
    pub fn prune(&self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.item().prune(item)),
            Value::Object(fields) => {
                fields.retain(|name, field| {
                    self.known_field(name).inspect(|below| below.prune(field)).is_some()
                });
            }
            _ => {}
        }
    }

    fn is_empty_collection(&self, value: &Value) -> bool {
        let is_map = self.resolved().additional_properties.is_some();
        (self.resolved().type_ == "array" && value.as_array().is_some_and(Vec::is_empty))
            || (is_map && value.as_object().is_some_and(|fields| fields.is_empty()))
    }

    fn has_type_of(&self, value: &Value) -> bool {
        match (self.resolved().type_.as_str(), value) {
            ("", _) | (_, Value::Null) => true,
            ("integer", _) => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            (type_, Value::Number(_)) => type_ == "number",
            (type_, Value::Bool(_)) => type_ == "boolean",
            (type_, Value::String(_)) => type_ == "string",
            (type_, Value::Array(_)) => type_ == "array",
            (type_, Value::Object(_)) => type_ == "object",
        }
    }

    /// The first flaw of the `sought` sorts, with its path. What is as in `old` has none, as on a real server.
    pub fn find_flaw(&self, value: &Value, old: Option<&Value>, sought: &[Flaw]) -> Option<(String, Flaw)> {
        let schema = self.resolved();
        let found = |flaw: Flaw, path: &str| sought.contains(&flaw).then(|| (path.to_owned(), flaw));
        let below = |step: String, (path, flaw): (String, Flaw)| (step + &path, flaw);
        match value {
            _ if old == Some(value) => None,
            _ if !self.has_type_of(value) => found(Flaw::WrongType, ""),
            // Go's types take null for no value.
            _ if self.reference.is_some() && sought == [Flaw::Null] => None,
            Value::Object(fields) => {
                let in_field = |(name, field): (&String, &Value)| {
                    let flaw = match self.known_field(name) {
                        Some(schema) => schema.find_flaw(field, old.and_then(|old| old.get(name)), sought),
                        None => found(Flaw::Unknown, ""),
                    };
                    flaw.map(|flaw| below(format!(".{name}"), flaw))
                };
                let missing = schema.required.iter().find(|name| !fields.contains_key(*name));
                let missing = missing.and_then(|name| found(Flaw::Missing, &format!(".{name}")));
                missing.or_else(|| fields.iter().find_map(in_field))
            }
            Value::Array(items) => {
                let mut steps = BTreeSet::new();
                items.iter().enumerate().find_map(|(position, item)| {
                    let of_key = match self.is_granular(value) {
                        true if self.key_of(item).any(|(_, key)| key.is_none()) => {
                            found(Flaw::ItemWithoutKey, "")
                        }
                        true if !steps.insert(self.item_step(item)) => found(Flaw::DuplicateItem, ""),
                        _ => None,
                    };
                    let known = old.and_then(Value::as_array).filter(|_| self.is_granular(value));
                    let old = known.and_then(|known| {
                        known.iter().find(|old| self.item_step(old) == self.item_step(item))
                    });
                    let flaw = of_key.or_else(|| self.item().find_flaw(item, old, sought));
                    flaw.map(|flaw| below(format!("[{position}]"), flaw))
                })
            }
            Value::Null if self.nullable || self.default.is_some() || schema.type_.is_empty() => None,
            Value::Null => found(Flaw::Null, ""),
            _ if schema.choices.is_empty() || schema.choices.contains(value) => None,
            _ => found(Flaw::NotAChoice, ""),
        }
    }
}
