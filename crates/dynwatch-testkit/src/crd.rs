//! CustomResourceDefinitions for tests, and installing them.

use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    Cluster, Error, Result, eventually,
    manifest::{text, to_value},
    quiet::get_text,
};

/// A small CustomResourceDefinition: namespaced, version `v1`, any fields, with a status subresource.
///
/// It serializes as the manifest, so `serde_json::to_value` gives one to edit further.
///
/// ```
/// let routes = dynwatch_testkit::Crd::new("route.openshift.io", "Route", "routes").versions(&["v1", "v1beta1"]);
/// assert_eq!(routes.object("default", "shop")["kind"], "Route");
/// ```
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Crd(pub(crate) Value);

impl Crd {
    /// A CRD for `kind`, served as `plural` in `group`.
    pub fn new(group: &str, kind: &str, plural: &str) -> Self {
        let mut manifest = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "names": {"kind": kind, "plural": plural}, "scope": "Namespaced"},
        });
        if group.ends_with(".k8s.io") {
            manifest["metadata"]["annotations"] = json!({"api-approved.kubernetes.io": "unapproved, a test"});
        }
        Self(manifest).versions(&["v1"])
    }

    /// Serves exactly these versions and stores the first. Earlier ones stay defined but unserved,
    /// because the server refuses to drop a version that it has stored.
    #[must_use]
    pub fn versions(mut self, served: &[&str]) -> Self {
        let earlier = self.0["spec"]["versions"].as_array().into_iter().flatten();
        let unserved =
            earlier.filter_map(|version| version["name"].as_str()).filter(|name| !served.contains(name));
        let versions: Vec<Value> = (served.iter().copied().chain(unserved).enumerate())
            .map(|(position, name)| {
                json!({
                    "name": name,
                    "served": position < served.len(),
                    "storage": position == 0,
                    "subresources": {"status": {}},
                    "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
                })
            })
            .collect();
        self.0["spec"]["versions"] = versions.into();
        self
    }

    /// Makes the kind cluster-scoped.
    #[must_use]
    pub fn cluster_scoped(mut self) -> Self {
        self.0["spec"]["scope"] = "Cluster".into();
        self
    }

    /// An object of this kind in the stored version. `namespace` is `""` for a cluster-scoped kind.
    pub fn object(&self, namespace: &str, name: &str) -> Value {
        let spec = &self.0["spec"];
        json!({
            "apiVersion": format!("{}/{}", text(&spec["group"]), text(&spec["versions"][0]["name"])),
            "kind": spec["names"]["kind"],
            "metadata": {"name": name, "namespace": namespace},
        })
    }
}

/// The API path of each version that a CRD serves.
fn served_paths(crd: &Value) -> Vec<String> {
    let versions = crd["spec"]["versions"].as_array().into_iter().flatten();
    let served = versions.filter(|version| version["served"] == true);
    served
        .map(|version| format!("/apis/{}/{}", text(&crd["spec"]["group"]), text(&version["name"])))
        .collect()
}

impl Cluster {
    /// Creates or updates a CRD, and waits until each served version is in discovery.
    ///
    /// `crd` is a [`Crd`], `YourType::crd()` or any manifest.
    ///
    /// # Errors
    /// As [`Self::apply`], and [`Error::TimedOut`] if the CRD is not served.
    pub async fn install(&self, crd: &impl Serialize) -> Result<()> {
        self.until_served(&self.apply(crd).await?).await
    }

    pub(crate) async fn until_served(&self, crd: &Value) -> Result<()> {
        let client = self.impatient_client()?;
        let plural = &crd["spec"]["names"]["plural"];
        for path in served_paths(crd) {
            eventually(&format!("{plural} to be served at {path}"), || async {
                let Ok(body) = get_text(&client, &path).await else { return false };
                let list: Value = serde_json::from_str(&body).unwrap_or_default();
                list["resources"].as_array().into_iter().flatten().any(|resource| resource["name"] == *plural)
            })
            .await?;
        }
        Ok(())
    }

    /// Deletes a CRD and waits until it is gone. A CRD that is not there is no error.
    ///
    /// # Errors
    /// [`Error::TimedOut`] if finalizers hold it; [`Self::delete`] does not wait.
    pub async fn uninstall(&self, crd: &impl Serialize) -> Result<()> {
        let Some(stored) = self.get(crd).await? else { return Ok(()) };
        let name = text(&stored["metadata"]["name"]);
        let client = self.impatient_client()?;
        // The server can leave a CRD terminating for minutes if its watch cache was never built.
        for path in served_paths(&stored) {
            let list = format!("{path}/{}?resourceVersion=0", text(&stored["spec"]["names"]["plural"]));
            eventually(&format!("the server's cache of {name}"), || async {
                let listed = get_text(&client, &list).await;
                !matches!(listed, Err(Error::Api(kube::Error::Api(status))) if status.code == 429)
            })
            .await?;
        }
        self.delete(&stored).await?;
        let gone = || async { matches!(self.get(&stored).await, Ok(None)) };
        eventually(&format!("{name} to be deleted"), gone).await
    }

    /// The watches that the API server has open on a CRD's objects, from all clients, by its metrics.
    /// A leak detector. It reads 0 while the CRD is not installed.
    ///
    /// # Errors
    /// [`Error::Api`] if the metrics cannot be read.
    pub async fn open_watches(&self, crd: &impl Serialize) -> Result<u32> {
        let spec = &to_value(crd)?["spec"];
        let labels = [
            format!("group={}", spec["group"]),
            format!(",resource={}", spec["names"]["plural"]),
            "verb=\"WATCH\"".into(),
        ];
        let metrics = get_text(&self.client()?, "/metrics").await?;
        Ok((metrics.lines())
            .filter(|line| line.starts_with("apiserver_longrunning_requests{"))
            .filter(|line| labels.iter().all(|label| line.contains(label)))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<u32>().ok())
            .sum())
    }
}
