//! A write that a guard holds back, and how people are told. No I/O.

use crate::{
    Key,
    base::text::{cut, one_line, some_of},
    object::{
        Record, group_kind,
        orders::{CONFIRM, HELM_POLICY, KEEP},
        stable_hash,
    },
};

/// With these, a notice fits in an Event.
const NAMED_CHILDREN: usize = 5;
const NAMES_BYTES: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guard {
    Data,
    Brake,
    Rollout,
    Keep,
}

impl Guard {
    pub const ALL: [Self; 4] = [Self::Data, Self::Brake, Self::Rollout, Self::Keep];

    pub fn word(self) -> &'static str {
        ["data", "brake", "rollout", "keep"][self as usize]
    }

    pub(super) fn annotation(self) -> String {
        [CONFIRM, self.word()].concat()
    }

    /// Whether what it holds goes ahead by itself in time.
    pub(super) fn gives_turns(self) -> bool {
        matches!(self, Self::Brake | Self::Rollout)
    }

    pub(super) fn explain(self, children: &str) -> String {
        match self {
            Self::Data => format!("does not delete {children}, since that would destroy data"),
            Self::Brake => {
                format!("waits to prune {children}, since many children are going that no edit has asked for")
            }
            Self::Rollout => {
                format!("waits to restart the Pods of {children}, until those that have restarted are ready")
            }
            Self::Keep => format!("does not replace {children}, since it is marked to be kept"),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Hold {
    pub(super) guard: Guard,
    /// Stands for this write to this object, in each process.
    pub(super) id: u64,
    pub(super) child: Record,
    /// For a prune, the child's watch.
    pub(super) pruned_from: Option<u64>,
}

impl Hold {
    /// `write` tells it from other writes to the same child.
    pub fn new(guard: Guard, write: &str, child: &Record) -> Self {
        Self {
            guard,
            id: stable_hash(&format!("{write} {}", child.uid())),
            child: child.clone(),
            pruned_from: None,
        }
    }

    pub fn of_prune(guard: Guard, watch: u64, child: &Record) -> Self {
        Self { pruned_from: Some(watch), ..Self::new(guard, "prune", child) }
    }
}

/// All that one guard holds for one owner.
#[derive(Clone)]
pub(crate) struct Notice {
    pub guard: Guard,
    pub owner: Key,
    pub reason: String,
    pub command: String,
    /// Nobody has been told of some of it.
    pub is_new: bool,
}

impl Notice {
    /// `holds` are all of `guard`. `digest` confirms them.
    pub(super) fn new(guard: Guard, owner: &Record, holds: &[&Hold], digest: &str, is_new: bool) -> Self {
        let mut names = Vec::from_iter(holds.iter().map(|Hold { child, .. }| {
            format!("{child}{}", if child.is_abroad(owner.name()) { " in another cluster" } else { "" })
        }));
        names.sort();
        let names = cut(one_line(&some_of(&names, NAMED_CHILDREN, ", ")), NAMES_BYTES);
        let (object, change) = match holds.first().filter(|_| guard == Guard::Keep) {
            Some(Hold { child, .. }) => (child, format!("{KEEP}- {HELM_POLICY}-")),
            None => (owner, format!("{}={digest}", guard.annotation())),
        };
        let kind = group_kind(object.group(), object.kind());
        Self {
            guard,
            owner: owner.key(),
            reason: guard.explain(&names),
            command: annotate(&kind, &object.key(), &change),
            is_new,
        }
    }

    pub fn text(&self, controller: &str) -> String {
        format!("{controller} {}. To go ahead, run: {}", self.reason, self.command)
    }
}

/// An administrator will paste it into a shell, and a tenant may have chosen the name.
pub(crate) fn annotate(kind: &str, key: &Key, change: &str) -> String {
    let object = one_line(&format!("{kind}/{}", key.name()));
    let is_plain = object.chars().all(|c| c.is_ascii_alphanumeric() || "-./:_".contains(c));
    let object = if is_plain { object } else { format!("'{}'", object.replace('\'', r"'\''")) };
    let namespace =
        if key.namespace().is_empty() { String::new() } else { format!("-n {} ", key.namespace()) };
    format!("kubectl annotate --overwrite {namespace}{object} {change}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_command() {
        assert_eq!(
            annotate("app.b", &Key::new("ns", "a"), "x=1"),
            "kubectl annotate --overwrite -n ns app.b/a x=1"
        );
        assert_eq!(
            annotate("role", &Key::new("", "a';id\n"), "x=1"),
            r"kubectl annotate --overwrite 'role/a'\'';id' x=1"
        );
    }
}
