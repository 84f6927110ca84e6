//! One kind, as a server holds it in memory.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};

use crate::{Answer, Key, Request, built_in::rules, is_deleting, items, schema::Schema, stand_in, text, uid};

const VERBS: [&str; 8] = ["delete", "deletecollection", "get", "list", "patch", "create", "update", "watch"];
const TERMINATING_VERBS: [&str; 5] = ["delete", "deletecollection", "get", "list", "watch"];

/// Where an object has the fields of its `scale`, as in `.spec.replicas`.
#[derive(Clone, Debug)]
pub struct ScalePaths {
    pub wanted: String,
    pub found: String,
    pub selector: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Version {
    pub schema: Arc<Schema>,
    pub subresources: Vec<String>,
    pub scale: Option<ScalePaths>,
}

impl Version {
    fn of_crd(version: &Value) -> Self {
        let declared = &version["subresources"];
        let scale = declared.get("scale").map(|paths| ScalePaths {
            wanted: text(&paths["specReplicasPath"]).into(),
            found: text(&paths["statusReplicasPath"]).into(),
            selector: paths["labelSelectorPath"].as_str().map(String::from),
        });
        let subresources = ["status", "scale"].into_iter().filter(|name| declared.get(name).is_some());
        let schema = Schema::of_custom_kind(&version["schema"]["openAPIV3Schema"]).unwrap_or_default();
        Self { schema: schema.into(), subresources: subresources.map(String::from).collect(), scale }
    }

    pub fn has(&self, subresource: &str) -> bool {
        self.subresources.iter().any(|name| name == subresource)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Kind {
    pub group: String,
    pub plural: String,
    /// What the keys of its objects have as their plural. Empty for a built-in kind that is not modelled.
    pub collection: String,
    pub name: String,
    /// The served ones, best first.
    pub versions: Vec<String>,
    pub storage: String,
    /// By version, served or not.
    pub shapes: BTreeMap<String, Version>,
    pub verbs: Vec<String>,
    pub categories: Vec<String>,
    pub is_namespaced: bool,
    pub is_custom: bool,
    /// See `stand_in.rs`. A CRD whose schema has no type defines one.
    pub is_stand_in: bool,
    pub is_terminating: bool,
    pub has_conversion_webhook: bool,
    /// The CRD's UID and generation. A server ends the kind's watches when they change.
    pub definition: (String, u64),
    /// Of a stand-in, the value of `defaulted` in the schema. Objects are read with it, and no event tells when it changes.
    pub default: Value,
    /// The revision at which the server built its cache of the kind. No watch can begin earlier.
    pub cached_since: u64,
}

pub(crate) fn sort_versions(versions: &mut [impl AsRef<str>]) {
    versions.sort_by_cached_key(|version| Reverse(kube::core::Version::parse(version.as_ref()).priority()));
}

impl Kind {
    pub(crate) fn verbs_of_custom(is_terminating: bool) -> Vec<String> {
        let verbs: &[&str] = if is_terminating { &TERMINATING_VERBS } else { &VERBS };
        verbs.iter().map(ToString::to_string).collect()
    }

    pub(crate) fn definition_of(crd: &Value) -> (String, u64) {
        (uid(crd).into(), crd["metadata"]["generation"].as_u64().unwrap_or_default())
    }

    pub(crate) fn of(crd: &Value, collection: &str) -> Self {
        let spec = &crd["spec"];
        let all = items(&spec["versions"]);
        let name = |version: &Value| text(&version["name"]).to_owned();
        let mut versions = Vec::from_iter(all.iter().filter(|version| version["served"] == true).map(name));
        sort_versions(&mut versions);
        let first_schema = &spec["versions"][0]["schema"]["openAPIV3Schema"];
        let is_stand_in = first_schema["type"].is_null();
        let shape =
            |version| if is_stand_in { stand_in::version(&["status"]) } else { Version::of_crd(version) };
        let storage = all.iter().find(|version| version["storage"] == true && !is_stand_in);
        Self {
            group: text(&spec["group"]).into(),
            plural: text(&spec["names"]["plural"]).into(),
            collection: collection.into(),
            name: text(&spec["names"]["kind"]).into(),
            versions,
            storage: storage.map_or("v1".into(), name),
            shapes: all.iter().map(|version| (name(version), shape(version))).collect(),
            verbs: Self::verbs_of_custom(is_deleting(crd)),
            categories: items(&spec["names"]["categories"]).iter().map(|name| text(name).into()).collect(),
            is_namespaced: spec["scope"] != "Cluster",
            is_custom: true,
            is_stand_in,
            is_terminating: is_deleting(crd),
            has_conversion_webhook: spec["conversion"]["strategy"] == "Webhook",
            definition: Self::definition_of(crd),
            default: match is_stand_in {
                true => first_schema["properties"]["defaulted"]["default"].clone(),
                false => Value::Null,
            },
            cached_since: 0,
        }
    }

    pub fn serves(&self, version: &str) -> bool {
        self.versions.iter().any(|served| served == version)
    }

    pub(crate) fn shape(&self, version: &str) -> Version {
        self.shapes.get(version).or(self.shapes.values().next()).cloned().unwrap_or_default()
    }

    pub fn api_version(&self, version: &str) -> String {
        if self.group.is_empty() { version.into() } else { format!("{}/{version}", self.group) }
    }

    /// As in `deployments.apps`.
    pub(crate) fn resource(&self) -> String {
        if self.group.is_empty() { self.plural.clone() } else { format!("{}.{}", self.plural, self.group) }
    }

    pub(crate) fn key(&self, request: &Request) -> Key {
        Key { plural: self.collection.clone(), ..request.key() }
    }

    /// What the rules for built-in kinds know it by. They know nothing of other kinds.
    pub(crate) fn built_in_name(&self) -> &str {
        if self.is_custom || self.is_stand_in { "" } else { &self.collection }
    }

    /// Makes an object what the server would decode from it.
    pub(crate) fn normalise(&self, version: &str, object: &mut Value) {
        self.shape(version).schema.conform(object, !self.built_in_name().is_empty());
        rules::fill_defaults(self.built_in_name(), object);
        if self.is_stand_in {
            object.get_mut("spec").into_iter().for_each(stand_in::drop_blank_fields);
        }
    }

    /// A stored object as a client of `version` gets it.
    pub fn show(&self, stored: &Value, version: &str, metadata_only: bool) -> Value {
        if metadata_only {
            let metadata = &stored["metadata"];
            return json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": metadata});
        }
        let mut object = stored.clone();
        let may_have_other_schema = self.definition.1 > 1 || version != self.storage;
        if may_have_other_schema && !self.is_stand_in {
            self.normalise(&self.storage, &mut object);
            self.shape(version).schema.prune(&mut object);
        }
        object["apiVersion"] = self.api_version(version).into();
        object["kind"] = self.name.clone().into();
        if !self.default.is_null() {
            object["defaulted"] = self.default.clone();
        }
        object
    }

    /// `why` follows the object's name in the message.
    pub(crate) fn refusal(&self, code: u16, reason: &str, name: &str, why: &str) -> Answer {
        let mut refusal =
            Answer::refusal(code, reason, name).saying(format!("{} {name:?} {why}", self.resource()));
        refusal.body["details"]["group"] = self.group.clone().into();
        refusal.body["details"]["kind"] = if code == 422 { &self.name } else { &self.plural }.clone().into();
        refusal
    }

    pub(crate) fn not_found(&self, name: &str) -> Answer {
        self.refusal(404, "NotFound", name, "not found")
    }

    pub(crate) fn conflict(&self, name: &str) -> Answer {
        self.refusal(409, "Conflict", name, "has been modified, or is another object of this name")
    }

    pub(crate) fn invalid(&self, name: &str, field: &str, why: &str) -> Answer {
        let refusal = self.refusal(422, "Invalid", name, &format!("is invalid: {field}: {why}"));
        refusal.caused_by("FieldValueInvalid", field, why)
    }
}
