//! The pages behind reviews of tokens and access.

use super::*;
use crate::webhooks::OutsideCa;

#[tokio::test(flavor = "multi_thread")]
async fn pages_go_only_to_callers_whom_rbac_allows_and_the_answers_are_cached() -> Result<()> {
    let (scene, certs) = (Scene::new().await?, tempfile::tempdir()?);
    let (cluster, ns) = (scene.cluster, scene.ns.as_str());
    let (reader, stranger) =
        (cluster.user(ns, "reader").await?.config(), cluster.user(ns, "stranger").await?.config());
    let object = |kind| child("rbac.authorization.k8s.io/v1", kind, "", ns);
    let rules = json!({"rules": [{"nonResourceURLs": ["/metrics", "/debug/history"], "verbs": ["get"]}]});
    // By its group, which the review of access must be told.
    let subject = json!({"kind": "Group", "name": format!("system:serviceaccounts:{}", scene.other_namespace("x").await?)});
    let subjects = json!([subject, {"kind": "ServiceAccount", "namespace": ns, "name": "reader"}]);
    cluster.apply(&merged(object("ClusterRole"), rules)).await?;
    cluster
        .apply(&merged(
            object("ClusterRoleBinding"),
            json!({"roleRef": {"kind": "ClusterRole", "name": ns}, "subjects": subjects}),
        ))
        .await?;
    let member = cluster.user(&format!("{ns}-x"), "member").await?.config();
    for manifest in printed(&["rbac", "--namespace", ns, "--secure-metrics"]).await? {
        cluster.apply(&manifest).await?;
    }
    let account = cluster.user(ns, NAME).await?;
    // Roles take effect in order, so this harmless one shows when the others have.
    account.grant(None, &format!("nothings.{}", scene.group), &["get"]).await?;
    // Someone else leads, since a standby must answer too.
    let held = json!({"spec": {"holderIdentity": "other", "leaseDurationSeconds": 3600}});
    cluster.apply(&merged(child("coordination.k8s.io/v1", "Lease", ns, NAME), held)).await?;

    OutsideCa::new()?.issue("127.0.0.1", certs.path())?;
    let proxy = Proxy::start(account.config()).await?;
    let line = format!(
        "run --leader-elect --namespace {ns} --history --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 --metrics-cert-dir"
    );
    let mut command = Process::command(
        OPERATOR,
        Some(&cluster.kubeconfig(&proxy.config())?),
        &Vec::from_iter(line.split(' ')),
    );
    let operator = Process::spawn(command.arg(certs.path()))?;
    let (address, ca) = (operator.address_after("over TLS on ").await?, certs.path().join("ca.crt"));
    let get = async |caller: &Config, path| get_securely(address, Some(&ca), caller, path).await.unwrap();
    let with_token = |token: Option<&str>| {
        let mut config = reader.clone();
        config.auth_info.token = token.map(Into::into);
        config
    };

    let outage = proxy.inject(Fault::status(500, "broken"), about("tokenreviews"));
    assert_eq!(get(&reader, "/metrics").await.0, 503);
    drop(outage);
    for (caller, path, expected) in [
        (&reader, "/metrics", 200),
        (&reader, "/debug/history?format=json", 200),
        (&member, "/metrics", 200),
        (&reader, "/debug/watches", 403),
        (&stranger, "/metrics", 403),
        (&with_token(None), "/metrics", 401),
        (&with_token(Some("made-up")), "/metrics", 401),
        (&reader, "/metrics/../debug/watches", 404),
    ] {
        assert_eq!(get(caller, path).await.0, expected, "{path}");
    }
    for (path, expected) in
        [("/healthz", 200), ("/metrics", 404), ("/debug/watches", 404), ("/debug/history", 404)]
    {
        assert_eq!(operator.get(path).await?.0, expected, "{path}");
    }

    OutsideCa::new()?.issue("127.0.0.1", certs.path())?;
    let reviews = || proxy.count(|request| request.path().ends_with("reviews"));
    let before = reviews();
    let metrics = get(&reader, "/metrics").await.1;
    assert_eq!(reviews(), before);
    assert!(metric(&metrics, "dynwatch_skipped_total", &["what=\"connection\""]) >= Some(5.0));
    operator.logs("stranger may not get /metrics").await?;
    assert!(!operator.err().contains("made-up") && !operator.err().contains("eyJ"));
    Ok(())
}
