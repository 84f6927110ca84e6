//! The kinds of the simulated cluster, and which children an App wants.

use dynwatch::Watch;
use dynwatch_model::{Key, blank_fields, drop_blank_fields, text};
use kube::core::DynamicObject;
use serde_json::{Value, json};

pub const GROUP: &str = "sim.test";
pub const APPS: &str = "apps";
/// Most children are Parts.
pub const PARTS: &str = "parts";
/// One Spare stands in for an App's Parts while those are not installed, as an Ingress does for a Route.
pub const SPARES: &str = "spares";
/// Passes read Inputs, which nothing declares.
pub const INPUTS: &str = "inputs";
/// Extras are children of a kind that only passes name.
pub const EXTRAS: &str = "extras";
/// Each plural with its kind.
pub const ALL_KINDS: [(&str, &str); 5] =
    [(APPS, "App"), (PARTS, "Part"), (SPARES, "Spare"), (INPUTS, "Input"), (EXTRAS, "Extra")];
/// The declared ones.
pub const KINDS: [(&str, &str); 3] = [ALL_KINDS[0], ALL_KINDS[1], ALL_KINDS[2]];
/// More than get a watch each.
pub const INPUT_NAMES: u64 = 24;
pub const TIER: &str = "tier";
/// The operator does not accept `v3`.
pub const ACCEPTED: [&str; 2] = ["v2", "v1"];

/// The Apps' namespace.
pub const HOME: &str = "home";
/// A child here cannot have a reference, so it names its owner in annotations.
pub const AWAY: &str = "away";
/// An operator with a selector watches the Apps that have this label, with the value `yes`.
pub const MANAGED: &str = "managed";
/// A label that changes without the generation.
pub const POKE: &str = "poke";
pub const OWNER_UID: &str = "dynwatch/owner-uid";

pub struct Child {
    pub key: Key,
    pub spec: Value,
    pub is_shared: bool,
    /// Wanted only while Parts are not installed.
    pub stands_in: bool,
}

/// How a child is applied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Making {
    Plain,
    Once,
    WithInitialSize,
    /// It has the field `frozen`, which the server does not let change.
    Replaced,
    /// Its body has only a `generateName`.
    Generated,
}

impl Making {
    pub fn of(child: &Key) -> Self {
        match child.name.split_once('-').map(|(_, suffix)| suffix) {
            Some("secret") => Self::Once,
            Some("scaled") => Self::WithInitialSize,
            Some("frozen") => Self::Replaced,
            Some(rest) if rest.starts_with("run-") => Self::Generated,
            _ => Self::Plain,
        }
    }
}

/// The token of the generated child.
pub fn instance(app: &Value) -> u64 {
    app["spec"]["n"].as_u64().unwrap_or_default() / 4
}

/// What follows the App's name in that of its generated child, by the format in the manual.
fn generated_suffix(app: &Value) -> String {
    let name = text(&app["metadata"]["name"]);
    let lines = format!("{name}-run-\nsim/apps/App.{GROUP}/{HOME}/{name}\n{}", instance(app));
    let hash = lines
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    let digit = |place| char::from(b"bcdfghjklmnpqrstvwxz2456789"[(hash / 27_u64.pow(place) % 27) as usize]);
    "run-".chars().chain((0..10).map(digit)).collect()
}

/// A user's object, on which each App may want a label.
pub fn theirs() -> Key {
    Key::new(SPARES, HOME, "theirs")
}

pub fn edit_label(app: &str) -> String {
    format!("edited-by-{app}")
}

/// How many bits of `wants` an operator knows.
pub fn wishes(is_stateful: bool) -> u8 {
    if is_stateful { 10 } else { 5 }
}

fn wants(app: &Value, bit: u8) -> bool {
    app["spec"]["wants"].as_u64().unwrap_or_default() & (1 << bit) != 0
}

pub fn wants_edit(app: &Value) -> bool {
    wants(app, 8)
}

pub fn names_extras(app: &Value) -> bool {
    children(app).iter().any(|child| child.key.plural == EXTRAS)
}

pub fn input(number: u64) -> Key {
    Key::new(INPUTS, HOME, &format!("i{}", number % INPUT_NAMES))
}

/// What the pass over an App gets by name, and the tier of the Inputs that it lists. A declared watch serves one.
pub fn reads(app: &Value) -> (Vec<Key>, String) {
    let n = app["spec"]["n"].as_u64().unwrap_or_default();
    ((n..=n + n % 13).map(input).chain([theirs()]).collect(), (n % 2).to_string())
}

fn kind_of(plural: &str) -> &'static str {
    ALL_KINDS.iter().find(|kind| kind.0 == plural).map_or("", |kind| kind.1)
}

pub fn watch_of(plural: &str) -> Result<Watch<DynamicObject>, dynwatch::Error> {
    Ok(Watch::dynamic(format!("{GROUP}/{}/{}", ACCEPTED.join(","), kind_of(plural)).parse()?))
}

pub fn crd(plural: &str, served: &[&str], default: Option<u64>) -> Value {
    let kind = kind_of(plural);
    let schema = json!({"openAPIV3Schema": {"properties": {"defaulted": {"default": default}}}});
    let versions = ["v1", "v2", "v3"]
        .map(|name| json!({"name": name, "served": served.contains(&name), "schema": schema}));
    json!({
        "metadata": {"name": format!("{plural}.{GROUP}")},
        "spec": {"group": GROUP, "names": {"kind": kind, "plural": plural}, "versions": versions},
    })
}

/// An App's spec has a number `n` that each edit raises, and a bit in `wants` or `extras` for each child that it may
/// have.
pub fn children(app: &Value) -> Vec<Child> {
    let (name, n) = (text(&app["metadata"]["name"]), app["spec"]["n"].as_u64().unwrap_or_default());
    let (wants, extras) = (|bit| wants(app, bit), app["spec"]["extras"].as_u64().unwrap_or_default());
    let child = |plural, namespace, suffix: &str, spec| Child {
        key: Key::new(plural, namespace, &format!("{name}-{suffix}")),
        spec,
        is_shared: false,
        stands_in: false,
    };
    let (fixed, following) = (json!({"size": 1}), json!({"size": n}));
    let sometimes_more = if n % 2 == 0 { json!({"size": 1, "extra": n}) } else { fixed.clone() };
    let with_blanks = Value::from_iter(blank_fields().into_iter().chain([("size", json!(1))]));
    let shared = Key::new(SPARES, HOME, "shared");
    let all = [
        (wants(0), child(PARTS, HOME, "fixed", with_blanks)),
        (wants(1), child(PARTS, HOME, "following", following.clone())),
        (wants(2), child(PARTS, AWAY, "far", following)),
        (wants(3), child(SPARES, HOME, "spare", sometimes_more)),
        (wants(4), Child { key: shared, spec: fixed.clone(), is_shared: true, stands_in: false }),
        (wants(5), child(SPARES, HOME, "secret", json!({"size": n}))),
        (wants(6), child(PARTS, HOME, "scaled", json!({"size": n, "extra": n}))),
        (wants(7), child(PARTS, HOME, "frozen", json!({"size": n, "frozen": n / 16}))),
        (wants(9), child(SPARES, HOME, &generated_suffix(app), fixed.clone())),
        (extras & 1 != 0, child(EXTRAS, HOME, "extra", json!({"size": n}))),
        (extras & 2 != 0, child(EXTRAS, AWAY, "distant", fixed.clone())),
        (true, Child { stands_in: true, ..child(SPARES, HOME, "stand-in", fixed) }),
    ];
    all.into_iter().filter_map(|(is_wanted, child)| is_wanted.then_some(child)).collect()
}

impl Child {
    /// Whether a stored spec is right, given what the operator sets only at first.
    pub fn is_met_by(&self, spec: &Value) -> bool {
        match Making::of(&self.key) {
            Making::Once => true,
            Making::WithInitialSize => spec["extra"] == self.spec["extra"],
            Making::Plain | Making::Replaced | Making::Generated => {
                let mut wanted = self.spec.clone();
                drop_blank_fields(&mut wanted);
                *spec == wanted
            }
        }
    }
}

/// The UID of the object that controls `child`, by reference or by annotation.
pub fn controller_of(child: &Value) -> Option<&str> {
    let references = dynwatch_model::items(&child["metadata"]["ownerReferences"]);
    let reference = references.iter().find(|reference| reference["controller"] == true);
    reference.map_or(&child["metadata"]["annotations"][OWNER_UID], |reference| &reference["uid"]).as_str()
}
