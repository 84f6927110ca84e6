//! A replica is ready only while it can be called, and never waits for itself.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;

use super::{
    certificates::{elected, role_with_lease},
    *,
};

#[tokio::test]
async fn a_replica_that_cannot_write_its_hooks_or_its_bundle_is_not_ready_and_says_why() -> Result<()> {
    let stage = Stage::new().await?;
    let declare = |manager: &Manager| stage.with_witness(stage.webhooks(manager));
    let proxy = Proxy::start(stage.role(declare).await?).await?;
    let is_write =
        |request: &Request| request.is_write() && about("validatingwebhookconfigurations")(request);
    let refuse = || proxy.inject(Fault::status(403, "a policy says no"), is_write);
    let (refusing, replica) = (refuse(), Replica::start(manager(proxy.config()), declare)?);
    replica.until_unready(&["its hooks are not all in", "a policy says no"]).await?;
    drop(refusing);
    replica.until_ready().await?;

    let refusing = refuse();
    stage.scene.cluster.delete(&stage.secret()).await?;
    replica.until_unready(&["lacks the certificate's CA", "a policy says no"]).await?;
    drop(refusing);
    replica.until_ready().await
}

#[tokio::test]
async fn a_configuration_of_another_name_is_missed_aloud_and_gets_its_bundle_once_it_is_named() -> Result<()>
{
    let stage = Stage::new().await?;
    let (ns, name) = (&stage.scene.ns, format!("{}-chart", stage.scene.ns));
    let unnamed = |manager: &Manager| stage.with_witness(stage.webhooks(manager).register(false));
    let named = |manager: &Manager| Ok(unnamed(manager)?.configuration_name(&name));
    let printed = named(&Manager::offline(ns, "test").build()?)?.manifests().remove(0);
    stage.scene.cluster.apply(&fitted(stage.scene.cluster, printed).await?).await?;
    let replica = stage.start(unnamed).await?;
    replica.until_unready(&[&format!("test.{ns}"), "configuration_name"]).await?;
    until("the warning", || !logged(&[ns, "configuration_name"]).is_empty()).await?;
    replica.running.stop().await?;
    stage.start(named).await?.until_ready().await
}

#[tokio::test]
async fn a_release_with_a_new_hook_is_ready_beside_a_leader_that_lacks_it() -> Result<()> {
    let stage = Stage::new().await?;
    let declare = |manager: &Manager| stage.with_witness(stage.webhooks(manager));
    let config = role_with_lease(&stage, declare).await?;
    let older = elected(builder(config.clone()), "older")?;
    let running = run(&older);
    until("a leader", || older.is_leader()).await?;
    let newer = Replica::start(elected(builder(config), "newer")?, declare)?;
    newer.until_ready().await?;
    assert_eq!(stage.scene.cluster.get(&stage.configuration()).await?, None);
    stage.service.route([newer.address])?;
    running.stop().await?;
    stage.until_witnessed().await
}

#[tokio::test]
async fn a_crd_whose_short_name_is_taken_keeps_its_operator_from_being_ready() -> Result<()> {
    let scene = Scene::new().await?;
    let with_names = |kind: &str, short: &[&str]| {
        serde_json::from_value::<CustomResourceDefinition>(merged(
            json!(scene.crd(kind)),
            json!({"spec": {"names": {"shortNames": short}}}),
        ))
    };
    // At a first install, and in an upgrade of one that is established.
    for (release, short, is_ready) in
        [("1.0.0", &["w"][..], false), ("2.0.0", &["wh"], true), ("3.0.0", &["w"], false)]
    {
        let manager = scene.manager();
        manager.install_crd(with_names("Widget", &["w"])?, release)?;
        if release == "1.0.0" {
            scene.cluster.install(&with_names("Widget", &["w"])?).await?;
        }
        manager.install_crd(with_names("Wheel", short)?, release)?;
        let running = run(&manager);
        let is_as_expected = || match manager.check_ready() {
            Ok(()) => {
                assert!(is_ready, "release {release} is ready");
                true
            }
            Err(why) => !is_ready && why.to_string().contains(r#""w" is already in use"#),
        };
        until("the verdict", is_as_expected).await?;
        running.stop().await?;
    }
    Ok(())
}
