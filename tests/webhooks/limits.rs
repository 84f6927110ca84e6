//! The manual's limits, all at once, on a process that cannot have more than 128 MB.

use futures::future::{join_all, try_join_all};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::{
    server::{exchange, send},
    *,
};
use crate::examples::webapp::{OPERATOR, child};

const MAX_BODY: usize = 16 << 20;

/// An admission and a conversion in one, whose objects have this spec.
fn review(spec: &str, objects: usize) -> String {
    let object = |kind: &str, version: &str| {
        format!(
            r#"{{"apiVersion":"demo.example.com/{version}","kind":"{kind}","metadata":{{"name":"a"}},"spec":{spec}}}"#
        )
    };
    let about = r#"{"group":"","version":"v1","kind":"WebApp","resource":"webapps"}"#;
    let payload = match objects {
        0 => format!(r#""object":{}"#, object("WebApp", "v1")),
        count => format!(r#""objects":[{}]"#, vec![object("Database", "v1alpha1"); count].join(",")),
    };
    let request = format!(
        r#""uid":"1","kind":{about},"resource":{about},"name":"a","operation":"CREATE","userInfo":{{}},"desiredAPIVersion":"demo.example.com/v1""#
    );
    format!(
        r#"{{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","request":{{{request},{payload}}}}}"#
    )
}

async fn survives(
    cluster: &Cluster,
    config: &Config,
    binary: &str,
    flags: &[&str],
    path: &str,
) -> Result<()> {
    let limited = [
        &["--data=128000000", binary, "run", "--webhook", "127.0.0.1:0", "--webhook-service", "hooks"],
        flags,
    ]
    .concat();
    let operator = Process::start("prlimit", Some(&cluster.kubeconfig(config)?), &limited)?;
    let address = operator.address_after("webhooks answer on ").await?;
    let secret =
        child("v1", "Secret", "default", &format!("{}-webhook-ca", binary.rsplit('/').next().unwrap()));
    let bundle = base64_decoded(&cluster.wait_for(&secret, exists).await?["data"]["ca.crt"]);
    let (host, objects) = ("hooks.default.svc", usize::from(path == "/convert"));
    let post = |body: &str, length: usize| format!("POST {path}\ncontent-length: {length}\r\n\r\n{body}");
    let ask = async |body: &str| exchange(address, host, &bundle, &post(body, body.len())).await;
    let plain = |image: &str| format!(r#"{{"image":"{image}","instances":1,"disk":{{"sizeGiB":1}}}}"#);
    let slow = async { exchange(address, host, &bundle, &post("{", 2)).await };

    let load = async {
        let dense = |count: usize| review(&format!(r#"{{"a":[{}0]}}"#, r#"{"":0},"#.repeat(count)), objects);
        let bodies = [
            dense(MAX_BODY / 8),
            dense(6000),
            dense(14_000),
            review(&format!("{}{}", "[".repeat(100_000), "]".repeat(100_000)), objects),
            review(&plain(&"a".repeat(4 << 20)), objects),
            review(&plain(&"a".repeat(100 << 10)), objects * 150),
        ];
        for body in &bodies {
            // One that is turned away early may lose its connection before it has the answer.
            let codes = join_all((0..(2 * MAX_BODY / body.len()).min(24)).map(|_| ask(body))).await;
            let is_usual = body.len() < 5 << 20 && body.contains("image");
            assert!(!is_usual || codes.iter().all(|code| matches!(code, Ok(200))), "{codes:?}");
            assert!(codes.iter().flatten().all(|code| [200, 413, 503].contains(code)), "{codes:?}");
        }
        assert_eq!(ask(&bodies[5]).await?, 200);
        anyhow::Ok(())
    };
    let (code, loaded) = tokio::join!(slow, load);
    loaded?;
    assert_eq!(code?, 408);

    // Bodies that never end, and more connections than fit, each halfway through the largest handshake.
    let unfinished = post(&" ".repeat(2 << 20), MAX_BODY);
    let mut hello = vec![1, 0, 0xff, 0];
    hello.resize(60_000, 0);
    let records =
        Vec::from_iter(hello.chunks(15_000).flat_map(|chunk| [&[22, 3, 1, 0x3a, 0x98], chunk].concat()));
    let bodies = try_join_all((0..80).map(|_| send(address, host, &bundle, &unfinished))).await?;
    let mut halfway = Vec::new();
    for _ in 0..2200 {
        halfway.push(TcpStream::connect(address).await?);
        let _ = halfway.last_mut().unwrap().write_all(&records).await;
        // Those have been closed by the server, and would only use up our files.
        halfway.drain(..halfway.len().saturating_sub(600));
    }
    operator.logs("512 are open").await?;
    drop(bodies);
    let ordinary = review(&plain("a"), objects);
    eventually("an answer", || async { ask(&ordinary).await.is_ok_and(|code| code == 200) }).await?;
    operator.logs("`request_memory` sets that limit").await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_with_128_mb_survives_every_limit() -> Result<()> {
    let (cluster, config) = cluster_with_operator().await?;
    let database = env!("CARGO_BIN_EXE_database-operator");
    tokio::try_join!(
        survives(&cluster, &config, OPERATOR, &[], "/validate-demo-example-com-v1-webapp"),
        survives(&cluster, &config, database, &["--buckets", "http://127.0.0.1:0"], "/convert"),
    )
    .map(drop)
}
