//! Faults that strike some of the requests for a while.

use dynwatch_model::{Answer, Request};
use tokio::time::Instant;

use crate::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Refused with this code before it does anything.
    Refused(u16),
    /// 429, with so many seconds in `Retry-After`.
    Throttled(u32),
    /// A gateway without a backend answers 404 for everything, or for all but `/readyz`.
    Gateway {
        passes_readyz: bool,
    },
    /// It is carried out, and the connection breaks.
    LostAnswer,
    CutShort,
    /// By up to so many milliseconds. For a watch, each batch of events is.
    LateAnswer(u64),
    LateRequest(u64),
}

impl Effect {
    /// The answer of something that stands before the server.
    pub(super) fn answer(self, request: &Request) -> Option<Answer> {
        match self {
            Self::Refused(code) => Some(Answer::refusal(code, "", "")),
            Self::Throttled(seconds) => {
                Some(Answer::refusal(429, "TooManyRequests", "").retry_after(seconds))
            }
            Self::Gateway { passes_readyz } if !(passes_readyz && request.uri.path() == "/readyz") => {
                Some(Answer::no_such_path())
            }
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Scope {
    All,
    Watches,
    Writes,
    Statuses,
    Discovery,
    Resource(&'static str),
}

#[derive(Debug)]
pub struct Fault {
    pub effect: Effect,
    pub scope: Scope,
    /// The share of the requests in its scope that it strikes.
    pub percent: u8,
    pub until: Instant,
}

impl State {
    pub(super) fn effect_on(&mut self, request: &Request) -> Option<Effect> {
        self.faults.retain(|fault| fault.until > Instant::now());
        let is_in = |scope| match scope {
            Scope::All => true,
            Scope::Watches => request.is_watch(),
            Scope::Writes => request.is_write(),
            Scope::Statuses => request.subresource == "status",
            Scope::Discovery => request.plural.is_empty(),
            Scope::Resource(plural) => request.plural == plural,
        };
        // A gateway stands before all else. Otherwise the newest fault wins.
        let gateways = self.faults.iter().filter(|fault| matches!(fault.effect, Effect::Gateway { .. }));
        (gateways.chain(self.faults.iter().rev()))
            .find(|fault| is_in(fault.scope) && self.rng.u8(..100) < fault.percent)
            .map(|fault| fault.effect)
    }
}
