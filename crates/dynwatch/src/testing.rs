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
