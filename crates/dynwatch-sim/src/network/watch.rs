//! The stream of an open watch.

use std::{io, time::Duration};

use bytes::Bytes;
use dynwatch_model::{CRDS, Cursor, Request};
use futures::{StreamExt, stream::BoxStream};
use tokio::time::Instant;

use super::{Effect, Sent, broken};
use crate::state::{Shared, State};

const BETWEEN_BOOKMARKS: Duration = Duration::from_secs(60);
/// A watch outlives a change of its CRD by this much.
const OUTLIVES_CRD: Duration = Duration::from_secs(1);
/// A client takes an end that comes this close to the time-out for that.
const TIMEOUT_SLACK: Duration = Duration::from_millis(100);

pub(super) struct OpenWatch {
    cursor: Cursor,
    request: Request,
    replica: usize,
    server: usize,
    /// How often the server had started, and the replica's connections been cut and silenced, when it was opened.
    starts: usize,
    cuts: usize,
    silences: usize,
    times_out: Instant,
    outlived: Option<Instant>,
    next_bookmark: Instant,
}

enum Next {
    Chunk(String),
    End,
    Broken,
    /// Until then, or until something changes.
    Wait(Instant),
    Silent,
}

impl OpenWatch {
    pub fn new(state: &State, sent: &Sent, cursor: Cursor) -> Self {
        let (now, replica) = (Instant::now(), &state.replicas[sent.replica]);
        Self {
            cursor,
            request: sent.request.clone(),
            replica: sent.replica,
            server: sent.server,
            starts: state.servers[sent.server].starts,
            cuts: replica.cuts,
            silences: replica.silences,
            times_out: now
                + Duration::from_secs(sent.request.parameter("timeoutSeconds").parse().unwrap_or(1800)),
            outlived: None,
            next_bookmark: now + BETWEEN_BOOKMARKS,
        }
    }

    pub fn note_open(&self, state: &mut State, is_open: bool) {
        if self.request.plural == CRDS {
            state.replicas[self.replica].seen.watches_crds = is_open;
        }
    }

    pub fn chunks(self: Box<Self>, shared: Shared) -> BoxStream<'static, io::Result<Bytes>> {
        let next = async |(mut watch, shared): (Box<Self>, Shared)| {
            Some((watch.next(&shared).await?, (watch, shared)))
        };
        futures::stream::unfold((self, shared), next).boxed()
    }

    async fn next(&mut self, shared: &Shared) -> Option<io::Result<Bytes>> {
        let next = loop {
            let changed = shared.changed.notified();
            let next = self.poll(&mut shared.lock());
            match next {
                Next::Wait(until) => _ = tokio::time::timeout_at(until, changed).await,
                next => break next,
            }
        };
        let effect = shared.lock().effect_on(&self.request);
        if let Some(Effect::LateAnswer(millis)) = effect {
            shared.pause(1..millis).await;
        }
        // What is still on its way is lost with the connection.
        let next = self.loss(&shared.lock()).unwrap_or(next);
        if !matches!(next, Next::Chunk(_)) || self.cursor.has_expired {
            self.note_open(&mut shared.lock(), false);
        }
        let (replica, plural) = (self.replica, &self.request.plural);
        let note =
            |what: &str| shared.lock().trace.note(format_args!("r{replica} < {plural} {}", what.trim_end()));
        match next {
            Next::Chunk(chunk) => {
                note(&chunk);
                Some(Ok(chunk.into()))
            }
            Next::End => {
                note("ends");
                if Instant::now() + TIMEOUT_SLACK >= self.times_out {
                    shared.lock().schema_is_shown(replica, &self.cursor.kind);
                }
                None
            }
            Next::Broken => {
                note("breaks");
                Some(Err(broken("connection reset")))
            }
            Next::Silent | Next::Wait(_) => std::future::pending().await,
        }
    }

    fn loss(&self, state: &State) -> Option<Next> {
        let replica = &state.replicas[self.replica];
        if replica.silences != self.silences {
            return Some(Next::Silent);
        }
        (replica.cuts != self.cuts || !state.servers[self.server].is_up_since_start(self.starts))
            .then_some(Next::Broken)
    }

    fn poll(&mut self, state: &mut State) -> Next {
        if let Some(loss) = self.loss(state) {
            return loss;
        }
        let (server, now, kind) = (&state.servers[self.server], Instant::now(), self.cursor.kind.clone());
        if server.catalog.kind(&kind.plural).is_none_or(|current| current.definition != kind.definition) {
            self.outlived.get_or_insert(now + OUTLIVES_CRD);
        }
        if self.cursor.has_expired {
            return Next::End;
        }
        if server.lags_since.is_none() {
            let mut events = self.cursor.advance(&state.model.etcd);
            if events.is_empty() && now >= self.next_bookmark {
                self.next_bookmark = now + BETWEEN_BOOKMARKS;
                events.push(self.cursor.bookmark());
            }
            if !events.is_empty() {
                return Next::Chunk(events.iter().map(|event| format!("{event}\n")).collect());
            }
        }
        let ends = self.outlived.map_or(self.times_out, |outlived| outlived.min(self.times_out));
        if now < ends {
            return Next::Wait(if now < self.next_bookmark { ends.min(self.next_bookmark) } else { ends });
        }
        Next::End
    }
}
