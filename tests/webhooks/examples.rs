//! The example operators' webhooks, under the roles that they print.

use super::{
    conversion::{database, new_spec, old_spec},
    *,
};
use crate::examples::webapp::{OPERATOR, app, printed};

const DATABASE_OPERATOR: &str = env!("CARGO_BIN_EXE_database-operator");

async fn start(
    binary: &str,
    kubeconfig: &std::path::Path,
    service: &WebhookService,
    args: &[&str],
) -> Result<Process> {
    let process =
        Process::start(binary, Some(kubeconfig), &[&["run", "--webhook", "127.0.0.1:0"], args].concat())?;
    service.route([process.address_after("webhooks answer on ").await?])?;
    Ok(process)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_examples_validate_and_convert_by_url_and_through_a_service() -> Result<()> {
    let (cluster, name) = (Cluster::start().await?, "webapp-operator");
    cluster.create_namespace(name).await?;
    for manifest in printed(&["rbac", "--operator-namespace", name, "--webhook-service", name]).await? {
        cluster.apply(&manifest).await?;
    }
    cluster.install(&printed(&["crd"]).await?[0]).await?;
    let service = cluster.webhook_service(name, name).await?;
    let kubeconfig = cluster.kubeconfig(&cluster.user(name, name).await?.config())?;
    let with_host = |host: &str| merged(app("default", "a"), json!({"spec": {"host": host}}));
    let older = cluster.apply(&merged(with_host("not_dns"), json!({"metadata": {"name": "older"}}))).await?;
    let warns = async |lines: &[&str]| {
        cluster.dry_run(&app("default", "a")).await.is_ok_and(|answer| answer.warnings() == lines)
    };

    let by_service = format!("{name}:{}", service.port());
    for address in [["--webhook-url", &service.url()], ["--webhook-service", &by_service]] {
        let mut operator =
            start(OPERATOR, &kubeconfig, &service, &[&["--leader-elect"], &address[..]].concat()).await?;
        eventually("the warning", || warns(&["cert-manager is not installed, so `tls` will wait"])).await?;
        for host in ["Shop.example.com", "shop..com", "-shop", "a b", "10.0.0.1", ""] {
            assert!(refusal(cluster.apply(&with_host(host)).await).contains("must be a DNS name"), "{host}");
        }
        cluster.patch(&older, json!({"spec": {"image": address[0]}})).await?;
        let certificates = crd("cert-manager.io", "Certificate");
        cluster.install(&certificates).await?;
        eventually("no warning", || warns(&[])).await?;
        operator.signal("TERM").await?;
        assert!(operator.exit().await?.success() && !operator.err().contains("is Forbidden"));
        cluster.uninstall(&certificates).await?;
    }

    let (service, name) = (cluster.webhook_service("default", "hooks").await?, "database-operator");
    let address = ["--webhook-service", &format!("hooks:{}", service.port())];
    for manifest in
        Process::yaml(DATABASE_OPERATOR, &[&["rbac", "--install-crd"], &address[..]].concat()).await?
    {
        cluster.apply(&manifest).await?;
    }
    let kubeconfig = cluster.kubeconfig(&cluster.user("default", name).await?.config())?;
    let args = [&["--install-crd", "--buckets", "http://127.0.0.1:0"], &address[..]].concat();
    let _operator = start(DATABASE_OPERATOR, &kubeconfig, &service, &args).await?;
    let old = database("v1alpha1", "shop", old_spec());
    eventually("the CRD", || async { cluster.apply(&old).await.is_ok() }).await?;
    let new =
        cluster.wait_for(&database("v1", "shop", json!({})), |now| exists(condition(now, "Ready"))).await?;
    assert_eq!(new["spec"], new_spec());
    let crd = Process::yaml(DATABASE_OPERATOR, &[&["crd"], &address[..]].concat()).await?.remove(0);
    let before = cluster.get(&crd).await?.unwrap();
    assert_eq!(cluster.apply(&crd).await?["spec"], before["spec"], "the printed CRD is the installed one");
    Ok(())
}

#[tokio::test]
async fn flags_that_cannot_work_are_refused() -> Result<()> {
    let scene = Scene::new().await?;
    let kubeconfig = scene.cluster.kubeconfig(&scene.user().await?.config())?;
    for (args, cause) in [
        ("--webhook 127.0.0.1:0", "--webhook-url"),
        ("--webhook-service hooks", "--webhook must say where"),
        ("--webhook 127.0.0.1:0 --webhook-url http://127.0.0.1:1", "https://HOST:PORT"),
        ("--webhook 127.0.0.1:0 --webhook-service hooks:https", "invalid port"),
    ] {
        let args = Vec::from_iter(["run"].into_iter().chain(args.split(' ')));
        let mut operator = Process::start(OPERATOR, Some(&kubeconfig), &args)?;
        assert!(!operator.exit().await?.success() && operator.err().contains(cause), "{}", operator.err());
    }
    Ok(())
}
