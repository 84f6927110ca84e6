//! Removes an optional kind and installs it again, with the objects that the operator would not make again by itself.

use std::time::Duration;

use http::{Method, StatusCode};
use serde_json::Value;

use super::{
    tap::Tap,
    undo::{Touched, call, list, undo},
};
use crate::{Cluster, Result, manifest::text, relay, target::Target, within};

const CRD_PATH: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

pub(super) async fn read_crd(tap: &Tap, name: &str) -> Result<Option<Value>> {
    call(&tap.admin, Method::GET, &format!("{CRD_PATH}/{name}"), Value::Null).await
}

/// The kind stays away for as long as `meanwhile` takes.
pub(super) async fn reinstall(
    cluster: &Cluster,
    tap: &Tap,
    name: &str,
    meanwhile: impl AsyncFnOnce() -> Result<()>,
    patience: Duration,
) -> Result<()> {
    let Some(crd) = read_crd(tap, name).await? else { return Ok(()) };
    let (spec, mut lost) = (&crd["spec"], Vec::new());
    if let Some(version) =
        spec["versions"].as_array().into_iter().flatten().find(|version| version["served"] == true)
    {
        let [group, version, plural] = [&spec["group"], &version["name"], &spec["names"]["plural"]].map(text);
        lost = list(&tap.admin, &format!("/apis/{group}/{version}/{plural}")).await?;
    }
    {
        let log = &mut *tap.log.lock();
        lost.retain(|object| {
            log.touched.get(&object.target.id).is_none_or(|touched| touched.original.is_some())
        });
        lost.extend(
            Target::of(&format!("{CRD_PATH}/{name}"))
                .map(|target| Touched { target, original: Some(crd.clone()) }),
        );
        let untouched = lost.iter().filter(|object| !log.touched.contains_key(&object.target.id));
        log.bystanders.extend(untouched.map(|object| (object.target.id.clone(), object.clone())));
        log.strikes += 1;
        log.is_kind_away = true;
    }
    cluster.uninstall(&crd).await?;
    tap.log.lock().stir();
    meanwhile().await?;
    undo(cluster, &tap.admin, lost).await?;

    let writes = tap.log.lock().scenario_writes.clone();
    for (id, request) in writes.into_iter().filter(|(id, _)| id.resource == name) {
        // It may be to an object that the operator has yet to make again. If that never comes, the comparison tells.
        let is_done = || async {
            let answer = relay::forward(&tap.admin, request.clone()).await;
            request.method() == Method::DELETE
                || answer.is_ok_and(|answer| answer.status() != StatusCode::NOT_FOUND)
        };
        let _ = within(patience, &id.to_string(), is_done).await;
    }
    tap.log.lock().stir();
    Ok(())
}
