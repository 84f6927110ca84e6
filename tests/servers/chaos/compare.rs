//! Compares the operator's caches, passes and children with the server.

use super::*;

impl Chaos<'_> {
    async fn list(&self, path: &str) -> Result<BTreeMap<String, Value>> {
        let mut list: Value = self.cluster.client()?.request(http::Request::get(path).body(vec![])?).await?;
        Ok(list["items"].as_array_mut().unwrap().drain(..).map(|item| comparable(&item)).collect())
    }

    pub async fn settle(
        &self,
        watches: &[Dynamic],
        maps: &Handle<ConfigMap>,
        observed: &Mutex<Observed>,
    ) -> Result<()> {
        let last = Mutex::new(None);
        let settled = within(Duration::from_secs(120), "it to settle", || async {
            let difference = self
                .difference(watches, maps, observed)
                .await
                .unwrap_or_else(|error| Some(error.to_string()));
            *last.lock() = difference;
            last.lock().is_none()
        });
        settled.await.map_err(|error| anyhow::anyhow!("{error}: {:?}", last.lock()))
    }

    /// What is not yet as the server has it.
    async fn difference(
        &self,
        watches: &[Dynamic],
        maps: &Handle<ConfigMap>,
        observed: &Mutex<Observed>,
    ) -> Result<Option<String>> {
        let children = self.list("/api/v1/namespaces/default/configmaps").await?;
        if cached(maps) != Some(children.clone()) {
            return Ok(Some(format!("the cache of {maps:?}")));
        }
        for (kind, watch) in KINDS.into_iter().zip(watches) {
            let (state, mut objects) = (watch.availability(), BTreeMap::new());
            if let Some(crd) = self.installed.get(kind) {
                let manifest = serde_json::to_value(crd)?;
                let has_v2 = manifest["spec"]["versions"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|version| version["name"] == "v2" && version["served"] == true);
                objects = self
                    .list(&format!(
                        "/apis/{GROUP}/{}/{}s",
                        if has_v2 { "v2" } else { "v1" },
                        kind.to_lowercase()
                    ))
                    .await?;
                if state.state() != State::Ready
                    || state.version() != Some(if has_v2 { "v2" } else { "v1" })
                    || cached(watch) != Some(objects.clone())
                {
                    return Ok(Some(format!(
                        "{state} holds {:?}, and the server {objects:?}",
                        cached(watch)
                    )));
                }
            } else if state.state() != State::Absent {
                return Ok(Some(format!("{state}, though it is not installed")));
            }
            for name in NAMES {
                let wanted = objects.get(name).map(|object| {
                    (object["metadata"]["uid"].as_str().unwrap().to_owned(), object["spec"].clone())
                });
                let last = observed.lock().last.get(&(kind.into(), name.into())).cloned().flatten();
                let expected =
                    wanted.iter().flat_map(|(uid, spec)| [format!("{uid}-{spec}"), format!("{uid}-always")]);
                let actual = children
                    .keys()
                    .filter(|child| wanted.as_ref().is_some_and(|(uid, _)| child.starts_with(uid)))
                    .cloned();
                if let Some(object) = objects.get(name)
                    && observed.lock().ids.get(object["metadata"]["uid"].as_str().unwrap())
                        != object["status"]["id"].as_u64().as_ref()
                {
                    return Ok(Some(format!("{kind} {name} lacks the status that it was given")));
                }
                if last != wanted || !expected.eq(actual) {
                    return Ok(Some(format!(
                        "{kind} {name} is {wanted:?}, was last reconciled as {last:?}, or has the wrong children"
                    )));
                }
            }
        }
        let open = self.proxy.count(|request| {
            request.is_watch() && request.is_open() && !about("customresourcedefinitions")(request)
        });
        Ok((open != self.installed.len() + 1)
            .then(|| format!("{open} watches are open for {} kinds", self.installed.len() + 1)))
    }
}

fn comparable(object: &Value) -> (String, Value) {
    let mut object = merged(object.clone(), json!({"apiVersion": null, "kind": null}));
    object["metadata"]["managedFields"] = Value::Null;
    (object["metadata"]["name"].as_str().unwrap().into(), object)
}

fn cached<K>(watch: &Handle<K>) -> Option<BTreeMap<String, Value>> {
    Some(watch.installed().ok()??.entries().iter().map(|entry| comparable(&entry.parse().unwrap())).collect())
}
