//! Which objects of a kind a pass has asked for.

use kube::core::SelectorExt;

use crate::{
    Error,
    cluster::{
        informer::{Namespaces, View},
        server::Selection,
    },
    object::{Record, hash},
    values::{error::Result, selector::Fields},
};

const MAX_NAME: usize = 253;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Question {
    /// `""` for all.
    pub namespace: String,
    pub selection: Selection,
    /// The UID of an owner, if only its children are meant.
    pub owner: Option<String>,
    /// For an object in a child's way, a hash of its UID and owners. A change that leaves those wakes nobody.
    pub obstacle: Option<u64>,
}

/// See [`Question::obstacle`].
pub(super) fn as_obstacle(object: &Record) -> u64 {
    hash(&(object.uid(), Vec::from_iter(object.owners())))
}

impl Question {
    pub fn named(namespace: &str, name: &str, metadata_only: bool) -> Result<Self> {
        let namespace = match namespace.trim() {
            "" => String::new(),
            namespace => Namespaces::check_one(namespace)?,
        };
        // What the server allows for every kind. Most allow less, and then there is no such object.
        let reason = match name.trim() {
            "" => "it is empty",
            "." | ".." => "no object can be called that",
            name if name.len() > MAX_NAME => "it is longer than 253 characters",
            name if name.contains(['/', '%']) => "it may not contain '/' or '%'",
            name => {
                let selection =
                    Selection { fields: Fields::named(name), metadata_only, ..Selection::default() };
                return Ok(Self { namespace, selection, ..Self::default() });
            }
        };
        Err(Error::invalid("object name", name, reason))
    }

    pub fn children_of(owner: &Record) -> Self {
        Self { owner: Some(owner.uid().into()), ..Self::default() }
    }

    /// When the object goes, or changes hands.
    pub fn removal_of(obstacle: &Record) -> Result<Self> {
        let named = Self::named(obstacle.namespace(), obstacle.name(), true)?;
        Ok(Self { obstacle: Some(as_obstacle(obstacle)), ..named })
    }

    /// The name, if nothing else is asked of the object.
    pub fn only_name(&self) -> Option<&str> {
        let Selection { labels, fields, .. } = &self.selection;
        fields.only_name().filter(|name| labels.selects_all() && *fields == Fields::named(name))
    }

    /// The name, unless objects in several namespaces may have it.
    pub fn one_object_in(&self, view: &View) -> Option<&str> {
        self.only_name().filter(|_| !self.namespace.is_empty() || !view.stores.namespaced)
    }

    /// A cluster-scoped kind ignores the namespace.
    pub fn fitted_to(&self, view: &View) -> Self {
        let namespace = if view.stores.namespaced { self.namespace.clone() } else { String::new() };
        Self { namespace, ..self.clone() }
    }

    /// By its metadata alone, so fields other than the name count as matching.
    pub fn may_match(&self, record: &Record) -> bool {
        let Selection { labels, fields, .. } = &self.selection;
        (self.namespace.is_empty() || self.namespace == record.namespace())
            && fields.only_name().is_none_or(|name| name == record.name())
            && self.owner.as_ref().is_none_or(|uid| record.owners().any(|owner| owner.uid == uid))
            && (labels.selects_all() || labels.matches(&record.labels()))
    }
}
