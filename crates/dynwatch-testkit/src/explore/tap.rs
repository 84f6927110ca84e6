//! Sits in the proxies of one run. It records what goes through, and springs a fault at a write.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderValue, Method, Request, Response, header};
use http_body_util::BodyExt;
use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::Notify, time::Instant};
use tokio_util::task::TaskTracker;

use super::{
    outcome::{Names, Recording, changed_paths},
    trial::{Mishap, Write},
    undo::{Start, Touched, call, list},
};
use crate::{
    Proxy, Result,
    connection::Access,
    flat::{EDIT_LABEL, fields},
    manifest::text,
    relay::{self, Body},
    target::{CRDS, Id, Target},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caller {
    Operator,
    Scenario,
}

/// A mishap, and the write that it waits for.
pub(super) struct Trap {
    pub mishap: Mishap,
    pub write: Write,
    /// How many such writes are still to come, up to and with the one that it strikes.
    pub left: usize,
    pub names: Names,
}

#[derive(Default)]
pub(super) struct Log {
    pub recording: Recording,
    pub touched: BTreeMap<Id, Touched>,
    /// What has gone with a CRD. It is put back too, but not compared.
    pub bystanders: BTreeMap<Id, Touched>,
    pub scenario_writes: Vec<(Id, Request<Bytes>)>,
    pub step: usize,
    traps: Vec<Trap>,
    /// How many faults have struck.
    pub strikes: usize,
    /// Between a crash and the next start.
    pub is_dead: bool,
    /// From the removal of an optional kind until the next step. The UIDs of new objects then go to `stand_ins`.
    pub is_kind_away: bool,
    stand_ins: BTreeSet<String>,
    /// `None` from a start of the operator until its first request for objects.
    pub last_activity: Option<Instant>,
    open_requests: usize,
}

pub(super) struct Tap {
    pub admin: Client,
    start: Start,
    pub log: Mutex<Log>,
    pub crashed: Notify,
    /// Writes go on when their sender has crashed, and must still be recorded.
    pub writes: TaskTracker,
}

/// Counts as activity for as long as it lives.
struct Busy(Arc<Tap>);

impl Drop for Busy {
    fn drop(&mut self) {
        let mut log = self.0.log.lock();
        log.open_requests -= 1;
        log.stir();
    }
}

impl Log {
    /// Starts the time of silence over.
    pub fn stir(&mut self) {
        self.last_activity.iter_mut().for_each(|last| *last = Instant::now());
    }

    pub fn is_silent_for(&self, time: Duration) -> bool {
        self.open_requests == 0
            && !self.is_dead
            && self.last_activity.is_some_and(|last| last.elapsed() >= time)
    }

    /// Notes a write of the operator. Gives its position, and what is to befall it.
    fn begin_write(&mut self, write: Write) -> (usize, Option<Mishap>) {
        let is_awaited = |trap: &mut Trap| {
            trap.left -= usize::from(trap.names.of_write(&write) == trap.write);
            trap.left == 0
        };
        let mishap = self.traps.extract_if(.., is_awaited).last().map(|trap| trap.mishap);
        self.strikes += usize::from(mishap.is_some());
        self.recording.writes.push(write);
        (self.recording.writes.len() - 1, mishap)
    }

    fn stored(&mut self, target: Target, object: &Value, is_new: bool) {
        let (id, uid) = (target.id.clone(), text(&object["metadata"]["uid"]));
        if is_new && self.is_kind_away {
            self.stand_ins.insert(uid.into());
        }
        self.touched.entry(id.clone()).or_insert(Touched { target, original: None });
        for (path, value) in fields(object).into_iter().filter(|_| id.is_compared()) {
            self.recording.values.entry((id.clone(), uid.into(), path)).or_default().insert(value);
        }
    }
}

impl Tap {
    pub async fn new(admin: Client, traps: Vec<Trap>) -> Result<Arc<Self>> {
        let (log, start) = (Log { traps, ..Log::default() }.into(), Start::now(&admin).await?);
        Ok(Arc::new(Self { admin, start, log, crashed: Notify::new(), writes: TaskTracker::new() }))
    }

    pub async fn proxy(self: &Arc<Self>, access: Access, client: Client, caller: Caller) -> Result<Proxy> {
        let tap = self.clone();
        let forward = move |_, request| tap.clone().forward(caller, client.clone(), request).boxed();
        Proxy::start_with(access, Arc::new(forward)).await
    }

    async fn forward(
        self: Arc<Self>,
        caller: Caller,
        client: Client,
        request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let target = Target::of(request.uri().path());
        let is_work =
            caller == Caller::Operator && target.as_ref().is_some_and(|target| target.id.is_compared());
        let busy = {
            let mut log = self.log.lock();
            if caller == Caller::Operator && log.is_dead {
                return Err(io::Error::other("the operator has crashed"));
            }
            is_work.then(|| {
                (log.open_requests, log.last_activity) = (log.open_requests + 1, Some(Instant::now()));
                Busy(self.clone())
            })
        };
        let has = |parameter: &str| {
            request.uri().query().unwrap_or("").split('&').any(|pair| pair.starts_with(parameter))
        };
        let (is_watch, is_dry_run) = (has("watch=true") || has("watch=1"), has("dryRun="));
        match target {
            Some(target) if request.method() != Method::GET && !is_dry_run => {
                let tap = self.clone();
                let writing = async move { (tap.write(caller, &client, target, request).await, busy).0 };
                self.writes.spawn(writing).await?
            }
            Some(target) if is_work && is_watch => {
                let note = move |frame: hyper::body::Frame<Bytes>| {
                    let is_bookmark =
                        frame.data_ref().is_some_and(|data| data.starts_with(br#"{"type":"BOOKMARK""#));
                    let log = &mut *self.log.lock();
                    if !is_bookmark && log.step > 0 {
                        log.recording.events.insert((log.step, target.id.resource.clone()));
                        log.stir();
                    }
                    frame
                };
                Ok(relay::pass_on(client, request).await?.map(|body| body.map_frame(note).boxed_unsync()))
            }
            _ => relay::pass_on(client, request).await,
        }
    }

    async fn write(
        &self,
        caller: Caller,
        client: &Client,
        mut target: Target,
        mut request: Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let method = request.method().clone();
        let write =
            Write { method: method.clone(), id: target.id.clone(), subresource: target.subresource.clone() };
        let is_work = caller == Caller::Operator && target.id.is_compared();
        let (position, mishap) = is_work.then(|| self.log.lock().begin_write(write)).unzip();
        let mishap = mishap.flatten();
        if mishap == Some(Mishap::CrashBefore) {
            return Err(self.crash(&mut self.log.lock()));
        }
        let before = self.read_first(&target).await.map_err(io::Error::other)?;
        if method == Method::DELETE && target.id.name.is_empty() {
            for doomed in list(&self.admin, &request.uri().to_string()).await.map_err(io::Error::other)? {
                self.log.lock().touched.entry(doomed.target.id.clone()).or_insert(doomed);
            }
        }
        if mishap == Some(Mishap::Edit) {
            self.edit(before.is_some().then_some(&target)).await.map_err(io::Error::other)?;
        }

        // A client that prefers protobuf takes JSON too.
        request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static("application/json"));
        let (head, body) = relay::forward(client, request.clone()).await?.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let (object, log) =
            (serde_json::from_slice::<Value>(&body).unwrap_or_default(), &mut *self.log.lock());
        if head.status.is_success() {
            if method == Method::DELETE {
                let is_news = before.as_ref().is_none_or(|before| {
                    before["metadata"]["deletionTimestamp"].is_null()
                        && !log.stand_ins.contains(text(&before["metadata"]["uid"]))
                });
                log.recording.deletions.extend((is_work && is_news).then(|| target.id.clone()));
            } else if object["metadata"]["uid"].is_string()
                && matches!(target.subresource.as_str(), "" | "status")
            {
                if target.id.name.is_empty() {
                    target.id.name = text(&object["metadata"]["name"]).into();
                }
                log.stored(target.clone(), &object, before.is_none());
                log.recording
                    .changed
                    .extend(position.zip(before.map(|before| changed_paths(&before, &object))));
            }
            log.scenario_writes.extend((caller == Caller::Scenario).then_some((target.id, request)));
        }
        match mishap {
            Some(Mishap::CrashAfter) => Err(self.crash(log)),
            Some(Mishap::LostAnswer) => Err(io::Error::other("the answer is lost")),
            _ => Ok(Response::from_parts(head, relay::whole(http::StatusCode::OK, body).into_body())),
        }
    }

    fn crash(&self, log: &mut Log) -> io::Error {
        log.is_dead = true;
        self.crashed.notify_one();
        io::Error::other("the operator has crashed")
    }

    /// The object before a write. Its state before the run's first is kept, to be put back.
    async fn read_first(&self, target: &Target) -> Result<Option<Value>> {
        if target.id.name.is_empty() {
            return Ok(None);
        }
        let before = call(&self.admin, Method::GET, &target.object_path(), Value::Null).await?;
        let is_known = {
            let log = self.log.lock();
            log.touched.contains_key(&target.id) || log.bystanders.contains_key(&target.id)
        };
        let original = match &before {
            Some(object) if !is_known && self.start.is_before(&self.admin, target, object).await => None,
            _ => before.clone(),
        };
        let mut log = self.log.lock();
        let touched = log.touched.entry(target.id.clone());
        // The version that was last written is the one most likely to be served at the end.
        touched.or_insert(Touched { target: target.clone(), original }).target = target.clone();
        Ok(before)
    }

    /// Labels the object that is about to be written. If that is new, it labels those of the scenario, which are the
    /// ones being reconciled.
    async fn edit(&self, target: Option<&Target>) -> Result<()> {
        let paths = target.map(|target| BTreeSet::from([target.object_path()])).unwrap_or_else(|| {
            let log = self.log.lock();
            let written = log.scenario_writes.iter().filter(|(id, _)| id.resource != CRDS);
            written.filter_map(|(id, _)| Some(log.touched.get(id)?.target.object_path())).collect()
        });
        for path in paths {
            call(&self.admin, Method::PATCH, &path, json!({"metadata": {"labels": {EDIT_LABEL: "yes"}}}))
                .await?;
        }
        Ok(())
    }
}
