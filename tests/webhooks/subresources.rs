//! A hook's rule also holds where a field is changed through a subresource.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::api::{Api, Patch};

use super::*;
use crate::{children::readiness::pod_template, examples::webapp::child};

/// A dry run, unless `is_stored`.
async fn patch(
    cluster: &Cluster,
    object: &Value,
    subresource: &str,
    patch: Value,
    is_stored: bool,
) -> Result<Value> {
    let object: DynamicObject = serde_json::from_value(object.clone())?;
    let kind = GroupVersionKind::try_from(object.types.as_ref().unwrap())?;
    let mut config = cluster.config();
    config.default_retry = false;
    let api = Api::<DynamicObject>::namespaced_with(
        kube::Client::try_from(config)?,
        &object.namespace().unwrap(),
        &ApiResource::from_gvk(&kind),
    );
    let params = kube::api::PatchParams { dry_run: !is_stored, ..Default::default() };
    Ok(json!(api.patch_subresource(subresource, &object.name_any(), &params, &Patch::Merge(patch)).await?))
}

async fn scale(cluster: &Cluster, object: &Value, replicas: u32, is_stored: bool) -> Result<Value> {
    patch(cluster, object, "scale", json!({"spec": {"replicas": replicas}}), is_stored).await
}

#[tokio::test]
async fn scaling_a_built_in_kind_is_judged_by_the_same_function_and_selector() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, namespace) = (stage.scene.cluster, stage.scene.other_namespace("apps").await?);
    let deployment = async |team: &str| {
        let spec = json!({"replicas": 1, "selector": {"matchLabels": {"a": "a"}}, "template": pod_template("Always")});
        let fields = json!({"metadata": {"labels": {"team": team}}, "spec": spec});
        cluster.apply(&merged(child("apps/v1", "Deployment", &namespace, team), fields)).await
    };
    let (selected, other) = (deployment("a").await?, deployment("b").await?);
    let _replica = stage
        .start(|manager| {
            let (mut webhooks, hook) = (stage.webhooks(manager), Hook::<Deployment>::typed());
            webhooks.validate(
                hook.namespaces([&namespace]).labels("team=a"),
                (),
                async |new, admission, ()| {
                    let replicas =
                        |deployment: Deployment| deployment.spec.and_then(|spec| spec.replicas).unwrap();
                    match (admission.old()?.map(replicas), replicas(new)) {
                        (old, new @ (0 | 6..)) => Err(format!("not from {old:?} to {new}").into()),
                        _ => Ok(()),
                    }
                },
            )?;
            Ok(webhooks)
        })
        .await?;
    let too_many =
        merged(selected.clone(), json!({"metadata": {"managedFields": null}, "spec": {"replicas": 99}}));
    eventually("the hook", || async { cluster.dry_run(&too_many).await.is_err() }).await?;
    assert!(refusal(scale(cluster, &selected, 99, true).await).contains("not from Some(1) to 99"));
    scale(cluster, &selected, 5, true).await?;
    assert!(refusal(scale(cluster, &selected, 0, true).await).contains("not from Some(5) to 0"));
    scale(cluster, &other, 99, true).await.map(drop)
}

#[tokio::test]
async fn scaling_a_custom_kind_is_defaulted_and_judged_at_the_field_that_its_crd_names() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, mut crd) = (stage.scene.cluster, json!(stage.scene.crd("Widget")));
    crd["spec"]["versions"][0]["subresources"]["scale"] =
        json!({"specReplicasPath": ".spec.pool.size", "statusReplicasPath": ".status.size"});
    cluster.install(&crd).await?;
    let widget = cluster.apply(&stage.widget(json!({"pool": {"size": 1}}))).await?;
    let _replica = stage
        .start(|manager| {
            let mut webhooks = stage.webhooks(manager);
            webhooks.mutate(stage.hook::<Value>(), (), async |mut widget, _, ()| {
                let size = &mut widget["spec"]["pool"]["size"];
                *size = size.as_u64().unwrap().next_multiple_of(2).into();
                Ok(widget)
            })?;
            webhooks.validate(stage.hook::<Value>(), (), async |widget, _, ()| {
                (widget["spec"]["pool"]["size"].as_u64() <= Some(5)).then_some(()).ok_or("at most 5".into())
            })?;
            Ok(webhooks)
        })
        .await?;
    // Only both hooks together refuse it.
    let odd = stage.widget(json!({"pool": {"size": 5}}));
    eventually("the hooks", || async { cluster.dry_run(&odd).await.is_err() }).await?;
    eventually("the subresource", || async { scale(cluster, &widget, 2, false).await.is_ok() }).await?;
    assert!(refusal(scale(cluster, &widget, 99, true).await).contains("at most 5"));
    scale(cluster, &widget, 3, true).await?;
    assert_eq!(stage.scene.get("Widget", "a").await?["spec"], json!({"pool": {"size": 4}}));
    Ok(())
}

#[tokio::test]
async fn a_label_is_judged_when_it_is_set_through_the_status_and_the_status_itself_is_not() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, namespace) = (stage.scene.cluster, stage.scene.other_namespace("pods").await?);
    let pod = cluster.apply(&merged(child("v1", "Pod", &namespace, "a"), pod_template("Never"))).await?;
    let replica = stage
        .start(|manager| {
            let mut webhooks = stage.webhooks(manager);
            let hook = Hook::<Pod>::typed().namespaces([&namespace]);
            webhooks.validate(hook, (), async |_, _, ()| Err("against the rules".into()))?;
            Ok(webhooks)
        })
        .await?;
    let labelled = json!({"metadata": {"labels": {"trusted": "yes"}}});
    eventually("the hook", || async {
        patch(cluster, &pod, "status", labelled.clone(), false).await.is_err()
    })
    .await?;
    let annotated = json!({"metadata": {"annotations": {"trusted": "yes"}}});
    assert!(refusal(patch(cluster, &pod, "status", annotated, true).await).contains("against the rules"));
    cluster.patch_status(&pod, json!({"phase": "Running"})).await?;
    replica.running.stop().await?;
    cluster.patch_status(&pod, json!({"phase": "Succeeded"})).await?;
    Ok(())
}

#[tokio::test]
async fn scaling_that_cannot_be_judged_is_refused_by_name_unless_the_hook_fails_open() -> Result<()> {
    for fails_open in [false, true] {
        let stage = Stage::new().await?;
        let (cluster, mut crd) = (stage.scene.cluster, json!(stage.scene.crd("Widget")));
        crd["spec"]["versions"][0]["subresources"]["scale"] =
            json!({"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"});
        cluster.install(&crd).await?;
        let widget = cluster.apply(&stage.widget(json!({"size": 1}))).await?;
        eventually("the subresource", || async { scale(cluster, &widget, 2, false).await.is_ok() }).await?;
        let declare = |manager: &Manager, operation| {
            let (mut webhooks, hook) =
                (stage.webhooks(manager), stage.hook::<Value>().operations([operation]));
            webhooks
                .validate(if fails_open { hook.fail_open() } else { hook }, (), async |_, _, ()| Ok(()))?;
            Ok(webhooks)
        };
        // As the role of release 0.2, it does not let the hook read Widgets.
        let role = stage.role(|manager| declare(manager, Operation::Create)).await?;
        let replica = Replica::start(manager(role), |manager| declare(manager, Operation::Update))?;
        stage.service.route([replica.address])?;
        let is_logged =
            || !logged(&["cannot judge this scaling", "cannot get resource", &stage.scene.group]).is_empty();
        eventually("the warning", || async { (scale(cluster, &widget, 2, false).await, is_logged()).1 })
            .await?;
        assert_eq!(scale(cluster, &widget, 2, true).await.is_ok(), fails_open);
    }
    Ok(())
}

#[tokio::test]
async fn a_pod_is_judged_when_it_is_resized_or_gets_an_ephemeral_container() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, namespace) = (stage.scene.cluster, stage.scene.other_namespace("pods").await?);
    let sized = |cpu| json!({"spec": {"containers": [{"name": "a", "image": "a", "resources": {"requests": {"cpu": cpu}}}]}});
    let pod = cluster.apply(&merged(child("v1", "Pod", &namespace, "a"), sized("1"))).await?;
    let _replica = stage
        .start(|manager| {
            let mut webhooks = stage.webhooks(manager);
            webhooks.validate(Hook::<Pod>::typed().namespaces([&namespace]), (), async |pod, _, ()| {
                let spec = json!(pod.spec).to_string();
                if spec.contains("\"99\"") || spec.contains("untrusted") {
                    Err("against the rules".into())
                } else {
                    Ok(())
                }
            })?;
            Ok(webhooks)
        })
        .await?;
    let large = merged(child("v1", "Pod", &namespace, "b"), sized("99"));
    eventually("the hook", || async { cluster.dry_run(&large).await.is_err() }).await?;
    let debugged = |image| json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": image}]}});
    let served = cluster.client()?.list_core_api_resources("v1").await?.resources;
    for (subresource, bad, good) in
        [("ephemeralcontainers", debugged("untrusted"), debugged("a")), ("resize", sized("99"), sized("2"))]
    {
        let answer = refusal(patch(cluster, &pod, subresource, bad, false).await);
        // Servers before 1.33 have no `resize`.
        if served.iter().any(|resource| resource.name == format!("pods/{subresource}")) {
            assert!(answer.contains("against the rules"), "{subresource}: {answer}");
            patch(cluster, &pod, subresource, good, false).await?;
        } else {
            assert!(answer.contains("could not find"), "{subresource}: {answer}");
        }
    }
    Ok(())
}
