//! Lists a collection and then watches it. It makes the requests that its [`Cursor`] asks for.

use std::{
    mem::replace,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Fault, Query, Report, Traffic, Transport,
    cursor::{Ask, Cursor},
    lines::Lines,
    wire::{Body, Line},
};
use crate::{
    base::{
        clock::{self, after, sleep_until},
        random,
    },
    object::{Lookup, Page, Record, WatchEvent},
};

pub(crate) enum Delivery<'a> {
    ListStarted,
    Page(Vec<Record>),
    ListEnded(&'a str),
    Changed(Record),
    Deleted(Record),
    Bookmark(&'a str),
}

pub(crate) struct Feed {
    transport: Arc<Transport>,
    pub query: Query,
    cursor: Cursor,
    /// The open watch.
    stream: Option<Box<Stream>>,
    /// There has been a 404 since a watch was last open.
    has_missed: bool,
}

impl Feed {
    pub fn new(transport: Arc<Transport>, query: Query) -> Self {
        Self { transport, query, cursor: Cursor::new(clock::now()), stream: None, has_missed: false }
    }

    /// Closes the watch, and lists when the backoff allows.
    pub fn relist(&mut self) {
        self.stream = None;
        self.cursor.relist();
    }

    pub fn is_watching(&self) -> bool {
        self.stream.is_some()
    }

    /// Cuts the backoff short.
    pub fn forgive(&mut self) {
        self.cursor.forgive(clock::now());
    }

    /// Makes one request, or reads the watch to its end. Safe to cancel: the next call goes on from the same place.
    pub async fn step(&mut self, cached: Lookup<'_>, deliver: &mut impl FnMut(Delivery<'_>)) -> Report {
        sleep_until(Some(self.cursor.due(clock::now()))).await;
        // The requests are boxed, or each idle watch would have room for them.
        let result = match self.cursor.begin(clock::now()) {
            Ask::List { token } => Box::pin(self.list(&token, deliver)).await,
            Ask::Check => Box::pin(self.query.sample(&self.transport))
                .await
                .map(|page| self.cursor.checked(&page.resource_version, clock::now())),
            Ask::Open => Box::pin(self.open()).await,
            Ask::Read { .. } => {
                let ended = self.read(cached, deliver).await;
                let (stream, now) = (self.stream.take(), clock::now());
                let report = self.cursor.watch_ended(ended, now);
                // The server may have gone long before its connection did.
                let was_lost = stream.is_some_and(|stream| self.transport.was_lost_since(stream.heard, now));
                if was_lost && !matches!(report, Report::Nothing) {
                    self.cursor.relist();
                }
                Ok(report)
            }
        };
        let report = result.unwrap_or_else(|fault| self.cursor.failed(fault, clock::now()));
        match &report {
            Report::Watching => self.has_missed = false,
            // One is routine when a kind goes. A second may mean that discovery has reached another server.
            Report::Failed { verb, fault } if fault.is_not_found() && replace(&mut self.has_missed, true) => {
                self.move_on(verb);
            }
            _ => {}
        }
        report
    }

    /// Leaves the connection on which `verb` has failed, since its server may be lagging.
    pub fn move_on(&self, verb: &str) {
        self.transport.move_on(if verb == "watch" { Traffic::Watch } else { Traffic::List });
    }

    async fn list(&mut self, token: &str, deliver: &mut impl FnMut(Delivery<'_>)) -> Result<Report, Fault> {
        if token.is_empty() {
            deliver(Delivery::ListStarted);
        }
        let page = match self.query.selection.changes_only {
            // All that it needs of a list is where to begin.
            true => {
                Page { records: Vec::new(), next: String::new(), ..self.query.sample(&self.transport).await? }
            }
            false => self.query.page(&self.transport, self.cursor.page_size(), token).await?,
        };
        deliver(Delivery::Page(page.records));
        if page.next.is_empty() {
            deliver(Delivery::ListEnded(&page.resource_version));
        }
        Ok(self.cursor.listed(page.next, page.resource_version, clock::now()))
    }

    async fn open(&mut self) -> Result<Report, Fault> {
        // The server ends the watch before our own limit, so longer silence means a dead connection.
        let limit = self.transport.limits.watch_timeout.as_secs();
        let (asked, seconds) = (clock::now(), random::number(limit / 2..=limit * 3 / 4).max(1));
        let (body, line) = self.query.watch(&self.transport, self.cursor.resource_version(), seconds).await?;
        let report = self.cursor.opened(asked, Duration::from_secs(seconds), clock::now());
        let lines = Lines::new(self.transport.limits.message_bytes);
        self.stream = matches!(report, Report::Watching)
            .then(|| Box::new(Stream { body, line, lines, heard: clock::now() }));
        Ok(report)
    }

    async fn read(
        &mut self,
        cached: Lookup<'_>,
        deliver: &mut impl FnMut(Delivery<'_>),
    ) -> Result<(), Fault> {
        let (Some(stream), cursor) = (&mut self.stream, &mut self.cursor) else { return Ok(()) };
        let mut scanner = self.query.scanner();
        let mut on_line = |line: &[u8]| {
            match scanner.event(line, cached).map_err(Fault::Malformed)? {
                WatchEvent::Error(status) => return Err(Fault::refused(status, None)),
                WatchEvent::Bookmark(version) => {
                    cursor.advance(&version);
                    deliver(Delivery::Bookmark(&version));
                }
                WatchEvent::Changed(record) => {
                    cursor.advance(record.resource_version());
                    deliver(Delivery::Changed(record));
                }
                WatchEvent::Deleted(record) => {
                    cursor.advance(record.resource_version());
                    deliver(Delivery::Deleted(record));
                }
            }
            Ok(())
        };
        stream.read(self.transport.limits.watch_timeout, &mut on_line).await
    }
}

struct Stream {
    body: Body,
    line: Line,
    lines: Lines,
    heard: Instant,
}

impl Stream {
    /// Reads until the server ends the watch.
    async fn read(
        &mut self,
        limit: Duration,
        on_line: &mut impl FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        // The timer is reset only when it fires, which is cheaper than on every chunk.
        let mut silence = std::pin::pin!(tokio::time::sleep(limit));
        loop {
            tokio::select! {
                biased;
                chunk = self.body.chunk() => match chunk.transpose()? {
                    Some(chunk) => {
                        self.heard = clock::now();
                        self.lines.push(&chunk, &mut *on_line)?;
                    }
                    None if self.lines.is_mid_line() => return Err(Fault::Malformed("a watch event is cut short".into())),
                    None => return Ok(()),
                },
                () = &mut silence => {
                    if clock::since(self.heard) >= limit {
                        self.line.give_up();
                        return Err(Fault::Silent(limit));
                    }
                    silence.as_mut().reset(after(self.heard, limit).into());
                }
            }
        }
    }
}
