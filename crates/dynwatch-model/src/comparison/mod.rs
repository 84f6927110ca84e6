//! Keeps the model honest: the same random requests go to it and to a real server, and
//! the answers must agree.
//!
//! Compared are the status code, the reason of a refusal, and whole objects with their `managedFields`, in answers,
//! lists and watches. UIDs and resourceVersions must correspond one to one. Times, messages and the order of lists in
//! the metadata are left out. `MODEL_SEEDS` makes the run longer.

mod pair;
mod random;

use std::collections::BTreeMap;

use anyhow::Result;
use dynwatch_testkit::{Cluster, Crd, eventually};
use fastrand::Rng;
use http::Method;
use serde_json::{Value, json};

use self::pair::{Ask, Pair, Side};
use super::{Catalog, Model, Request, is_deleting};

const REQUESTS_PER_SEED: usize = 400;
const MERGE: &str = "application/merge-patch+json";
const APPLY: &str = "application/apply-patch+yaml";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// Unlike a merge patch, it keeps nulls.
fn merged(mut base: Value, more: Value) -> Value {
    match more {
        Value::Object(fields) if base.is_object() => {
            fields.into_iter().for_each(|(name, value)| base[&name] = merged(base[&name].take(), value));
            base
        }
        more => more,
    }
}

#[tokio::test]
async fn random_requests_get_the_same_answers_from_the_model_and_a_real_server() -> Result<()> {
    let seeds = std::env::var("MODEL_SEEDS").map_or(Ok(3), |seeds| seeds.trim().parse())?;
    let mut outcomes = BTreeMap::new();
    for seed in 1..=seeds {
        let (mut pair, mut rng) = (Pair::new().await?, Rng::with_seed(seed));
        pair.outcomes = outcomes;
        pair.install(&pair.crd().versions(&["v1", "v2"])).await?;
        let all = format!("{}?", pair.widgets("v1"));
        // From the server's cache, which must be there before the first change that a watch is to tell.
        eventually("the watch cache", || async {
            pair.client
                .request_text(http::Request::get(format!("{all}resourceVersion=0")).body(vec![]).unwrap())
                .await
                .is_ok()
        })
        .await?;
        let start = pair.list(Ask::get(all.clone())).await?;
        for step in 0..REQUESTS_PER_SEED {
            let ask = pair.random_request(&mut rng);
            pair.both(ask).await.map_err(|error| error.context(format!("seed {seed}, request {step}")))?;
            if step % 20 == 0 {
                let query = rng
                    .choice([
                        "limit=2",
                        "labelSelector=team%3Da",
                        "labelSelector=team",
                        "fieldSelector=metadata.name%3Db",
                    ])
                    .unwrap();
                let media_type = rng.choice(["application/json", METADATA_LIST]).unwrap();
                pair.list(Ask { media_type, ..Ask::get(format!("{}?{query}", pair.widgets("v2"))) }).await?;
            }
        }
        assert!(pair.watch(&all, &start).await? > 50);
        assert!(pair.watch(&format!("{all}labelSelector=team%3Da"), &start).await? > 0);
        outcomes = pair.outcomes;
    }
    for (method, codes) in
        [("PATCH", &[200, 201, 404, 409, 422][..]), ("DELETE", &[200, 404, 409]), ("POST", &[201, 409])]
    {
        assert!(codes.iter().all(|code| outcomes.contains_key(&(method.into(), *code))), "{outcomes:?}");
    }
    Ok(())
}

#[tokio::test]
async fn leases_are_written_alike() -> Result<()> {
    let (mut pair, mut rng) = (Pair::new().await?, Rng::with_seed(1));
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", pair.namespace);
    for _ in 0..150 {
        let head =
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "a"}});
        let spec = json!({"spec": {"holderIdentity": rng.choice(["x", "y"])}});
        let ask = match (rng.u8(..8), pair.some_state(&mut rng, "a").cloned()) {
            (0, _) => Ask::get(format!("{leases}/a")),
            (1, _) => Ask::new(Method::DELETE, format!("{leases}/a"), Value::Null),
            (2..6, Some(lease)) => Ask::new(Method::PUT, format!("{leases}/a"), merged(lease, spec)),
            _ => Ask::new(Method::POST, leases.clone(), merged(head, spec)),
        };
        pair.both(ask).await?;
    }
    assert!([200, 409].iter().all(|code| pair.outcomes.contains_key(&("PUT".into(), *code))));
    Ok(())
}

/// What the runtime reads of a group's discovery, and the status of a list in each version.
async fn served(pair: &mut Pair, side: Side) -> Result<Value> {
    let group = format!("/apis/{}", pair.group);
    let (code, document) = pair.send(side, &Ask::get(group.clone())).await?;
    let versions = document["versions"].as_array().into_iter().flatten().map(|version| &version["version"]);
    let mut found = vec![json!([code, document["preferredVersion"]["version"], Vec::from_iter(versions)])];
    for version in ["v1", "v2"] {
        let (code, document) = pair.send(side, &Ask::get(format!("{group}/{version}"))).await?;
        let resources = document["resources"].as_array().into_iter().flatten();
        let resources =
            resources.map(|entry| ["name", "kind", "namespaced", "verbs"].map(|field| &entry[field]));
        let (listed, list) = pair.send(side, &Ask::get(pair.widgets(version) + "?limit=1")).await?;
        found.push(json!([code, Vec::from_iter(resources), listed, list.as_str()]));
    }
    Ok(found.into())
}

/// A real server takes a moment to follow a CRD.
async fn until_served_alike(pair: &mut Pair) -> Result<()> {
    let expected = served(pair, Side::Model).await?;
    let shared = tokio::sync::Mutex::new(pair);
    let real = async || served(*shared.lock().await, Side::Real).await;
    let _ =
        eventually("the same discovery", || async { real().await.is_ok_and(|real| real == expected) }).await;
    assert_eq!(real().await?, expected);
    Ok(())
}

#[tokio::test]
async fn a_kind_comes_changes_versions_and_goes_alike() -> Result<()> {
    let mut pair = Pair::new().await?;
    let mut crd = pair.crd();
    until_served_alike(&mut pair).await?;
    for versions in [&["v1"][..], &["v2"], &["v1", "v2"]] {
        crd = crd.versions(versions);
        pair.install(&crd).await?;
        until_served_alike(&mut pair).await?;
    }
    let (widgets, held) = (pair.widgets("v1"), json!({"metadata": {"finalizers": ["a.test/hold"]}}));
    let apply = |pair: &Pair, name: &str| {
        let uri = format!("{widgets}/{name}?fieldManager=x&force=true");
        Ask::patch(APPLY, uri, merged(pair.crd().object(&pair.namespace, name), held.clone()))
    };
    pair.both(apply(&pair, "a")).await?;

    pair.cluster.delete(&crd).await?;
    pair.cluster.wait_for(&crd.object(&pair.namespace, "a"), is_deleting).await?;
    pair.model.uninstall(&format!("widgets.{}", pair.group));
    while pair.model.collect(&Catalog::read(&pair.model.etcd, None), |_| 0) {}
    until_served_alike(&mut pair).await?;
    // 1.25 and 1.30 let an apply create an object of a kind that is being removed.
    if !pair.is_server_older {
        assert_eq!(pair.both(apply(&pair, "b")).await?, 403);
    }
    let release = json!({"metadata": {"finalizers": null}});
    pair.both(Ask::patch(MERGE, format!("{widgets}/a?fieldManager=x"), release)).await?;
    while pair.model.collect(&Catalog::read(&pair.model.etcd, None), |_| 0) {}
    until_served_alike(&mut pair).await?;
    assert_eq!(pair.both(Ask::get(format!("{widgets}/a"))).await?, 404);
    Ok(())
}
