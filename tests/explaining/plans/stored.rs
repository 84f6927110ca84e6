//! Holds a plan against the cluster, with none of the code that has made it.

use std::collections::BTreeMap;

use crate::support::*;

/// The server chooses these anew for each write, or for each object.
const UNFORESEEABLE: [&str; 4] = ["lastTransitionTime", "clusterIP", "managedFields", "resourceVersion"];
/// A plan does not repeat these for a new object.
const IDENTITY: [&str; 7] = [
    "apiVersion",
    "kind",
    "metadata.creationTimestamp",
    "metadata.generation",
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
];

type Fields = BTreeMap<String, Value>;

/// All objects in some collections, by kind and key.
#[derive(Debug, PartialEq)]
pub struct Stored {
    collections: Vec<String>,
    objects: BTreeMap<String, Value>,
}

fn flatten(path: &str, value: &Value, fields: &mut Fields) {
    match value {
        Value::Object(parts) => parts.iter().for_each(|(name, part)| {
            let step = if name.contains(['.', '/']) { format!("[{name}]") } else { format!(".{name}") };
            flatten(&format!("{path}{step}"), part, fields);
        }),
        Value::Array(items) if items.iter().all(Value::is_object) => {
            for (position, item) in items.iter().enumerate() {
                let name =
                    item["name"].as_str().or(item["type"].as_str()).map_or(position.to_string(), Into::into);
                flatten(&format!("{path}[{name}]"), item, fields);
            }
        }
        _ => {
            let path = path.trim_start_matches('.');
            if !IDENTITY.contains(&path) && !UNFORESEEABLE.iter().any(|name| path.contains(name)) {
                fields.insert(path.into(), value.clone());
            }
        }
    }
}

fn fields_of(path: &str, value: &Value) -> Fields {
    let mut fields = Fields::new();
    flatten(path, value, &mut fields);
    fields
}

impl Stored {
    /// A collection that is not served counts as empty.
    pub async fn read(cluster: &Cluster, collections: &[String]) -> Result<Self> {
        let mut objects = BTreeMap::new();
        for path in collections {
            let list: Value = match cluster.client()?.request(http::Request::get(path).body(vec![])?).await {
                Err(kube::Error::Api(status)) if status.code == 404 => continue,
                list => list?,
            };
            let kind = list["kind"].as_str().unwrap().trim_end_matches("List");
            for object in list["items"].as_array().unwrap() {
                let [namespace, name] =
                    ["namespace", "name"].map(|field| object["metadata"][field].as_str().unwrap());
                objects.insert(format!("{kind} {namespace}/{name}"), object.clone());
            }
        }
        Ok(Self { collections: collections.into(), objects })
    }

    fn fields(&self) -> BTreeMap<String, Fields> {
        self.objects.iter().map(|(name, object)| (name.clone(), fields_of("", object))).collect()
    }

    /// Waits until the cluster differs from this by exactly the changes in `plan`, which is in JSON.
    pub async fn comes_to(&self, cluster: &Cluster, plan: &Value) -> Result<()> {
        let mut expected = self.fields();
        for change in plan["changes"].as_array().unwrap() {
            let name = format!("{} {}", change["kind"].as_str().unwrap(), change["key"].as_str().unwrap());
            assert_eq!(change["effect"] == "create", !expected.contains_key(&name), "{change}");
            if change["effect"] == "prune" || change["effect"] == "delete" {
                expected.remove(&name);
                continue;
            }
            let fields = expected.entry(name).or_default();
            for field in change["fields"].as_array().unwrap() {
                let side =
                    |side| field.get(side).map(|value| fields_of(field["path"].as_str().unwrap(), value));
                for (path, before) in side("before").unwrap_or_default() {
                    assert_eq!(fields.remove(&path), Some(before), "{path}");
                }
                fields.extend(side("after").unwrap_or_default());
            }
        }
        let now = async || Self::read(cluster, &self.collections).await.unwrap().fields();
        if eventually("the planned state", || async { now().await == expected }).await.is_err() {
            assert_eq!(now().await, expected);
        }
        Ok(())
    }
}
