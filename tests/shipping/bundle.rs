//! The OLM bundle. No OLM runs here, so a test does its part.

use kube::{
    Api,
    api::{ApiResource, GroupVersionKind, Patch, PatchParams},
};

use super::*;
use crate::webhooks::OutsideCa;

fn manifests(bundle: &Path) -> Result<Vec<Value>> {
    let files = std::fs::read_dir(bundle.join("manifests"))?;
    Ok(files.map(|entry| read_manifests(entry.unwrap().path())).collect::<Result<Vec<_>, _>>()?.concat())
}

fn service_version(bundle: &Path) -> Result<Value> {
    Ok(manifests(bundle)?.into_iter().find(|manifest| manifest["kind"] == "ClusterServiceVersion").unwrap())
}

#[tokio::test]
#[ignore = "needs the upstream CRDs in DYNWATCH_CRDS"]
async fn the_upstream_crds_accept_each_bundle_strictly() -> Result<()> {
    let scene = Scene::new().await?;
    if !takes_upstream_crds(scene.cluster).await? {
        return Ok(());
    }
    scene.cluster.install(&upstream_crd("olm-clusterserviceversion")).await?;
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(
        "operators.coreos.com",
        "v1alpha1",
        "ClusterServiceVersion",
    ));
    let api = Api::<DynamicObject>::namespaced_with(scene.cluster.client()?, &scene.ns, &resource);
    let apply = async |version: &Value| {
        let params = PatchParams::apply("test").validation_strict();
        api.patch(version["metadata"]["name"].as_str().unwrap(), &params, &Patch::Apply(version)).await
    };
    for (binary, flags) in EXAMPLES {
        let bundle = generate(binary, "bundle", flags).await?;
        let version = service_version(bundle.path())?;
        apply(&version).await?;
        assert!(apply(&merged(version, json!({"spec": {"unknown": 1}}))).await.is_err());
        for manifest in manifests(bundle.path())? {
            assert!(!manifest["metadata"]["namespace"].is_string());
            scene.cluster.dry_run(&manifest).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_bundle_has_the_standard_layout_and_requires_no_kind() -> Result<()> {
    let bundle =
        generate(DATABASE_OPERATOR, "bundle", &[EXAMPLES[1].1, &["--channel", " alpha"]].concat()).await?;
    let metadata: Value =
        serde_saphyr::from_str(&std::fs::read_to_string(bundle.path().join("metadata/annotations.yaml"))?)?;
    let dockerfile = std::fs::read_to_string(bundle.path().join("bundle.Dockerfile"))?;
    for (key, value) in [
        ("mediatype", "registry+v1"),
        ("manifests", "manifests/"),
        ("package", "database-operator"),
        ("channels", "alpha"),
    ] {
        let key = format!("operators.operatorframework.io.bundle.{key}.v1");
        assert!(
            metadata["annotations"][&key] == value
                && dockerfile.contains(&format!("LABEL {key}=\"{value}\"")),
            "{key}"
        );
    }
    let spec = service_version(bundle.path())?["spec"].take();
    let each = |list: &Value, field: &str| {
        json!(Vec::from_iter(list.as_array().unwrap().iter().map(|item| &item[field])))
    };
    assert_eq!(Vec::from_iter(spec["customresourcedefinitions"].as_object().unwrap().keys()), ["owned"]);
    assert_eq!(each(&spec["customresourcedefinitions"]["owned"], "version"), json!(["v1", "v1alpha1"]));
    assert_eq!(each(&spec["webhookdefinitions"], "conversionCRDs"), json!([["databases.demo.example.com"]]));
    assert_eq!(each(&spec["installModes"], "supported"), json!([false, false, false, true]));
    assert!(!json!(manifests(bundle.path())?).to_string().contains("dynwatch-watched"));
    assert!(!spec.to_string().contains("dynwatch-release"));
    Ok(())
}

/// For an OperatorGroup that names the namespace `shop`.
#[tokio::test(flavor = "multi_thread")]
async fn a_bundles_deployment_works_with_what_olm_would_give_it() -> Result<()> {
    let (cluster, bundle, certs) =
        (Cluster::start().await?, generate(OPERATOR, "bundle", &[]).await?, tempfile::tempdir()?);
    let spec = service_version(bundle.path())?["spec"].take();
    let (strategy, hook) = (&spec["install"]["spec"], &spec["webhookdefinitions"][0]);
    assert!(!strategy["clusterPermissions"].to_string().contains("deployments"));
    for namespace in ["ops", "shop"] {
        restricted_namespace(&cluster, namespace).await?;
    }
    cluster.install(&printed(&["crd"]).await?[0]).await?;
    cluster.apply(&child("v1", "ServiceAccount", "ops", NAME)).await?;
    for (kind, namespace, field) in [
        ("Role", "ops", "permissions"),
        ("Role", "shop", "permissions"),
        ("ClusterRole", "", "clusterPermissions"),
    ] {
        let (group, granted) = ("rbac.authorization.k8s.io", &strategy[field][0]);
        let object = |kind: &str| child(&format!("{group}/v1"), kind, namespace, "olm");
        let subject =
            json!({"kind": "ServiceAccount", "namespace": "ops", "name": granted["serviceAccountName"]});
        cluster.apply(&merged(object(kind), json!({"rules": granted["rules"]}))).await?;
        let binding =
            json!({"roleRef": {"apiGroup": group, "kind": kind, "name": "olm"}, "subjects": [subject]});
        cluster.apply(&merged(object(&format!("{kind}Binding")), binding)).await?;
    }

    OutsideCa::new()?.issue("webapp-operator-service.ops.svc", certs.path())?;
    let pem = |name| k8s_openapi::ByteString(std::fs::read(certs.path().join(name)).unwrap());
    let data = json!({"data": {"tls.crt": pem("tls.crt"), "tls.key": pem("tls.key")}});
    cluster.apply(&merged(child("v1", "Secret", "ops", "cert"), data)).await?;
    let mut workload = strategy["deployments"][0]["spec"].clone();
    workload["template"]["metadata"]["annotations"] = json!({"olm.targetNamespaces": "shop"});
    workload["template"]["spec"]["volumes"] = json!([{"name": "cert", "secret": {"secretName": "cert"}}]);
    workload["template"]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "cert", "mountPath": "/tmp/k8s-webhook-server/serving-certs"}]);
    // OLM's port is 443, which would take a privilege here.
    let routing = json!({"selector": workload["selector"]["matchLabels"], "ports": [{"port": 4443, "targetPort": hook["targetPort"]}]});
    cluster
        .apply(&merged(child("v1", "Service", "ops", "webapp-operator-service"), json!({"spec": routing})))
        .await?;
    cluster.apply(&merged(child("apps/v1", "Deployment", "ops", NAME), json!({"spec": workload}))).await?;
    let service = json!({"namespace": "ops", "name": "webapp-operator-service", "port": 4443, "path": hook["webhookPath"]});
    let mut entry = json!({"name": hook["generateName"], "clientConfig": {"service": service, "caBundle": pem("ca.crt")}});
    for field in ["rules", "sideEffects", "admissionReviewVersions", "failurePolicy", "objectSelector"] {
        entry[field] = hook[field].clone();
    }
    let configuration = child("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "", "olm");
    cluster.apply(&merged(configuration, json!({"webhooks": [entry]}))).await?;

    let operator = cluster.run_deployment("ops", NAME, [(IMAGE, Image::binary(OPERATOR))]);
    let replicas = operator.rolled_out().await?;
    until_validated(&cluster, "shop").await?;
    is_served(&cluster, "shop", "a").await?;
    assert!(replicas.iter().all(|replica| !replica.log().contains("orbidden")), "{}", replicas[0].log());
    Ok(())
}
