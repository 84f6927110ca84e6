//! An object that tells API servers to call us: a webhook configuration, or a CRD. No I/O.

use dynwatch::{
    __private::{Remote, metadata_patch_of},
    Key,
};
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{anchor::is_loose, bundle::Bundle, callable::Obstacle};
use crate::{address::Endpoint, certificates::Identity};

pub(crate) const CRD: &str = "CRD";

pub(crate) struct Target {
    pub remote: Remote,
    pub key: Key,
    /// As in `ValidatingWebhookConfiguration`.
    pub kind: &'static str,
    pub duty: Duty,
    /// We know the CA.
    pub keeps_bundle: bool,
}

pub(crate) enum Duty {
    /// Someone else writes the rest.
    KeepBundle,
    /// With the manifest.
    Register(Value),
    /// This release has no hook of its sort, and could not answer those of another.
    Remove,
}

impl Duty {
    pub fn verbs(&self) -> &'static [&'static str] {
        match self {
            Self::KeepBundle => &["get", "patch"],
            // Some clusters ask for `delete` before an owner is set.
            Self::Register(_) => &["get", "patch", "create", "delete"],
            Self::Remove => &["get", "delete"],
        }
    }
}

pub(super) enum Write<'a> {
    Create(Value),
    Merge(Value),
    Delete(&'a Value),
}

/// What one replica would have the targets say.
pub(super) struct Wish<'a> {
    pub endpoint: &'a Endpoint,
    pub bundle: Bundle<'a>,
    /// The `ownerReferences` of a configuration that we register.
    pub owners: Option<&'a Value>,
    pub registers: Registering,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Registering {
    /// On a standby, whose release may not be the one that is meant to run.
    Nothing,
    /// At the start of a term.
    Everything,
    /// Some platforms and administrators edit configurations. Undoing that would start a fight.
    WhatIsMissing,
}

fn hooks(configuration: &Value) -> &[Value] {
    configuration["webhooks"].as_array().map_or(&[], Vec::as_slice)
}

/// The pointer to each `clientConfig` of a configuration or a CRD that leads to us.
fn calls_in(object: &Value, endpoint: &Endpoint) -> Vec<String> {
    let pointers = (0..hooks(object).len()).map(|at| format!("/webhooks/{at}/clientConfig"));
    let pointers = pointers.chain(["/spec/conversion/webhook/clientConfig".into()]);
    pointers
        .filter(|pointer| object.pointer(pointer).is_some_and(|config| endpoint.is_named_by(config)))
        .collect()
}

/// The `caBundle` of each of those.
pub(super) fn bundles_in(object: &Value, endpoint: &Endpoint) -> Vec<String> {
    Vec::from_iter(
        calls_in(object, endpoint).iter().filter_map(|pointer| object.pointer(pointer)).map(bundle_of),
    )
}

fn bundle_of(client_config: &Value) -> String {
    let bytes = ByteString::deserialize(&client_config["caBundle"]).unwrap_or_default();
    String::from_utf8_lossy(&bytes.0).into()
}

impl Wish<'_> {
    fn inject(&self, object: &mut Value) {
        for pointer in calls_in(object, self.endpoint) {
            let Some(config) = object.pointer_mut(&pointer) else { continue };
            if let Some(bundle) = self.bundle.over(&bundle_of(config)) {
                config["caBundle"] = json!(ByteString(bundle.into()));
            }
        }
    }

    /// Those fields of the metadata that `stored` is to get.
    fn metadata(&self, manifest: &Value, stored: &Value) -> Value {
        let mut fields = json!({});
        if let Some(owners) =
            self.owners.filter(|owners| is_loose(stored) && stored["metadata"]["ownerReferences"] != **owners)
        {
            fields["ownerReferences"] = owners.clone();
        }
        for (name, value) in manifest["metadata"]["annotations"].as_object().into_iter().flatten() {
            let found = &stored["metadata"]["annotations"][name];
            if found.is_null() || (found != value && self.registers == Registering::Everything) {
                fields["annotations"][name] = value.clone();
            }
        }
        fields
    }
}

impl Target {
    pub(super) fn write<'a>(&self, stored: Option<&'a Value>, wish: &Wish<'_>) -> Option<Write<'a>> {
        let manifest = match &self.duty {
            Duty::Register(manifest) if wish.registers != Registering::Nothing => Some(manifest),
            Duty::Remove if wish.registers == Registering::Everything => {
                return stored
                    .filter(|stored| !calls_in(stored, wish.endpoint).is_empty())
                    .map(Write::Delete);
            }
            Duty::Remove => return None,
            _ => None,
        };
        let Some(stored) = stored else {
            // Without its hooks. Servers before 1.27 refuse their conditions in a create, and ignore them in a patch.
            let manifest = manifest?;
            let mut metadata = wish.metadata(manifest, &Value::Null);
            metadata["name"] = self.key.name().into();
            return Some(Write::Create(
                json!({"apiVersion": manifest["apiVersion"], "kind": manifest["kind"], "metadata": metadata}),
            ));
        };
        let mut next = stored.clone();
        let namesake = |hook: &Value| hooks(stored).iter().find(|other| other["name"] == hook["name"]);
        if let Some(ours) = manifest.map(hooks) {
            let missing = ours.iter().filter(|hook| namesake(hook).is_none());
            next["webhooks"] = match wish.registers {
                Registering::Everything => ours.iter().map(|hook| registered(hook, namesake(hook))).collect(),
                _ => hooks(stored).iter().chain(missing).cloned().collect(),
            };
        }
        wish.inject(&mut next);
        let metadata = manifest.map_or(json!({}), |manifest| wish.metadata(manifest, stored));
        let is_due = next != *stored || metadata != json!({});
        let mut patch = metadata_patch_of(&stored["metadata"], metadata);
        match next.get("spec") {
            Some(spec) => patch["spec"] = json!({"conversion": spec["conversion"]}),
            None => patch["webhooks"] = next["webhooks"].clone(),
        }
        is_due.then_some(Write::Merge(patch))
    }

    /// Until it has been read.
    pub fn first_obstacle(&self) -> Option<Obstacle> {
        (!matches!(self.duty, Duty::Remove))
            .then(|| Obstacle::new(format!("the {} {} has not been read yet", self.kind, self.key)))
    }

    /// If it was to call us, and that is for someone else to mend. A CRD with one version needs no conversion.
    pub(super) fn complaint(&self, stored: &Value, endpoint: &Endpoint) -> Option<String> {
        let Self { kind, key, .. } = self;
        let is_needless =
            *kind == CRD && stored["spec"]["versions"].as_array().is_none_or(|all| all.len() == 1);
        (matches!(self.duty, Duty::KeepBundle) && !is_needless && calls_in(stored, endpoint).is_empty()).then(
            || match stored {
                Value::Null => {
                    format!("there is no {kind} {key}; apply it, or give its name to `configuration_name`")
                }
                _ => format!("the {kind} {key} does not call {}", endpoint.host()),
            },
        )
    }

    /// `stored` is null if there is no such object.
    pub(super) fn obstacle(
        &self,
        stored: &Value,
        endpoint: &Endpoint,
        identity: &Identity,
    ) -> Option<Obstacle> {
        let Self { kind, key, duty, .. } = self;
        let mut bundles = bundles_in(stored, endpoint);
        bundles.dedup();
        // Without one, the server trusts the system's CAs, which issue nothing for a Service.
        bundles.retain(|bundle| !bundle.is_empty() || endpoint.is_service() || self.keeps_bundle);
        let distrust = bundles
            .iter()
            .find_map(|bundle| identity.check_trusted(bundle.as_bytes(), &endpoint.host()).err());
        let leading_here = hooks(stored).iter().filter(|hook| endpoint.is_named_by(&hook["clientConfig"]));
        let is_missing = |hook: &Value| leading_here.clone().all(|other| other["name"] != hook["name"]);
        match (duty, distrust) {
            (Duty::Remove, _) => None,
            (_, Some(why)) => {
                Some(Obstacle::new(format!("calls fail by the caBundle of the {kind} {key}: {why}")))
            }
            (Duty::Register(manifest), _) => hooks(manifest).iter().any(is_missing).then(|| Obstacle {
                why: format!("its hooks are not all in the {kind} {key}"),
                is_for_the_leader: true,
            }),
            // Another install may be the one that converts it.
            (Duty::KeepBundle, _) => {
                self.complaint(stored, endpoint).filter(|_| *kind != CRD).map(Obstacle::new)
            }
        }
    }
}

/// Our entry, with the stored one's `caBundle` and any field that we do not set.
fn registered(ours: &Value, stored: Option<&Value>) -> Value {
    let mut hook = stored.and_then(Value::as_object).cloned().unwrap_or_default();
    // Ours may have none.
    hook.remove("matchConditions");
    hook.extend(ours.as_object().cloned().unwrap_or_default());
    let mut hook = Value::Object(hook);
    if let Some(bundle) = stored.and_then(|stored| stored["clientConfig"].get("caBundle")) {
        hook["clientConfig"]["caBundle"] = bundle.clone();
    }
    hook
}
