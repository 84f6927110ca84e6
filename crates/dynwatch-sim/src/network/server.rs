//! One API server, which may be down, starting, or cut off from etcd.

use std::{sync::Arc, time::Duration};

use dynwatch_model::{Answer, CRDS, Catalog, Cursor, Etcd, Kind, Request};
use fastrand::Rng;
use tokio::time::Instant;

use super::{OpenWatch, Reply, Sent};
use crate::{
    apps::{GROUP, KINDS},
    checks::Seen,
    state::{Shared, State},
};

/// A starting server refuses everything to a user whose rights come from a role, then knows no custom resources, and
/// then works while `/readyz` still fails.
const WITHOUT_ROLES: Duration = Duration::from_millis(200);
const WITHOUT_CRDS: Duration = Duration::from_millis(900);
const UNREADY: Duration = Duration::from_secs(4);
/// A server that has lost etcd repeats its last check for this long.
const READY_INTO_LAG: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    All,
    NotOnCrds,
    /// Only on the Lease.
    Revoked,
}

/// Where a replica's requests go.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub server: usize,
    /// It has connections to both servers, and mostly takes the one that it has last used.
    pub wanders: bool,
}

impl Route {
    pub(super) fn pick(&mut self, rng: &mut Rng) -> usize {
        if self.wanders && rng.u8(..4) == 0 {
            self.server = 1 - self.server;
        }
        self.server
    }
}

pub struct Server {
    pub(super) catalog: Arc<Catalog>,
    pub(super) starts: usize,
    /// `None` while it is down.
    up_since: Option<Instant>,
    down_until: Instant,
    pub lags_since: Option<Instant>,
    /// Its lag is over, but it has yet to take in the CRDs that have changed meanwhile.
    is_catching_up: bool,
    /// How many changes of CRDs it has taken in.
    crd_changes: u64,
}

impl Server {
    pub fn new(etcd: &Etcd) -> Self {
        let catalog = Catalog::read(etcd, None).into();
        Self {
            catalog,
            starts: 0,
            up_since: Some(Instant::now()),
            down_until: Instant::now(),
            lags_since: None,
            is_catching_up: false,
            crd_changes: 0,
        }
    }

    pub fn stop(&mut self, for_at_least: Duration) {
        self.down_until = self.down_until.max(Instant::now() + for_at_least);
        (self.up_since, self.lags_since) = (None, None);
    }

    pub fn start(&mut self, etcd: &Etcd) {
        if self.up_since.is_none() && Instant::now() >= self.down_until {
            self.catalog = Catalog::read(etcd, Some(&Catalog::new(Vec::new()))).into();
            (self.starts, self.up_since, self.lags_since) = (self.starts + 1, Some(Instant::now()), None);
        }
    }

    pub fn end_lag(&mut self, crd_changes: u64) {
        self.is_catching_up |= self.lags_since.take().is_some() && self.crd_changes != crd_changes;
    }

    pub(super) fn is_up_since_start(&self, starts: usize) -> bool {
        self.up_since.is_some() && self.starts == starts
    }

    fn has_run_for(&self, time: Duration) -> bool {
        self.up_since.is_some_and(|since| self.starts == 0 || since.elapsed() >= time)
    }

    /// Whether `/readyz` would answer 200 now, or may have within the second for which dynwatch relies on that.
    fn seems_well(&self) -> bool {
        self.has_run_for(UNREADY)
            && self.lags_since.is_none_or(|since| since.elapsed() < READY_INTO_LAG + Duration::from_secs(1))
    }

    /// Whether a request waits for etcd. Discovery, 404s and watches come from memory.
    pub(super) fn holds(&self, request: &Request) -> bool {
        self.lags_since.is_some_and(|since| match request.uri.path() {
            "/readyz" => since.elapsed() >= READY_INTO_LAG,
            _ => !request.is_watch() && self.catalog.find(request).is_ok(),
        })
    }
}

/// Has a server take in each change of a CRD, a moment later.
pub async fn follow_etcd(shared: Shared, number: usize) {
    let can_follow = move |state: &State| {
        let server = &state.servers[number];
        server.lags_since.is_none() && server.crd_changes != state.history.crd_changes
    };
    loop {
        shared.until(can_follow).await;
        shared.pause(1..100).await;
        let state = &mut *shared.lock();
        if can_follow(state) {
            let server = &mut state.servers[number];
            server.catalog = Catalog::read(&state.model.etcd, Some(&server.catalog)).into();
            (server.crd_changes, server.is_catching_up) = (state.history.crd_changes, false);
            state.announce();
        }
    }
}

impl State {
    pub(super) fn serve(&mut self, sent: &Sent) -> Reply {
        let (request, server) = (&sent.request, &self.servers[sent.server]);
        let is_refused = match self.rights {
            Rights::All => false,
            Rights::NotOnCrds => request.plural == CRDS,
            Rights::Revoked => {
                request.plural == CRDS || (request.group == GROUP && !request.plural.is_empty())
            }
        };
        if is_refused || !server.has_run_for(WITHOUT_ROLES) {
            return Answer::refusal(403, "Forbidden", "").into();
        }
        if request.uri.path() == "/readyz" {
            let is_ready = server.has_run_for(UNREADY);
            return if is_ready {
                Answer::ok("ok".into())
            } else {
                Answer { code: 500, body: "failed".into() }
            }
            .into();
        }

        let mut catalog = server.catalog.clone();
        if !server.has_run_for(WITHOUT_CRDS) {
            // Now and then discovery gives a false 404 instead.
            if request.group == GROUP && !(request.plural.is_empty() && self.rng.u8(..5) == 0) {
                return Answer::refusal(503, "ServiceUnavailable", "").retry_after(5).into();
            }
            catalog = catalog.without_custom_kinds().into();
        }
        if request.group == GROUP && request.plural.is_empty() && server.seems_well() {
            let is_behind = |plural| {
                let versions = |catalog: &Catalog| catalog.kind(plural).map(|kind| kind.versions.clone());
                versions(&catalog) != versions(&self.catalog)
            };
            // A kind that has never been found is known to have a CRD only through the CRD watch.
            let Seen { listed, watches_crds, .. } = &self.replicas[sent.replica].seen;
            let has_seen_crd =
                |plural| *watches_crds && listed.get(CRDS) > self.history.served_since.get(plural);
            let is_unknown = |plural| !listed.contains_key(plural) && !has_seen_crd(plural);
            let lacks_proof = |plural| !self.shows_crds() || is_unknown(plural);
            let misled = KINDS.into_iter().filter(|kind| lacks_proof(kind.0) && is_behind(kind.0));
            for (plural, _) in Vec::from_iter(misled) {
                self.replicas[sent.replica].seen.misled.insert(plural, self.trace.tick);
            }
        }
        let is_current =
            |kind: &Kind| self.catalog.kind(&kind.plural).is_some_and(|now| now.default == kind.default);
        match catalog.find(request) {
            Ok(kind)
                if request.is_whole_list()
                    && (self.servers[sent.server].is_catching_up || !self.knew_crd(sent.replica, kind))
                    && !is_current(kind) =>
            {
                self.replicas[sent.replica].seen.slipped_by.insert(kind.plural.clone(), false);
            }
            Ok(kind) if request.is_watch() => self.watch_opens(sent.replica, kind),
            Ok(kind) if request.is_whole_list() && request.parameter("continue").is_empty() => {
                self.schema_is_shown(sent.replica, kind);
            }
            _ => {}
        }
        if request.is_watch() {
            return match Cursor::open(&catalog, request) {
                Ok(cursor) => Reply::Watch(OpenWatch::new(self, sent, cursor).into()),
                Err(refusal) => refusal.into(),
            };
        }
        let answer = self.edit(|state| {
            let before = state.model.etcd.revision;
            let answer = state.model.answer_with(&catalog, request);
            state.check_carried_out(sent, before);
            answer
        });
        Reply::Whole { answer, etag: (request.uri.path() == "/apis").then(|| catalog.etag.clone()) }
    }
}
