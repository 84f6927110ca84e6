//! `webapp-operator` as a process.

use crate::support::*;

pub const OPERATOR: &str = env!("CARGO_BIN_EXE_webapp-operator");

pub fn app(namespace: &str, name: &str) -> Value {
    let spec = json!({"image": "shop:1", "host": "shop.example.com", "tls": true});
    json!({"apiVersion": "demo.example.com/v1", "kind": "WebApp", "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

pub fn routes() -> Crd {
    crd("route.openshift.io", "Route")
}

pub fn certificates() -> Crd {
    crd("cert-manager.io", "Certificate")
}

pub fn child(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}})
}

pub async fn printed(args: &[&str]) -> Result<Vec<Value>> {
    Process::yaml(OPERATOR, args).await
}

/// Routes are an aggregated API here, as on OpenShift.
#[tokio::test(flavor = "multi_thread")]
async fn the_whole_story_runs_under_only_the_generated_role_and_then_writes_nothing() -> Result<()> {
    let cluster = Cluster::builder()
        .api_server_args(&["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"])
        .start()
        .await?;
    cluster.create_namespace("shop").await?;
    for manifest in printed(&["rbac", "--namespace", "shop", "--no-crds"]).await? {
        assert_eq!(manifest["metadata"]["namespace"], "shop");
        cluster.apply(&manifest).await?;
    }
    let proxy = Proxy::start_http2(cluster.user("shop", "webapp-operator").await?.config()).await?;
    let args =
        ["run", "--leader-elect", "--namespace", "shop", "--listen", "127.0.0.1:0", "--verdict-delay", "2"];
    let mut operator = Process::start(OPERATOR, Some(&cluster.kubeconfig(&proxy.config())?), &args)?;
    eventually("readiness with nothing installed", || async {
        operator.get("/readyz").await.unwrap().0 == 200
    })
    .await?;

    cluster.install(&printed(&["crd"]).await?[0]).await?;
    let app = cluster.apply(&app("shop", "a")).await?;
    let (ingress, route) = (
        child("networking.k8s.io/v1", "Ingress", "shop", "a"),
        child("route.openshift.io/v1", "Route", "shop", "a"),
    );
    let has = |type_: &'static str, status: &'static str| {
        cluster.wait_for(&app, move |app| condition(app, type_)["status"] == status)
    };
    cluster.wait_for(&ingress, exists).await?;
    assert!(
        condition(&has("DependenciesReady", "False").await?, "DependenciesReady")["message"]
            .to_string()
            .contains("cert-manager.io")
    );
    assert!(
        condition(&has("Ready", "False").await?, "Ready")["message"].to_string().contains("Deployment a")
    );
    let table = http::Request::get("/apis/demo.example.com/v1/webapps")
        .header("accept", "application/json;as=Table;v=v1;g=meta.k8s.io");
    let table: Value = cluster.client()?.request(table.body(vec![])?).await?;
    assert_eq!(table["rows"][0]["cells"].as_array().unwrap()[..3], ["a", "False", "False"]);

    let (routes, certificates) = (
        cluster.aggregate(&crd("route.openshift.io", "Route")).await?,
        crd("cert-manager.io", "Certificate"),
    );
    cluster.install(&certificates).await?;
    tokio::try_join!(
        cluster.wait_for(&route, exists),
        cluster.wait_for(&ingress, Value::is_null),
        has("DependenciesReady", "True")
    )?;
    cluster.delete(&routes.api_service()).await?;
    cluster.uninstall(&certificates).await?;
    tokio::try_join!(cluster.wait_for(&ingress, exists), has("DependenciesReady", "False"))?;
    cluster.patch(&app, json!({"spec": {"tls": false}})).await?;
    has("DependenciesReady", "True").await?;

    let passes = async || {
        metric(
            &operator.get("/metrics").await.unwrap().1,
            "controller_runtime_reconcile_time_seconds_count",
            &[],
        )
        .unwrap()
    };
    polls(&proxy, 1).await?;
    let writes = || proxy.count(|request| request.is_write() && !about("leases")(request));
    let (settled, passes_before) = (writes(), passes().await);
    cluster.patch(&app, json!({"metadata": {"labels": {"poke": "1"}}})).await?;
    eventually("a pass", || async { passes().await > passes_before }).await?;
    polls(&proxy, 1).await?;
    assert_eq!(writes(), settled);
    assert!(
        !operator.err().contains("is Forbidden") && !operator.err().contains("Lease:"),
        "{}",
        operator.err()
    );

    let watches: Value = serde_json::from_str(&operator.get("/debug/watches").await?.1)?;
    let apps = watches
        .as_array()
        .unwrap()
        .iter()
        .find(|watch| watch["watch"].to_string().contains("WebApp"))
        .unwrap();
    assert_eq!(
        (&apps["state"], &apps["objects"], &apps["users"]),
        (&json!("Ready"), &json!(1), &json!(["webapp"]))
    );
    assert!(!watches.to_string().contains("shop:1"));
    assert_eq!((operator.get("/healthz").await?.0, operator.get("/other").await?.0), (200, 404));
    operator.signal("TERM").await?;
    assert!(operator.exit().await?.success());
    Ok(())
}

#[tokio::test]
async fn a_change_of_the_env_secret_rolls_the_deployment_and_no_other_secret_is_held() -> Result<()> {
    let (cluster, name) = (Cluster::start().await?, "webapp-operator");
    cluster.install(&printed(&["crd"]).await?[0]).await?;
    for manifest in printed(&["rbac", "--namespace", "default"]).await? {
        cluster.apply(&manifest).await?;
    }
    let secret = |name, password| {
        merged(child("v1", "Secret", "default", name), json!({"stringData": {"PASSWORD": password}}))
    };
    cluster.apply(&secret("other", "0")).await?;
    let app = cluster
        .apply(&merged(app("default", "a"), json!({"spec": {"tls": false, "envSecret": " Env "}})))
        .await?;
    let kubeconfig = cluster.kubeconfig(&cluster.user("default", name).await?.config())?;
    let operator = Process::start(
        OPERATOR,
        Some(&kubeconfig),
        &["run", "--namespace", "default", "--listen", "127.0.0.1:0"],
    )?;
    let says =
        |reason: &'static str| cluster.wait_for(&app, move |app| condition(app, "Ready")["reason"] == reason);
    let deployment = child("apps/v1", "Deployment", "default", "a");
    let at_generation =
        |number: u64| cluster.wait_for(&deployment, move |now| now["metadata"]["generation"] == number);

    says("SecretMissing").await?;
    let container = at_generation(1).await?["spec"]["template"]["spec"]["containers"][0].take();
    assert_eq!(container["envFrom"], json!([{"secretRef": {"name": "env"}}]));
    cluster.apply(&secret("env", "hunter2")).await?;
    let first = at_generation(2).await?;
    cluster.patch(&secret("env", ""), json!({"metadata": {"labels": {"only": "metadata"}}})).await?;
    cluster.apply(&secret("env", "hunter3")).await?;
    let second = at_generation(3).await?;
    assert_ne!(first["spec"]["template"]["metadata"], second["spec"]["template"]["metadata"]);

    let watches: Vec<Value> = serde_json::from_str(&operator.get("/debug/watches").await?.1)?;
    let of_secrets =
        Vec::from_iter(watches.iter().filter(|watch| watch["watch"].to_string().contains("Secret")));
    assert_eq!(json!(Vec::from_iter(of_secrets.iter().map(|watch| &watch["objects"]))), json!([1]));
    cluster.delete(&secret("env", "")).await?;
    says("SecretMissing").await?;
    assert_eq!(cluster.get(&deployment).await?.unwrap()["spec"], second["spec"]);
    assert!(!operator.err().contains("hunter") && !second.to_string().contains("hunter"));
    Ok(())
}

#[tokio::test]
async fn readiness_says_what_to_grant() -> Result<()> {
    let scene = Scene::new().await?;
    let kubeconfig = scene.cluster.kubeconfig(&scene.user().await?.config())?;
    let operator = Process::start(OPERATOR, Some(&kubeconfig), &["run", "--listen", "127.0.0.1:0"])?;
    let says_so = |(code, body): (u16, String)| {
        code == 503 && body.contains("grant the verb list on deployments.apps in all namespaces")
    };
    eventually("the reason", || async { says_so(operator.get("/readyz").await.unwrap()) }).await?;
    assert_eq!(operator.get("/healthz").await?.0, 200);
    Ok(())
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn prometheus_accepts_the_metrics() -> Result<()> {
    let scene = Scene::new().await?;
    let kubeconfig = scene.cluster.kubeconfig(&scene.config())?;
    let operator = Process::start(
        OPERATOR,
        Some(&kubeconfig),
        &["run", "--leader-elect", "--namespace", &scene.ns, "--listen", "127.0.0.1:0"],
    )?;
    operator.logs("leading").await?;
    let (text, file) = (operator.get("/metrics").await?.1, tempfile::NamedTempFile::new()?);
    assert_eq!(metric(&text, "leader_election_master_status", &["name=\"webapp-operator\""]), Some(1.0));
    assert_eq!(
        metric(&text, "workqueue_depth", &["controller=\"webapp\"", "name=\"webapp\"", "priority=\"-100\""]),
        Some(0.0)
    );
    for (text, is_valid) in [(text.clone(), true), (text.replace("\"}", "}"), false)] {
        std::fs::write(&file, text)?;
        let checked = tokio::process::Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(file.reopen()?)
            .status()
            .await?;
        assert_eq!(checked.success(), is_valid);
    }
    Ok(())
}
