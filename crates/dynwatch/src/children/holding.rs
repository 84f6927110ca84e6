//! What holds an owner until its annotated children are deleted. No I/O.
//!
//! A controller that has a finalizer needs no second one, which the operator that it has replaced would never remove after
//! a roll-back. An annotation then says that the owner has such children. Any other controller adds a finalizer, which
//! says so too.

use serde_json::{Value, json};

use super::Declared;
use crate::{
    object::{Record, Tripwire},
    request::Author,
};

/// Of the annotation.
pub(super) const NOTE_PREFIX: &str = "elsewhere.";

fn note_name(author: &Author) -> String {
    [NOTE_PREFIX, &author.qualified_name].concat()
}

fn has_note(declared: &Declared, author: &Author, owner: &Record) -> bool {
    declared.has_cleanup && owner.annotation(&note_name(author)).is_some()
}

pub(super) fn tells_of_children(declared: &Declared, author: &Author, owner: &Record) -> bool {
    // Someone may have overwritten the annotations, with no later pass to put ours back.
    let has_tripwire =
        || declared.has_cleanup && owner.is_deleting() && owner.appliers().tripwire() != Tripwire::Missing;
    owner.finalizers().contains(&author.qualified_name) || has_note(declared, author, owner) || has_tripwire()
}

/// The metadata to set, unless the owner is held already.
pub(super) fn missing_hold(declared: &Declared, author: &Author, owner: &Record) -> Option<Value> {
    let mut finalizers = owner.finalizers();
    if finalizers.contains(&author.qualified_name) {
        return None;
    }
    let Some(own) = &declared.finalizer else {
        finalizers.push(author.qualified_name.clone());
        return Some(json!({"finalizers": finalizers}));
    };
    // One that is being deleted can get none, and is held by a former one.
    let lacks_finalizer = !finalizers.contains(own) && !owner.is_deleting();
    finalizers.extend(lacks_finalizer.then(|| own.clone()));
    (lacks_finalizer || !has_note(declared, author, owner))
        .then(|| json!({"finalizers": finalizers, "annotations": {note_name(author): "true"}}))
}

/// The one that takes the place of the former finalizers.
pub(crate) fn finalizer_for<'a>(
    declared: &'a Declared,
    author: &'a Author,
    owns_any: bool,
    owner: &Record,
) -> Option<&'a String> {
    declared
        .finalizer
        .as_ref()
        .or_else(|| (owns_any && has_note(declared, author, owner)).then_some(&author.qualified_name))
}
