use std::collections::{BTreeMap, VecDeque};

use proptest::prelude::*;

use super::*;
use crate::testing::{seeded, widget};

#[derive(Clone, Debug)]
enum StoreAction {
    /// `own` writes have their answer handed to the store after `lag` more events.
    Write {
        name: u8,
        exists: bool,
        own: bool,
        lag: usize,
    },
    Deliver,
    Relist,
}

fn action() -> impl Strategy<Value = StoreAction> {
    prop_oneof![
        6 => (0..3u8, prop::bool::weighted(0.7), any::<bool>(), 0..3usize)
            .prop_map(|(name, exists, own, lag)| StoreAction::Write { name, exists, own, lag }),
        4 => Just(StoreAction::Deliver),
        1 => Just(StoreAction::Relist),
    ]
}

fn summary(records: impl IntoIterator<Item = Record>) -> BTreeMap<String, String> {
    records.into_iter().map(|record| (record.name().into(), record.json().into())).collect()
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn reads_see_own_writes_and_end_at_the_truth(actions in prop::collection::vec(action(), 0..40)) {
        let store = Store::default();
        let index = Arc::new(Index::new("all".into(), Box::new(|_| vec!["x".into()]), Arc::default()));
        store.add_index(&index);
        let (mut server, mut events, mut changes) = (BTreeMap::<String, Record>::new(), VecDeque::new(), vec![]);
        for (version, action) in (1..).zip(actions) {
            match action {
                StoreAction::Write { name, exists, own, lag } => {
                    let name = name.to_string();
                    let before = server.remove(&name);
                    let uid = before.as_ref().map_or(format!("uid{version}"), |record| record.uid().into());
                    if exists {
                        server.insert(name.clone(), widget(&name, &uid, version));
                    } else if before.is_none() {
                        continue;
                    }
                    events.push_back((widget(&name, &uid, version), exists));
                    for (record, exists) in events.drain(..lag.min(events.len())) {
                        store.event(record, exists, &mut changes);
                    }
                    if own {
                        if exists { store.wrote(&widget(&name, &uid, version)) } else { store.deleted(&before.unwrap()) }
                        let shown = store.get("ns", &name);
                        // A namesake that the watch has yet to remove may still show after a delete.
                        prop_assert_eq!(shown.as_ref().is_some_and(|shown| shown.uid() == uid), exists);
                        prop_assert!(!exists || shown.unwrap().resource_version() == version.to_string());
                    }
                }
                StoreAction::Deliver => {
                    if let Some((record, exists)) = events.pop_front() {
                        store.event(record, exists, &mut changes);
                    }
                }
                StoreAction::Relist => {
                    events.clear();
                    let listed = server.values().map(|record| crate::testing::record(&record.parse().unwrap()));
                    store.swap(listed.collect(), &version.to_string(), 0, &mut changes);
                }
            }
        }
        for (record, exists) in events {
            store.event(record, exists, &mut changes);
        }
        let truth = summary(server.into_values());
        prop_assert_eq!(&summary(store.list(None)), &truth);
        prop_assert_eq!(&summary(store.indexed(&index, "x")), &truth);
        prop_assert_eq!(store.bytes(), truth.values().map(String::len).sum::<usize>());
        prop_assert!(store.0.read().overlays.is_empty());

        let mut replayed = BTreeMap::new();
        for Difference { old, new } in changes {
            let name = old.as_ref().or(new.as_ref()).unwrap().name().to_owned();
            let known = replayed.remove(&name);
            // An own write that was never delivered can be told of as deleted.
            prop_assert!(known == old.map(|old| old.json().into_owned()) || (known.is_none() && new.is_none()));
            replayed.extend(new.map(|new| (name, new.json().into_owned())));
        }
        prop_assert_eq!(replayed, truth);
    }
}

#[test]
fn a_list_begun_before_a_write_keeps_it_and_a_later_one_does_not() {
    let (store, mut changes) = (Store::default(), vec![]);
    store.begin_list();
    store.wrote(&widget("a", "uid", 9));
    store.end_list("5", &mut changes);
    assert!(store.get("ns", "a").is_some());
    store.begin_list();
    store.end_list("6", &mut changes);
    assert!(store.get("ns", "a").is_none());
    assert!(matches!(changes[..], [Difference { old: Some(_), new: None }]));
}

/// The resourceVersions on each side of each change.
fn versions(changes: &[Difference]) -> Vec<[Option<u64>; 2]> {
    changes
        .iter()
        .map(|change| [&change.old, &change.new].map(|side| side.as_ref().map(Record::version_number)))
        .collect()
}

fn list(store: &Store, records: Vec<Record>, version: &str) -> Vec<Difference> {
    let mut changes = Vec::new();
    store.begin_list();
    store.page(records, &mut changes);
    store.end_list(version, &mut changes);
    changes
}

#[test]
fn a_write_that_a_list_skips_or_takes_back_is_told() {
    for (listed, expected) in
        [(9, vec![[Some(1), Some(5)], [Some(5), Some(9)]]), (1, vec![[Some(5), Some(1)]])]
    {
        let store = Store::default();
        list(&store, vec![widget("a", "uid", 1)], "1");
        store.wrote(&widget("a", "uid", 5));
        assert_eq!(versions(&list(&store, vec![widget("a", "uid", listed)], &listed.to_string())), expected);
    }
}

#[test]
fn a_swap_undoes_a_delete_that_a_restore_has_taken_back() {
    let (store, record) = (Store::default(), widget("a", "uid", 5));
    list(&store, vec![record.clone()], "5");
    store.deleted(&record);
    store.swap(vec![record], "6", store.writes(), &mut Vec::new());
    assert!(store.get("ns", "a").is_some());
}

#[test]
fn a_write_shows_in_the_middle_of_a_list_after_a_restore() {
    let store = Store::default();
    list(&store, vec![widget("a", "uid", 90)], "100");
    store.begin_list();
    store.page(vec![widget("a", "uid", 5)], &mut Vec::new());
    store.wrote(&widget("a", "uid", 6));
    assert_eq!(store.get("ns", "a").unwrap().version_number(), 6);
}

#[test]
fn a_snapshot_stays_as_it_was_and_shares_the_bodies() {
    let (store, record) = (Store::default(), widget("a", "uid", 1));
    store.event(record.clone(), true, &mut vec![]);
    let snapshot = store.frozen();
    store.event(widget("a", "uid", 2), false, &mut vec![]);
    assert_eq!((store.len(None), snapshot.get("ns", "a").unwrap().address()), (0, record.address()));
}

#[test]
fn what_a_read_has_corrected_outlasts_a_bookmark_but_not_an_event() {
    let (store, before) = (Store::default(), widget("a", "uid", 9));
    list(&store, vec![before.clone()], "9");
    store.contradicted(&before, &widget("a", "uid", 5), true);
    store.bookmark("10");
    assert_eq!(store.get("ns", "a").unwrap().version_number(), 5);
    store.event(widget("a", "uid", 11), true, &mut Vec::new());
    assert_eq!(store.get("ns", "a").unwrap().version_number(), 11);
}

#[test]
fn a_state_that_only_a_read_has_shown_is_told_before_the_next() {
    let (store, delivered, mut changes) = (Store::default(), widget("a", "uid", 9), Vec::new());
    store.event(delivered.clone(), true, &mut Vec::new());
    store.contradicted(&delivered, &widget("a", "uid", 3), true);
    store.event(widget("a", "uid", 4), true, &mut changes);
    let versions =
        |change: &Difference| [&change.old, &change.new].map(|side| side.as_ref().unwrap().version_number());
    assert_eq!(Vec::from_iter(changes.iter().map(versions)), [[9, 3], [3, 4]]);
}
