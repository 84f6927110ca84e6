//! The chart, as Helm reads it.

use super::*;

async fn rendered(chart: &Path, flags: &str) -> Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(&helm(None, chart, &format!("template web CHART -n ops {flags}")).await?)?)
}

fn of_kind<'a>(manifests: &'a [Value], kind: &str) -> Vec<&'a Value> {
    manifests.iter().filter(|manifest| manifest["kind"] == kind).collect()
}

#[tokio::test]
#[ignore = "needs helm"]
async fn each_chart_passes_lint_and_by_default_holds_the_deployment_of_the_manifests() -> Result<()> {
    for (binary, flags) in EXAMPLES {
        let chart = generate(binary, "chart", flags).await?;
        helm(None, chart.path(), "lint --strict CHART").await?;
        let plain =
            [&["manifests", "--image", IMAGE, "--operator-namespace", "ops", "--no-install-crd"], flags]
                .concat();
        let plain = Process::yaml(binary, &plain).await?;
        let from_chart = rendered(chart.path(), "--set crds.enabled=false").await?;
        assert_eq!(from_chart.len(), plain.len());
        assert!(from_chart.iter().all(|manifest| plain.contains(manifest)), "{from_chart:#?}");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs helm"]
async fn a_server_that_is_too_old_for_the_chart_is_refused_by_its_version() -> Result<()> {
    let chart = generate(OPERATOR, "chart", &[]).await?;
    let too_old = rendered(chart.path(), "--kube-version v1.26.9").await;
    assert!(too_old.is_err_and(|why| why.to_string().contains("requires kubeVersion")));
    rendered(chart.path(), "--kube-version v1.27.0-eks-2d98532").await?;
    Ok(())
}

#[tokio::test]
#[ignore = "needs helm"]
async fn values_reach_the_pod_as_text_and_a_slip_in_them_is_refused() -> Result<()> {
    let (scene, chart) = (Scene::new().await?, generate(OPERATOR, "chart", &[]).await?);
    let text = "{{ fail 1 }} <no value>\n--- yes";
    let placement = json!({
        "imagePullSecrets": [{"name": "pull"}], "nodeSelector": {"a": "1"}, "tolerations": [{"operator": "Exists"}],
        "priorityClassName": "high", "affinity": {"nodeAffinity": {}},
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
    });
    let digest = format!("sha256:{}", "0".repeat(64));
    let values = json!({
        "image": {"repository": "other", "tag": "1.10", "digest": digest, "pullPolicy": "Always"}, "replicaCount": 3,
        "resources": {"limits": {"memory": "1Gi"}}, "watchNamespaces": ["a", "123", "a"],
        "podLabels": {"team": "true", "app.kubernetes.io/name": "other"}, "podAnnotations": {"note": text},
        "extraEnv": [{"name": "NOTE", "value": text}], "extraArgs": ["--log-format=json"], "metrics": {"certSecret": "tls"},
    });
    let file = chart.path().join("mine.json");
    std::fs::write(&file, merged(values, placement.clone()).to_string())?;
    let manifests = rendered(chart.path(), &format!("-f {}", file.display())).await?;
    let deployment =
        merged(of_kind(&manifests, "Deployment")[0].clone(), json!({"metadata": {"namespace": scene.ns}}));
    scene.cluster.dry_run(&deployment).await?;

    let (template, container) =
        (&deployment["spec"]["template"], &deployment["spec"]["template"]["spec"]["containers"][0]);
    assert!(
        placement.as_object().unwrap().iter().all(|(field, value)| template["spec"][field] == *value),
        "{template}"
    );
    assert_eq!(deployment["spec"]["replicas"], 3);
    assert_eq!(template["metadata"]["annotations"], json!({"note": text}));
    assert_eq!(
        [&template["metadata"]["labels"]["team"], &template["metadata"]["labels"]["app.kubernetes.io/name"]],
        ["true", NAME]
    );
    assert_eq!(
        [&container["image"], &container["imagePullPolicy"]],
        [&format!("other:1.10@{digest}"), "Always"]
    );
    assert_eq!(
        container["resources"],
        json!({"limits": {"memory": "1Gi"}, "requests": {"cpu": "10m", "memory": "64Mi"}})
    );
    assert_eq!(
        container["env"],
        json!([{"name": "WATCH_NAMESPACE", "value": "a,123,a"}, {"name": "NOTE", "value": text}])
    );
    assert!(
        container["args"].to_string().ends_with(
            r#""--install-crd","--metrics-cert-dir=/var/run/secrets/metrics","--log-format=json"]"#
        )
    );
    assert_eq!(template["spec"]["volumes"][0]["secret"]["secretName"], "tls");
    let homes = of_kind(&manifests, "Role").into_iter().map(|role| role["metadata"]["namespace"].clone());
    assert_eq!(json!(Vec::from_iter(homes)), json!(["ops", "a", "123"]));
    assert!(!json!(of_kind(&manifests, "ClusterRole")).to_string().contains("secrets"));

    for (slip, cause) in [
        ("replicas=1", "replicas"),
        ("watchNamespaces=a", "watchNamespaces"),
        ("watchNamespaces={A}", "watchNamespaces"),
        ("extraEnv[0].name=WATCH_NAMESPACE", "extraEnv"),
    ] {
        let refusal = rendered(chart.path(), &format!("--set {slip}")).await.unwrap_err().to_string();
        assert!(refusal.contains("schema") && refusal.contains(cause), "{refusal}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm"]
async fn two_installs_share_the_crd_and_each_outlasts_the_other() -> Result<()> {
    let (cluster, chart) = (Cluster::start().await?, generate(OPERATOR, "chart", &[]).await?);
    if !takes_installs(&cluster).await? {
        return Ok(());
    }
    for name in ["one", "two", "a", "b"] {
        restricted_namespace(&cluster, name).await?;
    }

    let (one, two) = (
        "-n one --set watchNamespaces={a},replicaCount=1",
        "-n two --set watchNamespaces={b,two},replicaCount=1",
    );
    for release in [one, two] {
        helm(Some(&cluster), chart.path(), &format!("install web CHART {release}")).await?;
    }

    let [first, second] =
        ["one", "two"].map(|home| cluster.run_deployment(home, NAME, [(IMAGE, Image::binary(OPERATOR))]));
    tokio::try_join!(first.rolled_out(), second.rolled_out())?;
    for namespace in ["a", "b"] {
        until_validated(&cluster, namespace).await?;
        is_served(&cluster, namespace, "before").await?;
    }
    // Neither judges what it does not watch.
    cluster.dry_run(&merged(app("default", "a"), json!({"spec": {"host": "a b"}}))).await?;
    helm(Some(&cluster), chart.path(), "uninstall web -n one").await?;
    first.stopped().await?;
    for namespace in ["b", "two"] {
        until_validated(&cluster, namespace).await?;
        is_served(&cluster, namespace, "after").await?;
    }
    assert!(cluster.get(&app("a", "before")).await?.is_some());
    let log = second.replicas()[0].log();
    assert!(!log.contains("orbidden") && !log.contains("a/before"), "{log}");

    // As a chart that was written by hand leaves it.
    let annotate = |annotations| json!({"metadata": {"annotations": annotations}});
    let release = json!({"meta.helm.sh/release-name": "web", "meta.helm.sh/release-namespace": "two", "helm.sh/resource-policy": null});
    drop(second);
    cluster.patch(&webapp_crd(), annotate(release)).await?;
    let refusal =
        helm(Some(&cluster), chart.path(), &format!("upgrade web CHART {two},crds.enabled=false")).await;
    assert!(refusal.unwrap_err().to_string().contains("would delete a CRD"));
    cluster.patch(&webapp_crd(), annotate(json!({"helm.sh/resource-policy": "keep"}))).await?;

    let data_file = chart.path().join("operator.json");
    let mut data: Value = serde_json::from_slice(&std::fs::read(&data_file)?)?;
    data["crds"][0]["versions"][0] = "v2".into();
    std::fs::write(data_file, data.to_string())?;
    let refusal = helm(Some(&cluster), chart.path(), &format!("upgrade web CHART {two}")).await.unwrap_err();
    assert!(refusal.to_string().contains("may still be stored as v1"), "{refusal}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm"]
async fn a_rollback_keeps_the_newer_crd_and_its_fields() -> Result<()> {
    let (cluster, chart) = (Cluster::start().await?, generate(OPERATOR, "chart", &[]).await?);
    if !takes_installs(&cluster).await? {
        return Ok(());
    }
    let helm = |line| helm(Some(&cluster), chart.path(), line);
    restricted_namespace(&cluster, "ops").await?;
    let operator = cluster.run_deployment("ops", NAME, [(IMAGE, Image::binary(OPERATOR))]);
    helm("install web CHART -n ops --set replicaCount=1 --wait --timeout 3m").await?;

    // As the operator of a later release would.
    let mut newer = cluster.get(&webapp_crd()).await?.unwrap();
    let schema = &mut newer["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    schema["properties"]["spec"]["properties"]["tier"] = json!({"type": "string"});
    let metadata = json!({"annotations": {"dynwatch/release": "99.0.0"}});
    cluster.patch(&newer, json!({"metadata": metadata, "spec": newer["spec"]})).await?;
    helm("upgrade web CHART -n ops --set replicaCount=1,podLabels.release=next").await?;
    operator.rolled_out().await?;
    let app = merged(app("default", "a"), json!({"spec": {"tier": "gold"}}));
    eventually("the new field", || async { cluster.apply(&app).await.is_ok() }).await?;

    helm("rollback web 1 -n ops").await?;
    operator.rolled_out().await?;
    assert_eq!(cluster.get(&webapp_crd()).await?.unwrap()["spec"], newer["spec"]);
    assert_eq!(cluster.get(&app).await?.unwrap()["spec"]["tier"], "gold");
    until_validated(&cluster, "default").await?;
    is_served(&cluster, "default", "b").await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm, kube-controller-manager, and the upstream CRDs in DYNWATCH_CRDS"]
async fn a_monitor_for_the_upstream_crds_can_scrape_and_one_install_converts() -> Result<()> {
    let (cluster, name) = (Cluster::start().await?, "database-operator");
    if !takes_installs(&cluster).await? {
        return Ok(());
    }
    cluster.start_controller_manager(&["--controllers=serviceaccount-token"])?;
    let chart = generate(DATABASE_OPERATOR, "chart", EXAMPLES[1].1).await?;
    let helm = |line| helm(Some(&cluster), chart.path(), line);
    restricted_namespace(&cluster, "ops").await?;
    helm("install db CHART -n ops --set replicaCount=1").await?;
    let secret = child("v1", "Secret", "ops", "database-operator-metrics");
    assert_eq!(cluster.get(&secret).await?, None, "no token is made where nothing can use it");
    let operator = cluster.run_deployment("ops", name, [(IMAGE, Image::binary(DATABASE_OPERATOR))]);
    operator.rolled_out().await?;
    let spec = json!({"image": "db:1", "replicas": 1, "storageGiB": 1});
    let database = merged(child("demo.example.com/v1", "Database", "default", "shop"), json!({"spec": spec}));
    eventually("a Database", || async { cluster.apply(&database).await.is_ok() }).await?;
    cluster.wait_for(&child("demo.example.com/v1alpha1", "Database", "default", "shop"), exists).await?;
    let second = helm("install db CHART -n default").await.unwrap_err().to_string();
    assert!(second.contains("the install in the namespace ops converts"), "{second}");

    cluster.install(&upstream_crd("prometheus-servicemonitor")).await?;
    helm("upgrade db CHART -n ops --set replicaCount=1,serviceMonitor.interval=15s").await?;
    let monitor =
        cluster.get(&child("monitoring.coreos.com/v1", "ServiceMonitor", "ops", name)).await?.unwrap();
    let (service, endpoint) =
        (cluster.get(&child("v1", "Service", "ops", name)).await?.unwrap(), &monitor["spec"]["endpoints"][0]);
    assert_eq!(
        monitor["spec"]["selector"]["matchLabels"]["app.kubernetes.io/name"],
        service["metadata"]["labels"]["app.kubernetes.io/name"]
    );
    assert_eq!(
        endpoint["authorization"]["credentials"],
        json!({"name": secret["metadata"]["name"], "key": "token"})
    );
    let port = service["spec"]["ports"]
        .as_array()
        .unwrap()
        .iter()
        .find(|port| port["name"] == endpoint["port"])
        .unwrap();
    let address = format!("{}:{}", service["spec"]["clusterIP"].as_str().unwrap(), port["port"]).parse()?;
    let token = cluster.wait_for(&secret, |secret| exists(&secret["data"]["token"])).await?;
    let mut scraper = cluster.config();
    scraper.auth_info.token = Some(base64_decoded(&token["data"]["token"]).into());

    // The token is shown only to a certificate that has been checked.
    let tls = &endpoint["tlsConfig"];
    assert_eq!(tls["insecureSkipVerify"], Value::Null);
    let [holder, key] = ["name", "key"].map(|field| tls["ca"]["secret"][field].as_str().unwrap());
    let certificate = cluster.get(&child("v1", "Secret", "ops", holder)).await?.unwrap();
    let ca = tempfile::NamedTempFile::new()?;
    std::fs::write(&ca, base64_decoded(&certificate["data"][key]))?;
    scraper.tls_server_name = Some(tls["serverName"].as_str().unwrap().into());
    operator.rolled_out().await?;
    let get = |path| get_securely(address, Some(ca.path()), &scraper, path);
    eventually("a scrape", || async { get("/metrics").await.is_ok_and(|(code, _)| code == 200) }).await?;
    assert_eq!(get("/debug/watches").await?.0, 403);

    helm("upgrade db CHART -n ops --set replicaCount=1").await?;
    let is_kept = cluster.get(&certificate).await?.unwrap()["data"] == certificate["data"];
    assert!(is_kept, "an upgrade has replaced the certificate");
    Ok(())
}

#[tokio::test]
#[ignore = "needs helm"]
async fn a_certificate_is_made_only_for_a_monitor_that_is_given_none() -> Result<()> {
    let chart = generate(OPERATOR, "chart", &[]).await?;
    for (values, mounted, is_made) in [
        ("", Some("webapp-operator-metrics-tls"), true),
        ("--set-string metrics.certSecret=123", Some("123"), false),
        ("--set serviceMonitor.enabled=false", None, false),
    ] {
        let flags = format!("--api-versions monitoring.coreos.com/v1/ServiceMonitor {values}");
        let manifests = rendered(chart.path(), &flags).await?;
        let pod = &of_kind(&manifests, "Deployment")[0]["spec"]["template"]["spec"];
        assert_eq!(pod["volumes"][0]["secret"]["secretName"], json!(mounted), "{values}");
        let trusted =
            &json!(of_kind(&manifests, "ServiceMonitor"))[0]["spec"]["endpoints"][0]["tlsConfig"]["ca"];
        assert_eq!(trusted["secret"]["name"], json!(mounted), "{values}");
        let has_key = of_kind(&manifests, "Secret").iter().any(|secret| exists(&secret["data"]["tls.key"]));
        assert_eq!(has_key, is_made, "{values}");
    }
    Ok(())
}
