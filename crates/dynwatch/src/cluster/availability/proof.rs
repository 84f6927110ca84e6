//! Weighs the evidence for a verdict that one server's answer has suggested.
//!
//! 1. A consistent read of the CRD settles it either way.
//! 2. Otherwise a server that is well must say the same.
//! 3. If it cannot be told whether the server is well, or the cache still holds objects, the evidence must last.

use std::time::{Duration, Instant};

use super::{CrdAnswer, Evidence};
use crate::values::standing::Standing;

const BETWEEN_INQUIRIES: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Allegation {
    /// The kind is not served.
    Absent,
    /// Discovery cannot describe it, though the server is up.
    Undiscoverable,
}

pub(super) enum Weight {
    Proof,
    /// It counts once it has lasted. With the reason why it is not enough.
    Weak(String),
    Against(String),
}

/// What the machine knows of a kind that may be absent.
#[derive(Default)]
pub(super) struct Suspect<'a> {
    /// `None` if the kind was never found.
    pub plural: Option<&'a str>,
    /// The CRD watch has shown its CRD. An aggregated API has none to go.
    pub had_crd: bool,
    /// Deleting a CRD deletes its objects first, so those that are left speak against that.
    pub holds_objects: bool,
    /// The CRD watch shows no CRD that could be of this kind.
    pub ruled_out: bool,
}

impl Suspect<'_> {
    /// What the CRDs say, if that settles it.
    pub fn crd<'a>(&self, evidence: &'a Evidence) -> Option<&'a CrdAnswer> {
        let may_be_ours = |(plural, _): &(&String, _)| self.plural.is_none_or(|ours| ours == *plural);
        evidence.crds.iter().filter(may_be_ours).map(|(_, answer)| answer).find(|answer| match answer {
            CrdAnswer::Gone => self.had_crd,
            CrdAnswer::Unknowable => false,
            CrdAnswer::ServesAccepted | CrdAnswer::Unanswered(_) => true,
            // Another CRD may serve the same kind under another plural.
            CrdAnswer::ServesNoneAccepted => self.plural.is_some(),
        })
    }

    /// False for an inquiry that another lane has asked for, and that began before our CRD was named.
    pub fn is_covered_by(&self, evidence: &Evidence) -> bool {
        self.plural.is_none_or(|plural| evidence.crds.contains_key(plural))
    }

    pub fn weigh(&self, evidence: &Evidence) -> Weight {
        match (self.crd(evidence), &evidence.standing) {
            (Some(CrdAnswer::Gone | CrdAnswer::ServesNoneAccepted), _) => Weight::Proof,
            (Some(CrdAnswer::ServesAccepted), _) => Weight::Against("its CRD still serves it".into()),
            (Some(CrdAnswer::Unanswered(why)), _) | (None, Standing::Unwell(why)) => {
                Weight::Against(why.clone())
            }
            _ if evidence.is_served || evidence.gap.is_some() => {
                Weight::Against("the servers do not agree".into())
            }
            _ if self.holds_objects && !evidence.in_other_versions => {
                Weight::Weak("its objects were not deleted".into())
            }
            (None, Standing::Unknowable) if self.ruled_out && self.plural.is_none() => Weight::Proof,
            (_, standing) => weigh_standing(standing),
        }
    }
}

pub(super) fn weigh_standing(standing: &Standing) -> Weight {
    match standing {
        Standing::Well => Weight::Proof,
        Standing::Unknowable => Weight::Weak("/readyz cannot vouch for the server".into()),
        Standing::Unwell(why) => Weight::Against(why.clone()),
    }
}

/// Evidence for one thing, piece by piece.
#[derive(Debug, Default)]
pub(super) struct Scales {
    /// The start of an unbroken run of weak evidence.
    weak_since: Option<Instant>,
    /// Why the last piece was not enough.
    pub objection: Option<String>,
}

impl Scales {
    /// Adds a piece that was asked for `at`. True if that is enough.
    pub fn add(&mut self, weight: Weight, at: Instant, delay: Duration) -> bool {
        match weight {
            Weight::Proof => return true,
            Weight::Weak(why) => {
                self.objection = Some(format!("{why}, so it must last {delay:?}"));
                return at >= *self.weak_since.get_or_insert(at) + delay;
            }
            Weight::Against(why) => (self.weak_since, self.objection) = (None, Some(why)),
        }
        false
    }
}

#[derive(Debug)]
enum Progress {
    InquiryDue(Instant),
    Inquired(Instant),
}

/// An unbroken run of answers that suggest one claim.
#[derive(Debug)]
pub(super) struct Doubt {
    pub claim: Allegation,
    pub scales: Scales,
    progress: Progress,
}

pub(super) enum Finding {
    Proven,
    Inquire,
    Wait,
}

impl Doubt {
    pub fn new(claim: Allegation, now: Instant) -> Self {
        Self { claim, scales: Scales::default(), progress: Progress::InquiryDue(now) }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Progress::InquiryDue(at) = self.progress { Some(at) } else { None }
    }

    /// An inquiry that began `at` has not asked our question. If ours came before it, its answer is gone for good.
    pub fn miss_answer(&mut self, at: Instant, now: Instant) {
        if matches!(self.progress, Progress::Inquired(ours) if ours <= at) {
            self.progress = Progress::InquiryDue(now);
        }
    }

    /// Only evidence that was asked for after our own last inquiry counts.
    pub fn consider(
        &mut self,
        evidence: Option<&Evidence>,
        weigh: impl FnOnce(&Evidence) -> Weight,
        now: Instant,
        delay: Duration,
    ) -> Finding {
        match (&self.progress, evidence) {
            (&Progress::InquiryDue(at), _) if at <= now => {
                self.progress = Progress::Inquired(now);
                return Finding::Inquire;
            }
            (&Progress::Inquired(at), Some(evidence)) if evidence.asked >= at => {
                if self.scales.add(weigh(evidence), evidence.asked, delay) {
                    return Finding::Proven;
                }
                self.progress = Progress::InquiryDue(now + BETWEEN_INQUIRIES);
            }
            _ => {}
        }
        Finding::Wait
    }
}
