use std::{
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::Arc,
};

use kube::{Resource, core::Version};
use serde_json::Value;

use crate::{
    base::names::{check_label, check_subdomain},
    values::error::{Error, Result},
};

const MAX_LENGTH: usize = 1024;
const FORMS: &str = "write group/version/Kind, v1/Kind or Kind.group";

/// A kind to watch: a group, a name, and the accepted versions, best first.
///
/// Letter case and surrounding spaces do not matter. The name may be the kind or its plural. With no
/// version, the server's preferred one is used.
///
/// ```
/// # use dynwatch::Kind;
/// let kind: Kind = "gateway.networking.k8s.io/v1,v1beta1/Gateway".parse()?;
/// assert_eq!(kind.versions(), ["v1", "v1beta1"]);
///
/// for text in ["v1/ConfigMap", "Route.route.openshift.io", "deployments.apps", "Job.v1.batch", "batch/Job"] {
///     text.parse::<Kind>()?;
/// }
/// # Ok::<(), dynwatch::Error>(())
/// ```
#[derive(Clone)]
pub struct Kind(Arc<Parts>);

struct Parts {
    group: String,
    name: String,
    versions: Vec<String>,
}

impl Kind {
    /// The kind of a Rust type, in that type's version.
    pub fn of<K: Resource<DynamicType = ()>>() -> Self {
        Self::new(&K::group(&()), &K::kind(&()), vec![K::version(&()).into()])
    }

    /// The kind of a manifest, in the version that it names.
    ///
    /// # Errors
    /// [`Error::Invalid`] if its `apiVersion` or `kind` is missing or malformed, or it is a list of manifests.
    pub fn of_manifest(manifest: &Value) -> Result<Self> {
        let invalid = |reason: &str| {
            Error::invalid("manifest", manifest["metadata"]["name"].as_str().unwrap_or_default(), reason)
        };
        let field = |name: &str| {
            let text = manifest[name].as_str().filter(|text| !text.trim().is_empty());
            text.ok_or_else(|| invalid(&format!("it has no {name}")))
        };
        let (api_version, name) = (field("apiVersion")?, field("kind")?);
        let is_nameless = manifest["metadata"]["name"].is_null();
        if name.trim().to_lowercase().ends_with("list")
            && (manifest["items"].is_array() || api_version.trim() == "v1")
            && is_nameless
        {
            return Err(invalid(&format!("it is a {}; give each of its items by itself", name.trim())));
        }
        let kind: Self = format!("{api_version}/{name}").parse()?;
        if kind.versions().len() != 1 || name.contains('/') {
            return Err(invalid("its apiVersion must name one version, as in apps/v1, and its kind none"));
        }
        Ok(kind)
    }

    pub(crate) fn new(group: &str, name: &str, versions: Vec<String>) -> Self {
        Self(Arc::new(Parts { group: group.into(), name: name.into(), versions }))
    }

    /// The API group; `""` for the core group.
    pub fn group(&self) -> &str {
        &self.0.group
    }

    /// The name as it was given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The accepted versions, best first. Empty means any.
    pub fn versions(&self) -> &[String] {
        &self.0.versions
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if !self.group().is_empty() {
            check_subdomain(self.group()).map_err(|why| format!("the group {why}"))?;
        }
        for version in self.versions() {
            check_label(version).map_err(|why| format!("a version {why}"))?;
        }
        let name = self.name().to_ascii_lowercase();
        if is_version(&name) {
            return Err(format!("it names no kind; {FORMS}"));
        }
        check_label(&name).map_err(|why| format!("the kind's name {why}"))
    }
}

/// Whether `text` looks like `v1`, `v2beta1` or `v1alpha3`.
fn is_version(text: &str) -> bool {
    !matches!(Version::parse(text), Version::Nonconformant(_))
}

fn parse(text: &str) -> Result<Kind, String> {
    if text.len() > MAX_LENGTH {
        return Err(format!("it is longer than {MAX_LENGTH} characters"));
    }
    let versions_only =
        |text: &str| text.split(',').all(|part| is_version(&part.trim().to_ascii_lowercase()));
    let parts: Vec<&str> = text.split('/').map(str::trim).collect();
    let (group, versions, name) = match parts[..] {
        [""] => return Err(format!("it is empty; {FORMS}")),
        ["", _] | ["", _, _] => return Err(format!("it starts with '/'; {FORMS}")),
        [group, versions, name] => (group, Some(versions), name),
        [versions, name] if versions_only(versions) => ("", Some(versions), name),
        [group, name] => (group, None, name),
        [dotted] => match dotted.split_once('.') {
            None | Some((_, "")) => return Err(format!("it names no group; {FORMS}")),
            Some((name, rest)) => match rest.split_once('.').unwrap_or((rest, "")) {
                (versions, group) if versions_only(versions) => (group, Some(versions), name),
                _ => (rest, None, name),
            },
        },
        _ => return Err(format!("it has more than two '/'; {FORMS}")),
    };
    let mut accepted = Vec::new();
    for version in versions.into_iter().flat_map(|list| list.split(',')) {
        let version = version.trim().to_ascii_lowercase();
        if !accepted.contains(&version) {
            accepted.push(version);
        }
    }
    let kind = Kind::new(&canonical_group(group), name, accepted);
    kind.check()?;
    if kind.group().is_empty() && kind.versions().iter().any(|version| !is_version(version)) {
        return Err("the core group has no such version".into());
    }
    if is_version(kind.group()) {
        return Err(format!("the version stands before the group; {FORMS}"));
    }
    Ok(kind)
}

/// Lower case, with `core` as the usual name of the nameless group.
pub(crate) fn canonical_group(group: &str) -> String {
    let group = group.trim().to_ascii_lowercase();
    if group == "core" { String::new() } else { group }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).map_err(|reason| Error::invalid("kind", text, reason))
    }
}

/// Prints a form that parses back to the same kind.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Parts { group, name, versions } = &*self.0;
        match (group.as_str(), versions.join(",").as_str()) {
            ("", "") => write!(f, "core/{name}"),
            ("", only) | (only, "") => write!(f, "{only}/{name}"),
            (group, versions) => write!(f, "{group}/{versions}/{name}"),
        }
    }
}

impl fmt::Debug for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kind({self})")
    }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        (self.group(), self.versions()) == (other.group(), other.versions())
            && self.name().eq_ignore_ascii_case(other.name())
    }
}

impl Eq for Kind {}

impl Hash for Kind {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.group(), self.versions(), self.name().to_ascii_lowercase()).hash(state);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_form_gives_its_group_versions_and_name() {
        for (text, expected) in [
            ("route.openshift.io/v1/Route", "route.openshift.io/v1/Route"),
            (" Route.OpenShift.IO / V1 , v1Beta1,v1 / ROUTE\n", "route.openshift.io/v1,v1beta1/ROUTE"),
            ("v1/ConfigMap", "v1/ConfigMap"),
            ("core/v1/Pod", "v1/Pod"),
            ("pods.v1.", "v1/pods"),
            ("Pod.v1", "v1/Pod"),
            ("Deployment.apps", "apps/Deployment"),
            ("certificates.cert-manager.io", "cert-manager.io/certificates"),
            ("Route.v1.route.openshift.io", "route.openshift.io/v1/Route"),
            ("Widget.vendor.example.com", "vendor.example.com/Widget"),
            ("example.com/stable/Widget", "example.com/stable/Widget"),
        ] {
            assert_eq!(text.parse::<Kind>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_manifest_gives_its_kind_or_what_it_lacks() {
        let of = |api_version: Value, kind: &str| {
            let manifest = serde_json::json!({"apiVersion": api_version, "kind": kind});
            Kind::of_manifest(&manifest).map_or_else(|error| error.to_string(), |kind| kind.to_string())
        };
        assert_eq!(of(" Apps/V1".into(), "Deployment "), "apps/v1/Deployment");
        assert_eq!(of("v1".into(), "Pod"), "v1/Pod");
        for (api_version, kind, cause) in [
            (1.into(), "Pod", "it has no apiVersion"),
            ("v1".into(), " ", "it has no kind"),
            ("apps".into(), "Deployment", "one version"),
            ("apps/v1,v2".into(), "Deployment", "one version"),
            ("apps".into(), "v1/Deployment", "one version"),
        ] {
            assert!(of(api_version, kind).contains(cause), "{cause}");
        }
    }

    #[test]
    fn a_malformed_kind_names_its_cause() {
        for (text, cause) in [
            ("  ", "it is empty"),
            ("Deployment", "names no group"),
            ("apps/v1", "names no kind"),
            ("apps/v1/", "name is empty"),
            ("apps//Deployment", "a version is empty"),
            ("/v1/Pod", "starts with '/'"),
            ("a/b/c/d", "more than two"),
            ("v1/apps/Deployment", "version stands before the group"),
            ("apps/v1/Deploy ment", "may not contain ' '"),
            ("a..b/v1/Widget", "stray '.'"),
            ("apps/v1/Pod?watch=1", "may not contain '?'"),
            (&"x".repeat(1 << 20), "longer than 1024"),
        ] {
            let error = text.parse::<Kind>().unwrap_err().to_string();
            assert!(error.contains(cause) && error.len() < 400, "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn what_parses_is_url_safe_and_prints_back(
            text in prop_oneof![
                any::<Vec<u8>>().prop_map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
                "(v1|V2beta1|core|apps|Kind|[.]|/|[, %-]){0,7}",
            ]
        ) {
            if let Ok(kind) = text.parse::<Kind>() {
                let printed = kind.to_string();
                prop_assert!(printed.chars().all(|c| c.is_ascii_alphanumeric() || "./,-".contains(c)));
                prop_assert_eq!(&printed.parse::<Kind>().unwrap(), &kind);
                prop_assert_eq!(&text.to_ascii_uppercase().parse::<Kind>().unwrap(), &kind);
            }
        }
    }
}
