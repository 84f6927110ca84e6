//! `bundle-operator` as a process, with rights in one namespace.

use crate::{clusters, examples::webapp::child, support::*};

const OPERATOR: &str = env!("CARGO_BIN_EXE_bundle-operator");

struct Rig {
    scene: Scene,
    user: User,
    proxy: Proxy,
}

impl Rig {
    /// `resources` are those that it may apply.
    async fn new(resources: &[&str]) -> Result<Self> {
        let scene = Scene::new().await?;
        scene.cluster.install(&Process::yaml(OPERATOR, &["crd"]).await?[0]).await?;
        let (user, own) = (scene.user().await?, format!("*.{}", scene.group));
        for resource in ["*.demo.example.com", "configmaps", &own].iter().chain(resources) {
            user.grant(Some(&scene.ns), resource, OPERATE).await?;
        }
        Ok(Self { proxy: Proxy::start(user.config()).await?, scene, user })
    }

    fn start(&self) -> Result<Process> {
        self.start_with(&[])
    }

    fn start_with(&self, flags: &[&str]) -> Result<Process> {
        let kubeconfig = self.scene.cluster.kubeconfig(&self.proxy.config())?;
        Process::start(
            OPERATOR,
            Some(&kubeconfig),
            &[&["run", "--namespace", &self.scene.ns, "--listen", "127.0.0.1:0"], flags].concat(),
        )
    }

    async fn bundle(&self, resources: &[&Value]) -> Result<Value> {
        let bundle = child("demo.example.com/v1", "Bundle", &self.scene.ns, "b");
        Ok(self.scene.cluster.apply(&merged(bundle, json!({"spec": {"resources": resources}}))).await?)
    }

    /// Waits for a condition of this generation whose status, reason and message, in that order, hold `part`.
    async fn says(&self, bundle: &Value, type_: &str, part: &str) -> Result<()> {
        let says = |now: &Value| {
            let found = condition(now, type_);
            let text = ["status", "reason", "message"]
                .map(|field| found[field].as_str().unwrap_or_default())
                .join(" ");
            found["observedGeneration"] == bundle["metadata"]["generation"] && text.contains(part)
        };
        Ok(self.scene.cluster.wait_for(bundle, says).await.map(drop)?)
    }
}

fn map(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"a": "b"}})
}

#[tokio::test]
async fn absent_and_forbidden_kinds_wait_without_holding_up_the_rest() -> Result<()> {
    let rig = Rig::new(&[]).await?;
    let (scene, mut operator) = (&rig.scene, rig.start()?);
    let (part, secret) = (scene.object("Part", "p"), child("v1", "Secret", &scene.ns, "s"));
    let bundle = rig.bundle(&[&part, &secret, &map("m"), &map("dropped")]).await?;
    rig.says(&bundle, "DependenciesReady", &format!("False KindsMissing {}/v1/Part is Absent", scene.group))
        .await?;
    rig.says(&bundle, "DependenciesReady", "v1/Secret is Forbidden").await?;
    rig.says(&bundle, "Ready", "False Waiting resources[0]: its kind is not installed").await?;
    assert!(exists(&scene.get("ConfigMap", "dropped").await?));
    let bundle = rig.bundle(&[&part, &secret, &map("m")]).await?;
    scene.until("ConfigMap", "dropped", Value::is_null).await?;
    assert_eq!(operator.get("/readyz").await?.0, 200);
    rig.says(&bundle, "Ready", "False Waiting").await?;

    // A restart finds every kind anew, and must not say so.
    operator.signal("TERM").await?;
    operator.exit().await?;
    let (writes, mut operator) = (rig.proxy.count(Request::is_write), rig.start()?);
    operator.logs("Part is Absent").await?;
    polls(&rig.proxy, 1).await?;
    assert_eq!(rig.proxy.count(Request::is_write), writes);

    scene.install("Part").await?;
    rig.user.grant(Some(&scene.ns), "secrets", OPERATE).await?;
    rig.says(&bundle, "DependenciesReady", "True").await?;
    rig.says(&bundle, "Ready", "True").await?;
    operator.signal("TERM").await?;
    operator.exit().await?;
    rig.bundle(&[&map("m")]).await?;
    let _operator = rig.start()?;
    tokio::try_join!(
        scene.cluster.wait_for(&part, Value::is_null),
        scene.cluster.wait_for(&secret, Value::is_null)
    )?;
    assert!(exists(&scene.get("ConfigMap", "m").await?));
    Ok(())
}

#[tokio::test]
async fn a_manifest_that_cannot_be_applied_is_named_and_costs_no_object() -> Result<()> {
    let rig = Rig::new(&[]).await?;
    let (scene, global) = (&rig.scene, rig.scene.crd("Global").cluster_scoped());
    scene.cluster.install(&global).await?;
    rig.user.grant(None, &format!("globals.{}", scene.group), OPERATE).await?;
    scene.create("ConfigMap", "strangers").await?;
    let _operator = rig.start()?;
    rig.says(&rig.bundle(&[&map("m")]).await?, "Ready", "True").await?;
    for (broken, why) in [
        (
            merged(map("m"), json!({"metadata": {"namespace": "default"}})),
            "InvalidManifest resources[1]: invalid child \"v1/ConfigMap\": its namespace is another",
        ),
        (
            merged(map("m"), json!({"kind": ""})),
            "InvalidManifest resources[1]: invalid manifest \"m\": it has no kind",
        ),
        (merged(map("m"), json!({"metadata": "m"})), "InvalidManifest resources[1]: it has no metadata.name"),
        (merged(map("m"), json!({"apiVersion": "apps"})), "must name one version"),
        (merged(map("m"), json!({"metadata": {"labels": "a"}})), "metadata is malformed"),
        (merged(map("m"), json!({"kind": "ConfigMpa"})), "Waiting resources[1]: its kind is not installed"),
        (map("other"), "is in the Bundle twice"),
        (global.object("", "g"), "is cluster-scoped"),
        (map("strangers"), "ApplyFailed resources[1]"),
    ] {
        rig.says(&rig.bundle(&[&map("other"), &broken]).await?, "Ready", why).await?;
        assert!(
            exists(&scene.get("ConfigMap", "m").await?) && exists(&scene.get("ConfigMap", "other").await?),
            "{why}"
        );
    }
    assert_eq!(scene.cluster.get(&global.object("", "g")).await?, None);
    assert!(scene.get("ConfigMap", "strangers").await?["data"].is_null());
    Ok(())
}

#[tokio::test]
#[ignore = "needs the upstream CRDs"]
async fn a_bundle_follows_upstream_crds_as_they_come_and_go() -> Result<()> {
    let rig = Rig::new(&[
        "*.route.openshift.io",
        "*.cert-manager.io",
        "*.gateway.networking.k8s.io",
        "*.monitoring.coreos.com",
    ])
    .await?;
    if !takes_upstream_crds(rig.scene.cluster).await? {
        return Ok(());
    }
    rig.user.grant(None, CRDS, READ).await?;
    let (cluster, _operator) = (rig.scene.cluster, rig.start()?);
    let object = |api_version, kind, spec| {
        merged(child(api_version, kind, &rig.scene.ns, "shop"), json!({"spec": spec}))
    };
    let certificate =
        json!({"secretName": "shop", "dnsNames": ["shop.example.com"], "issuerRef": {"name": "acme"}});
    let all = [
        ("cert-manager-certificate", object("cert-manager.io/v1", "Certificate", certificate)),
        (
            "openshift-route",
            object("route.openshift.io/v1", "Route", json!({"to": {"kind": "Service", "name": "shop"}})),
        ),
        (
            "gateway-api-httproute",
            object("gateway.networking.k8s.io/v1", "HTTPRoute", json!({"hostnames": ["shop.example.com"]})),
        ),
        (
            "prometheus-servicemonitor",
            object(
                "monitoring.coreos.com/v1",
                "ServiceMonitor",
                json!({"selector": {"matchLabels": {"a": "b"}}, "endpoints": []}),
            ),
        ),
    ];
    let bundle = rig.bundle(&all.each_ref().map(|(_, manifest)| manifest)).await?;
    for (crd, manifest) in &all {
        rig.says(&bundle, "DependenciesReady", &format!("{} is Absent", manifest["kind"].as_str().unwrap()))
            .await?;
        cluster.install(&upstream_crd(crd)).await?;
        cluster.wait_for(manifest, exists).await?;
    }
    rig.says(&bundle, "DependenciesReady", "True").await?;
    rig.says(&bundle, "Ready", "False ChildrenNotReady Certificate shop").await?;

    cluster.uninstall(&upstream_crd(all[1].0)).await?;
    rig.says(&bundle, "DependenciesReady", "Route is Absent").await?;
    let bundle = rig.bundle(&[&all[0].1]).await?;
    cluster.patch_status(&all[0].1, json!({"conditions": [{"type": "Ready", "status": "True"}]})).await?;
    rig.says(&bundle, "Ready", "True").await?;
    cluster.wait_for(&all[2].1, Value::is_null).await?;
    let record = "kinds.bundle-operator.dynwatch/bundle";
    cluster
        .wait_for(&bundle, |now| now["metadata"]["annotations"][record] == "Certificate.cert-manager.io")
        .await?;
    Ok(())
}

#[tokio::test]
async fn a_bundle_moves_to_the_cluster_that_a_secret_leads_to() -> Result<()> {
    let rig = Rig::new(&["secrets"]).await?;
    rig.user.grant(None, "namespaces", &["get"]).await?;
    let (home, edge) = (&rig.scene, rig.scene.abroad().await?);
    let _operator = rig.start_with(&["--clusters"])?;
    let bundle = rig.bundle(&[&map("a")]).await?;
    rig.says(&bundle, "Ready", "True").await?;

    for (name, why) in [("no/name", "False InvalidCluster"), ("edge", "no Secret edge is labelled")] {
        let moved = home.cluster.patch(&bundle, json!({"spec": {"cluster": name}})).await?;
        rig.says(&moved, "Ready", why).await?;
        assert!(exists(&home.get("ConfigMap", "a").await?));
    }
    let proxy = Proxy::start_http2(clusters::tenant(&edge, "hub").await?.config()).await?;
    let kubeconfig = clusters::kubeconfig(&edge, &proxy.config())?;
    home.cluster.apply(&clusters::secret(&home.ns, "edge", "kubeconfig", &kubeconfig)).await?;
    edge.until("ConfigMap", "a", exists).await?;
    home.until("ConfigMap", "a", Value::is_null).await?;

    home.cluster.delete(&bundle).await?;
    home.cluster.wait_for(&bundle, Value::is_null).await?;
    assert_eq!(edge.get("ConfigMap", "a").await?, Value::Null);
    Ok(())
}
