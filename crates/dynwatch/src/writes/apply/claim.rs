//! What a child is to its owner, how that is written on it, and whether an existing object is ours to apply.

use kube::core::{DynamicObject, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Owner, OwnershipError,
    object::{
        Link, OWNER_KEY, OWNER_KIND, Record,
        managed::{APPLIED_BY, BODY_HASH, SHARED_MARK},
    },
    values::error::Result,
    writes::{
        Scope,
        ownership::annotate,
        writer::{OWNERSHIP_ANNOTATIONS, marked_as},
    },
};

/// The API server's limit, less a UID and a slash.
const SHARED_MANAGER_PREFIX: usize = 128 - 37;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Relation {
    #[default]
    Controlled,
    Shared,
    Unowned,
}

pub(super) struct Claim<'a> {
    scope: &'a Scope,
    pub relation: Relation,
    adopt: bool,
    pub field_manager: String,
}

impl<'a> Claim<'a> {
    pub fn new(scope: &'a Scope, relation: Relation, adopt: bool) -> Self {
        let manager = &scope.writer.field_manager;
        let field_manager = match scope.object() {
            // Each owner of a shared child has its own, or its apply would remove the others' references.
            Ok(owner) if relation == Relation::Shared => {
                format!("{}/{}", &manager[..manager.floor_char_boundary(SHARED_MANAGER_PREFIX)], owner.uid())
            }
            _ => manager.clone(),
        };
        Self { scope, relation, adopt, field_manager }
    }

    /// Controllers that share an object must write one mark, or each would undo the other's for ever.
    fn mark(&self) -> &str {
        if self.relation == Relation::Shared { SHARED_MARK } else { &self.scope.writer.mark }
    }

    /// `None` if the object has no mark.
    pub fn has_marked(&self, object: &Record) -> Option<bool> {
        marked_as(object, self.mark())
    }

    /// Whether other controllers apply the object too, whose fields and mark we must leave to them.
    pub fn is_one_of_several(&self, existing: &Record) -> bool {
        match self.relation {
            Relation::Controlled => false,
            Relation::Shared => self.has_marked(existing) == Some(true),
            Relation::Unowned => self.has_marked(existing) == Some(false),
        }
    }

    /// Adds the owner and the mark, and tells whether the owner went into annotations.
    pub fn own(&self, mut body: Value, namespace: &str) -> Result<(Value, bool)> {
        self.drop_copied_ownership(&mut body);
        let metadata =
            ObjectMeta::deserialize(&body["metadata"]).map_err(|_| OwnershipError::MalformedChild)?;
        let (mut child, mut annotated) = (DynamicObject { types: None, metadata, data: Value::Null }, false);
        if self.relation != Relation::Unowned {
            let owner = Owner::of(self.scope.object()?);
            annotated = self.relation == Relation::Controlled && !owner.can_be_referred_from(namespace);
            match self.relation {
                Relation::Shared => owner.share(&mut child)?,
                _ if annotated => owner.name_in_annotations(&mut child)?,
                _ => owner.control(&mut child)?,
            }
        }
        annotate(&mut child, APPLIED_BY, self.mark())?;
        body["metadata"] = json!(child.metadata);
        Ok((body, annotated))
    }

    /// Operators often copy an object's annotations to its children. Those that name its own owner are not theirs.
    fn drop_copied_ownership(&self, body: &mut Value) {
        let annotations = body["metadata"].get_mut("annotations").and_then(Value::as_object_mut);
        let Some(annotations) = annotations else { return };
        annotations.remove(BODY_HASH);
        let Ok(owner) = self.scope.object() else { return };
        let owners = owner.annotations();
        if [OWNER_KEY, OWNER_KIND].iter().all(|name| {
            owners.get(*name).is_some_and(|value| annotations.get(*name).is_some_and(|own| own == value))
        }) {
            annotations.retain(|name, _| !OWNERSHIP_ANNOTATIONS.contains(&name.as_str()));
        }
    }

    /// An object without an owner keeps the mark of the first controller that applied it.
    pub fn settle_mark(&self, body: &mut Value, existing: Option<&Record>) {
        let is_anothers =
            |existing: &&Record| self.relation == Relation::Unowned && self.is_one_of_several(existing);
        let theirs =
            existing.filter(is_anothers).and_then(|existing| existing.annotations().remove(APPLIED_BY));
        body["metadata"]["annotations"][APPLIED_BY] = theirs.as_deref().unwrap_or(self.mark()).into();
    }

    /// False for an object that could be adopted.
    pub fn is_ours(&self, existing: &Record) -> Result<bool, OwnershipError> {
        let owner = self.scope.object().ok().filter(|_| self.relation != Relation::Unowned);
        let marked = self.has_marked(existing);
        Ok(match (existing.controller(), owner) {
            (_, Some(owner)) if owner.uid() == existing.uid() => {
                return Err(OwnershipError::OwnsItself { child: existing.key() });
            }
            (Some(controller), Some(owner)) if controller.is(owner) => marked != Some(false),
            // It names an earlier owner of the same name, as after a restore. No garbage collector will come for it.
            (Some(controller), Some(owner))
                if controller.link == Link::Annotation && controller.names(owner) =>
            {
                marked == Some(true)
            }
            (Some(controller), _) => {
                let controller = format!("{} {}", controller.kind, controller.name);
                return Err(OwnershipError::AlreadyControlled { child: existing.key(), controller });
            }
            // It has lost its reference. An owner in another namespace has no such right to it.
            (None, Some(owner)) if self.relation == Relation::Controlled => {
                marked == Some(true) && Owner::of(owner).can_be_referred_from(existing.namespace())
            }
            (None, _) if existing.appliers().digest(&self.field_manager).is_some() => true,
            (None, owner) => marked
                .unwrap_or_else(|| owner.is_some_and(|owner| existing.owners().any(|named| named.is(owner)))),
        })
    }

    pub fn check(&self, existing: &Record) -> Result<(), OwnershipError> {
        match self.is_ours(existing)? {
            true => Ok(()),
            false if !self.adopt => {
                Err(OwnershipError::NotAdopted { child: existing.key(), kind: existing.kind().into() })
            }
            false if existing.is_deleting() => Err(OwnershipError::Deleting { child: existing.key() }),
            false => Ok(()),
        }
    }
}
