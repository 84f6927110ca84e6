//! Puts a question to a server that has just said that it is well.
//!
//! Behind a load balancer, only the connection tells one server from another. A request cannot choose its connection,
//! but two in a row mostly get the same, and each answer says which it came on. So `/readyz` is asked first and the
//! question straight after, until both have gone the same way.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Request, Response};

use super::{Fault, Transport, transport::accepted, wire::Line};
use crate::{
    base::{backoff::Backoff, clock},
    values::standing::Standing,
};

/// How long an answer of `/readyz` stands. The server itself checks etcd at most once a second, and gives its previous
/// result to whoever asks sooner. So asking more often, or twice at once, could turn a failing check into a 200.
const FRESH: Duration = Duration::from_secs(1);
/// A server that has only just got etcd back is given this long to catch up.
const CATCHING_UP: Duration = Duration::from_secs(1);
/// How long one question keeps the others off the connections. A slow aggregated API must not hold up other kinds.
const TURN: Duration = Duration::from_millis(250);
const TRIES: usize = 10;

#[derive(Default)]
struct Health {
    last: Option<(Instant, Standing)>,
    /// When `/readyz` answered 200 on which connection.
    well: Vec<(Instant, Line)>,
}

pub(crate) struct Witness {
    transport: Arc<Transport>,
    health: tokio::sync::Mutex<Health>,
}

impl Witness {
    pub fn new(transport: Arc<Transport>) -> Self {
        Self { transport, health: Default::default() }
    }

    /// Gives the answer, and the standing of the server that gave it. An unwell server is not asked.
    pub async fn fetch(&self, request: Request<Vec<u8>>) -> (Standing, Result<Response<Vec<u8>>, Fault>) {
        let unwell = |why: String| (Standing::Unwell(why.clone()), Err(Fault::broken(why)));
        let mut pause = Backoff::jittered(Duration::from_millis(1), Duration::from_millis(100));
        for _ in 0..TRIES {
            let mut health = self.health.lock().await;
            let standing = self.check(&mut health, !pause.is_fresh()).await;
            if let Standing::Unwell(why) = standing {
                return unwell(why);
            }
            health.well.retain(|(at, _)| clock::since(*at) < FRESH);
            let (well, mut asking) = (health.well.clone(), pin!(self.transport.exchange(request.clone())));
            let in_turn = tokio::time::timeout(TURN, &mut asking).await;
            drop(health);
            let answer = match in_turn {
                Ok(answer) => answer,
                Err(_) => asking.await,
            };
            let is_from_another = |(_, line): &(_, Line)| well.iter().all(|(_, well)| well != line);
            if standing == Standing::Unknowable || !answer.as_ref().is_ok_and(is_from_another) {
                return (standing, answer.and_then(|(response, _)| accepted(response)));
            }
            tokio::time::sleep(pause.next()).await;
        }
        // As when a proxy closes each connection after one answer.
        (Standing::Unknowable, self.transport.fetch(request).await)
    }

    /// `wants_another` asks again even if a well connection is known.
    async fn check(&self, health: &mut Health, wants_another: bool) -> Standing {
        let before = match &health.last {
            Some((at, standing))
                if clock::since(*at) < FRESH && !(wants_another && *standing == Standing::Well) =>
            {
                return standing.clone();
            }
            last => last.clone().map_or(Standing::Well, |(_, standing)| standing),
        };
        let asked = clock::now();
        // It stands if this call is cancelled, while the server may still be at its check.
        health.last = Some((asked, Standing::Unwell("/readyz has not answered".into())));
        let answer = self.ask_readyz().await;
        let standing = match &answer {
            Ok(_) => Standing::Well,
            Err(fault) if matches!(fault.code(), Some(401 | 403 | 404)) => Standing::Unknowable,
            Err(Fault::Malformed(_)) => Standing::Unknowable,
            Err(Fault::Refused { status, .. }) => {
                Standing::Unwell(format!("/readyz answers {}", status.code))
            }
            Err(fault) => Standing::Unwell(format!("/readyz cannot be read: {fault}")),
        };
        match answer {
            Ok(line) => {
                if before != Standing::Well || clock::since(asked) >= FRESH {
                    tokio::time::sleep(CATCHING_UP).await;
                }
                health.well.push((clock::now(), line));
            }
            Err(fault) => {
                health.well.clear();
                if before == Standing::Well {
                    tracing::warn!("not believing a 403 or a 404 at once, because /readyz fails: {fault}");
                }
            }
        }
        health.last = Some((clock::now(), standing.clone()));
        standing
    }

    /// Gives the connection on which it has answered "ok".
    async fn ask_readyz(&self) -> Result<Line, Fault> {
        let (response, line) = self.transport.exchange(Transport::get("/readyz", "*/*")?).await?;
        if response.status().is_server_error() {
            line.give_up();
        }
        // A gateway may answer 200 for any path that it does not know.
        match accepted(response)?.body().trim_ascii() {
            b"ok" => Ok(line),
            _ => Err(Fault::Malformed("it does not say ok".into())),
        }
    }
}
