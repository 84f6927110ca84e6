//! A whole API server in memory: the model with the built-in kinds, behind the checks that come before storage.

mod access;
mod admission;
mod crds;
mod limits;

use std::{
    collections::BTreeSet,
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use http::{Method, Response};
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;

pub use self::access::Account;
use crate::{
    Answer, Body, CRDS, Catalog, Key, Model, NAMESPACES, Request, Server, built_in, client_from,
    plain_response,
};

/// Without any, a client in a loop would keep a paused clock from ever moving.
const LATENCY: Duration = Duration::from_millis(1);

/// The wall time, and what tokio's paused clock has skipped.
pub fn now() -> Timestamp {
    let skipped = tokio::time::Instant::now().into_std().saturating_duration_since(Instant::now());
    Timestamp::try_from(SystemTime::now() + skipped).unwrap_or(Timestamp::MAX)
}

/// Why a request does not get to the storage.
enum Refusal {
    /// As a real server would answer.
    Real(Answer),
    /// What the request needs, in words.
    NotModelled(String),
}

impl From<Answer> for Refusal {
    fn from(answer: Answer) -> Self {
        Self::Real(answer)
    }
}

pub struct ControlPlane {
    server: Server,
    not_modelled: Mutex<BTreeSet<String>>,
}

impl Default for ControlPlane {
    fn default() -> Self {
        static CLUSTERS: AtomicU32 = AtomicU32::new(0);
        let mut model = Model {
            cluster: CLUSTERS.fetch_add(1, Relaxed),
            lacks_controller_manager: true,
            time: now().as_second(),
            ..Model::default()
        };
        model.etcd.built_in_kinds = built_in::kinds();
        let server = Server::of(model);
        for name in ["default", "kube-node-lease", "kube-public", "kube-system"] {
            let key = Key::new(NAMESPACES, "", name);
            let request =
                Request::about(&key, Method::POST, "kube-apiserver", json!({"metadata": {"name": name}}));
            server.edit(|model, catalog| model.act(catalog, request));
        }
        Self { server, not_modelled: Mutex::default() }
    }
}

impl ControlPlane {
    /// Without an account, it has every right. It does not keep the server alive.
    pub fn client(self: &Arc<Self>, account: Option<Account>) -> kube::Client {
        let plane = Arc::downgrade(self);
        let namespace = account.as_ref().map_or("default".into(), |account| account.namespace.clone());
        client_from(&namespace, move |request| {
            let plane = plane.clone();
            let account = account.clone();
            async move {
                tokio::time::sleep(LATENCY).await;
                let plane = plane
                    .upgrade()
                    .ok_or_else(|| io::Error::other("the cluster in memory has been dropped"))?;
                plane.respond(account.as_ref(), request)
            }
        })
    }

    /// From now on, garbage is collected and deleted namespaces are emptied.
    pub fn start_controller_manager(&self) {
        self.server.edit(|model, _| model.lacks_controller_manager = false);
        self.run_controllers();
    }

    /// A line for each request so far that needs what is not modelled.
    pub fn not_modelled(&self) -> Vec<String> {
        self.not_modelled.lock().iter().cloned().collect()
    }

    fn respond(&self, account: Option<&Account>, mut request: Request) -> io::Result<Response<Body>> {
        let answered = self.server.edit(|model, catalog| {
            model.time = now().as_second();
            admit(model, catalog, account, &mut request)
        });
        let response = match answered {
            Ok(None) => self.server.respond(&request),
            Ok(Some(answer)) | Err(Refusal::Real(answer)) => plain_response(Some(answer)),
            Err(Refusal::NotModelled(what)) => {
                let line = format!("{} {} needs {what}", request.method, request.uri.path());
                let message = format!("{line}, which the server in memory does not model");
                self.not_modelled.lock().insert(line);
                plain_response(Some(Answer::refusal(501, "NotImplemented", "").saying(message)))
            }
        };
        if request.is_write() {
            if request.plural == CRDS {
                self.server.edit(|model, _| crds::establish(model, &request.key().name));
            }
            self.run_controllers();
        }
        response
    }

    fn run_controllers(&self) {
        let step = |model: &mut Model, catalog: &Catalog| {
            let may_have_work =
                !model.lacks_controller_manager || catalog.kinds.iter().any(|kind| kind.is_terminating);
            may_have_work && model.collect(catalog, |_| 0)
        };
        while self.server.edit(step) {}
    }
}

/// Gives the answer if the storage has no part in it.
fn admit(
    model: &mut Model,
    catalog: &Catalog,
    account: Option<&Account>,
    request: &mut Request,
) -> Result<Option<Answer>, Refusal> {
    limits::check_form(request)?;
    if request.plural.is_empty() {
        return Ok(None);
    }
    if request.plural == "selfsubjectaccessreviews" && request.group == "authorization.k8s.io" {
        return access::review(model, account, request).map(Some);
    }
    account.map_or(Ok(()), |account| account.authorize(model, request))?;
    let kind = catalog.find(request)?;
    if request.subresource == "finalize" && kind.collection == NAMESPACES {
        return admission::finalize_namespace(model, kind, request).map(Some);
    }
    limits::check_target(kind, request)?;
    if !request.is_write() && kind.built_in_name() == "clusterroles" {
        access::refuse_built_in_role(model, &request.name)?;
    }
    if !request.is_write() || request.method == Method::DELETE {
        return Ok(None);
    }
    admission::name_object(model, kind, request)?;
    if request.method == Method::POST
        || (request.subresource.is_empty() && model.etcd.get(&kind.key(request)).is_none())
    {
        if request.method != Method::POST && (request.is_apply() || request.method == Method::PUT) {
            account.map_or(Ok(()), |account| account.authorize_verb(model, request, "create"))?;
        }
        admission::check_namespace(model, catalog, kind, request)?;
    }
    let is_crd = kind.collection == CRDS;
    if is_crd || kind.group == access::RBAC {
        let result = match request.method {
            Method::POST => request.body.clone(),
            _ => model.write(kind, &request.as_dry_run())?.body,
        };
        match is_crd {
            true => crds::validate(kind, &result)?,
            false => access::check_grant(model, account, kind, &request.namespace, &result)?,
        }
    }
    Ok(None)
}
