//! One resource, as either kind of discovery document describes it.
//!
//! Aggregated servers write these documents by hand, so any field may be missing or `null`. Reading them from a
//! [`Value`] cannot fail, and an entry that makes no sense is left out alone.

use serde_json::Value;

use crate::{base::names::check_label, object::hash};

const TERMINATING_VERBS: [&str; 5] = ["delete", "deletecollection", "get", "list", "watch"];

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[derive(Hash)]
pub(super) struct Resource<'a> {
    pub plural: &'a str,
    pub kind: &'a str,
    pub namespaced: bool,
    /// Sorted.
    verbs: Vec<&'a str>,
    pub categories: Vec<&'a str>,
}

impl<'a> Resource<'a> {
    /// From `/apis/GROUP/VERSION`.
    pub fn of_group(entry: &'a Value) -> Self {
        Self::new(entry, &entry["name"], &entry["kind"], entry["namespaced"] == true)
    }

    /// From the aggregated `/apis`.
    pub fn of_poll(entry: &'a Value) -> Self {
        Self::new(entry, &entry["resource"], &entry["responseKind"]["kind"], entry["scope"] == "Namespaced")
    }

    fn new(entry: &'a Value, plural: &'a Value, kind: &'a Value, namespaced: bool) -> Self {
        let [mut verbs, categories] =
            ["verbs", "categories"].map(|field| Vec::from_iter(items(&entry[field]).map(text)));
        verbs.sort_unstable();
        Self { plural: text(plural), kind: text(kind), namespaced, verbs, categories }
    }

    /// False for subresources, for entries that only hold some, and for names that would be unsafe in a URL or in JSON.
    pub fn is_plain(&self) -> bool {
        check_label(self.plural).is_ok() && check_label(&self.kind.to_ascii_lowercase()).is_ok()
    }

    /// Whether leaving it out could hide a kind.
    pub fn is_odd(&self) -> bool {
        !self.is_plain() && !self.plural.contains('/') && (self.plural.is_empty() || self.is_watchable())
    }

    pub fn is_watchable(&self) -> bool {
        self.verbs.contains(&"list") && self.verbs.contains(&"watch")
    }

    pub fn is_terminating(&self) -> bool {
        self.verbs == TERMINATING_VERBS
    }

    /// Its share of a group's fingerprint. Shares are added, so their order does not matter.
    pub fn fingerprint(&self, version: &str) -> u64 {
        hash(&(version, self))
    }
}
