//! The examples' `plan`, under their generated roles.

use dynwatch_examples::webapp::{NAME, WebApp, WebApps};

use super::{Stored, assert_only_dry_runs, outline};
use crate::{
    examples::webapp::{OPERATOR, app, child, printed},
    support::*,
};

const DATABASE_OPERATOR: &str = env!("CARGO_BIN_EXE_database-operator");

fn in_default(collections: &[(&str, &str)]) -> Vec<String> {
    collections.iter().map(|(api, plural)| format!("/{api}/namespaces/default/{plural}")).collect()
}

/// The exit status, and what was printed.
async fn plan_with(binary: &str, cluster: &Cluster, config: &Config, args: &[&str]) -> Result<(i32, String)> {
    let proxy = Proxy::start(config.clone()).await?;
    let mut process =
        Process::start(binary, Some(&cluster.kubeconfig(&proxy.config())?), &[&["plan"], args].concat())?;
    let code = process.exit().await?.code().unwrap();
    assert_only_dry_runs(&proxy);
    Ok((code, process.out().join("\n")))
}

fn outline_of(plan: &Value) -> String {
    let describe = |change: &Value| format!("{} {}", change["effect"], change["kind"]).replace('"', "");
    Vec::from_iter(plan["changes"].as_array().unwrap().iter().map(describe)).join(", ")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_run_of_the_webapp_operator_does_exactly_what_was_planned() -> Result<()> {
    let admission = ["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"];
    let cluster = Cluster::builder().api_server_args(&admission).start().await?;
    for manifest in printed(&["rbac"]).await? {
        cluster.apply(&manifest).await?;
    }
    // Once that plugin has looked up one owner's kind, it learns of new kinds only every 30 s.
    cluster.install(&Process::yaml(DATABASE_OPERATOR, &["crd"]).await?[0]).await?;
    cluster.install(&printed(&["crd"]).await?[0]).await?;
    let (config, app) = (cluster.user("default", NAME).await?.config(), app("default", "a"));
    let collections = in_default(&[
        ("apis/demo.example.com/v1", "webapps"),
        ("apis/apps/v1", "deployments"),
        ("api/v1", "services"),
        ("apis/networking.k8s.io/v1", "ingresses"),
        ("apis/route.openshift.io/v1", "routes"),
        ("apis/cert-manager.io/v1", "certificates"),
    ]);
    cluster.wait_for(&child("v1", "Service", "default", "kubernetes"), exists).await?;
    let plan_and_run = async |expected: &str| {
        let before = Stored::read(&cluster, &collections).await?;
        let (code, printed) = plan_with(OPERATOR, &cluster, &config, &["--json"]).await?;
        let plan: Value = serde_json::from_str(&printed)?;
        assert_eq!((code, &*outline_of(&plan)), (3, expected));
        assert_eq!(Stored::read(&cluster, &collections).await?, before);

        let mut operator =
            Process::start(OPERATOR, Some(&cluster.kubeconfig(&config)?), &["run", "--leader-elect"])?;
        before.comes_to(&cluster, &plan).await?;
        let beside = plan_with(OPERATOR, &cluster, &config, &[]).await?;
        assert_eq!(beside, (0, "Reconciled: 1. Failures: 0. Changes: none.".into()));
        operator.signal("TERM").await?;
        operator.exit().await?;
        before.comes_to(&cluster, &plan).await
    };

    cluster.apply(&app).await?;
    plan_and_run("create Deployment, create Ingress, create Service, status WebApp").await?;
    cluster.patch(&app, json!({"spec": {"image": "shop:2", "replicas": 3}})).await?;
    plan_and_run("update Deployment, status WebApp").await?;
    cluster.install(&crd("route.openshift.io", "Route")).await?;
    cluster.install(&crd("cert-manager.io", "Certificate")).await?;
    plan_and_run("create Certificate, prune Ingress, create Route, status WebApp").await?;
    cluster.patch(&app, json!({"spec": {"tls": false}})).await?;
    plan_and_run("prune Certificate, update Route, status WebApp").await?;

    let next_version = |builder: ManagerBuilder| {
        let manager = builder.build()?;
        let (operator, controller) = WebApps::describe(&manager, None)?;
        manager.add_fn(controller, operator, |app, cx, operator| async move {
            let mut app = WebApp::clone(&app);
            (app.spec.image, app.spec.host) = (format!("mirror.example.com/{}", app.spec.image), None);
            operator.reconcile(app.into(), cx).await
        })?;
        anyhow::Ok(manager)
    };
    let (proxy, before) = (Proxy::start(config.clone()).await?, Stored::read(&cluster, &collections).await?);
    let plan = next_version(Manager::builder(proxy.config(), NAME).planning())?.plan().await?;
    assert_only_dry_runs(&proxy);
    assert_eq!(Stored::read(&cluster, &collections).await?, before);
    assert_eq!(outline(&plan), ["update Deployment a", "update Route a"]);
    assert!(
        plan.to_string().contains("update Route default/a\n  - spec.host: \"shop.example.com\"\n"),
        "{plan}"
    );
    let running = run(&next_version(Manager::builder(config.clone(), NAME))?);
    before.comes_to(&cluster, &json!(plan)).await?;
    running.stop().await?;
    before.comes_to(&cluster, &json!(plan)).await?;

    let without_rights = cluster.user("default", "nobody").await?.config();
    let (code, printed) = plan_with(OPERATOR, &cluster, &without_rights, &[]).await?;
    assert!(code == 1 && printed.contains("WebApp is Forbidden"), "{code} {printed}");

    for manifest in Process::yaml(DATABASE_OPERATOR, &["rbac"]).await? {
        cluster.apply(&manifest).await?;
    }
    let spec = json!({"spec": {"image": "db:1", "replicas": 1, "storageGiB": 1}});
    cluster.apply(&merged(child("demo.example.com/v1", "Database", "default", "shop"), spec)).await?;
    let config = cluster.user("default", "database-operator").await?.config();
    let (code, printed) = plan_with(DATABASE_OPERATOR, &cluster, &config, &[]).await?;
    assert_eq!(code, 3);
    for part in [
        "+ data.password: \"(hidden)\"",
        "+ status.bucketId: \"(a new bucket)\"",
        "+ status.bucketTag",
        "create StatefulSet",
    ] {
        assert!(printed.contains(part), "{part}");
    }
    Ok(())
}
