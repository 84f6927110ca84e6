//! A replica writes only while it holds the Lease, and keeps its credentials fresh.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::{api::authorization::v1::SelfSubjectAccessReview, jiff::Timestamp};
use kube::{Api, Client};

use super::*;

async fn create_map(client: &Client, namespace: &str, name: &str) -> Result<ConfigMap> {
    let map = serde_json::from_value(config_map(namespace, name))?;
    Ok(Api::namespaced(client.clone(), namespace).create(&Default::default(), &map).await?)
}

#[tokio::test]
async fn no_client_writes_once_the_lease_is_lost() -> Result<()> {
    let rig = Rig::new().await?;
    let (scene, namespace) = (&rig.scene, &rig.scene.ns);
    let [lease, renew, retry] = [4000, 3000, 200].map(Duration::from_millis);
    let election = LeaderElection::new().namespace(namespace).timing(lease, renew, retry);
    let manager = builder(rig.proxy.config()).leader_election(election).build()?;
    create_map(&manager.client(), namespace, "before-the-start").await?;
    let (apps, clients) = (scene.watch(&manager, "App"), Arc::new(Mutex::new(vec![manager.client()])));
    let (of_a_pass, of_a_world) = (clients.clone(), clients.clone());
    add(&manager, Controller::new("apps", &apps), move |_, cx| {
        of_a_pass.lock().push(cx.client());
        async { Ok(Action::done()) }
    });
    manager.add_world(WorldController::new("world").watches(&apps), move |world: World| {
        of_a_world.lock().push(world.client());
        async { Ok(()) }
    })?;
    let _running = run(&manager);
    until("both passes", || clients.lock().len() == 3).await?;
    let clients = clients.lock().clone();
    create_map(&clients[1], namespace, "while-leading").await?;

    // One write is held up on its way until the Lease has run out.
    let held = rig.proxy.inject(Fault::stall(), |request| request.is_write());
    let late =
        tokio::time::timeout(Duration::from_secs(30), create_map(&clients[1], namespace, "late")).await?;
    assert!(late.is_err() && !manager.is_leader());
    let cut_off = rig.proxy.inject(Fault::status(503, "down"), about("leases"));
    drop(held);
    for client in &clients {
        let refusal = create_map(client, namespace, "deposed").await.unwrap_err();
        assert!(format!("{refusal:#}").contains("not the leader"), "{refusal:#}");
        let exec = http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/a/exec"));
        let refusal = client.request_text(exec.header("upgrade", "websocket").body(vec![])?).await;
        assert!(refusal.unwrap_err().to_string().contains("not the leader"));
        // A standby's webhook may read, and ask about rights.
        Api::<ConfigMap>::namespaced(client.clone(), namespace).get("while-leading").await?;
        let review = serde_json::from_value(json!({"spec": {"resourceAttributes": {"verb": "get"}}}))?;
        Api::<SelfSubjectAccessReview>::all(client.clone()).create(&Default::default(), &review).await?;
    }
    assert!(scene.get("ConfigMap", "deposed").await?.is_null());
    assert_eq!(metric(&manager.metrics(), "dynwatch_skipped_total", &["\"write\""]), Some(7.0));

    drop(cut_off);
    until("the Lease", || manager.is_leader()).await?;
    create_map(&clients[1], namespace, "leading-again").await.map(drop)
}

#[tokio::test]
async fn an_apply_that_waits_for_the_server_is_given_up_with_the_lease() -> Result<()> {
    let mut rig = Rig::new().await?;
    let [lease, renew, retry] = [4000, 3000, 200].map(Duration::from_millis);
    let election = LeaderElection::new().namespace(&rig.scene.ns).timing(lease, renew, retry);
    rig.manager = builder(rig.proxy.config()).leader_election(election).build()?;
    rig.apps = rig.scene.watch(&rig.manager, "App");
    rig.maps = rig.scene.config_maps(&rig.manager);
    let (sender, mut outcomes) = tokio::sync::mpsc::unbounded_channel();
    rig.add(move |_, cx, maps| {
        let sender = sender.clone();
        // Cancelling the pass does not end this task.
        tokio::spawn(async move { sender.send(cx.apply(&maps, named("late")).await) });
        std::future::pending()
    });
    let _held = rig.proxy.inject(Fault::stall(), |request| request.path().ends_with("/late"));
    let _running = run(&rig.manager);
    until("the apply", || rig.proxy.count(about("late")) > 0).await?;
    let _cut_off = rig.proxy.inject(Fault::status(503, "down"), about("leases"));
    let outcome = outcomes.recv().await.unwrap();
    assert!(matches!(outcome, Err(Error::NotLeader { .. })), "{outcome:?}");
    Ok(())
}

#[tokio::test]
async fn an_operator_that_the_server_takes_for_anonymous_says_so() -> Result<()> {
    let mut config = Scene::new().await?.config();
    config.auth_info.token = None;
    let manager = manager(config);
    let _running = run(&manager);
    until("the warning", || !logged(&["the credentials do not work", "system:anonymous"]).is_empty()).await
}

const LIFETIME: Duration = Duration::from_secs(10);

/// Writes a new certificate that lasts for [`LIFETIME`]: as an exec plugin prints it, and as a file with its key.
fn issue(ca: &rcgen::CertifiedIssuer<'_, rcgen::KeyPair>, folder: &Path) -> Result<SystemTime> {
    let (key, mut params) = (rcgen::KeyPair::generate()?, rcgen::CertificateParams::default());
    let expiry = SystemTime::now() + LIFETIME;
    params.distinguished_name.push(rcgen::DnType::CommonName, "system:serviceaccount:default:operator");
    params.not_after = (expiry + Duration::from_secs(1)).into();
    let (certificate, key) = (params.signed_by(&key, ca)?.pem(), key.serialize_pem());
    let status = json!({
        "clientCertificateData": certificate, "clientKeyData": key, "expirationTimestamp": Timestamp::try_from(expiry)?,
    });
    for (name, text) in
        [("plugin.json", json!({"status": status}).to_string()), ("tls.pem", certificate + &key)]
    {
        std::fs::write(folder.join("next"), text)?;
        std::fs::rename(folder.join("next"), folder.join(name))?;
    }
    Ok(expiry)
}

#[tokio::test(flavor = "multi_thread")]
async fn certificates_are_renewed_and_an_operator_without_one_asks_for_a_restart() -> Result<()> {
    let (folder, mut params) = (tempfile::tempdir()?, rcgen::CertificateParams::default());
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let ca = rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)?;
    let path = |name| folder.path().join(name).display().to_string();
    std::fs::write(path("ca.crt"), ca.pem())?;
    let cluster = Cluster::builder()
        .api_server_args(&[&format!("--client-ca-file={}", path("ca.crt"))])
        .start()
        .await?;
    cluster.user("default", "operator").await?.grant(None, "configmaps", OPERATE).await?;

    let (first_expiry, is_issuing) = (issue(&ca, folder.path())?, Arc::new(Mutex::new(true)));
    let (goes_on, place) = (is_issuing.clone(), folder.path().to_owned());
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(POLL).await;
            // The lock is held over the writes.
            goes_on.lock().then(|| issue(&ca, &place));
        }
    });
    let start = |credentials: Value| {
        let mut config = cluster.config();
        config.auth_info = serde_json::from_value(credentials)?;
        let manager = manager(config);
        anyhow::Ok((run(&manager), manager.client(), manager))
    };
    let plugin = json!({"command": "cat", "args": [path("plugin.json")], "interactiveMode": "Never"});
    let operators = [
        start(json!({"exec": plugin}))?,
        start(json!({"client-certificate": path("tls.pem"), "client-key": path("tls.pem")}))?,
    ];
    let all_work = async |name: &str, not_before: SystemTime| {
        until("the expiry", || SystemTime::now() > not_before).await?;
        for (number, (_, client, manager)) in operators.iter().enumerate() {
            let name = format!("{name}-{number}");
            eventually("a write", || async { create_map(client, "default", &name).await.is_ok() }).await?;
            holds(
                &manager.watch(Watch::<ConfigMap>::typed().fields(&format!("metadata.name={name}")))?,
                &[&name],
            )
            .await?;
            until("health", || manager.check_ready().is_ok()).await?;
        }
        anyhow::Ok(())
    };
    all_work("renewed", first_expiry + Duration::from_secs(2)).await?;
    let refused = |manager: &Manager| metric(&manager.metrics(), "rest_client_requests_total", &["\"401\""]);
    assert_eq!(refused(&operators[0].2), None, "a plugin tells the expiry, so no request need fail");

    // Now the plugin prints a key amid what does not parse, and the file is not renewed.
    *is_issuing.lock() = false;
    std::fs::write(
        path("plugin.json"),
        r#"{"status": {"clientKeyData": "hunter2-key", "token": ["hunter2-key"]}"#,
    )?;
    for (_, _, manager) in &operators {
        until("a failing probe", || manager.check_health().is_err()).await?;
        assert!(manager.check_health().unwrap_err().to_string().contains("credentials"));
    }
    assert!(!logged(&["cannot renew the credentials"]).is_empty() && logged(&["hunter2-key"]).is_empty());
    let mut config = cluster.config();
    config.auth_info = serde_json::from_value(json!({"exec": plugin}))?;
    assert!(!format!("{:?}", builder(config).build().unwrap_err()).contains("hunter2"));
    *is_issuing.lock() = true;
    all_work("recovered", SystemTime::now()).await
}
