//! What a child is to its owner, and whether an existing object is ours to apply. No I/O.

use super::ownership::can_refer;
use crate::{
    Owner, OwnershipError,
    object::{
        Link, NamedOwner, Record,
        managed::{APPLIED_BY, SHARED_MARK},
    },
    request::Author,
    values::error::Result,
};

/// The API server's limit, less a UID and a slash.
const SHARED_MANAGER_PREFIX: usize = 128 - 37;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Relation {
    #[default]
    Controlled,
    Shared,
    Unowned,
}

pub(super) struct Tie<'a> {
    /// The object being reconciled, which only an unowned child can lack.
    pub reconciled: Option<&'a Record>,
    pub relation: Relation,
    /// No reference is legal, so the owner is named in annotations.
    pub is_annotated: bool,
    /// The child is to outlive its owner, and so gets no reference.
    pub is_kept: bool,
    /// The kind and name of the controller that the body names by itself.
    pub given_controller: Option<[String; 2]>,
    pub field_manager: String,
    pub mark: &'a str,
    adopts: bool,
    /// The UID of the owner's cluster, if the child is in another.
    home: Option<&'a str>,
}

impl<'a> Tie<'a> {
    /// `namespace` is the child's.
    pub fn new(
        author: &'a Author,
        reconciled: Option<&'a Record>,
        relation: Relation,
        adopts: bool,
        namespace: &str,
    ) -> Self {
        let manager = &author.field_manager;
        let (field_manager, mark) = match reconciled {
            // Each owner of a shared child has its own field manager, or its apply would remove the others' references.
            // They write one mark, or each would undo the other's for ever.
            Some(owner) if relation == Relation::Shared => {
                let prefix = &manager[..manager.floor_char_boundary(SHARED_MANAGER_PREFIX)];
                (format!("{prefix}/{}", owner.uid()), SHARED_MARK)
            }
            _ => (manager.clone(), author.mark.as_str()),
        };
        let is_annotated = relation == Relation::Controlled
            && reconciled.is_some_and(|owner| !can_refer(namespace, owner.namespace()));
        Self {
            reconciled,
            relation,
            is_annotated,
            is_kept: false,
            given_controller: None,
            field_manager,
            mark,
            adopts,
            home: None,
        }
    }

    pub fn across_clusters(self, home: Option<&'a str>) -> Self {
        let is_annotated = self.is_annotated || (home.is_some() && self.relation == Relation::Controlled);
        Self { home, is_annotated, ..self }
    }

    /// As the child names it.
    pub fn naming(&self, owner: &Record) -> Owner {
        Owner::seen_from(owner, self.home)
    }

    pub fn owner(&self) -> Option<&'a Record> {
        self.reconciled.filter(|_| self.relation != Relation::Unowned)
    }

    /// `None` if the object has no mark.
    pub fn has_marked(&self, object: &Record) -> Option<bool> {
        object.has_mark(self.mark)
    }

    /// Whether other controllers apply the object too, whose fields and mark we must leave to them.
    pub fn is_one_of_several(&self, existing: &Record) -> bool {
        match self.relation {
            Relation::Controlled => false,
            Relation::Shared => self.has_marked(existing) == Some(true),
            Relation::Unowned => self.has_marked(existing) == Some(false),
        }
    }

    /// An object without an owner keeps the mark of the first controller that applied it.
    pub fn mark_for(&self, existing: Option<&Record>) -> String {
        let is_anothers =
            |existing: &&Record| self.relation == Relation::Unowned && self.is_one_of_several(existing);
        let theirs = existing.filter(is_anothers).and_then(|existing| existing.annotation(APPLIED_BY));
        theirs.unwrap_or_else(|| self.mark.into())
    }

    /// Whether an unowned child may have this controller from an earlier apply for the same object.
    fn has_given(&self, controller: NamedOwner<'_>) -> bool {
        self.reconciled.is_some_and(|object| self.is_same(controller, object))
            || self
                .given_controller
                .as_ref()
                .is_some_and(|given| *given == [controller.kind, controller.name])
    }

    /// A name alone means nothing in another cluster.
    fn is_same(&self, named: NamedOwner<'_>, owner: &Record) -> bool {
        if self.home.is_some() { named.uid == owner.uid() } else { named.is(owner) }
    }

    fn is_namesake(&self, named: NamedOwner<'_>, owner: &Record) -> bool {
        if self.home.is_some() { self.naming(owner).is_named_by(named) } else { named.names(owner) }
    }

    /// False for an object that could be adopted.
    pub fn is_ours(&self, existing: &Record) -> Result<bool, OwnershipError> {
        let marked = self.has_marked(existing);
        Ok(match (existing.controller(), self.owner()) {
            (_, Some(owner)) if owner.uid() == existing.uid() => {
                return Err(OwnershipError::OwnsItself { child: existing.key() });
            }
            (Some(controller), Some(owner)) if self.is_same(controller, owner) => marked != Some(false),
            // It names an earlier owner of the same name, as after a restore. No garbage collector will come for it.
            (Some(controller), Some(owner))
                if controller.link == Link::Annotation && self.is_namesake(controller, owner) =>
            {
                marked == Some(true)
            }
            (Some(controller), None) if marked == Some(true) && self.has_given(controller) => true,
            (Some(controller), _) => {
                let controller = format!("{} {}", controller.kind, controller.name);
                return Err(OwnershipError::AlreadyControlled { child: existing.key(), controller });
            }
            // It has lost its reference. An owner in another namespace or cluster has no such right to it.
            (None, Some(owner)) if self.relation == Relation::Controlled => {
                marked == Some(true)
                    && self.home.is_none()
                    && can_refer(existing.namespace(), owner.namespace())
            }
            (None, _) if existing.appliers().digest(&self.field_manager).is_some() => true,
            (None, owner) => marked
                .unwrap_or_else(|| owner.is_some_and(|owner| existing.owners().any(|named| named.is(owner)))),
        })
    }

    pub fn check(&self, existing: &Record) -> Result<(), OwnershipError> {
        match self.is_ours(existing)? {
            true => Ok(()),
            false if !self.adopts => {
                Err(OwnershipError::NotAdopted { child: existing.key(), kind: existing.kind().into() })
            }
            false if existing.is_deleting() => Err(OwnershipError::Deleting { child: existing.key() }),
            false => Ok(()),
        }
    }
}
