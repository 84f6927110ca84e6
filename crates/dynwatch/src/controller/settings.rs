//! What every controller declares, whether it reconciles objects or the world.

use std::{sync::Arc, time::Duration};

use crate::{
    Error, error::Result, informer::Registry, names::check_qualified, queue::LaneOptions, watch::Group,
};

/// What a controller does with a watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Primary,
    Owned,
    Descendant,
    Required,
    Read,
    /// A world controller writes its status.
    Reported,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub name: String,
    pub uses: Vec<(Role, Group)>,
    pub filtered: Vec<Group>,
    pub finalizer: Option<String>,
    pub field_manager: Option<String>,
    pub lane: LaneOptions,
    pub timeout: Duration,
    pub resync: Duration,
}

impl Settings {
    pub fn new(name: &str, concurrency: usize) -> Self {
        Self {
            name: name.trim().into(),
            uses: Vec::new(),
            filtered: Vec::new(),
            finalizer: None,
            field_manager: None,
            lane: LaneOptions { concurrency, backoff: (Duration::from_millis(50), Duration::from_secs(300)) },
            timeout: Duration::from_secs(300),
            resync: Duration::from_secs(10 * 3600),
        }
    }

    pub fn declare(&mut self, role: Role, group: Group) {
        if !self.with(&[role]).any(|known| known.is_same(&group)) {
            self.uses.push((role, group));
        }
    }

    pub fn with<'a>(&'a self, roles: &'a [Role]) -> impl Iterator<Item = &'a Group> {
        self.uses.iter().filter(|(role, _)| roles.contains(role)).map(|(_, group)| group)
    }

    /// Each watch once, whatever its roles.
    pub fn distinct<'a>(groups: impl Iterator<Item = &'a Group>) -> Vec<Group> {
        let mut distinct: Vec<Group> = Vec::new();
        for group in groups {
            if !distinct.iter().any(|known| known.is_same(group)) {
                distinct.push(group.clone());
            }
        }
        distinct
    }

    pub fn groups(&self) -> Vec<Group> {
        Self::distinct(self.uses.iter().map(|(_, group)| group))
    }

    /// The name as it can stand in a finalizer.
    pub fn slug(&self) -> String {
        let legal = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '-' };
        self.name.chars().map(legal).collect::<String>().trim_matches(['-', '_', '.']).into()
    }

    pub fn check(&self, registry: &Arc<Registry>) -> Result<()> {
        let bad_name = |reason| Err(Error::invalid("controller name", &self.name, reason));
        if self.name.len() > 63
            || !self.name.chars().all(|c| c.is_ascii_graphic() || c == ' ')
            || self.slug().is_empty()
        {
            return bad_name("write up to 63 ASCII characters, with a letter or digit among them");
        }
        if let Some(finalizer) = &self.finalizer {
            let qualified = finalizer
                .contains('/')
                .then_some(())
                .ok_or("needs a domain, as in example.com/cleanup".to_owned());
            qualified
                .and(check_qualified(finalizer))
                .map_err(|why| Error::invalid("finalizer", finalizer, format!("it {why}")))?;
        }
        if let Some(manager) = self
            .field_manager
            .as_ref()
            .filter(|name| name.is_empty() || name.len() > 128 || name.contains(char::is_control))
        {
            return Err(Error::invalid("field manager", manager, "write 1 to 128 printable characters"));
        }
        let (first, last) = self.lane.backoff;
        for (what, is_zero) in [
            ("concurrency", self.lane.concurrency == 0),
            ("time-out", self.timeout.is_zero()),
            ("resync period", self.resync.is_zero()),
            ("backoff", first.is_zero() || last.is_zero()),
        ] {
            if is_zero {
                return Err(Error::invalid(what, "0", "it must be more than zero"));
            }
        }
        if first > last {
            return Err(Error::invalid(
                "backoff",
                &format!("{first:?}, {last:?}"),
                "the first delay is longer than the longest",
            ));
        }
        if let Some(group) =
            self.filtered.iter().find(|group| !self.uses.iter().any(|(_, used)| used.is_same(group)))
        {
            return Err(Error::invalid(
                "filter on",
                &group.name(),
                "this controller has not declared that watch",
            ));
        }
        self.uses.iter().try_for_each(|(_, group)| group.check_belongs_to(registry))
    }
}
