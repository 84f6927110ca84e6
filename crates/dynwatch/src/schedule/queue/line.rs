//! The keys of one priority that wait to run. Namespaces take turns, and each has its keys in order. No I/O and no clock.

use std::collections::BTreeMap;

use crate::base::random::HashMap;

/// A key on the queue.
pub(crate) trait Tenanted {
    /// The same for all keys of one namespace.
    fn tenant(&self) -> u64;
}

struct Tenant<K> {
    turn: u64,
    by_ticket: BTreeMap<u64, K>,
}

pub(super) struct KeyLine<K> {
    /// Only those that have a key here.
    tenants: HashMap<u64, Tenant<K>>,
    /// Each of them once.
    by_turn: BTreeMap<u64, u64>,
    turns: u64,
    len: usize,
}

impl<K> Default for KeyLine<K> {
    fn default() -> Self {
        Self { tenants: HashMap::default(), by_turn: BTreeMap::new(), turns: 0, len: 0 }
    }
}

impl<K: Tenanted> KeyLine<K> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, ticket: u64, key: K) {
        let tenant = self.tenants.entry(key.tenant()).or_insert_with_key(|&tenant| {
            self.turns += 1;
            self.by_turn.insert(self.turns, tenant);
            Tenant { turn: self.turns, by_ticket: BTreeMap::new() }
        });
        tenant.by_ticket.insert(ticket, key);
        self.len += 1;
    }

    /// The first key of the first tenant that `may_start`, with its ticket.
    pub fn next(&self, may_start: impl Fn(u64) -> bool) -> Option<(u64, &K)> {
        let tenant = self.by_turn.values().find(|&&tenant| may_start(tenant))?;
        let (&ticket, key) = self.tenants.get(tenant)?.by_ticket.first_key_value()?;
        Some((ticket, key))
    }

    pub fn remove(&mut self, tenant: u64, ticket: u64) -> Option<K> {
        let waiting = self.tenants.get_mut(&tenant)?;
        let key = waiting.by_ticket.remove(&ticket)?;
        self.len -= 1;
        if waiting.by_ticket.is_empty() {
            self.by_turn.remove(&waiting.turn);
            self.tenants.remove(&tenant);
        }
        Some(key)
    }

    /// Like [`Self::remove`], and the tenant goes to the back.
    pub fn take(&mut self, tenant: u64, ticket: u64) -> Option<K> {
        let key = self.remove(tenant, ticket)?;
        if let Some(waiting) = self.tenants.get_mut(&tenant).filter(|_| self.by_turn.len() > 1) {
            self.turns += 1;
            self.by_turn.remove(&waiting.turn);
            self.by_turn.insert(self.turns, tenant);
            waiting.turn = self.turns;
        }
        Some(key)
    }
}
