//! An object that tells API servers to call us: a webhook configuration, or a CRD. No I/O.

use dynwatch::{
    __private::{Remote, metadata_patch_of},
    Key,
};
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::address::Endpoint;

pub(crate) struct Target {
    pub remote: Remote,
    pub key: Key,
    /// As in `ValidatingWebhookConfiguration`.
    pub kind: &'static str,
    pub duty: Duty,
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
            Self::Register(_) => &["get", "patch", "create"],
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
    /// `None` leaves `caBundle` as it is.
    pub bundle: Option<&'a str>,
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

impl Wish<'_> {
    /// False if no hook in `object` leads to us.
    fn inject(&self, object: &mut Value) -> bool {
        let paths = (0..hooks(object).len()).map(|at| format!("/webhooks/{at}/clientConfig"));
        let mut leads_here = false;
        for path in paths.chain(["/spec/conversion/webhook/clientConfig".into()]) {
            let Some(config) = object.pointer_mut(&path).filter(|config| self.endpoint.is_named_by(config))
            else {
                continue;
            };
            self.bundle.inspect(|&bundle| config["caBundle"] = json!(ByteString(bundle.into())));
            leads_here = true;
        }
        leads_here
    }
}

impl Target {
    /// An error says why API servers will not call us as they should, which is for someone else to mend.
    pub(super) fn write<'a>(
        &self,
        stored: Option<&'a Value>,
        wish: &Wish<'_>,
    ) -> Result<Option<Write<'a>>, String> {
        let manifest = match &self.duty {
            Duty::Register(manifest) if wish.registers != Registering::Nothing => Some(manifest),
            Duty::Remove if wish.registers == Registering::Everything => {
                return Ok(stored.filter(|&stored| wish.inject(&mut stored.clone())).map(Write::Delete));
            }
            Duty::Remove => return Ok(None),
            _ => None,
        };
        let Some(stored) = stored else {
            let mut new = manifest.cloned();
            if let Some(new) = &mut new {
                // Servers before 1.27 refuse this field in a create, and ignore it in the patch that follows.
                new["webhooks"] =
                    hooks(new).iter().filter(|hook| hook["matchConditions"].is_null()).cloned().collect();
                wish.inject(new);
            }
            return Ok(new.map(Write::Create));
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
        let has_one_version = stored["spec"]["versions"].as_array().is_some_and(|all| all.len() == 1);
        if !wish.inject(&mut next) && matches!(self.duty, Duty::KeepBundle) && !has_one_version {
            return Err(format!("the {} {} does not call {}", self.kind, self.key, wish.endpoint.host()));
        }
        let mut patch = metadata_patch_of(&stored["metadata"], json!({}));
        match next.get("spec") {
            Some(spec) => patch["spec"] = json!({"conversion": spec["conversion"]}),
            None => patch["webhooks"] = next["webhooks"].clone(),
        }
        Ok((next != *stored).then_some(Write::Merge(patch)))
    }
}

/// Our entry, with the stored one's `caBundle` and any field that we do not set.
fn registered(ours: &Value, stored: Option<&Value>) -> Value {
    let mut hook = stored.and_then(Value::as_object).cloned().unwrap_or_default();
    hook.extend(ours.as_object().cloned().unwrap_or_default());
    let mut hook = Value::Object(hook);
    if let Some(bundle) = stored.and_then(|stored| stored["clientConfig"].get("caBundle")) {
        hook["clientConfig"]["caBundle"] = bundle.clone();
    }
    hook
}
