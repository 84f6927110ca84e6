//! Lists a collection and then watches it, one step at a time, with its own backoff.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http_body_util::BodyExt;
use kube::client::Body;

use super::{Fault, Query, Transport, lines::Lines, transport::broken};
use crate::{
    object::{Page, Record, WatchEvent},
    pace::{Backoff, Throttle},
    tasks::{after, sleep_until},
};

const PAGE_SIZE: u32 = 500;
/// Doubled by jitter, the last delay still notices a granted role within 30 seconds.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(10));
/// A watch that lasted this long starts the backoff over.
const HEALTHY_SPELL: Duration = Duration::from_secs(2);

pub(crate) enum Delivery<'a> {
    ListStarted,
    Page(Vec<Record>),
    ListEnded(&'a str),
    Changed(Record),
    Deleted(Record),
    Bookmark(&'a str),
}

#[derive(Debug)]
pub(crate) enum Report {
    Listed,
    Watching,
    EndedEarly,
    Failed {
        verb: &'static str,
        fault: Fault,
    },
    /// Routine: a watch timed out, or a list is due.
    Nothing,
}

struct Stream {
    body: Body,
    lines: Lines,
    opened: Instant,
    times_out: Instant,
}

enum Cursor {
    /// Holds the continue token. Pages take effect as they come, so no watch may resume meanwhile.
    List(String),
    /// After a broken connection: a server restored from a backup would hold our watch in silence.
    Check,
    Open,
    Stream(Box<Stream>),
}

pub(crate) struct Feed {
    transport: Arc<Transport>,
    pub query: Query,
    cursor: Cursor,
    resource_version: String,
    page_size: u32,
    backoff: Backoff,
    retry_at: Instant,
    /// Set by `Retry-After`. Unlike the backoff, no hint cuts it short.
    throttled_until: Instant,
    lists: Throttle,
}

impl Feed {
    pub fn new(transport: Arc<Transport>, query: Query) -> Self {
        Self {
            transport,
            query,
            cursor: Cursor::List(String::new()),
            resource_version: String::new(),
            page_size: PAGE_SIZE,
            backoff: Backoff::jittered(BACKOFF.0, BACKOFF.1),
            retry_at: Instant::now(),
            throttled_until: Instant::now(),
            lists: Throttle::new(10, Duration::from_millis(200)),
        }
    }

    /// Closes the watch, and lists when the backoff allows.
    pub fn relist(&mut self) {
        self.cursor = Cursor::List(String::new());
    }

    /// Something has changed, so earlier failures say nothing about the next try.
    pub fn forgive(&mut self) {
        self.backoff.reset();
        self.retry_at = Instant::now();
    }

    /// Safe to cancel: the next call goes on from the same place.
    pub async fn step(&mut self, deliver: &mut impl FnMut(Delivery<'_>)) -> Report {
        sleep_until(Some(self.retry_at.max(self.throttled_until))).await;
        let (verb, result) = match &self.cursor {
            Cursor::List(token) => ("list", self.list(token.clone(), deliver).await),
            Cursor::Check => ("list", self.check().await),
            Cursor::Open => ("watch", self.open().await),
            Cursor::Stream(_) => ("watch", self.stream(deliver).await),
        };
        result.unwrap_or_else(|fault| self.recover(verb, fault))
    }

    /// Lists `query` whole. On success the feed goes on from there, and on failure from where it was.
    pub async fn switch(&mut self, query: Query) -> Result<(Vec<Record>, String), Fault> {
        // The store follows one list at a time, so one that is under way has to start over.
        if matches!(self.cursor, Cursor::List(_)) {
            self.relist();
        }
        sleep_until(Some(self.throttled_until)).await;
        self.lists.admit().await;
        let (mut records, mut token) = (Vec::new(), String::new());
        loop {
            let page = self.page(Some(&query), &token).await.inspect_err(|fault| self.heed(fault))?;
            records.extend(page.records);
            token = page.next;
            if token.is_empty() {
                (self.query, self.cursor) = (query, Cursor::Open);
                self.resource_version.clone_from(&page.resource_version);
                self.forgive();
                return Ok((records, page.resource_version));
            }
        }
    }

    async fn page(&mut self, other: Option<&Query>, token: &str) -> Result<Page, Fault> {
        loop {
            match other.unwrap_or(&self.query).page(&self.transport, self.page_size, token).await {
                Err(Fault::TooLarge(_)) if self.page_size > 1 => self.page_size = self.page_size.div_ceil(8),
                Ok(page) if !token.is_empty() && page.next == token => {
                    return Err(Fault::Malformed("the list repeats a page".into()));
                }
                page => return page,
            }
        }
    }

    async fn list(&mut self, token: String, deliver: &mut impl FnMut(Delivery<'_>)) -> Result<Report, Fault> {
        if token.is_empty() {
            self.lists.admit().await;
            deliver(Delivery::ListStarted);
        }
        let page = self.page(None, &token).await?;
        deliver(Delivery::Page(page.records));
        if page.next.is_empty() {
            deliver(Delivery::ListEnded(&page.resource_version));
            (self.cursor, self.resource_version, self.page_size) =
                (Cursor::Open, page.resource_version, PAGE_SIZE);
        } else {
            self.cursor = Cursor::List(page.next);
        }
        Ok(Report::Listed)
    }

    async fn check(&mut self) -> Result<Report, Fault> {
        let current = self.query.sample(&self.transport).await?.resource_version;
        match (current.parse::<u64>(), self.resource_version.parse::<u64>()) {
            (Ok(current), Ok(ours)) if current < ours => self.relist(),
            _ => self.cursor = Cursor::Open,
        }
        Ok(Report::Listed)
    }

    async fn open(&mut self) -> Result<Report, Fault> {
        // The server ends the watch before our own limit, so longer silence means a dead connection.
        let limit = self.transport.limits.watch_timeout.as_secs();
        let seconds = fastrand::u64(limit / 2..=limit * 3 / 4).max(1);
        let times_out = after(Instant::now(), Duration::from_secs(seconds) - Duration::from_millis(100));
        let body = self.query.watch(&self.transport, &self.resource_version, seconds).await?;
        let lines = Lines::new(self.transport.limits.message_bytes);
        self.cursor = Cursor::Stream(Box::new(Stream { body, lines, opened: Instant::now(), times_out }));
        Ok(Report::Watching)
    }

    async fn stream(&mut self, deliver: &mut impl FnMut(Delivery<'_>)) -> Result<Report, Fault> {
        let Cursor::Stream(stream) = &mut self.cursor else { return Ok(Report::Nothing) };
        let mut scanner = self.query.scanner();
        let resource_version = &mut self.resource_version;
        let mut advance = |to: &str| {
            if !to.is_empty() {
                to.clone_into(resource_version);
            }
        };
        let mut on_line = |line: &[u8]| {
            match scanner.event(line).map_err(Fault::Malformed)? {
                WatchEvent::Error(status) => return Err(Fault::refused(status, None)),
                WatchEvent::Bookmark(version) => {
                    advance(&version);
                    deliver(Delivery::Bookmark(&version));
                }
                WatchEvent::Changed(record) => {
                    advance(record.resource_version());
                    deliver(Delivery::Changed(record));
                }
                WatchEvent::Deleted(record) => {
                    advance(record.resource_version());
                    deliver(Delivery::Deleted(record));
                }
            }
            Ok(())
        };
        let result = stream.read(self.transport.limits.watch_timeout, &mut on_line).await;
        let (lasted, early) = (stream.opened.elapsed(), Instant::now() < stream.times_out);
        self.cursor = Cursor::Open;
        if lasted >= HEALTHY_SPELL || !early {
            self.backoff.reset();
        }
        result?;
        if early {
            self.retry_at = Instant::now() + self.backoff.next();
        }
        Ok(if early { Report::EndedEarly } else { Report::Nothing })
    }

    fn heed(&mut self, fault: &Fault) {
        self.throttled_until = Instant::now() + fault.retry_after();
    }

    fn recover(&mut self, verb: &'static str, fault: Fault) -> Report {
        let first = self.backoff.is_fresh();
        self.retry_at = Instant::now() + self.backoff.next();
        self.heed(&fault);
        let listing = matches!(self.cursor, Cursor::List(_));
        // Resuming would meet the same bad event again.
        let poisoned = matches!(fault, Fault::Malformed(_) | Fault::TooLarge(_));
        if listing || poisoned || fault.is_expired() || fault.is_not_found() {
            self.relist();
        } else if matches!(fault, Fault::Broken(_)) {
            self.cursor = Cursor::Check;
        }
        if first && fault.is_expired() {
            self.retry_at = Instant::now();
            return Report::Nothing;
        }
        Report::Failed { verb, fault }
    }
}

impl Stream {
    /// Reads until the server ends the watch.
    async fn read(
        &mut self,
        limit: Duration,
        on_line: &mut impl FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut heard = Instant::now();
        // Moved only when it fires, which is cheaper than on every chunk.
        let mut silence = std::pin::pin!(tokio::time::sleep(limit));
        loop {
            tokio::select! {
                biased;
                frame = self.body.frame() => match frame {
                    Some(frame) => {
                        heard = Instant::now();
                        let chunk = frame.map_err(|error| broken(&error))?.into_data().unwrap_or_default();
                        self.lines.push(&chunk, &mut *on_line)?;
                    }
                    None if self.lines.is_mid_line() => return Err(Fault::Malformed("a watch event is cut short".into())),
                    None => return Ok(()),
                },
                () = &mut silence => {
                    if heard.elapsed() >= limit {
                        return Err(Fault::Broken(format!("the watch was silent for {limit:?}")));
                    }
                    silence.as_mut().reset(after(heard, limit).into());
                }
            }
        }
    }
}
