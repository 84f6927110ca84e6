use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::{
    base::sealed::Token,
    cluster::server::Selection,
    testing::{record, seeded},
    values::selector::sealed::Parse,
};

const NAMESPACES: [&str; 2] = ["a", "b"];
const SELECTORS: [&str; 6] = ["", "tier=0", "tier in (0,1)", "tier!=0", "tier=1,all=yes", "!tier"];
const QUESTIONS: usize = 24;

fn object(number: usize, tier: usize, version: usize) -> Record {
    let labels =
        if tier < 2 { json!({"all": "yes", "tier": tier.to_string()}) } else { json!({"all": "yes"}) };
    record(&json!({"metadata": {
        "namespace": NAMESPACES[number % 2], "name": format!("o{}", number / 2), "labels": labels,
        "resourceVersion": version.to_string(),
    }}))
}

fn selecting(namespace: &str, selector: &str) -> Question {
    let selection = Selection { labels: selector.into_selector(Token).unwrap(), ..Selection::default() };
    Question { namespace: namespace.into(), selection, ..Question::default() }
}

fn question(number: usize) -> Question {
    match SELECTORS.get(number / 3) {
        Some(selector) => selecting(["a", "b", ""][number % 3], selector),
        None => Question::named(NAMESPACES[number % 2], &format!("o{}", number % 6 / 2), false).unwrap(),
    }
}

fn truth(objects: &BTreeMap<usize, Record>, asked: usize) -> Vec<Record> {
    objects.values().filter(|object| question(asked).may_match(object)).cloned().collect()
}

fn states(records: &[Record]) -> BTreeSet<String> {
    records.iter().map(|record| record.json().into_owned()).collect()
}

proptest! {
    #![proptest_config(seeded(512))]

    /// As from a watch that stores nothing, an event shows one state. Fetches begin and end between events.
    #[test]
    fn a_claimant_is_woken_or_its_answer_is_true(
        steps in prop::collection::vec((0..6u8, 0..QUESTIONS, 0..6usize, 0..4usize), 0..120),
    ) {
        let mut topics = Topics::default();
let mut objects = BTreeMap::new();
        // By question: its claim, what a fetch under way has found, and what a claimant that sleeps has read.
        let mut claims = BTreeMap::new();
let mut under_way = BTreeMap::new();
let mut believed = BTreeMap::new();
        let mut woken = BTreeSet::new();
        for (version, (what, asked, number, tier)) in steps.into_iter().enumerate() {
            match what {
                0 | 1 if !under_way.contains_key(&asked) => {
                    let claim = topics.claim(question(asked), asked);
                    claims.insert(asked, claim).inspect(|(topic, older)| topics.release(*topic, *older));
                    woken.remove(&asked);
                    believed.remove(&asked);
                    match topics.answer(claim.0) {
                        Some(answer) => drop(believed.insert(asked, answer)),
                        None => {
                            topics.begin_fetch(claim.0);
                            under_way.insert(asked, truth(&objects, asked));
                        }
                    }
                }
                2 => if let Some((asked, answer)) = under_way.pop_first() {
                    woken.extend(topics.end_fetch(claims[&asked].0, answer.clone()));
                    believed.insert(asked, answer);
                },
                3 if !under_way.contains_key(&asked) => {
                    claims.remove(&asked).inspect(|(topic, claim)| topics.release(*topic, *claim));
                    believed.remove(&asked);
                }
                _ => {
                    let new = (tier < 3).then(|| object(number, tier, version));
                    let old = objects.remove(&number);
                    objects.extend(new.clone().map(|new| (number, new)));
                    let told = topics.changed(new.iter().chain(&old).take(1));
                    let concerns = |asked: &usize| {
                        let was_read = believed.get(asked).into_iter().flatten().map(place);
                        old.iter().chain(&new).any(|state| {
                            question(*asked).may_match(state) || was_read.clone().any(|read| read == place(state))
                        })
                    };
                    prop_assert!(told.iter().all(concerns), "{told:?} are woken for nothing");
                    woken.extend(told);
                }
            }
            for (asked, answer) in believed.iter().filter(|(asked, _)| !woken.contains(asked)) {
                prop_assert!(states(answer) == states(&truth(&objects, *asked)), "{asked} sleeps on an old answer");
            }
        }
        under_way.keys().for_each(|asked| topics.abandon_fetch(claims[asked].0));
        claims.into_values().for_each(|(topic, claim)| topics.release(topic, claim));
        let Topics { numbers, topics, by_clue, selections, fetches, .. } = topics;
        prop_assert_eq!([numbers.len(), topics.len(), by_clue.len(), selections, fetches.len()], [0; 5]);
    }
}

#[test]
fn an_event_looks_at_its_own_claims_however_many_there_are() {
    let mut topics = Topics::default();
    for number in 0..2000 {
        topics.claim(Question::named("a", &format!("o{number}"), false).unwrap(), number);
        topics.claim(Question::named(&format!("n{number}"), "o0", false).unwrap(), 2000 + number);
        topics.claim(selecting("a", &format!("all=yes,tier={number}")), 4000 + number);
    }
    let changed = object(0, 1, 1);
    // The first selector was filed under the term that all share.
    assert_eq!(topics.candidates(&changed).len(), 3);
    assert_eq!(topics.changed([&changed].into_iter()), [0, 4001]);
}
