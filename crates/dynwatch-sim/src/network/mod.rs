//! The way from a replica to a server and back, with all that can go wrong on it.

mod fault;
mod server;
mod watch;

use std::{io, sync::LazyLock, time::Duration};

use dynwatch_model::{Answer, Body, CRDS, Request, client_from};
pub use fault::{Effect, Fault, Scope};
use futures::StreamExt;
use http::{Extensions, Response, header};
use http_body_util::StreamBody;
use hyper::body::Frame;
use hyper_util::client::legacy::connect::Connection;
use serde_json::Value;
pub use server::{Rights, Route, Server, follow_etcd};
use tokio::time::sleep;

use self::watch::OpenWatch;
use crate::{
    apps::HOME,
    state::{Shared, State},
    trace::Tick,
};

/// After this long, a server gives up on etcd.
const SERVERS_TIMEOUT: Duration = Duration::from_secs(60);
const CLIENTS_TIMES: [&str; 5] =
    ["lastTransitionTime", "renewTime", "acquireTime", "eventTime", "lastObservedTime"];

/// dynwatch tells connections apart by hyper's `HttpInfo`, which only a real socket can give. These stand for the
/// connections to each start of each server. Nothing is sent on the sockets, which are closed at once.
static CONNECTIONS: LazyLock<Vec<Extensions>> = LazyLock::new(|| {
    let connect = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let (_entered, listener) = (runtime.enter(), std::net::TcpListener::bind("127.0.0.1:0")?);
        let mut sockets = Vec::new();
        for _ in 0..8 {
            let socket = std::net::TcpStream::connect(listener.local_addr()?)?;
            socket.set_nonblocking(true)?;
            sockets.push(tokio::net::TcpStream::from_std(socket)?);
        }
        let describe = |socket: &tokio::net::TcpStream| {
            let mut extensions = Extensions::new();
            socket.connected().get_extras(&mut extensions);
            extensions
        };
        io::Result::Ok(sockets.iter().map(describe).collect())
    };
    connect().expect("cannot connect on loopback")
});

/// A request on its way.
pub struct Sent {
    pub replica: usize,
    pub request: Request,
    pub tick: Tick,
    server: usize,
    effect: Option<Effect>,
}

enum Reply {
    Whole { answer: Answer, etag: Option<String> },
    Watch(Box<OpenWatch>),
}

impl From<Answer> for Reply {
    fn from(answer: Answer) -> Self {
        Self::Whole { answer, etag: None }
    }
}

pub fn client(shared: &Shared, replica: usize) -> kube::Client {
    let shared = shared.clone();
    client_from(HOME, move |request| exchange(shared.clone(), replica, request))
}

/// Wall time is the one input that no seed sets, so the times that a replica has read from it are replaced.
fn restamp(value: &mut Value, elapsed: Duration) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| restamp(item, elapsed)),
        Value::Object(fields) => {
            for (name, field) in fields {
                if CLIENTS_TIMES.contains(&name.as_str())
                    && field.as_str().is_some_and(|time| !time.starts_with("1970"))
                {
                    let time = k8s_openapi::jiff::Timestamp::UNIX_EPOCH + elapsed;
                    *field =
                        if name == CLIENTS_TIMES[0] { format!("{time:.0}") } else { format!("{time:.6}") }
                            .into();
                }
                restamp(field, elapsed);
            }
        }
        _ => {}
    }
}

impl State {
    /// `None` if the process is dead.
    fn send(&mut self, replica: usize, mut request: Request) -> Option<Sent> {
        if !self.survives_until_request(replica) {
            return None;
        }
        restamp(&mut request.body, self.trace.elapsed());
        let (server, effect) = (self.replicas[replica].route.pick(&mut self.rng), self.effect_on(&request));
        let fault = effect.map_or(String::new(), |effect| format!(" meets {effect:?}"));
        let tick = self.trace.note(format_args!("r{replica} > s{server} {request}{fault}"));
        self.trace.count("requests");
        let sent = Sent { replica, request, tick, server, effect };
        self.check_sending(&sent);
        Some(sent)
    }
}

fn broken(why: &'static str) -> io::Error {
    io::Error::other(why)
}

async fn exchange(shared: Shared, replica: usize, request: Request) -> io::Result<Response<Body>> {
    let Some(sent) = shared.lock().send(replica, request) else { return Err(broken("the process is dead")) };
    let (server, effect, asked) = (sent.server, sent.effect, sent.tick);
    let listed = sent.request.is_whole_list().then(|| sent.request.plural.clone());
    // A write arrives even if its sender has given up on it, or has died.
    let (reply, starts) = match sent.request.is_write() {
        true => tokio::spawn(deliver(shared.clone(), sent)).await??,
        false => deliver(shared.clone(), sent).await?,
    };
    match effect {
        Some(Effect::LostAnswer) => return Err(broken("connection reset")),
        Some(Effect::LateAnswer(millis)) => shared.pause(1..millis).await,
        _ => shared.pause(0..3).await,
    }

    let mut state = shared.lock();
    if !state.servers[server].is_up_since_start(starts) {
        return Err(broken("the server has gone"));
    }
    let mut response = Response::builder();
    let chunks = match reply {
        Reply::Watch(watch) => {
            watch.note_open(&mut state, true);
            watch.chunks(shared.clone())
        }
        Reply::Whole { answer: Answer { code, body }, etag } => {
            response = response.status(code);
            if let Some(etag) = etag {
                response = response.header(header::ETAG, etag);
            }
            let mut text = if let Value::String(text) = body { text } else { body.to_string() };
            if effect == Some(Effect::CutShort) {
                text.truncate(text.len() / 2);
            } else if let Some(plural) = listed.filter(|_| code == 200) {
                let (now, seen) = (state.trace.tick, &mut state.replicas[replica].seen);
                if plural == CRDS {
                    seen.first_crd_list.get_or_insert(now);
                }
                seen.listed.insert(plural, asked);
            }
            state.trace.note(format_args!("r{replica} < {code} {}", text.trim_end()));
            futures::stream::iter([Ok(text.into())]).boxed()
        }
    };
    let frames = chunks.map(|chunk| chunk.map(Frame::data)).boxed();
    let mut response = response.body(StreamBody::new(frames)).map_err(io::Error::other)?;
    *response.extensions_mut() = CONNECTIONS[(starts * 2 + server) % CONNECTIONS.len()].clone();
    Ok(response)
}

/// Takes a request to its server. Gives the reply, and how often that server had started by then.
async fn deliver(shared: Shared, sent: Sent) -> io::Result<(Reply, usize)> {
    let starts = shared.lock().servers[sent.server].starts;
    match sent.effect {
        Some(Effect::LateRequest(millis)) => shared.pause(1..millis).await,
        _ => sleep(Duration::from_millis(1)).await,
    }
    if let Some(answer) = sent.effect.and_then(|effect| effect.answer(&sent.request)) {
        return Ok((answer.into(), starts));
    }
    let is_free = |state: &State| !state.servers[sent.server].holds(&sent.request);
    if !is_free(&shared.lock()) && tokio::time::timeout(SERVERS_TIMEOUT, shared.until(is_free)).await.is_err()
    {
        return Ok((Answer::refusal(504, "Timeout", "").into(), starts));
    }
    let mut state = shared.lock();
    if !state.servers[sent.server].is_up_since_start(starts) {
        return Err(broken("connection refused"));
    }
    Ok((state.serve(&sent), starts))
}

/// Opens the sockets of [`CONNECTIONS`], which cannot be done inside an episode's runtime.
pub fn prepare() {
    LazyLock::force(&CONNECTIONS);
}
