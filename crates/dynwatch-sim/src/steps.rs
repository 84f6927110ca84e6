//! The changes and faults that an episode is made of.

use std::{cmp::max, time::Duration};

use dynwatch_model::{CRDS, Etcd, Key, LEASES, uid};
use fastrand::Rng;
use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    apps::{
        ALL_KINDS, APPS, AWAY, EXTRAS, GROUP, HOME, INPUT_NAMES, KINDS, MANAGED, PARTS, POKE, SPARES, TIER,
        crd, input, theirs, wishes,
    },
    network::{Effect, Fault, Rights, Route, Scope},
    replica,
    state::{Shared, State},
};

const VERSIONS: [&[&str]; 7] = [&["v1"], &["v2"], &["v1", "v2"], &["v1", "v2"], &["v1", "v3"], &["v3"], &[]];
/// Only a stateful operator has the last three.
const CHILDREN: [(&str, &str, &str); 8] = [
    (PARTS, HOME, "fixed"),
    (PARTS, HOME, "following"),
    (PARTS, AWAY, "far"),
    (SPARES, HOME, "spare"),
    (SPARES, HOME, "stand-in"),
    (SPARES, HOME, "secret"),
    (PARTS, HOME, "scaled"),
    (PARTS, HOME, "frozen"),
];
/// No real control plane is back sooner from a restore.
const SHORTEST_RESTORE: Duration = Duration::from_secs(6);

const CHANGE_INPUT: &str = "step: change an Input";

type Step = fn(&mut Steps, &mut State);

/// Each step with its name and weight. An episode always has the first, and about half of the others. One with claims
/// also always has [`CHANGE_INPUT`].
const STEPS: [(&str, u32, Step); 30] = [
    ("step: edit an App", 40, Steps::edit_app),
    ("step: delete an App", 6, Steps::delete_app),
    ("step: label an App", 8, Steps::label_app),
    ("step: write another's status", 10, Steps::write_status),
    ("step: change a child", 8, Steps::change_child),
    ("step: fill a blank field", 4, Steps::fill_blank_field),
    ("step: delete a child", 4, Steps::delete_child),
    ("step: fight over a child", 1, Steps::fight),
    ("step: copy a child", 2, Steps::copy_child),
    ("step: take a child's name", 1, Steps::take_name),
    ("step: make a child as a predecessor", 3, Steps::precede),
    ("step: change the edited object", 5, Steps::change_theirs),
    (CHANGE_INPUT, 30, Steps::change_input),
    ("step: remove a kind", 3, Steps::uninstall),
    ("step: change versions", 4, Steps::change_versions),
    ("step: change a schema", 2, Steps::change_schema),
    ("step: change rights", 2, Steps::change_rights),
    ("step: cut connections", 3, Steps::cut),
    ("step: silence connections", 1, Steps::silence),
    ("step: refuse or throttle", 4, Steps::refuse),
    ("step: lose answers", 4, Steps::lose_answers),
    ("step: delay", 4, Steps::delay),
    ("step: gateway", 1, Steps::gateway),
    ("step: restart a server", 2, Steps::restart_server),
    ("step: lag", 4, Steps::lag),
    ("step: reroute", 4, Steps::reroute),
    ("step: compact", 2, Steps::compact),
    ("step: save or restore etcd", 2, Steps::save_or_restore),
    ("step: crash", 2, Steps::crash),
    ("step: shut down", 1, Steps::shut_down),
];

pub struct Steps {
    shared: Shared,
    rng: Rng,
    kinds: &'static [(&'static str, &'static str)],
    /// Positions in [`STEPS`], each as often as its weight.
    deck: Vec<usize>,
    taken: u64,
    backup: Option<Etcd>,
}

impl Steps {
    pub fn new(shared: Shared, mut rng: Rng) -> Self {
        let has_claims = shared.lock().setup.has_claims;
        let kinds: &[_] = if has_claims { &ALL_KINDS } else { &KINDS };
        let chosen = STEPS.iter().enumerate().filter(|(position, (name, ..))| match *name {
            CHANGE_INPUT => has_claims,
            _ => *position == 0 || rng.bool(),
        });
        let deck =
            chosen.flat_map(|(position, (_, weight, _))| (0..*weight).map(move |_| position)).collect();
        let state = &mut *shared.lock();
        for (plural, _) in kinds.iter().filter(|_| rng.u8(..5) > 0) {
            state.edit(|state| state.model.install(&crd(plural, &["v1"], None)));
        }
        state.rights = if rng.u8(..3) == 0 { Rights::NotOnCrds } else { Rights::All };
        Self { shared: shared.clone(), rng, kinds, deck, taken: 0, backup: None }
    }

    /// Takes a step, and lets time pass.
    pub async fn take(&mut self) {
        // Each step has a generator of its own, so what it finds in the cluster does not change the later ones.
        let (for_later, shared) = (self.rng.fork(), self.shared.clone());
        let is_long = self.rng.u8(..100) < shared.lock().setup.long_pauses;
        let longest =
            if is_long { self.pick([2000, 2000, 5000, 20_000]) } else { self.pick([1, 10, 100, 400]) };
        let pause = Duration::from_millis(self.rng.u64(..longest));
        if self.rng.u8(..4) == 0 {
            replica::start_missing(&shared);
        }
        self.taken += 1;
        {
            let (state, plural) = (&mut *shared.lock(), self.kind());
            let (name, _, step) =
                match !state.history.served_since.contains_key(plural) && self.rng.u8(..4) == 0 {
                    true => ("step: install a kind", 0, Self::install_missing as Step),
                    false => STEPS[self.deck[self.rng.usize(..self.deck.len())]],
                };
            state.trace.note(format_args!("{name} ({})", self.taken));
            state.trace.count(name);
            step(self, state);
            state.announce();
        }
        self.rng = for_later;
        sleep(pause).await;
    }

    /// Slowly, so that the operator comes to rest in between, which the other steps seldom let it.
    pub async fn touch_children(&mut self) {
        let shared = self.shared.clone();
        for _ in 0..24 {
            self.taken += 1;
            let step = self.pick([
                Self::write_status as Step,
                Self::write_status,
                Self::change_child,
                Self::fill_blank_field,
            ]);
            step(self, &mut shared.lock());
            sleep(Duration::from_millis(600)).await;
        }
    }

    /// With `is_unheard`, no watch gets the events.
    pub fn change_some_inputs(&mut self, is_unheard: bool) {
        let shared = self.shared.clone();
        let state = &mut *shared.lock();
        self.taken += 1;
        (0..6).for_each(|_| self.change_input(state));
        if is_unheard {
            self.compact(state);
        }
    }

    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.rng.usize(..N)]
    }

    fn a_while(&mut self) -> Duration {
        let longest = self.pick([300, 3000, 3000, 15_000, 90_000]);
        Duration::from_millis(self.rng.u64(10..longest))
    }

    fn later(&self, delay: Duration, undo: impl FnOnce(&mut State) + Send + 'static) {
        let shared = self.shared.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            let state = &mut *shared.lock();
            undo(state);
            state.announce();
        });
    }

    fn kind(&mut self) -> &'static str {
        self.kinds.get(self.rng.usize(..=self.kinds.len())).map_or(PARTS, |kind| kind.0)
    }

    fn app(&mut self, state: &State) -> Key {
        Key::new(APPS, HOME, &char::from(b'a' + self.rng.u8(..state.setup.apps)).to_string())
    }

    fn child(&mut self, state: &State) -> Key {
        let count = CHILDREN.len() - if state.setup.is_stateful { 0 } else { 3 };
        let (plural, namespace, suffix) = match state.setup.has_claims && self.rng.u8(..3) == 0 {
            true => self.pick([(EXTRAS, HOME, "extra"), (EXTRAS, AWAY, "distant")]),
            false => CHILDREN[self.rng.usize(..count)],
        };
        Key::new(plural, namespace, &format!("{}-{suffix}", self.app(state).name))
    }

    fn replica(&mut self, state: &State) -> Option<usize> {
        self.rng.choice(state.running())
    }
}

/// What users and other controllers do.
impl Steps {
    fn edit_app(&mut self, state: &mut State) {
        let (key, bits) = (self.app(state), wishes(state.setup.is_stateful));
        let (flipped, end) = (1 << self.rng.u8(..bits + 3), 1 << bits);
        let stored = state.model.etcd.get(&key).and_then(|app| app["spec"]["wants"].as_u64());
        let mut spec = json!({"n": self.taken, "wants": stored.map_or(self.rng.u64(..end), |wants| (wants ^ flipped) % end)});
        if state.setup.has_claims && self.rng.bool() {
            spec["extras"] = self.pick([0, 0, 1, 2, 3]).into();
        }
        let app = json!({"metadata": {"name": key.name, "labels": {MANAGED: "yes"}}, "spec": spec});
        state.write(&key, if stored.is_some() { Method::PATCH } else { Method::POST }, "user", app);
    }

    fn delete_app(&mut self, state: &mut State) {
        let policy = self.pick(["Background", "Background", "Foreground", "Orphan"]);
        state.write(&self.app(state), Method::DELETE, "user", json!({"propagationPolicy": policy}));
    }

    fn label_app(&mut self, state: &mut State) {
        let labels = if self.rng.u8(..4) == 0 {
            json!({MANAGED: "no"})
        } else {
            json!({POKE: self.taken.to_string()})
        };
        state.write(&self.app(state), Method::PATCH, "user", json!({"metadata": {"labels": labels}}));
    }

    fn write_status(&mut self, state: &mut State) {
        let key = if self.rng.bool() { self.app(state) } else { self.child(state) };
        let mut status = json!({"other": self.taken});
        if key.plural != APPS && self.rng.bool() {
            status["conditions"] = json!([{"type": "Ready", "status": self.pick(["True", "False"])}]);
        }
        let mut request =
            dynwatch_model::Request::about(&key, Method::PATCH, "other", json!({"status": status}));
        request.subresource = "status".into();
        state.edit(|state| state.model.act(&state.catalog, request));
    }

    fn change_child(&mut self, state: &mut State) {
        let patch = match self.rng.u8(..4) {
            0 => json!({"spec": {"size": 0}}),
            1 => json!({"spec": {"size": null}}),
            2 => json!({"metadata": {"ownerReferences": null}}),
            _ => json!({"metadata": {"labels": {POKE: self.taken.to_string()}}}),
        };
        state.write(&self.child(state), Method::PATCH, "rival", patch);
    }

    fn fill_blank_field(&mut self, state: &mut State) {
        let specs = [
            json!({"flag": true}),
            json!({"count": 1}),
            json!({"text": "a"}),
            json!({"list": [1]}),
            json!({"selector": {"a": "b"}}),
        ];
        let patch = json!({"spec": specs[self.rng.usize(..specs.len())]});
        let key = Key::new(PARTS, HOME, &format!("{}-fixed", self.app(state).name));
        state.write(&key, Method::PATCH, "rival", patch);
    }

    fn delete_child(&mut self, state: &mut State) {
        state.write(&self.child(state), Method::DELETE, "rival", Value::Null);
    }

    fn change_theirs(&mut self, state: &mut State) {
        let key = theirs();
        let (method, body) = match self.rng.u8(..4) {
            _ if state.model.etcd.get(&key).is_none() => {
                (Method::POST, json!({"metadata": {"name": key.name}, "spec": {"size": 0}}))
            }
            0 => (Method::DELETE, Value::Null),
            1 => (Method::PATCH, json!({"metadata": {"labels": null}})),
            _ => (Method::PATCH, json!({"spec": {"size": self.taken}})),
        };
        state.write(&key, method, "user", body);
    }

    fn change_input(&mut self, state: &mut State) {
        let key = input(self.rng.u64(..INPUT_NAMES));
        let metadata = json!({"name": key.name, "labels": {TIER: self.rng.u8(..3).to_string()}});
        let (method, body) = match self.rng.u8(..3) {
            _ if state.model.etcd.get(&key).is_none() => {
                (Method::POST, json!({"metadata": metadata, "spec": {"size": 0}}))
            }
            0 => (Method::DELETE, Value::Null),
            1 => (Method::PATCH, json!({"metadata": metadata})),
            _ => (Method::PATCH, json!({"spec": {"size": self.taken}})),
        };
        state.write(&key, method, "user", body);
    }

    /// Undoes each repair at once, for a while.
    fn fight(&mut self, state: &mut State) {
        let (key, shared, length) = (self.child(state), self.shared.clone(), self.a_while());
        tokio::spawn(tokio::time::timeout(length, async move {
            loop {
                shared
                    .until(|state| state.model.etcd.get(&key).is_some_and(|child| child["spec"]["size"] != 0))
                    .await;
                shared.pause(1..20).await;
                shared.lock().write(&key, Method::PATCH, "rival", json!({"spec": {"size": 0}}));
            }
        }));
    }

    /// With its owner, its mark and its `managedFields`. The copy is gone again after a while, or there would be many.
    fn copy_child(&mut self, state: &mut State) {
        let original = self.child(state);
        let Some(mut copy) = state.model.etcd.get(&original).cloned() else { return };
        let key = Key { name: format!("{}-copy{}", original.name, self.taken), ..original };
        copy["metadata"]["name"] = key.name.clone().into();
        self.create_foreign(state, key, copy);
    }

    fn take_name(&mut self, state: &mut State) {
        let key = self.child(state);
        let squatter = json!({"metadata": {"name": key.name}, "spec": {"size": 0}});
        if state.model.etcd.get(&key).is_none() {
            self.create_foreign(state, key, squatter);
        }
    }

    /// As an operator that creates would, with one field more than any pass wants.
    fn precede(&mut self, state: &mut State) {
        let owner = self.app(state);
        let Some(app) = state.model.etcd.get(&owner) else { return };
        let reference = json!({
            "apiVersion": app["apiVersion"], "kind": app["kind"], "name": owner.name, "uid": uid(app), "controller": true,
        });
        let (plural, suffix) = self.pick([(PARTS, "fixed"), (PARTS, "following"), (SPARES, "spare")]);
        let key = Key::new(plural, HOME, &format!("{}-{suffix}", owner.name));
        let metadata = json!({"name": key.name, "ownerReferences": [reference]});
        state.write(&key, Method::DELETE, "predecessor", Value::Null);
        state.write(
            &key,
            Method::POST,
            "predecessor",
            json!({"metadata": metadata, "spec": {"size": 0, "stale": 1}}),
        );
        state.history.preceded.extend(state.model.etcd.get(&key).map(|child| uid(child).to_owned()));
    }

    fn create_foreign(&mut self, state: &mut State, key: Key, object: Value) {
        state.write(&key, Method::POST, "stranger", object);
        let Some(uid) = state.model.etcd.get(&key).map(|object| uid(object).to_owned()) else { return };
        state.history.foreign.insert(uid.clone());
        let lifetime = self.a_while();
        self.later(lifetime, move |state| {
            state.write(&key, Method::DELETE, "stranger", json!({"preconditions": {"uid": uid}}))
        });
    }
}

/// What administrators do.
impl Steps {
    fn install(state: &mut State, plural: &str, versions: Option<&[&str]>, default: Option<u64>) {
        let kind = state.catalog.kind(plural).cloned().unwrap_or_default();
        let kept = Vec::from_iter(kind.versions.iter().map(String::as_str));
        let manifest = crd(plural, versions.unwrap_or(&kept), default.or(kind.default.as_u64()));
        state.trace.note(format_args!("{plural} get the versions {:?}", versions.unwrap_or(&kept)));
        state.edit(|state| state.model.install(&manifest));
    }

    fn install_missing(&mut self, state: &mut State) {
        let missing =
            self.kinds.iter().filter(|(plural, _)| !state.history.served_since.contains_key(plural));
        if let Some((plural, _)) = self.rng.choice(Vec::from_iter(missing)) {
            Self::install(state, plural, Some(VERSIONS[self.rng.usize(..3)]), None);
        }
    }

    fn uninstall(&mut self, state: &mut State) {
        let name = format!("{}.{GROUP}", self.kind());
        state.edit(|state| state.model.uninstall(&name));
    }

    fn change_versions(&mut self, state: &mut State) {
        Self::install(state, self.kind(), Some(self.pick(VERSIONS)), None);
    }

    fn change_schema(&mut self, state: &mut State) {
        let plural = self.kind();
        if state.catalog.kind(plural).is_some() {
            Self::install(state, plural, None, Some(self.taken));
        }
    }

    fn change_rights(&mut self, state: &mut State) {
        let lasting = self.pick([Rights::All, Rights::NotOnCrds]);
        state.rights = self.pick([lasting, Rights::Revoked]);
        state.trace.note(format_args!("the rights are {:?}", state.rights));
        let length = self.a_while();
        self.later(length, move |state| {
            if state.rights == Rights::Revoked {
                state.rights = lasting;
            }
        });
    }

    fn compact(&mut self, state: &mut State) {
        state.model.etcd.compacted = state.model.etcd.revision;
    }

    fn save_or_restore(&mut self, state: &mut State) {
        let Some(mut copy) = self.backup.take() else { return self.backup = Some(state.model.etcd.clone()) };
        // Other clients may write so much before the operator is back that the revision passes the old one.
        if self.rng.bool() {
            copy.revision = max(copy.revision, state.model.etcd.revision + 1);
        }
        state.servers.iter_mut().for_each(|server| server.stop(SHORTEST_RESTORE));
        state.restore(copy);
        let downtime = SHORTEST_RESTORE + self.a_while();
        self.later(downtime, |state| {
            state.servers.iter_mut().for_each(|server| server.start(&state.model.etcd))
        });
    }

    fn shut_down(&mut self, state: &mut State) {
        if let Some(process) = self.replica(state).and_then(|number| state.replicas[number].process.as_mut())
        {
            process.stop = None;
        }
    }
}

/// What goes wrong.
impl Steps {
    fn add_fault(&mut self, state: &mut State, effect: Effect) {
        let kind = self.kind();
        let resource = Scope::Resource(self.pick([kind, kind, kind, CRDS, LEASES]));
        let scopes = [
            Scope::All,
            Scope::Watches,
            Scope::Writes,
            Scope::Statuses,
            Scope::Discovery,
            resource,
            resource,
        ];
        let (scope, percent, length) = (self.pick(scopes), self.pick([20, 50, 100]), self.a_while());
        state.trace.note(format_args!("{effect:?} for {percent}% of {scope:?}, for {length:?}"));
        state.faults.push(Fault { effect, scope, percent, until: Instant::now() + length });
    }

    fn refuse(&mut self, state: &mut State) {
        let throttled = Effect::Throttled(self.pick([1, 1, 8]));
        let effect = self.pick([Effect::Refused(500), Effect::Refused(503), throttled, throttled]);
        self.add_fault(state, effect);
    }

    fn lose_answers(&mut self, state: &mut State) {
        let effect = self.pick([Effect::LostAnswer, Effect::LostAnswer, Effect::CutShort]);
        self.add_fault(state, effect);
    }

    fn delay(&mut self, state: &mut State) {
        let millis = self.pick([100, 2000, 10_000, 45_000]);
        let effect =
            self.pick([Effect::LateAnswer(millis), Effect::LateAnswer(millis), Effect::LateRequest(millis)]);
        self.add_fault(state, effect);
    }

    fn gateway(&mut self, state: &mut State) {
        let (effect, length) = (Effect::Gateway { passes_readyz: self.rng.bool() }, self.a_while());
        state.trace.note(format_args!("{effect:?} for {length:?}"));
        state.faults.push(Fault { effect, scope: Scope::All, percent: 100, until: Instant::now() + length });
        state.replicas.iter_mut().for_each(|replica| replica.cuts += 1);
    }

    fn cut(&mut self, state: &mut State) {
        self.replica(state).into_iter().for_each(|number| state.replicas[number].cuts += 1);
    }

    fn silence(&mut self, state: &mut State) {
        self.replica(state).into_iter().for_each(|number| state.replicas[number].silences += 1);
    }

    fn restart_server(&mut self, state: &mut State) {
        let (number, downtime) = (self.rng.usize(..2), self.a_while());
        state.trace.note(format_args!("s{number} is down for {downtime:?}"));
        state.servers[number].stop(downtime);
        self.later(downtime, move |state| state.servers[number].start(&state.model.etcd));
    }

    fn lag(&mut self, state: &mut State) {
        let (number, length) = (self.rng.usize(..2), self.a_while());
        state.trace.note(format_args!("s{number} loses etcd for {length:?}"));
        state.servers[number].lags_since.get_or_insert(Instant::now());
        self.later(length, move |state| state.servers[number].end_lag(state.history.crd_changes));
    }

    fn reroute(&mut self, state: &mut State) {
        let route = Route { server: self.rng.usize(..2), wanders: self.rng.u8(..3) == 0 };
        let cuts = usize::from(self.rng.bool());
        if let Some(number) = self.replica(state) {
            state.trace.note(format_args!("r{number} gets {route:?}"));
            let replica = &mut state.replicas[number];
            (replica.route, replica.cuts) = (route, replica.cuts + cuts);
        }
    }

    fn crash(&mut self, state: &mut State) {
        let left = self.rng.u32(..12);
        self.replica(state).into_iter().for_each(|number| state.replicas[number].requests_left = Some(left));
    }
}
