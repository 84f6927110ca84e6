//! No hook blocks the cluster's own repair. Hooks on cluster-wide kinds need a cluster of their own.

use k8s_openapi::{
    api::core::v1::Node, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::api::DeleteParams;

use super::*;
use crate::examples::webapp::child;

/// The settings of an operator in the namespace `default`, under the role that `declare` needs.
async fn role(cluster: &Cluster, declare: impl Fn(&Manager) -> Result<Webhooks>) -> Result<Config> {
    let offline = Manager::offline("default", "test").build()?;
    declare(&offline)?.serve(LOOPBACK.into())?;
    for manifest in offline.rbac(Rbac::new("default", "test"))? {
        cluster.apply(&manifest).await?;
    }
    Ok(cluster.user("default", "test").await?.config())
}

async fn until_refused(cluster: &Cluster, object: &Value, words: &str) -> Result<()> {
    let is_refused =
        || async { cluster.dry_run(object).await.is_err_and(|why| why.to_string().contains(words)) };
    Ok(eventually(words, is_refused).await?)
}

#[tokio::test]
async fn with_no_replica_a_node_joins_and_a_release_that_has_a_hook_on_its_own_crd_starts() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (service, widgets) =
        (cluster.webhook_service("default", "hooks").await?, crd("repair.test", "Widget"));
    let declare = |release: &str, manager: &Manager| {
        let mut webhooks = Webhooks::new(manager, Address::service("hooks", service.port())?);
        webhooks.validate(Hook::<Node>::typed(), (), async |_, _, ()| Err("no nodes".into()))?;
        webhooks.validate(Hook::<CustomResourceDefinition>::typed(), (), async |_, _, ()| Ok(()))?;
        if release != "1.0.0" {
            webhooks.validate(
                Hook::<k8s_openapi::api::core::v1::Service>::typed(),
                (),
                async |_, _, ()| Ok(()),
            )?;
        }
        manager.install_crd(serde_json::from_value(json!(widgets))?, release)?;
        Ok(webhooks)
    };
    let (config, node) =
        (role(&cluster, |manager| declare("1.0.0", manager)).await?, child("v1", "Node", "", "n"));
    for release in ["1.0.0", "2.0.0"] {
        let replica = Replica::start(manager(config.clone()), |manager| declare(release, manager))?;
        // As a Service does, it sends nothing to the replica until that is ready.
        replica.until_ready().await?;
        service.route([replica.address])?;
        cluster
            .wait_for(&widgets, |crd| crd["metadata"]["annotations"]["dynwatch/release"] == release)
            .await?;
        until_refused(&cluster, &node, "no nodes").await?;
        replica.running.stop().await?;
        service.route([])?;
        until_refused(&cluster, &json!(crd("repair.test", "Other")), "failed calling webhook").await?;
        cluster.dry_run(&node).await?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn the_garbage_collector_and_the_deletion_of_a_namespace_get_past_a_hook_that_refuses_all() -> Result<()>
{
    let cluster = Cluster::start().await?;
    cluster.start_controller_manager(&[
        "--use-service-account-credentials",
        "--controllers=garbagecollector,namespace",
    ])?;
    let service = cluster.webhook_service("default", "hooks").await?;
    let namespaces = ["running", "unconditional", "stopped"];
    for namespace in namespaces {
        cluster.create_namespace(namespace).await?;
        cluster
            .apply(&merged(config_map(namespace, "held"), json!({"metadata": {"finalizers": ["a.test/b"]}})))
            .await?;
        for name in ["orphaning", "collecting"] {
            let owner = cluster.apply(&child("v1", "ServiceAccount", namespace, name)).await?;
            cluster.apply(&merged(config_map(namespace, name), owned_by(&owner))).await?;
        }
    }
    let declare = |manager: &Manager| {
        let mut webhooks = Webhooks::new(manager, Address::service("hooks", service.port())?);
        let hook = Hook::<ConfigMap>::typed().operations([Operation::Update, Operation::Delete]);
        webhooks.validate(hook, (), async |_, _, ()| Err("never".into()))?;
        Ok(webhooks)
    };
    let replica = Replica::start(manager(role(&cluster, declare).await?), declare)?;
    service.route([replica.address])?;
    let mut running = Some(replica.running);
    let configuration =
        child("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "", "test.default");
    let hooks = cluster.wait_for(&configuration, |now| exists(ca_bundle(now))).await?["webhooks"].take();
    for namespace in namespaces {
        if namespace == "stopped" && !is_at_least(&cluster, 28, "collecting while no replica runs").await? {
            continue;
        }
        // Servers before 1.28, and OLM, have no conditions.
        let mut hooks = hooks.clone();
        if namespace == "unconditional" {
            hooks[0]["matchConditions"].take();
        }
        cluster.patch(&configuration, json!({"webhooks": hooks})).await?;
        if let Some(running) = running.take_if(|_| namespace == "stopped") {
            running.stop().await?;
        }
        let (kept, collected) = (config_map(namespace, "orphaning"), config_map(namespace, "collecting"));
        until_refused(&cluster, &merged(kept.clone(), json!({"data": {"a": "1"}})), "webhook").await?;
        assert!(refusal(cluster.delete(&collected).await).contains("webhook"));

        // An owner that does not exist would have it collected.
        let stranger =
            owned_by(&merged(child("v1", "Pod", namespace, "gone"), json!({"metadata": {"uid": "1"}})));
        assert!(refusal(cluster.patch(&kept, stranger).await).contains("webhook"));

        let owners =
            kube::Api::<k8s_openapi::api::core::v1::ServiceAccount>::namespaced(cluster.client()?, namespace);
        owners.delete("orphaning", &DeleteParams::orphan()).await?;
        owners.delete("collecting", &DeleteParams::background()).await?;
        cluster.wait_for(&child("v1", "ServiceAccount", namespace, "orphaning"), Value::is_null).await?;
        cluster.wait_for(&collected, Value::is_null).await?;
        assert_eq!(cluster.get(&kept).await?.unwrap()["metadata"]["ownerReferences"], Value::Null);
        cluster.delete(&child("v1", "Namespace", "", namespace)).await?;
        cluster.wait_for(&kept, Value::is_null).await?;
        // As a kubelet does for a Pod that has stopped.
        let held = config_map(namespace, "held");
        cluster.wait_for(&held, |held| exists(&held["metadata"]["deletionTimestamp"])).await?;
        cluster.delete(&held).await?;
    }
    Ok(())
}
