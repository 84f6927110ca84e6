//! What follows from a change of a CRD that has objects.

use super::*;

async fn etag(cluster: &Cluster) -> Result<String> {
    let accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
    let request = http::Request::get("/apis").header("accept", accept).body(Vec::new().into())?;
    Ok(cluster.client()?.send(request).await?.headers()["etag"].to_str()?.into())
}

#[tokio::test]
async fn a_stricter_schema_spares_unchanged_values_and_a_new_subresource_changes_discovery() -> Result<()> {
    // One of its own, so that nothing else changes its discovery.
    let real = Cluster::start().await?;
    if !is_modelled_version(&real).await? {
        return Ok(());
    }
    let widgets = crd("changed.test", "Widget");
    let with = |modes: Value, subresources: Value| {
        let spec = json!({"type": "object", "properties": {"mode": {"type": "string", "enum": modes}, "size": {"type": "integer"}}});
        let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": subresources});
        merged(json!(widgets), json!({"spec": {"versions": [version]}}))
    };
    let widget = |name| merged(widgets.object("default", name), json!({"spec": {"mode": "old"}}));
    for cluster in [real, Cluster::in_memory()] {
        cluster.install(&with(json!(["old", "new"]), json!({}))).await?;
        cluster.apply(&widget("a")).await?;
        let before = etag(&cluster).await?;
        cluster.install(&with(json!(["new"]), json!({"status": {}}))).await?;
        eventually("another ETag", || async { etag(&cluster).await.is_ok_and(|now| now != before) }).await?;
        let is_refused = || async {
            cluster.delete(&widget("b")).await.is_ok() && cluster.apply(&widget("b")).await.is_err()
        };
        eventually("the new schema", is_refused).await?;
        cluster.patch(&widget("a"), json!({"spec": {"size": 1}})).await?;
        assert!(cluster.patch(&widget("a"), json!({"spec": {"mode": "older"}})).await.is_err());
    }
    Ok(())
}
