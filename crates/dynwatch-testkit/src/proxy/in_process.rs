//! A proxy with no port, inside a client.

use std::io;

use futures::StreamExt;
use http_body_util::BodyExt;
use kube::Client;
use tokio_util::sync::CancellationToken;

use super::{Connection, Forward, Proxy, State, handle, passing_on};
use crate::relay;

impl Proxy {
    /// A proxy that needs no port, so it also suits a cluster [in memory](crate::Cluster::in_memory). Reach it by
    /// [`Self::client`].
    ///
    /// It has no connections: [`Self::cut`] and [`Self::black_hole`] act on the requests and answers that are under way.
    ///
    /// # Panics
    /// Outside a tokio runtime, as kube's client does.
    pub fn around(client: Client) -> Self {
        Self::around_with(client, passing_on())
    }

    pub(crate) fn around_with(upstream: Client, forward: Forward) -> Self {
        let state = State::default();
        let stop = CancellationToken::new();
        let connection = Connection { number: 0, forward, state: state.clone() };
        let stopped = stop.clone();
        let client =
            dynwatch_model::client_in_process(upstream.clone().default_namespace(), move |request| {
                let connection = connection.clone();
                let endings = Endings::of(&connection, &stopped);
                let answering = handle(request, upstream.clone(), connection);
                async move {
                    let response = endings.interrupt(answering).await??;
                    Ok(response.map(|body| {
                        let next = async |(mut chunks, endings): (
                            http_body_util::BodyDataStream<relay::Body>,
                            Endings,
                        )| {
                            let chunk = endings
                                .interrupt(chunks.next())
                                .await
                                .unwrap_or_else(|cut| Some(Err(cut)))?;
                            Some((chunk, (chunks, endings)))
                        };
                        relay::streamed(futures::stream::unfold((body.into_data_stream(), endings), next))
                    }))
                }
            });
        Self { access: client.into(), state, _stop: stop.drop_guard() }
    }
}

/// What can end one exchange early.
struct Endings {
    cut: CancellationToken,
    silence: CancellationToken,
    stopped: CancellationToken,
}

impl Endings {
    fn of(connection: &Connection, stopped: &CancellationToken) -> Self {
        let state = connection.state.lock();
        Self { cut: state.cut.clone(), silence: state.silence.clone(), stopped: stopped.clone() }
    }

    async fn interrupt<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let unless_silent = async {
            match self.silence.run_until_cancelled(work).await {
                Some(output) => output,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = self.cut.cancelled() => Err(io::ErrorKind::ConnectionReset.into()),
            () = self.stopped.cancelled() => Err(io::ErrorKind::ConnectionRefused.into()),
            output = unless_silent => Ok(output),
        }
    }
}
