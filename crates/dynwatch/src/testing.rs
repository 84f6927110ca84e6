//! Helpers for unit tests.

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::{
    object::{Record, Scanner},
    values::served::Served,
};

/// A fixed seed, unless `PROPTEST_RNG_SEED` gives another.
pub fn seeded(cases: u32) -> Config {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    Config { rng_seed, ..config }
}

pub fn widgets(version: &str) -> Served {
    Served {
        group: "example.com".into(),
        version: version.into(),
        kind: "Widget".into(),
        plural: "widgets".into(),
        namespaced: true,
        watchable: true,
        ..Served::default()
    }
}

pub fn record(object: &Value) -> Record {
    Scanner::new(&widgets("v1"), false).object(object.to_string().as_bytes()).unwrap()
}

pub fn widget(name: &str, uid: &str, version: u64) -> Record {
    record(
        &json!({"metadata": {"namespace": "ns", "name": name, "uid": uid, "resourceVersion": version.to_string()}}),
    )
}

/// Small, and with few names, so that two of them have much in common.
pub fn any_json() -> impl proptest::strategy::Strategy<Value = Value> {
    use proptest::prelude::*;
    let leaf = prop_oneof![Just(Value::Null), (0..2).prop_map(Value::from), "[a\"]?".prop_map(Value::from)];
    leaf.prop_recursive(5, 30, 3, |part| {
        prop_oneof![
            1 => prop::collection::vec(part.clone(), 0..3).prop_map(Value::from),
            4 => prop::collection::btree_map("[ab\"]", part, 0..4).prop_map(Value::from_iter),
        ]
    })
}
