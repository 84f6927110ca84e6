//! The questions that are put to one watch, and who has claimed each. No I/O and no clock.
//!
//! Each question is filed under *clues*, such as a name or one label, that any object which matches it must have. An
//! event looks up its own few clues, so its cost does not depend on how many questions there are.
//!
//! For a watch that stores nothing, the answers are fetched and kept here. An event that touches one drops it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::core::Expression;

use super::question::Question;
use crate::{
    Key,
    base::random::{HashMap, HashSet},
    object::{Record, hash},
};

/// All but an owner begin with a namespace, or `""` for all.
#[derive(Hash)]
enum Clue<'a> {
    Name(&'a str, &'a str),
    Label(&'a str, &'a str, &'a str),
    Anything(&'a str),
    Owner(&'a str),
}

struct Topic<C> {
    question: Arc<Question>,
    claimants: BTreeMap<u64, C>,
    /// Hashes of the question's own clues. A collision only costs a comparison.
    clues: Vec<u64>,
    /// Sorted by namespace and name. Each name is a clue too, since no event shows the labels that an object has lost.
    answer: Option<Vec<Record>>,
    /// Counts the events that have touched it.
    changes: u64,
    /// Held over a fetch, so that passes which ask at once send one request.
    fetching: Arc<tokio::sync::Mutex<()>>,
}

/// A fetch that is under way.
struct Fetch {
    changes_before: u64,
    /// The objects that have changed meanwhile, any of which may turn out to be in the answer.
    changed: HashSet<Key>,
}

pub(super) struct Topics<C> {
    numbers: HashMap<Arc<Question>, u64>,
    topics: BTreeMap<u64, Topic<C>>,
    by_clue: HashMap<u64, BTreeSet<u64>>,
    /// How many topics go by labels. Without any, an event's labels need not be read.
    selections: usize,
    fetches: BTreeMap<u64, Fetch>,
    last_number: u64,
}

impl<C> Default for Topics<C> {
    fn default() -> Self {
        Self {
            numbers: HashMap::default(),
            topics: BTreeMap::new(),
            by_clue: HashMap::default(),
            selections: 0,
            fetches: BTreeMap::new(),
            last_number: 0,
        }
    }
}

fn is_selection(question: &Question) -> bool {
    question.owner.is_none() && question.selection.fields.only_name().is_none()
}

fn name_clue(record: &Record) -> u64 {
    hash(&Clue::Name(record.namespace(), record.name()))
}

fn place(record: &Record) -> (&str, &str) {
    (record.namespace(), record.name())
}

impl<C: Clone> Topics<C> {
    /// Gives the numbers of the topic and of the claim.
    pub fn claim(&mut self, question: Question, claimant: C) -> (u64, u64) {
        self.last_number += 1;
        let claim = self.last_number;
        let number =
            self.numbers.get(&question).copied().unwrap_or_else(|| self.open(claim, question.into()));
        self.topics.entry(number).and_modify(|topic| _ = topic.claimants.insert(claim, claimant));
        (number, claim)
    }

    fn open(&mut self, number: u64, question: Arc<Question>) -> u64 {
        let clues = self.clues_of(&question);
        self.file(number, clues.iter().copied());
        self.selections += usize::from(is_selection(&question));
        self.numbers.insert(question.clone(), number);
        let claimants = BTreeMap::new();
        let fetching = Arc::default();
        self.topics.insert(number, Topic { question, claimants, clues, answer: None, changes: 0, fetching });
        number
    }

    fn clues_of(&self, question: &Question) -> Vec<u64> {
        let namespace = &question.namespace;
        if let Some(uid) = &question.owner {
            return vec![hash(&Clue::Owner(uid))];
        }
        if let Some(name) = question.selection.fields.only_name() {
            return vec![hash(&Clue::Name(namespace, name))];
        }
        let label = |key: &str, value: &str| hash(&Clue::Label(namespace, key, value));
        let terms = question.selection.labels.clone().into_iter().filter_map(|term| match term {
            Expression::Equal(key, value) => Some(vec![label(&key, &value)]),
            Expression::In(key, values) => Some(values.iter().map(|value| label(&key, value)).collect()),
            _ => None,
        });
        // The least used, since many selectors share a term such as `managed-by=x`.
        let uses = |clues: &Vec<u64>| {
            clues.iter().filter_map(|clue| self.by_clue.get(clue)).map(BTreeSet::len).sum()
        };
        terms.min_by_key::<usize, _>(uses).unwrap_or_else(|| vec![hash(&Clue::Anything(namespace))])
    }

    fn file(&mut self, number: u64, clues: impl Iterator<Item = u64>) {
        clues.for_each(|clue| _ = self.by_clue.entry(clue).or_default().insert(number));
    }

    fn unfile(&mut self, number: u64, clues: impl Iterator<Item = u64>) {
        for clue in clues {
            if self.by_clue.get_mut(&clue).is_some_and(|filed| filed.remove(&number) && filed.is_empty()) {
                self.by_clue.remove(&clue);
            }
        }
    }

    /// A topic goes with its last claim.
    pub fn release(&mut self, number: u64, claim: u64) {
        let Some(topic) = self.topics.get_mut(&number) else { return };
        topic.claimants.remove(&claim);
        if topic.claimants.is_empty()
            && let Some(Topic { question, clues, answer, .. }) = self.topics.remove(&number)
        {
            self.unfile(number, clues.into_iter().chain(answer.iter().flatten().map(name_clue)));
            self.selections -= usize::from(is_selection(&question));
            self.numbers.remove(&question);
        }
    }

    pub fn is_claimed(&self, question: &Question) -> bool {
        self.numbers.contains_key(question)
    }

    /// The topics that are filed under any clue of this object.
    fn candidates(&self, record: &Record) -> Vec<u64> {
        let mut found = Vec::new();
        let mut look_up = |clue: Clue<'_>| found.extend(self.by_clue.get(&hash(&clue)).into_iter().flatten());
        record.owners().for_each(|owner| look_up(Clue::Owner(owner.uid)));
        let labels = (self.selections > 0).then(|| record.labels());
        for namespace in [record.namespace(), ""] {
            look_up(Clue::Name(namespace, record.name()));
            if let Some(labels) = &labels {
                look_up(Clue::Anything(namespace));
                labels.iter().for_each(|(key, value)| look_up(Clue::Label(namespace, key, value)));
            }
        }
        found
    }

    /// Takes in the old and new states of an object, and gives who is to be woken.
    pub fn changed<'a>(&mut self, states: impl Iterator<Item = &'a Record>) -> Vec<C> {
        let mut touched = BTreeSet::new();
        for record in states {
            self.fetches.values_mut().for_each(|fetch| _ = fetch.changed.insert(record.key()));
            let is_touched = |Topic { question, answer, .. }: &Topic<C>| {
                let holds = |answer: &Vec<Record>| answer.binary_search_by_key(&place(record), place).is_ok();
                question.may_match(record) || answer.as_ref().is_some_and(holds)
            };
            let candidates = self.candidates(record).into_iter();
            touched.extend(candidates.filter(|number| self.topics.get(number).is_some_and(is_touched)));
        }
        touched.into_iter().flat_map(|number| self.outdate(number)).collect()
    }

    /// Any object may have changed.
    pub fn all_changed(&mut self) -> Vec<C> {
        Vec::from_iter(self.topics.keys().copied())
            .into_iter()
            .flat_map(|number| self.outdate(number))
            .collect()
    }

    fn outdate(&mut self, number: u64) -> Vec<C> {
        let Some(topic) = self.topics.get_mut(&number) else { return Vec::new() };
        topic.changes += 1;
        let claimants = topic.claimants.values().cloned().collect();
        if let Some(answer) = topic.answer.take() {
            let own = topic.clues.clone();
            self.unfile(number, answer.iter().map(name_clue).filter(|clue| !own.contains(clue)));
        }
        claimants
    }

    pub fn answer(&self, number: u64) -> Option<Vec<Record>> {
        self.topics.get(&number)?.answer.clone()
    }

    pub fn fetching(&self, number: u64) -> Arc<tokio::sync::Mutex<()>> {
        self.topics.get(&number).map(|topic| topic.fetching.clone()).unwrap_or_default()
    }

    pub fn begin_fetch(&mut self, number: u64) {
        let fetch =
            |topic: &Topic<C>| (number, Fetch { changes_before: topic.changes, changed: HashSet::default() });
        self.fetches.extend(self.topics.get(&number).map(fetch));
    }

    pub fn abandon_fetch(&mut self, number: u64) {
        self.fetches.remove(&number);
    }

    /// Keeps the answer unless it may be out of date already. Gives who is to be woken because of that.
    pub fn end_fetch(&mut self, number: u64, mut answer: Vec<Record>) -> Vec<C> {
        let Some((fetch, topic)) = self.fetches.remove(&number).zip(self.topics.get_mut(&number)) else {
            return Vec::new();
        };
        if topic.changes != fetch.changes_before {
            // The event has woken them.
            return Vec::new();
        }
        if answer.iter().any(|record| fetch.changed.contains(&record.key())) {
            return self.outdate(number);
        }
        answer.sort_by(|a, b| place(a).cmp(&place(b)));
        topic.answer = Some(answer.clone());
        self.file(number, answer.iter().map(name_clue));
        Vec::new()
    }

    pub fn claimants(&self) -> impl Iterator<Item = &C> {
        self.topics.values().flat_map(|topic| topic.claimants.values())
    }

    pub fn fetched(&self) -> impl Iterator<Item = &Record> {
        self.topics.values().flat_map(|topic| topic.answer.iter().flatten())
    }
}

#[cfg(test)]
mod tests;
