//! The server's bounds, and its callers.

use std::sync::Arc;

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, pem::PemObject},
    },
};

use super::*;

/// Sends a request on a new connection, trusting `bundle` alone. `request` is a method and a path, and may go on with
/// headers and a body after a line break. Gives the status.
pub async fn exchange(address: SocketAddr, host: &str, bundle: &str, request: &str) -> Result<u16> {
    let mut line = String::new();
    BufReader::new(send(address, host, bundle, request).await?).read_line(&mut line).await?;
    Ok(line.get(9..12).unwrap_or_default().parse()?)
}

/// The first half of [`exchange`].
pub async fn send(
    address: SocketAddr,
    host: &str,
    bundle: &str,
    request: &str,
) -> Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
    #[allow(deprecated, reason = "ring is the one provider that is linked")]
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let stream = TcpStream::connect(address).await?;
    let mut stream =
        TlsConnector::from(Arc::new(config)).connect(host.to_owned().try_into()?, stream).await?;
    let (start, rest) = request.split_once('\n').unwrap_or((request, "\r\n"));
    // The server may answer, and close, before it has read all.
    let _ = stream.write_all(format!("{start} HTTP/1.1\r\nhost: test\r\n{rest}").as_bytes()).await;
    let _ = stream.flush().await;
    Ok(stream)
}

#[tokio::test]
async fn the_largest_objects_pass_and_what_is_no_review_is_rejected() -> Result<()> {
    let stage = Stage::new().await?;
    let (scene, cluster) = (&stage.scene, stage.scene.cluster);
    let replica = stage.start(|manager| stage.with_witness(stage.webhooks(manager))).await?;
    stage.until_witnessed().await?;
    // etcd takes 1.5 MiB, and a request 3 MiB.
    cluster.apply(&stage.widget(json!({"text": "a".repeat(1400 << 10)}))).await?;
    assert_eq!(
        cluster.dry_run(&stage.widget(json!({"text": "b".repeat(2900 << 10)}))).await?.warnings(),
        ["seen"]
    );

    let bundle = base64_decoded(&cluster.get(&stage.secret()).await?.unwrap()["data"]["ca.crt"]);
    let (host, path) = (format!("hooks.{}.svc", scene.ns), format!("/validate-{}-test-v1-widget", scene.ns));
    let post = |body: &str| format!("POST {path}\ncontent-length: {}\r\n\r\n{body}", body.len());
    let _idle = TcpStream::connect(replica.address).await?;
    for (request, code) in [
        (format!("GET {path}"), 405),
        ("POST /convert".into(), 404),
        (post(""), 400),
        (post(r#"{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}"#), 400),
        (post(r#"{"request": "hunter2"}"#), 400),
        (format!("POST {path}\ncontent-length: {}\r\n\r\n", (16 << 20) + 1), 413),
        (
            format!(
                "POST {path}\ntransfer-encoding: chunked\r\n\r\n1000001\r\n{}",
                " ".repeat((16 << 20) + 1)
            ),
            413,
        ),
    ] {
        assert_eq!(exchange(replica.address, &host, &bundle, &request).await?, code, "{:.80}", request);
    }
    assert_eq!(replica.count("controller_runtime_webhook_requests_total", "code=\"413\""), 2.0);
    assert_eq!((logged(&[&path, "larger than 16 MiB"]).len(), logged(&[&path, "hunter2"]).len()), (1, 0));
    let skipped = || replica.count("dynwatch_skipped_total", "\"webhook\"");
    let before = skipped();
    assert!(exchange(replica.address, &host, &OutsideCa::new()?.0.pem(), "GET /").await.is_err());
    until("the failed handshake", || skipped() > before).await?;
    assert!(stage.is_witnessed().await);
    Ok(())
}

#[tokio::test]
async fn only_an_api_server_with_a_client_certificate_is_answered_if_one_is_required() -> Result<()> {
    let (ca, folder) = (OutsideCa::new()?, tempfile::tempdir()?);
    ca.issue("kube-apiserver", folder.path())?;
    let file = |name: &str| folder.path().join(name);
    let user = json!({"client-certificate": file("tls.crt"), "client-key": file("tls.key")});
    let users = json!([{"name": "*", "user": user}]);
    std::fs::write(file("users"), json!({"apiVersion": "v1", "kind": "Config", "users": users}).to_string())?;
    let version = "apiserver.config.k8s.io/v1";
    let settings = json!({"apiVersion": version, "kind": "WebhookAdmissionConfiguration", "kubeConfigFile": file("users")});
    let plugins = json!([{"name": "ValidatingAdmissionWebhook", "configuration": settings}]);
    std::fs::write(
        file("admission"),
        json!({"apiVersion": version, "kind": "AdmissionConfiguration", "plugins": plugins}).to_string(),
    )?;
    let flag = format!("--admission-control-config-file={}", file("admission").display());
    let cluster = Cluster::builder().api_server_args(&[&flag]).start().await?;
    let user = cluster.user("default", "operator").await?;
    user.grant(None, "*.*", OPERATE).await?;
    cluster.create_namespace("shop").await?;
    let service = cluster.webhook_service("default", "hooks").await?;

    let start = |pem: String| {
        let replica = Replica::start(manager(user.config()), |manager| {
            let mut webhooks =
                Webhooks::new(manager, Address::url(&service.url())?).require_client_certificate(pem.clone());
            // The other phase has no certificate to show.
            let hook = || Hook::<ConfigMap>::typed();
            webhooks.mutate(hook().labels("default"), (), |map, _, ()| async { Ok(map) })?;
            webhooks.validate(hook(), (), |_, _, ()| async { Err("it has been judged".into()) })?;
            Ok(webhooks)
        })?;
        service.route([replica.address])?;
        anyhow::Ok(replica)
    };
    let says = async |labels: Value, part: &str| {
        let map = merged(config_map("shop", "a"), json!({"metadata": {"labels": labels}}));
        eventually(part, || async {
            cluster.dry_run(&map).await.is_err_and(|why| why.to_string().contains(part))
        })
        .await
    };
    let replica = start(ca.0.pem())?;
    says(json!({}), "it has been judged").await?;
    says(json!({"default": "yes"}), "a client certificate is required").await?;
    replica.running.stop().await?;
    let stranger = start(OutsideCa::new()?.0.pem())?;
    says(json!({}), "tls: ").await?;
    assert_eq!(stranger.answered(), 0.0);
    Ok(())
}
