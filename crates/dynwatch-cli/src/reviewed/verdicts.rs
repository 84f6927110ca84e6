//! What the API server has said of callers, and how often it may be asked. No I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use ring::digest::{SHA256, digest};

const ALLOWED_FOR: Duration = Duration::from_secs(60);
const REFUSED_FOR: Duration = Duration::from_secs(10);
/// How long a caller who was allowed may ask again ahead of strangers.
const FAMILIAR_FOR: Duration = Duration::from_secs(600);
/// Anyone can send tokens, and each new one costs the API server a request.
const REVIEWS_PER_SECOND: u32 = 10;
const MAX_VERDICTS: usize = 1024;

/// It holds only a digest of the token.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Question(Vec<u8>, &'static str);

impl Question {
    pub fn new(token: &str, path: &'static str) -> Self {
        Self(digest(&SHA256, token.as_bytes()).as_ref().into(), path)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Allowed,
    /// With the user's name.
    Denied(String),
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Lookup {
    Known(Verdict),
    Ask,
    TooMany,
}

/// The reviews of the current second.
struct Budget {
    since: Instant,
    spent: u32,
}

impl Budget {
    fn spend(&mut self, now: Instant) -> Lookup {
        if now - self.since >= Duration::from_secs(1) {
            *self = Self { since: now, spent: 0 };
        }
        if self.spent == REVIEWS_PER_SECOND {
            return Lookup::TooMany;
        }
        self.spent += 1;
        Lookup::Ask
    }
}

pub(super) struct Verdicts {
    known: HashMap<Question, (Verdict, Instant)>,
    /// Apart, so that a flood of bad tokens does not stop the scrapes.
    familiar: Budget,
    strangers: Budget,
}

impl Verdicts {
    pub fn new(now: Instant) -> Self {
        let budget = || Budget { since: now, spent: 0 };
        Self { known: HashMap::new(), familiar: budget(), strangers: budget() }
    }

    pub fn look_up(&mut self, question: &Question, now: Instant) -> Lookup {
        match self.known.get(question).map(|(verdict, at)| (verdict, now - *at)) {
            Some((Verdict::Allowed, age)) if age < ALLOWED_FOR => Lookup::Known(Verdict::Allowed),
            Some((Verdict::Allowed, age)) if age < FAMILIAR_FOR => self.familiar.spend(now),
            Some((verdict, age)) if age < REFUSED_FOR => Lookup::Known(verdict.clone()),
            _ => self.strangers.spend(now),
        }
    }

    pub fn remember(&mut self, question: Question, verdict: Verdict, now: Instant) {
        let lasts = |verdict: &Verdict| if *verdict == Verdict::Allowed { FAMILIAR_FOR } else { REFUSED_FOR };
        self.known.retain(|other, (verdict, at)| *other != question && now - *at < lasts(verdict));
        if self.known.len() < MAX_VERDICTS {
            self.known.insert(question, (verdict, now));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn question(token: impl ToString) -> Question {
        Question::new(&token.to_string(), "/metrics")
    }

    #[test]
    fn a_verdict_lasts_its_time_and_holds_for_one_path() {
        let start = Instant::now();
        let mut verdicts = Verdicts::new(start);
        verdicts.remember(question("good"), Verdict::Allowed, start);
        verdicts.remember(question("bad"), Verdict::Unknown, start);
        assert_eq!(verdicts.look_up(&Question::new("good", "/debug/history"), start), Lookup::Ask);
        for (token, seconds, expected) in [
            ("bad", 9, Lookup::Known(Verdict::Unknown)),
            ("bad", 10, Lookup::Ask),
            ("good", 59, Lookup::Known(Verdict::Allowed)),
            ("good", 60, Lookup::Ask),
        ] {
            assert_eq!(verdicts.look_up(&question(token), start + Duration::from_secs(seconds)), expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_flood_of_tokens_is_bounded_and_never_keeps_a_scraper_out(floods in vec((0..40u64, 0..60u32), 1..30)) {
            let mut now = Instant::now();
            let mut verdicts = Verdicts::new(now);
            verdicts.remember(question("scraper"), Verdict::Allowed, now);
            for (round, (pause, size)) in floods.into_iter().enumerate() {
                now += Duration::from_secs(pause);
                let mut reviews = 0;
                for stranger in (0..size).map(|number| question(format!("{round} {number}"))) {
                    if verdicts.look_up(&stranger, now) == Lookup::Ask {
                        reviews += 1;
                        verdicts.remember(stranger, Verdict::Unknown, now);
                    }
                }
                prop_assert!(reviews <= REVIEWS_PER_SECOND);
                match verdicts.look_up(&question("scraper"), now) {
                    Lookup::Ask => verdicts.remember(question("scraper"), Verdict::Allowed, now),
                    found => prop_assert_eq!(found, Lookup::Known(Verdict::Allowed)),
                }
            }
        }
    }
}
