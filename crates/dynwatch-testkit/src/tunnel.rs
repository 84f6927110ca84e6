//! Passes TCP connections on, from loopback to loopback.

use std::{io, net::SocketAddr, sync::Arc};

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
    ports: Vec<u16>,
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
    pub async fn start(ports: Vec<u16>) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.doing("listen")?;
        let (address, stop) = (listener.local_addr().doing("listen")?, CancellationToken::new());
        let routes = Arc::new(Mutex::new(Routes { ports, cut: CancellationToken::new() }));
        let (holds, held) = watch::channel(0);
        let (shared, stopped) = (routes.clone(), stop.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut routes = shared.lock();
                let Some(&port) = routes.ports.first() else { continue };
                routes.ports.rotate_left(1);
                let passing =
                    routes.cut.clone().run_until_cancelled_owned(connect(client, port, held.clone()));
                tokio::spawn(stopped.clone().run_until_cancelled_owned(passing));
            }
        }));
        Ok(Self { address, routes, holds, _stop: stop.drop_guard() })
    }

    pub fn route(&self, ports: Vec<u16>) {
        self.routes.lock().ports = ports;
    }

    pub fn cut(&self) {
        std::mem::take(&mut self.routes.lock().cut).cancel();
    }
}

async fn connect(mut client: TcpStream, port: u16, held: watch::Receiver<usize>) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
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
