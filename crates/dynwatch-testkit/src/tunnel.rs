//! Passes TCP connections on, from loopback to loopback.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Result, error::Doing};

#[derive(Debug)]
struct Routes {
    /// The first gets the next connection.
    targets: Vec<SocketAddr>,
    /// Ends the connections accepted since it last fired.
    cut: CancellationToken,
}

/// It stops when dropped.
#[derive(Debug)]
pub(crate) struct Tunnel {
    pub address: SocketAddr,
    routes: Arc<Mutex<Routes>>,
    /// No data passes while this is above zero.
    pub holds: watch::Sender<usize>,
    _stop: DropGuard,
}

impl Tunnel {
    /// From a free port to these, all on 127.0.0.1.
    pub async fn start(ports: Vec<u16>) -> Result<Self> {
        let tunnel = Self::start_at(local(0)).await?;
        tunnel.route(ports);
        Ok(tunnel)
    }

    /// With no target yet.
    pub async fn start_at(address: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind(address).await.doing(format_args!("listen on {address}"))?;
        let (address, stop) = (listener.local_addr().doing("listen")?, CancellationToken::new());
        let routes = Arc::new(Mutex::new(Routes { targets: Vec::new(), cut: CancellationToken::new() }));
        let (holds, held) = watch::channel(0);
        let (shared, stopped) = (routes.clone(), stop.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut routes = shared.lock();
                let Some(&target) = routes.targets.first() else { continue };
                routes.targets.rotate_left(1);
                let passing =
                    routes.cut.clone().run_until_cancelled_owned(connect(client, target, held.clone()));
                tokio::spawn(stopped.clone().run_until_cancelled_owned(passing));
            }
        }));
        Ok(Self { address, routes, holds, _stop: stop.drop_guard() })
    }

    pub fn route(&self, ports: Vec<u16>) {
        self.routes.lock().targets = ports.into_iter().map(local).collect();
    }

    /// The turns go on where they were if the targets are the same.
    pub fn route_to(&self, targets: Vec<SocketAddr>) {
        let mut routes = self.routes.lock();
        if targets.len() != routes.targets.len()
            || !targets.iter().all(|target| routes.targets.contains(target))
        {
            routes.targets = targets;
        }
    }

    pub fn cut(&self) {
        std::mem::take(&mut self.routes.lock().cut).cancel();
    }
}

fn local(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

async fn connect(mut client: TcpStream, target: SocketAddr, held: watch::Receiver<usize>) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::select! {
        ended = pass(from_client, to_server, held.clone()) => ended,
        ended = pass(from_server, to_client, held) => ended,
    }
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut held: watch::Receiver<usize>,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let length = from.read(&mut buffer).await?;
        held.wait_for(|holds| *holds == 0).await.map(drop).map_err(io::Error::other)?;
        if length == 0 {
            return Ok(());
        }
        to.write_all(&buffer[..length]).await?;
    }
}
