//! Decides when a CA is replaced. No I/O. Times are in seconds since 1970.
//!
//! Halfway through a CA's life, the next is added to the bundle. It signs only once every `caBundle` has held it for an
//! overlap, so that all API servers know it. The one before stays in the bundle, for replicas that lag.

use dynwatch::Failure;
use serde::{Deserialize, Serialize};

use super::Authority;

const LONGEST_OVERLAP: u64 = 3600;

/// What all replicas share. This is the format in the Secret.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Authorities {
    pub current: Authority,
    next: Option<Authority>,
    /// Since when every `caBundle` has held `next`.
    trusted_since: Option<u64>,
    /// Only its certificate.
    previous: Option<String>,
}

pub(crate) enum Next {
    Store(Box<Authorities>),
    /// Unless something changes first.
    WaitUntil(u64),
}

impl Authorities {
    pub fn new(current: Authority) -> Self {
        Self { current, next: None, trusted_since: None, previous: None }
    }

    pub fn bundle(&self) -> String {
        let next = self.next.as_ref().map(|next| &next.certificate);
        String::from_iter(self.previous.iter().chain([&self.current.certificate]).chain(next).cloned())
    }

    /// `is_trusted` says whether every `caBundle` is [`Self::bundle`].
    pub fn advance(
        &self,
        now: u64,
        lifetime: u64,
        is_trusted: bool,
        generate: impl FnOnce() -> Result<Authority, Failure>,
    ) -> Result<Next, Failure> {
        let Authority { certificate, created, expires, .. } = &self.current;
        let life = expires.saturating_sub(*created).min(lifetime);
        let trusted_since = is_trusted.then(|| self.trusted_since.unwrap_or(now));
        let due = match self.next {
            None => created.saturating_add(life / 2),
            Some(_) => {
                trusted_since.map_or(u64::MAX, |since| since.saturating_add((life / 6).min(LONGEST_OVERLAP)))
            }
        };
        let (due, next) = (due.min(*expires), self.next.clone().filter(|next| now < next.expires));
        Ok(Next::Store(Box::new(match next {
            None if now >= *expires => Self::new(generate()?),
            None if now >= due || self.next.is_some() => {
                Self { next: Some(generate()?), trusted_since: None, ..self.clone() }
            }
            Some(next) if now >= due => Self { previous: Some(certificate.clone()), ..Self::new(next) },
            Some(_) if trusted_since != self.trusted_since => Self { trusted_since, ..self.clone() },
            _ => return Ok(Next::WaitUntil(due)),
        })))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const LIFETIME: u64 = 600;
    /// Less than the overlap of 100.
    const LAG: usize = 90;

    fn made_at(now: u64) -> Authority {
        Authority {
            certificate: format!("<{now}>"),
            key: String::new(),
            created: now,
            expires: now + LIFETIME,
        }
    }

    /// Gives the time to wait for.
    fn settle(stored: &mut Authorities, now: u64, mut is_trusted: impl FnMut(&Authorities) -> bool) -> u64 {
        for _ in 0..5 {
            match stored.advance(now, LIFETIME, is_trusted(stored), || Ok(made_at(now))).unwrap() {
                Next::Store(next) => *stored = *next,
                Next::WaitUntil(due) => return due,
            }
        }
        panic!("it does not come to rest");
    }

    #[test]
    fn an_overlap_that_release_0_2_has_begun_goes_on() {
        let authority = r#"{"certificate": "", "key": "", "created": 0, "expires": 600}"#;
        let stored = format!(r#"{{"current": {authority}, "next": {authority}, "trustedSince": 300}}"#);
        assert_eq!(settle(&mut serde_json::from_str(&stored).unwrap(), 350, |_| true), 400);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// In each spell of 200 s, there is a time in which `caBundle` cannot be written.
        #[test]
        fn a_lagging_server_trusts_a_lagging_replica(spells in vec((0..80u64, 0..120u64), 15)) {
            let mut stored = Authorities::new(made_at(0));
            let (mut injected, mut past) = (stored.bundle(), Vec::new());
            for now in 0..3000 {
                let (start, length) = spells[now as usize / 200];
                let due = settle(&mut stored, now, |stored| {
                    if !(start..start + length).contains(&(now % 200)) {
                        injected = stored.bundle();
                    }
                    injected == stored.bundle()
                });
                prop_assert!(now < due && due <= stored.current.expires);
                past.push((injected.clone(), stored.current.clone()));
                let (lagging, latest) = (&past[past.len().saturating_sub(LAG)], &past[past.len() - 1]);
                prop_assert!(lagging.0.contains(&latest.1.certificate), "a server at {now}");
                prop_assert!(latest.0.contains(&lagging.1.certificate), "a replica at {now}");
            }
            prop_assert!(stored.current.created > 2000);
        }

        #[test]
        fn after_any_pause_the_ca_is_valid(pauses in vec((0..2 * LIFETIME, any::<bool>()), 1..20)) {
            let (mut stored, mut now) = (Authorities::new(made_at(0)), 0);
            for (pause, is_trusted) in pauses {
                now += pause;
                prop_assert!(settle(&mut stored, now, |_| is_trusted) > now);
                prop_assert!(stored.current.expires > now && stored.bundle().contains(&stored.current.certificate));
            }
        }
    }
}
