//! Decides whether a release's CRD may take the place of the stored one. No I/O.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition, CustomResourceDefinitionSpec, WebhookClientConfig,
};
use semver::Version;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{items, text};
use crate::{Error, base::names::check_subdomain, values::error::Result};

const RELEASE: &str = "dynwatch/release";
/// Set by an upgrade that drops a version, until no object's `managedFields` name that version.
pub(super) const DROPPED_VERSION: &str = "dynwatch/dropped-version";

pub(super) struct WantedCrd {
    pub crd: CustomResourceDefinition,
    pub release: Version,
}

#[derive(Debug, PartialEq)]
pub(super) enum UpgradeStep {
    Create(Value),
    /// With the resourceVersion that the decision was made on.
    Replace(Value),
    Keep,
    /// It is being deleted, and can be created once it has gone.
    Outwait,
    /// A newer release has installed it.
    Yield(Version),
    Refuse(String),
}

fn parse_release(release: &str) -> Result<Version, semver::Error> {
    Version::parse(release.trim().trim_start_matches(['v', 'V']))
}

impl WantedCrd {
    pub fn new(mut crd: CustomResourceDefinition, release: &str) -> Result<Self> {
        let release = parse_release(release)
            .map_err(|why| Error::invalid("release", release, format!("write it like 1.2.0: {why}")))?;
        let name = format!("{}.{}", crd.spec.names.plural, crd.spec.group);
        check_subdomain(&name).map_err(|why| Error::invalid("CRD", &name, format!("its name {why}")))?;
        if crd.spec.versions.iter().filter(|version| version.storage).count() != 1 {
            return Err(Error::invalid("CRD", &name, "exactly one version must have `storage: true`"));
        }
        (crd.metadata.name, crd.status) = (Some(name), None);
        crd.metadata.annotations.get_or_insert_default().insert(RELEASE.into(), release.to_string());
        Ok(Self { crd, release })
    }

    pub fn name(&self) -> &str {
        self.crd.metadata.name.as_deref().unwrap_or_default()
    }

    /// The release that has installed a CRD, if that is newer than ours. An error is the reason why it cannot be told.
    pub fn newer_release(&self, stored: &Value) -> Result<Option<Version>, String> {
        let theirs = stored["metadata"]["annotations"][RELEASE].as_str().map(parse_release).transpose();
        let theirs = theirs.map_err(|why| format!("its annotation {RELEASE} is no release: {why}"))?;
        Ok(theirs.filter(|theirs| theirs.cmp_precedence(&self.release).is_gt()))
    }

    pub fn step(&self, stored: Option<&Value>) -> UpgradeStep {
        let Some(stored) = stored else { return UpgradeStep::Create(json!(self.crd)) };
        match self.newer_release(stored) {
            _ if !stored["metadata"]["deletionTimestamp"].is_null() => UpgradeStep::Outwait,
            Ok(None) => self.upgrade(stored).unwrap_or_else(UpgradeStep::Refuse),
            Ok(Some(newer)) => UpgradeStep::Yield(newer),
            Err(why) => UpgradeStep::Refuse(why),
        }
    }

    fn upgrade(&self, stored: &Value) -> Result<UpgradeStep, String> {
        let is_dropped = |name: &Value| self.crd.spec.versions.iter().all(|version| *name != version.name);
        if let Some(version) = items(&stored["status"]["storedVersions"]).iter().find(|name| is_dropped(name))
        {
            return Err(format!(
                "objects may still be stored as {}, which this release lacks; first run a release that has that \
                 version and stores a later one, until status.storedVersions no longer names it",
                text(version)
            ));
        }
        let mut before =
            CustomResourceDefinitionSpec::deserialize(&stored["spec"]).map_err(|why| why.to_string())?;
        let mut spec = with_defaults(self.crd.spec.clone());
        if let (Some(wanted), Some(current)) = (client_config(&mut spec), client_config(&mut before)) {
            wanted.ca_bundle = wanted.ca_bundle.take().or_else(|| current.ca_bundle.clone());
        }

        let mut next = stored.clone();
        let metadata = &self.crd.metadata;
        for (field, ours) in [("labels", &metadata.labels), ("annotations", &metadata.annotations)] {
            ours.iter().flatten().for_each(|(name, value)| next["metadata"][field][name] = json!(value));
        }
        if items(&stored["spec"]["versions"]).iter().any(|version| is_dropped(&version["name"])) {
            next["metadata"]["annotations"][DROPPED_VERSION] = "true".into();
        }
        if spec != with_defaults(before) {
            next["spec"] = json!(spec);
        }
        Ok(if next == *stored { UpgradeStep::Keep } else { UpgradeStep::Replace(next) })
    }
}

/// Whether the server serves the CRD under its names. An error is the reason why it will not.
pub(super) fn is_established(stored: &Value) -> Result<bool, String> {
    let status = &stored["status"];
    let condition = |type_: &str, value: &str| {
        items(&status["conditions"])
            .iter()
            .find(|condition| condition["type"] == type_ && condition["status"] == value)
    };
    // The conditions may be about the names from before an upgrade.
    let is_served =
        status["acceptedNames"] == stored["spec"]["names"] && condition("Established", "True").is_some();
    match condition("NamesAccepted", "False").filter(|_| !is_served) {
        Some(refusal) => Err(text(&refusal["message"]).into()),
        None => Ok(is_served),
    }
}

fn client_config(spec: &mut CustomResourceDefinitionSpec) -> Option<&mut WebhookClientConfig> {
    spec.conversion.as_mut()?.webhook.as_mut()?.client_config.as_mut()
}

/// As the server would give it back. A default that is missed here costs one write that changes nothing.
fn with_defaults(mut spec: CustomResourceDefinitionSpec) -> CustomResourceDefinitionSpec {
    let names = &mut spec.names;
    names.singular.get_or_insert_with(|| names.kind.to_lowercase());
    names.list_kind.get_or_insert_with(|| format!("{}List", names.kind));
    names.categories.take_if(|list| list.is_empty());
    names.short_names.take_if(|list| list.is_empty());
    for version in &mut spec.versions {
        version.additional_printer_columns.take_if(|list| list.is_empty());
        version.selectable_fields.take_if(|list| list.is_empty());
    }
    spec.preserve_unknown_fields.take_if(|preserves| !*preserves);
    spec.conversion.get_or_insert(CustomResourceConversion { strategy: "None".into(), webhook: None });
    spec
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// Release `n` stores `v{n}`, and also has the version before.
    fn release(n: usize) -> WantedCrd {
        let version = |m: usize| json!({"name": format!("v{m}"), "served": true, "storage": m == n});
        let names = json!({"kind": "App", "plural": "apps"});
        let spec = json!({"group": "a.test", "names": names, "scope": "Cluster", "versions": [version(n - 1), version(n)]});
        let crd = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        // From 9 to 10, the order of the text is not that of the releases.
        WantedCrd::new(crd, &format!(" v0.{}.0", n + 7)).unwrap()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn no_order_of_replicas_lowers_the_release_or_drops_a_stored_version(
            starts in vec((1..6usize, any::<bool>()), 1..20),
        ) {
            let (mut stored, mut in_use, mut installed) = (None::<Value>, Vec::new(), 0);
            for (n, migrates) in starts {
                let (wanted, step) = (release(n), release(n).step(stored.as_ref()));
                let fits = in_use.iter().all(|version| (n - 1..=n).contains(version));
                match step {
                    UpgradeStep::Create(mut crd) | UpgradeStep::Replace(mut crd) => {
                        prop_assert!(n > installed && fits);
                        let has_dropped = crd["metadata"]["annotations"][DROPPED_VERSION] == "true";
                        prop_assert_eq!(has_dropped, installed > 0);
                        in_use.retain(|_| !migrates);
                        in_use.push(n);
                        crd["status"] = json!({"storedVersions": Vec::from_iter(in_use.iter().map(|m| format!("v{m}")))});
                        (stored, installed) = (Some(crd), n);
                        prop_assert_eq!(wanted.step(stored.as_ref()), UpgradeStep::Keep);
                    }
                    UpgradeStep::Outwait => prop_assert!(false, "nobody deletes it"),
                    UpgradeStep::Keep => prop_assert_eq!(n, installed),
                    UpgradeStep::Yield(_) => prop_assert!(n < installed),
                    UpgradeStep::Refuse(_) => prop_assert!(n > installed && !fits),
                }
            }
        }
    }
}
