//! The older version of a Database, and its conversion. It has other names for two fields, and no settings.

use dynwatch::Failure;
use dynwatch_webhook::Conversion;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DatabaseStatus;

/// Holds the settings while a client has the object in this version, so that writing it back does not lose them.
const SETTINGS: &str = "demo.example.com/settings";

/// A database.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "demo.example.com", version = "v1alpha1", kind = "Database", namespaced)]
#[kube(status = "DatabaseStatus", deprecated = "use demo.example.com/v1")]
pub struct DatabaseSpec {
    /// A container image that serves on port 5432, and sets the database up when it is run as `init`.
    pub image: String,
    /// How many Pods to run. The first is the primary.
    #[schemars(range(min = 1, max = 9))]
    pub instances: i32,
    pub disk: Disk,
}

/// Each Pod's volume.
#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct Disk {
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1))]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self >= oldSelf", "message": "a volume cannot shrink"}]))]
    pub size_gib: i32,
}

pub fn conversion() -> Conversion<super::Database> {
    Conversion::new().version(to_v1, from_v1)
}

async fn to_v1(mut old: Database) -> Result<super::Database, Failure> {
    // Someone may have edited the annotation. It then stays one, since a failure here would fail whole lists.
    let settings = old.annotations().get(SETTINGS).and_then(|json| serde_json::from_str(json).ok());
    if settings.is_some() {
        old.annotations_mut().remove(SETTINGS);
    }
    let DatabaseSpec { image, instances, disk } = old.spec;
    let (storage_gib, settings) = (disk.size_gib, settings.unwrap_or_default());
    let spec = super::DatabaseSpec { image, replicas: instances, storage_gib, settings };
    Ok(super::Database { metadata: old.metadata, spec, status: old.status })
}

async fn from_v1(new: super::Database) -> Result<Database, Failure> {
    let super::DatabaseSpec { image, replicas, storage_gib, settings } = new.spec;
    let spec = DatabaseSpec { image, instances: replicas, disk: Disk { size_gib: storage_gib } };
    let mut old = Database { metadata: new.metadata, spec, status: new.status };
    if !settings.is_empty() {
        old.annotations_mut().insert(SETTINGS.into(), serde_json::to_string(&settings)?);
    }
    Ok(old)
}
