//! `HTTPS_PROXY` and `NO_PROXY`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::{examples::webapp::OPERATOR, support::*};

/// Whatever it is asked for, it leads to the API server.
async fn tunnel(caller: TcpStream, port: u16) -> Result<()> {
    let (mut caller, mut head) = (BufReader::new(caller), String::new());
    while caller.read_line(&mut head).await? > 2 {}
    assert!(head.starts_with("CONNECT "), "{head}");
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    Ok(tokio::io::copy_bidirectional(&mut caller, &mut server).await.map(drop)?)
}

#[tokio::test]
async fn an_operator_goes_through_the_proxy_unless_the_server_is_exempt() -> Result<()> {
    static TUNNELS: AtomicUsize = AtomicUsize::new(0);
    let scene = Scene::new().await?;
    let (listener, url) = (TcpListener::bind("127.0.0.1:0").await?, scene.config().cluster_url);
    let (proxy, port) = (format!("http://{}", listener.local_addr()?), url.port_u16().unwrap());
    tokio::spawn(async move {
        while let Ok((caller, _)) = listener.accept().await {
            TUNNELS.fetch_add(1, Relaxed);
            tokio::spawn(tunnel(caller, port));
        }
    });
    let kubeconfig = scene.cluster.kubeconfig(&scene.config())?;
    for (exempt, is_proxied) in
        [(format!(".svc,10.0.0.0/16,{}", url.host().unwrap()), false), (".svc".into(), true)]
    {
        let mut command = Process::command(OPERATOR, Some(&kubeconfig), &["run", "--listen", "127.0.0.1:0"]);
        command.env("HTTPS_PROXY", &proxy).env("NO_PROXY", exempt).env("WATCH_NAMESPACE", &scene.ns);
        let operator = Process::spawn(&mut command)?;
        operator.logs("v1/Service is Ready").await?;
        assert_eq!(TUNNELS.load(Relaxed) > 0, is_proxied);
    }
    Ok(())
}
