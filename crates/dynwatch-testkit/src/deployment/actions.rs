//! Probes and hooks.

use std::time::Duration;

use http::{Request, header};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{image::Container, items, process::Process, replica::Pod, unsupported};
use crate::{Error, Result, error::Doing, manifest::text};

/// A test should not wait a whole period for a replica that has just started.
const EAGER_PERIOD: Duration = Duration::from_millis(100);

/// Refuses what [`call`] could not do.
pub(super) fn check(pod: &Pod) -> Result<()> {
    if pod.container().pointer("/lifecycle/postStart").is_some() {
        return Err(unsupported("a postStart hook"));
    }
    for place in ["/startupProbe", "/livenessProbe", "/readinessProbe", "/lifecycle/preStop"] {
        let Some(action) = pod.container().pointer(place) else { continue };
        let socket = action.get("httpGet").or(action.get("tcpSocket"));
        if action.get("grpc").is_some()
            || socket.is_some_and(|socket| socket["scheme"] == "HTTPS" || !socket["host"].is_null())
        {
            return Err(unsupported(format_args!("a {} with gRPC, HTTPS or a host", &place[1..])));
        }
        socket.map(|socket| pod.address(&socket["port"])).transpose()?;
    }
    Ok(())
}

pub(super) async fn call(container: &Container<'_>, action: &Value) -> Result<()> {
    if let Some(seconds) = action["sleep"]["seconds"].as_u64() {
        sleep(Duration::from_secs(seconds)).await;
    } else if let Some(exec) = action.get("exec") {
        let words = Vec::from_iter(items(&exec["command"]).iter().map(|word| text(word).to_owned()));
        let exit = Process::start(container, &container.further_command(words))?.wait().await;
        if !exit.success() {
            return Err(Error::Setup(format!("its command has ended with {exit}")));
        }
    } else if let Some(socket) = action.get("httpGet").or(action.get("tcpSocket")) {
        let address = container.pod.address(&socket["port"])?;
        let stream = TcpStream::connect(address).await.doing(format_args!("connect to {address}"))?;
        if action.get("httpGet").is_some() {
            get(stream, socket).await?;
        }
    }
    Ok(())
}

async fn get(stream: TcpStream, options: &Value) -> Result<()> {
    let host = stream.peer_addr().doing("connect")?.to_string();
    let path = format!("/{}", text(&options["path"]).trim_start_matches('/'));
    let request = items(&options["httpHeaders"])
        .iter()
        .fold(Request::get(&path).header(header::HOST, host), |request, header| {
            request.header(text(&header["name"]), text(&header["value"]))
        });
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.doing("connect")?;
    tokio::spawn(connection);
    let response = sender
        .send_request(request.body(String::new()).doing("form a request")?)
        .await
        .doing(format_args!("get {path}"))?;
    let status = response.status();
    if status.is_success() || status.is_redirection() {
        return Ok(());
    }
    let body =
        http_body_util::BodyExt::collect(response).await.map(|body| body.to_bytes()).unwrap_or_default();
    Err(Error::Setup(format!("{path} answers {status}: {}", String::from_utf8_lossy(&body).trim())))
}

/// One that the container does not have always passes.
pub(super) struct Probe<'a> {
    container: &'a Container<'a>,
    spec: &'a Value,
    has_begun: bool,
}

impl<'a> Probe<'a> {
    pub fn of(container: &'a Container<'a>, name: &str) -> Self {
        Self { container, spec: &container.pod.container()[name], has_begun: false }
    }

    fn seconds(&self, field: &str) -> Duration {
        Duration::from_secs(self.spec[field].as_u64().unwrap_or_default())
    }

    async fn try_after(&mut self, pause: Duration) -> Result<(), String> {
        let has_begun = std::mem::replace(&mut self.has_begun, true);
        sleep(if has_begun { pause } else { self.seconds("initialDelaySeconds") }).await;
        let called = timeout(self.seconds("timeoutSeconds"), call(self.container, self.spec)).await;
        called.map_err(|_| "the probe has timed out".to_owned())?.map_err(|why| why.to_string())
    }

    pub async fn until_passed(&mut self, on_failure: impl Fn(String)) {
        let mut passes = 0;
        while passes < self.spec["successThreshold"].as_u64().unwrap_or_default() {
            let passed = self.try_after(EAGER_PERIOD).await.map_err(&on_failure).is_ok();
            passes = if passed { passes + 1 } else { 0 };
        }
    }

    /// Gives the last reason.
    pub async fn until_failed(&mut self) -> String {
        if self.spec.is_null() {
            return std::future::pending().await;
        }
        loop {
            if let Err(why) = self.until_passed_or_failed().await {
                return why;
            }
        }
    }

    pub async fn until_passed_or_failed(&mut self) -> Result<(), String> {
        let mut outcome = Ok(());
        for _ in 0..self.spec["failureThreshold"].as_u64().unwrap_or_default() {
            outcome = self.try_after(self.seconds("periodSeconds")).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}
