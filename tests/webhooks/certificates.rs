use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use super::*;

const EXPIRY: &str = "dynwatch_webhook_ca_expiry_timestamp_seconds";

pub(super) fn elected(builder: ManagerBuilder, identity: &str) -> Result<Manager> {
    Ok(builder.leader_election(LeaderElection::new().identity(identity)).build()?)
}

/// The settings of an operator that also holds a Lease.
pub(super) async fn role_with_lease(
    stage: &Stage,
    declare: impl Fn(&Manager) -> Result<Webhooks>,
) -> Result<Config> {
    let (config, ns) = (stage.role(declare).await?, &stage.scene.ns);
    stage.scene.cluster.user(ns, ns).await?.grant(Some(ns), "leases.coordination.k8s.io", OPERATE).await?;
    Ok(config)
}

#[tokio::test]
async fn two_replicas_that_start_together_end_with_one_ca_and_the_standby_answers_too() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, declare) =
        (stage.scene.cluster, |manager: &Manager| stage.with_witness(stage.webhooks(manager)));
    let config = role_with_lease(&stage, declare).await?;
    let is_create = |request: &Request| request.is_write() && about("secrets")(request);
    let proxies = [Proxy::start(config.clone()).await?, Proxy::start(config).await?];
    let [first_hold, second_hold] = proxies.each_ref().map(|proxy| proxy.inject(Fault::stall(), is_create));
    let start = |at: usize| Replica::start(elected(builder(proxies[at].config()), &at.to_string())?, declare);
    let replicas = [start(0)?, start(1)?];
    // Each has found no Secret, and made a CA.
    until("both creates", || proxies.iter().all(|proxy| proxy.count(is_create) == 1)).await?;
    assert!(refusal(replicas[0].manager.check_ready()).contains("no certificate yet"));
    drop(first_hold);
    let first = cluster.wait_for(&stage.secret(), exists).await?;
    drop(second_hold);
    until("readiness", || replicas.iter().all(|replica| replica.manager.check_ready().is_ok())).await?;

    assert_eq!(cluster.get(&stage.secret()).await?.as_ref(), Some(&first));
    cluster.wait_for(&stage.configuration(), |now| *ca_bundle(now) == first["data"]["ca.crt"]).await?;
    let [leader, standby] =
        if replicas[0].manager.is_leader() { [0, 1] } else { [1, 0] }.map(|at| &replicas[at]);
    stage.service.route([standby.address])?;
    stage.until_witnessed().await?;
    assert!(standby.answered() > 0.0 && leader.answered() == 0.0 && !standby.manager.is_leader());
    for form in ["PRIVATE KEY", &first["data"]["authorities.json"].as_str().unwrap()[200..260]] {
        assert_eq!(logged(&[form]), [""; 0]);
    }
    Ok(())
}

#[tokio::test]
async fn rotations_under_load_fail_no_request() -> Result<()> {
    let stage = Stage::new().await?;
    let declare = |manager: &Manager| {
        stage.with_witness(
            stage.webhooks(manager).certificates(Certificates::generated(Duration::from_secs(36))),
        )
    };
    let (cluster, config) = (stage.scene.cluster, role_with_lease(&stage, declare).await?);
    let start = |identity| Replica::start(elected(builder(config.clone()), identity)?, declare);
    let replicas = [start("a")?, start("b")?];
    stage.service.route(replicas.iter().map(|replica| replica.address))?;
    stage.until_witnessed().await?;

    let (is_over, widget) = (AtomicBool::new(false), stage.widget(json!({})));
    let load = async || {
        while !is_over.load(Relaxed) {
            assert_eq!(cluster.dry_run(&widget).await?.warnings(), ["seen"]);
        }
        anyhow::Ok(())
    };
    // The second rotation comes after the first CA has expired.
    let rotations = async {
        let seen = Mutex::new([BTreeSet::new(), BTreeSet::new()]);
        let has_three = |(replica, seen): (&Replica, &mut BTreeSet<u64>)| {
            seen.insert(replica.count(EXPIRY, "") as u64);
            seen.range(1..).count() >= 3
        };
        let both_have = || async {
            replicas.iter().zip(&mut *seen.lock()).map(has_three).filter(|has| *has).count() == 2
        };
        within(Duration::from_secs(120), "two rotations", both_have).await?;
        let total = || replicas.iter().map(Replica::answered).sum::<f64>();
        let before = total();
        until("requests under the last CA", || total() > before + 20.0).await?;
        is_over.store(true, Relaxed);
        Ok(())
    };
    tokio::try_join!(load(), load(), rotations)?;
    assert!(replicas.iter().all(|replica| replica.answered() > 0.0));
    let bundle = base64_decoded(ca_bundle(&cluster.get(&stage.configuration()).await?.unwrap()));
    assert!((2..=3).contains(&bundle.matches("BEGIN CERTIFICATE").count()));
    Ok(())
}

#[tokio::test]
async fn a_malformed_secret_is_left_alone_and_a_deleted_one_is_made_anew() -> Result<()> {
    let stage = Stage::new().await?;
    let cluster = stage.scene.cluster;
    let malformed =
        merged(stage.secret(), json!({"stringData": {"authorities.json": "{\"current\": \"hunter2\"}"}}));
    let malformed = cluster.apply(&malformed).await?;
    let replica = stage.start(|manager| stage.with_witness(stage.webhooks(manager))).await?;
    let reason = || replica.manager.check_ready().err().map(|why| why.to_string()).unwrap_or_default();
    until("the reason", || reason().contains("is malformed")).await?;
    assert!(!reason().contains("hunter2"));
    assert_eq!(cluster.get(&malformed).await?.as_ref(), Some(&malformed));
    assert_eq!(
        cluster.get(&stage.configuration()).await?,
        None,
        "nothing calls a replica that cannot answer"
    );

    let mut bundles = BTreeSet::new();
    for _ in 0..2 {
        cluster.delete(&stage.secret()).await?;
        let secret = cluster.wait_for(&stage.secret(), exists).await?;
        cluster.wait_for(&stage.configuration(), |now| *ca_bundle(now) == secret["data"]["ca.crt"]).await?;
        stage.until_witnessed().await?;
        assert!(bundles.insert(secret["data"]["ca.crt"].to_string()));
    }
    Ok(())
}

#[tokio::test]
async fn files_are_read_again_when_they_are_renewed_and_broken_ones_change_nothing() -> Result<()> {
    let stage = Stage::new().await?;
    let (cluster, folder) = (stage.scene.cluster, tempfile::tempdir()?);
    let (file, host) = (|name: &str| folder.path().join(name), format!("hooks.{}.svc", stage.scene.ns));
    let replica = stage
        .start(|manager| {
            let files = Certificates::files(file("tls.crt"), file("tls.key")).ca_file(file("ca.crt"));
            stage.with_witness(stage.webhooks(manager).certificates(files))
        })
        .await?;
    until("the reason", || {
        replica.manager.check_ready().is_err_and(|why| why.to_string().contains("ca.crt"))
    })
    .await?;
    for _ in 0..2 {
        let ca = OutsideCa::new()?;
        ca.issue(&host, folder.path())?;
        let is_injected =
            |now: &Value| exists(ca_bundle(now)) && base64_decoded(ca_bundle(now)).contains(&ca.0.pem());
        cluster.wait_for(&stage.configuration(), is_injected).await?;
        let is_shown =
            || async { super::server::exchange(replica.address, &host, &ca.0.pem(), "GET /").await.is_ok() };
        eventually("the new certificate", is_shown).await?;
        stage.until_witnessed().await?;
    }

    let errors = || replica.count("certwatcher_read_certificate_errors_total", "");
    let before = errors();
    std::fs::write(file("tls.key"), rcgen::KeyPair::generate()?.serialize_pem())?;
    until("a key that does not fit", || errors() > before).await?;
    let ca = std::fs::read_to_string(file("ca.crt"))?;
    assert_eq!(super::server::exchange(replica.address, &host, &ca, "GET /").await?, 404);
    replica.manager.check_ready()?;
    assert_eq!(cluster.get(&stage.secret()).await?, None);
    Ok(())
}

#[tokio::test]
async fn the_bundle_holds_both_cas_while_the_replicas_files_differ() -> Result<()> {
    let (stage, folders) = (Stage::new().await?, [tempfile::tempdir()?, tempfile::tempdir()?]);
    let (cluster, host) = (stage.scene.cluster, format!("hooks.{}.svc", stage.scene.ns));
    let declare = |at: usize, manager: &Manager| {
        let file = |name: &str| folders[at].path().join(name);
        let files = Certificates::files(file("tls.crt"), file("tls.key")).ca_file(file("ca.crt"));
        stage.with_witness(stage.webhooks(manager).certificates(files))
    };
    let (config, first) = (role_with_lease(&stage, |manager| declare(0, manager)).await?, OutsideCa::new()?);
    let mut replicas = Vec::new();
    for (at, folder) in folders.iter().enumerate() {
        first.issue(&host, folder.path())?;
        replicas.push(Replica::start(elected(builder(config.clone()), &at.to_string())?, |manager| {
            declare(at, manager)
        })?);
        replicas[at].until_ready().await?;
    }
    // The leader's files first, and then the standby's.
    for (at, folder) in folders.iter().enumerate() {
        let ca = OutsideCa::new()?;
        ca.issue(&host, folder.path())?;
        let is_shown = || async {
            super::server::exchange(replicas[at].address, &host, &ca.0.pem(), "GET /").await.is_ok()
        };
        eventually("the new certificate", is_shown).await?;
        let bundle = base64_decoded(ca_bundle(&cluster.get(&stage.configuration()).await?.unwrap()));
        for replica in &replicas {
            super::server::exchange(replica.address, &host, &bundle, "GET /").await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn with_openshifts_service_ca_a_replica_is_ready_once_the_bundle_is_injected() -> Result<()> {
    const INJECT: &str = "service.beta.openshift.io/inject-cabundle";
    let (stage, folder, ca) = (Stage::new().await?, tempfile::tempdir()?, OutsideCa::new()?);
    ca.issue(&format!("hooks.{}.svc", stage.scene.ns), folder.path())?;
    std::fs::remove_file(folder.path().join("ca.crt"))?;
    let files = Certificates::files(folder.path().join("tls.crt"), folder.path().join("tls.key"));
    let declare = |manager: &Manager| {
        stage.with_witness(stage.webhooks(manager).certificates(files.clone()).annotate(INJECT, "true"))
    };
    let replica = stage.start(declare).await?;
    replica.until_unready(&["caBundle", "holds no certificate"]).await?;

    let inject = async |pem: String| {
        let asks = |now: &Value| now["metadata"]["annotations"][INJECT] == "true" && exists(&now["webhooks"]);
        let mut hooks = stage.scene.cluster.wait_for(&stage.configuration(), asks).await?["webhooks"].take();
        hooks[0]["clientConfig"]["caBundle"] = json!(k8s_openapi::ByteString(pem.into()));
        stage.scene.cluster.patch(&stage.configuration(), json!({"webhooks": hooks})).await
    };
    inject(OutsideCa::new()?.0.pem()).await?;
    replica.until_unready(&["lacks the certificate's CA"]).await?;
    inject(ca.0.pem()).await?;
    replica.until_ready().await?;
    stage.until_witnessed().await
}
