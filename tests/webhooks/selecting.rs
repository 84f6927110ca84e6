//! Hooks on subresources, and on what labels of namespaces and conditions select.

use k8s_openapi::api::{apps::v1::Deployment, autoscaling::v1::Scale, core::v1::Pod, policy::v1::Eviction};
use kube::api::{EvictParams, Patch, PatchParams};

use super::*;
use crate::{children::readiness::pod_template, examples::webapp::child};

#[tokio::test]
async fn each_subresource_has_a_hook_of_its_own_beside_that_of_the_object() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, shop) = (stage.scene.cluster, stage.scene.other_namespace("shop").await?);
    let pod = cluster.apply(&merged(child("v1", "Pod", &shop, "p"), pod_template("Never"))).await?;
    let spec = json!({"spec": {"selector": {"matchLabels": {"a": "a"}}, "template": pod_template("Always")}});
    cluster.apply(&merged(child("apps/v1", "Deployment", &shop, "d"), spec)).await?;
    let declare = |manager: &Manager| {
        let mut webhooks = stage.with_witness(stage.webhooks(manager))?;
        let pods = || Hook::<Pod>::typed().namespaces([&shop]);
        webhooks.validate(
            stage.hook::<()>().subresource("status"),
            (),
            async |widget: DynamicObject, _, ()| {
                Err(format!("the status {}", widget.data["status"]["n"]).into())
            },
        )?;
        webhooks.validate(pods().subresource("eviction"), (), async |_: Eviction, admission, ()| {
            Err(format!("evicting {}", admission.key()).into())
        })?;
        webhooks.validate(
            pods().subresource(" /Exec"),
            (),
            async |options: DynamicObject, admission, ()| {
                Err(format!(
                    "running {} in {}",
                    options.data["command"][0].as_str().unwrap(),
                    admission.key().name()
                )
                .into())
            },
        )?;
        let scales = Hook::<Deployment>::typed().namespaces([&shop]).subresource("scale");
        webhooks.mutate(scales, (), async |scale: Scale, _, ()| {
            Ok(serde_json::from_value(merged(json!(scale), json!({"spec": {"replicas": 4}})))?)
        })?;
        Ok(webhooks)
    };
    let _replica = stage.start(declare).await?;
    stage.until_witnessed().await?;

    let widget = cluster.apply(&stage.widget(json!({}))).await?;
    assert!(refusal(cluster.patch_status(&widget, json!({"n": 7})).await).contains("the status 7"));
    let pods = kube::Api::<Pod>::namespaced(cluster.client()?, &shop);
    assert!(refusal(pods.evict("p", &EvictParams::default()).await).contains(&format!("evicting {shop}/p")));
    // The Pod has no node, so nothing would be dialled.
    let exec = http::Request::post(format!("/api/v1/namespaces/{shop}/pods/p/exec?command=sh&stdout=true"))
        .body(Vec::new())?;
    assert!(refusal(cluster.client()?.request_text(exec).await).contains("running sh in p"));
    cluster.patch(&pod, json!({"metadata": {"labels": {"free": "1"}}})).await?;
    let deployments = kube::Api::<Deployment>::namespaced(cluster.client()?, &shop);
    eventually("the changed scale", || async {
        let scaled = deployments
            .patch_scale("d", &PatchParams::default(), &Patch::Merge(json!({"spec": {"replicas": 9}})))
            .await;
        scaled.is_ok_and(|scale| json!(scale)["spec"]["replicas"] == 4)
    })
    .await?;
    Ok(())
}

#[tokio::test]
async fn labels_of_namespaces_and_conditions_select_also_while_no_replica_runs() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, other) = (stage.scene.cluster, stage.scene.other_namespace("other").await?);
    cluster
        .patch(
            &child("v1", "Namespace", "", &stage.scene.ns),
            json!({"metadata": {"labels": {"judged": "yes"}}}),
        )
        .await?;
    let declare = |manager: &Manager| {
        let mut webhooks = stage.webhooks(manager);
        let hook = stage
            .hook::<DynamicObject>()
            .namespace_labels("judged=yes,!frozen")
            .match_condition("small", "!has(object.spec.big)");
        webhooks.validate(hook, (), async |_, admission, ()| {
            admission.warn("seen");
            Ok(())
        })?;
        Ok(webhooks)
    };
    let replica = stage.start(declare).await?;
    stage.until_witnessed().await?;
    replica.running.stop().await?;
    assert!(refusal(cluster.dry_run(&stage.widget(json!({}))).await).contains("failed calling webhook"));
    if is_at_least(cluster, 28, "the conditions of a hook").await? {
        cluster.dry_run(&stage.widget(json!({"big": true}))).await?;
    }
    cluster.dry_run(&merged(stage.widget(json!({})), json!({"metadata": {"namespace": other}}))).await?;
    Ok(())
}

#[tokio::test]
async fn a_hook_that_could_never_match_as_it_says_is_refused() -> Result<()> {
    let manager = Manager::offline("default", "test").build()?;
    let mut webhooks = Webhooks::new(&manager, Address::service("hooks", 443)?);
    let pods = || Hook::<Pod>::typed();
    for (hook, cause) in [
        (pods().subresource("a/b"), "invalid subresource"),
        (pods().labels("a=b").subresource("eviction"), "do not carry the object's labels"),
        (pods().subresource("exec").operations([Operation::Update]), "only the operation Connect"),
        (pods().match_condition("a", " "), "no expression"),
        (pods().match_condition("a", "true").match_condition("a", "true"), "of that name already"),
        (pods().namespace_labels("a in ("), "selector"),
    ] {
        let refused = refusal(webhooks.validate(hook, (), async |_: Pod, _, ()| Ok(())));
        assert!(refused.contains(cause), "{refused}");
    }
    assert!(
        refusal(
            webhooks.serve(LOOPBACK.into()).and(
                Webhooks::new(&manager, Address::service("hooks", 443)?)
                    .request_memory(80)
                    .serve(LOOPBACK.into())
            )
        )
        .contains("in bytes")
    );
    Ok(())
}
