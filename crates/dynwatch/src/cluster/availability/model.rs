//! Runs the machine against a simple model of a server that installs, upgrades, restarts, lags and forbids.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use proptest::prelude::*;

use super::{machine::BETWEEN_MISSES, *};
use crate::{
    base::clock,
    testing::{seeded, widgets},
    values::{served::Served, standing::Standing},
};

const VERDICT_DELAY: Duration = Duration::from_secs(10);
const ACCEPTED: [&str; 2] = ["v2", "v1"];

#[derive(Clone, Debug)]
enum Happening {
    /// Installs the CRD, or changes its versions.
    Serve(Vec<&'static str>),
    Remove,
    /// For a while, discovery leaves the kind out and lists fail.
    Restart,
    Forbid(bool),
    /// Whether requests go to a server that has never heard of the kind.
    Lag(bool),
    Fill(bool),
    Inquiry,
    /// Before the machine sees its answer, that is replaced by one to another lane, which has not read its CRD.
    OverwrittenInquiry,
    Lookup,
    Request,
    Wait(u64),
}

fn happening() -> impl Strategy<Value = Happening> {
    prop_oneof![
        2 => prop::sample::subsequence(vec!["v2", "v1", "v0"], 1..=3).prop_map(Happening::Serve),
        1 => Just(Happening::Remove),
        1 => Just(Happening::Restart),
        1 => any::<bool>().prop_map(Happening::Forbid),
        2 => any::<bool>().prop_map(Happening::Lag),
        1 => any::<bool>().prop_map(Happening::Fill),
        4 => Just(Happening::Inquiry),
        2 => Just(Happening::OverwrittenInquiry),
        5 => Just(Happening::Lookup),
        5 => Just(Happening::Request),
        3 => (1..4000u64).prop_map(Happening::Wait),
    ]
}

struct ModelCluster {
    machine: Machine,
    now: Instant,
    sees_crds: bool,
    versions: Vec<&'static str>,
    installs: u32,
    generation: i64,
    forbidden: bool,
    restart_ends: Instant,
    lags: bool,
    holds_objects: bool,
    last_lookup: Option<Box<Lookup>>,
    evidence: Option<Evidence>,
    /// What the driver has been told to do.
    feed: Option<Arc<Served>>,
    switch: Option<Arc<Served>>,
    watching: bool,
    confirm: bool,
    probe: bool,
    inquire: bool,
    /// The install that the cache was last listed from.
    listed: Option<u32>,
    saw_not_found: bool,
    /// Whether no accepted version was served at the last lookup or the last inquiry.
    truly_missing: [bool; 2],
    removed_since_list: bool,
}

impl ModelCluster {
    fn input(&mut self, input: Input) {
        self.now += Duration::from_millis(1);
        let before = self.machine.status().0;
        for order in self.machine.step(input, self.holds_objects, self.now) {
            match order {
                Order::Start(served) => {
                    (self.feed, self.switch, self.watching, self.listed) = (Some(served), None, false, None);
                }
                Order::Switch(served) => self.switch = served,
                Order::Inquire => self.inquire = true,
                Order::Retry => {}
                Order::Relist => self.watching = false,
                Order::Confirm => self.confirm = true,
                Order::Probe => self.probe = true,
                Order::Stop(ending) => {
                    let deleted = ending == Ending::Deleted;
                    assert!(self.listed.is_none() || self.saw_not_found, "stopped without a 404");
                    assert!(self.listed.is_none() || !deleted || self.removed_since_list, "a false delete");
                    assert!(
                        !(deleted && self.holds_objects) || self.sees_crds,
                        "a delete that nothing has shown"
                    );
                    (self.feed, self.switch, self.listed) = (None, None, None);
                }
            }
        }
        let state = self.machine.status().0;
        assert!(
            state != State::Absent || before == State::Absent || self.truly_missing.contains(&true),
            "a false Absent"
        );
        let is_starting = self.now < self.restart_ends;
        assert!(state != State::Forbidden || before == State::Forbidden || !is_starting, "a false Forbidden");
        assert!(!state.is_readable() || self.listed.is_some(), "readable without a list");
    }

    fn lookup(&mut self) {
        self.probe = false;
        let shown = if self.is_unwell() { vec![] } else { self.versions.clone() };
        let stamp = CrdStamp {
            uid: self.installs.to_string().into(),
            generation: self.generation,
            revision: 1,
            terminating: false,
        };
        let crds: Crds = (!self.versions.is_empty()).then(|| ("widgets".into(), stamp)).into_iter().collect();
        self.truly_missing[0] = self.best().is_none();
        let lookup = Box::new(Lookup {
            asked: self.now,
            answered: self.now,
            served: ACCEPTED
                .iter()
                .filter(|name| shown.contains(name))
                .map(|name| widgets(name).into())
                .collect(),
            gap: None,
            offer: String::new(),
            in_other_versions: shown.contains(&"v0"),
            ruled_out: self.sees_crds && crds.is_empty(),
            crds: self.sees_crds.then(|| crds.into()),
            evidence: self.evidence.clone(),
        });
        self.last_lookup = Some(lookup.clone());
        self.input(Input::Lookup(lookup));
    }

    fn is_unwell(&self) -> bool {
        self.lags || self.now < self.restart_ends
    }

    fn standing(&self) -> Standing {
        if self.is_unwell() { Standing::Unwell(String::new()) } else { Standing::Well }
    }

    fn inquiry(&mut self, plural: &str) {
        let Some(mut lookup) = self.last_lookup.clone().filter(|_| std::mem::take(&mut self.inquire)) else {
            return;
        };
        let crd = match self.best() {
            _ if self.is_unwell() => CrdAnswer::Unanswered(String::new()),
            Some(_) => CrdAnswer::ServesAccepted,
            None if self.versions.is_empty() => CrdAnswer::Gone,
            None => CrdAnswer::ServesNoneAccepted,
        };
        self.truly_missing[1] = self.best().is_none();
        self.evidence = Some(Evidence {
            asked: self.now,
            standing: self.standing(),
            is_served: !self.is_unwell() && self.best().is_some(),
            gap: None,
            in_other_versions: !self.is_unwell() && self.versions.contains(&"v0"),
            crds: [(
                plural.into(),
                if self.sees_crds && plural == "widgets" { crd } else { CrdAnswer::Unknowable },
            )]
            .into(),
        });
        lookup.evidence = self.evidence.clone();
        self.input(Input::Lookup(lookup));
    }

    fn best(&self) -> Option<&'static str> {
        ACCEPTED.into_iter().find(|name| self.versions.contains(name))
    }

    fn refusal(&self, served: &Served) -> Option<Input> {
        if self.forbidden || self.now < self.restart_ends {
            return Some(Input::Refused(String::new(), self.standing()));
        }
        (self.lags || !self.versions.contains(&served.version.as_str())).then_some(Input::NotFound)
    }

    fn request(&mut self) {
        let Some(feed) = self.feed.clone() else { return };
        if let Some(next) = self.switch.clone() {
            if self.refusal(&next).is_none() {
                (self.feed, self.switch, self.watching) = (Some(next.clone()), None, true);
                return self.input(Input::Switched(next));
            }
            self.input(Input::SwitchFailed(String::new()));
        }
        if std::mem::take(&mut self.confirm) || !self.watching {
            let refusal = self.refusal(&feed);
            (self.watching, self.saw_not_found) =
                (refusal.is_none(), matches!(refusal, Some(Input::NotFound)));
            if refusal.is_none() {
                (self.listed, self.removed_since_list) = (Some(self.installs), false);
            }
            self.input(refusal.unwrap_or(Input::Watching));
        }
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        if self.machine.deadline().is_some_and(|at| at <= self.now) {
            self.input(Input::Timer);
        }
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Serve(versions) if self.now >= self.restart_ends => {
                self.installs += u32::from(self.versions.is_empty());
                (self.versions, self.generation) = (versions, self.generation + 1);
            }
            Happening::Remove => (self.versions, self.removed_since_list) = (vec![], true),
            // The model's premise: a healthy lookup lies between two restarts.
            Happening::Restart if self.now >= self.restart_ends => {
                self.lookup();
                if self.best().is_some() || self.versions.is_empty() {
                    (self.restart_ends, self.watching) = (self.now + BETWEEN_MISSES * 2 / 3, false);
                    self.request();
                }
            }
            Happening::Serve(_) | Happening::Restart => {}
            Happening::Forbid(forbidden) => self.forbidden = forbidden,
            Happening::Lag(lags) => self.lags = lags,
            Happening::Fill(holds_objects) => self.holds_objects = holds_objects,
            Happening::Inquiry => self.inquiry("widgets"),
            Happening::OverwrittenInquiry => self.inquiry("gadgets"),
            Happening::Lookup => self.lookup(),
            Happening::Request => self.request(),
            Happening::Wait(millis) => self.wait(Duration::from_millis(millis)),
        }
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn no_false_verdict_and_the_truth_in_the_end(
        sees_crds in any::<bool>(),
        happenings in prop::collection::vec(happening(), 0..80),
    ) {
        let now = clock::now();
        let mut world = ModelCluster {
            machine: Machine::new(VERDICT_DELAY, now), now, sees_crds, versions: vec![], installs: 0, generation: 0,
            forbidden: false, restart_ends: now, feed: None, switch: None, watching: false, confirm: false,
            probe: true, listed: None, saw_not_found: false, truly_missing: [true, false],
            removed_since_list: false, lags: false, holds_objects: false, last_lookup: None, evidence: None, inquire: false,
        };
        for happening in happenings {
            world.happen(happening);
        }
        (world.forbidden, world.lags) = (false, false);
        world.wait(BETWEEN_MISSES);
        // One hint, and after it only what the machine asks for.
        world.lookup();
        for _ in 0..40 {
            world.request();
            if world.probe {
                world.lookup();
            }
            world.inquiry("widgets");
            world.wait(Duration::from_secs(1));
        }
        let expected = if world.best().is_some() { State::Ready } else { State::Absent };
        prop_assert_eq!(world.machine.status().0, expected);
        prop_assert_eq!(world.feed.as_ref().map(|served| served.version.as_str()), world.best());
        prop_assert_eq!(world.machine.deadline(), None);
        if sees_crds && world.best().is_some() {
            prop_assert_eq!(world.listed, Some(world.installs));
        }
    }
}

fn lookup_at(now: Instant, is_served: bool, crd_generation: Option<i64>) -> Input {
    let crd = |generation| {
        ("widgets".into(), CrdStamp { uid: "uid".into(), generation, revision: 1, terminating: false })
    };
    Input::Lookup(Box::new(Lookup {
        asked: now,
        answered: now,
        served: Vec::from_iter(is_served.then(|| widgets("v1").into())),
        gap: None,
        offer: String::new(),
        in_other_versions: false,
        ruled_out: false,
        crds: Some(Crds::from_iter(crd_generation.map(crd)).into()),
        evidence: None,
    }))
}

#[test]
fn a_list_under_an_unknown_generation_is_repeated_after_a_break_and_a_known_one_is_not() {
    let now = clock::now();
    let lookup = |has_crd: bool| lookup_at(now, true, has_crd.then_some(2));
    let broken = || Input::WatchFailed(String::new());
    let mut machine = Machine::new(VERDICT_DELAY, now);
    let inputs = [lookup(false), Input::Watching, lookup(true), broken(), Input::Watching, broken()];
    assert_eq!(
        inputs.map(|input| machine.step(input, false, now).contains(&Order::Relist)),
        [false, false, false, true, false, false]
    );
}

#[test]
fn a_deletion_that_the_crd_watch_has_shown_proves_nothing_once_a_list_has_succeeded_after_it() {
    let now = clock::now();
    let lookup = |is_served: bool, has_crd: bool| lookup_at(now, is_served, has_crd.then_some(1));
    for (between, expected) in [
        (Input::Timer, Order::Stop(Ending::Deleted)),
        (Input::Listed, Order::Inquire),
        (Input::Switched(widgets("v1").into()), Order::Inquire),
    ] {
        let mut machine = Machine::new(VERDICT_DELAY, now);
        for input in [lookup(true, true), Input::Watching, lookup(true, false), between, Input::NotFound] {
            machine.step(input, false, now);
        }
        assert_eq!(machine.step(lookup(false, false), false, now), [expected]);
    }
}

#[test]
fn a_life_that_has_never_listed_does_not_show_that_the_objects_have_gone() {
    let (start, mut machine) = (clock::now(), Machine::new(VERDICT_DELAY, clock::now()));
    let lookup = |after: u32, is_served: bool| {
        let now = start + BETWEEN_MISSES * after;
        let Input::Lookup(mut lookup) = lookup_at(now, is_served, None) else { unreachable!() };
        let crds = [("widgets".into(), CrdAnswer::Unknowable)].into();
        let (standing, gap) = (Standing::Well, None);
        lookup.evidence =
            Some(Evidence { asked: now, standing, is_served, gap, in_other_versions: false, crds });
        lookup.crds = None;
        (Input::Lookup(lookup), now)
    };
    let inputs = [lookup(0, true), (Input::NotFound, start), lookup(1, false), lookup(2, false)];
    let orders = Vec::from_iter(inputs.into_iter().flat_map(|(input, now)| machine.step(input, false, now)));
    assert_eq!(orders.last(), Some(&Order::Stop(Ending::Unexplained)));
}
