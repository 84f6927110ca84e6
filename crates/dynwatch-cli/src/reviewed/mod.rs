//! The metrics and debug pages, over TLS, for callers whom the API server knows and RBAC allows the path.
//!
//! `verdicts` remembers the server's answers and bounds the questions, and `certificate` gives our side of TLS.

mod certificate;
mod verdicts;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use dynwatch::{
    __private::{Berth, Host, HttpPage, TEXT, accept, serve_one_request},
    Manager, Rbac,
};
use http::{Request, StatusCode, header};
use k8s_openapi::api::{
    authentication::v1::TokenReview,
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
    rbac::v1::PolicyRule,
};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};

use self::{
    certificate::Certificate,
    verdicts::{Lookup, Question, Verdict, Verdicts},
};

const PAGES: [&str; 3] = ["/metrics", "/debug/watches", "/debug/history"];
const MAX_CONNECTIONS: usize = 128;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const REVIEW_TIME: Duration = Duration::from_secs(5);

/// Adds the rights to ask about callers.
pub(crate) fn allow(rbac: Rbac) -> Rbac {
    let create = |group: &str, plural: &str| PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(vec![plural.into()]),
        verbs: vec!["create".into()],
        ..PolicyRule::default()
    };
    rbac.rule(None, create("authentication.k8s.io", "tokenreviews"))
        .rule(None, create("authorization.k8s.io", "subjectaccessreviews"))
}

struct Server {
    host: Host,
    client: Client,
    listener: TcpListener,
    certificate: Certificate,
    verdicts: Mutex<Verdicts>,
}

/// Listens now, and answers while the manager runs. The port of `Manager::serve` keeps only the probes.
pub(crate) async fn serve(
    manager: &Manager,
    address: SocketAddr,
    cert_folder: Option<PathBuf>,
) -> Result<SocketAddr> {
    let host = Host::of(manager);
    let certificate =
        Certificate::new(cert_folder, format!("{}.{}.svc", host.name(), host.namespace())).await?;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let bound = listener.local_addr()?;
    let verdicts = Verdicts::new(Instant::now()).into();
    let server =
        Arc::new(Server { host: host.clone(), client: manager.client(), listener, certificate, verdicts });
    host.move_pages();
    host.spawn("the server of the metrics", move |stop| {
        let server = server.clone();
        async move { stop.run_until_cancelled(server.run()).await.unwrap_or_default() }
    });
    Ok(bound)
}

impl Server {
    async fn run(self: Arc<Self>) {
        let serve = |stream, _, berth| self.clone().serve(stream, berth);
        accept(&self.listener, MAX_CONNECTIONS, &mut JoinSet::new(), |why| self.turn_away(why), serve).await;
    }

    fn turn_away(&self, why: impl std::fmt::Display) {
        self.host.turned_away(format!("turned away a caller of the port for metrics: {why}"));
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, berth: Arc<Berth>) {
        let handshake = async { anyhow::Ok(self.certificate.acceptor().await?.accept(stream).await?) };
        match timeout(HANDSHAKE_TIME, handshake).await {
            Ok(Ok(stream)) => serve_one_request(stream, |request| self.answer(request, &berth)).await,
            Ok(Err(why)) => self.turn_away(format_args!("the handshake failed: {why:#}")),
            Err(_) => self.turn_away(format_args!("the handshake took {HANDSHAKE_TIME:?}")),
        }
    }

    async fn answer(&self, request: Request<()>, berth: &Berth) -> HttpPage {
        let Some(path) = PAGES.into_iter().find(|path| *path == request.uri().path()) else {
            return (StatusCode::NOT_FOUND, TEXT, format!("try {}\n", PAGES.join(", ")));
        };
        let (status, why) = match self.verdict(&request, path, berth).await {
            Ok(Verdict::Allowed) => return self.host.page(request.uri()),
            Ok(Verdict::Unknown) => {
                (StatusCode::UNAUTHORIZED, "send a bearer token that the API server accepts".into())
            }
            Ok(Verdict::Denied(user)) => (StatusCode::FORBIDDEN, format!("{user} may not get {path}")),
            Err(refusal) => refusal,
        };
        self.turn_away(&why);
        (status, TEXT, format!("{why}\n"))
    }

    async fn verdict(
        &self,
        request: &Request<()>,
        path: &'static str,
        berth: &Berth,
    ) -> Result<Verdict, (StatusCode, String)> {
        let Some(token) = bearer_token(request) else { return Ok(Verdict::Unknown) };
        let question = Question::new(token, path);
        let lookup = self.verdicts.lock().look_up(&question, Instant::now());
        match lookup {
            Lookup::Known(verdict) => return Ok(verdict),
            Lookup::TooMany => {
                return Err((StatusCode::TOO_MANY_REQUESTS, "too many new tokens; try again".into()));
            }
            Lookup::Ask => {}
        }
        berth.is_busy.store(true, Relaxed);
        let reviewed = timeout(REVIEW_TIME, self.review(token, path)).await;
        berth.is_busy.store(false, Relaxed);
        let verdict = reviewed.context("the API server is silent").flatten().map_err(|why| {
            // The caller is not known, and so is not told.
            self.turn_away(format_args!("its review failed: {why:#}"));
            (
                StatusCode::SERVICE_UNAVAILABLE,
                "callers cannot be reviewed; the operator's log says why".to_owned(),
            )
        })?;
        self.verdicts.lock().remember(question, verdict.clone(), Instant::now());
        Ok(verdict)
    }

    async fn review(&self, token: &str, path: &str) -> Result<Verdict> {
        // The type of `token` differs between the versions of k8s-openapi.
        let review: TokenReview = serde_json::from_value(json!({"metadata": {}, "spec": {"token": token}}))?;
        let status = Api::all(self.client.clone()).create(&Default::default(), &review).await?.status;
        let Some(user) =
            status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user)
        else {
            return Ok(Verdict::Unknown);
        };
        let spec = SubjectAccessReviewSpec {
            user: user.username.clone(),
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            non_resource_attributes: Some(NonResourceAttributes {
                path: Some(path.into()),
                verb: Some("get".into()),
            }),
            resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let status = Api::all(self.client.clone()).create(&Default::default(), &review).await?.status;
        Ok(match status.is_some_and(|status| status.allowed) {
            true => Verdict::Allowed,
            false => Verdict::Denied(user.username.unwrap_or_default()),
        })
    }
}

fn bearer_token(request: &Request<()>) -> Option<&str> {
    let (scheme, token) =
        request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
