//! The record of an episode: a line for all that happens, counts, and the first broken promise.

use std::{
    collections::BTreeMap,
    fmt::{self, Write as _},
    hash::{DefaultHasher, Hasher},
    io::Write as _,
    time::Duration,
};

use tokio::time::Instant;

/// The number of a line. Many things happen at one instant, so this is what orders them.
pub type Tick = u64;

pub struct Trace {
    pub tick: Tick,
    pub counts: BTreeMap<&'static str, u64>,
    pub violation: Option<String>,
    began: Instant,
    prints: bool,
    line: String,
    digest: DefaultHasher,
}

impl Trace {
    pub fn new(prints: bool) -> Self {
        let (counts, line, digest) = Default::default();
        Self { tick: 0, counts, violation: None, began: Instant::now(), prints, line, digest }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn note(&mut self, what: fmt::Arguments<'_>) -> Tick {
        let millis = self.elapsed().as_millis() as u64;
        self.line.clear();
        let _ = writeln!(self.line, "{}.{:03} {what}", millis / 1000, millis % 1000);
        self.digest.write(self.line.as_bytes());
        if self.prints {
            self.prints = std::io::stdout().write_all(self.line.as_bytes()).is_ok();
        }
        self.tick += 1;
        self.tick
    }

    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    /// A promise is broken. If a documented limit covers the case, that is counted instead.
    pub fn broken(&mut self, what: String, limit: Option<&'static str>) {
        self.note(format_args!("{}: {what}", limit.unwrap_or("VIOLATION")));
        match limit {
            Some(limit) => self.count(limit),
            None => _ = self.violation.get_or_insert(what),
        }
    }

    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }
}
