use crate::Key;

/// Why an object cannot be owned as asked. The API server accepts several of these, and the garbage
/// collector then deletes the child at once, or never.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OwnershipError {
    /// The owner lacks a field. An object that was never stored has no UID.
    #[error("the owner has no {field}")]
    #[non_exhaustive]
    IncompleteOwner {
        /// The field's path, such as `metadata.uid`.
        field: String,
    },

    /// The child's metadata is not an object of the usual shape.
    #[error("the child's metadata is malformed")]
    #[non_exhaustive]
    MalformedChild,

    /// A reference cannot cross namespaces.
    #[error("{child} is in another namespace than its owner, so an owner reference would get it deleted")]
    #[non_exhaustive]
    OtherNamespace {
        /// The child.
        child: Key,
    },

    /// A child without a namespace cannot refer to an owner that has one.
    #[error("{child} has no namespace and its owner has one, so it would never be collected")]
    #[non_exhaustive]
    ClusterScopedChild {
        /// The child.
        child: Key,
    },

    /// An object cannot own itself.
    #[error("{child} cannot own itself")]
    #[non_exhaustive]
    OwnsItself {
        /// The child.
        child: Key,
    },

    /// The child is another owner's.
    #[error("{child} is controlled by {controller}")]
    #[non_exhaustive]
    AlreadyControlled {
        /// The child.
        child: Key,
        /// Its controller's kind and name.
        controller: String,
    },

    /// The object exists, and this controller did not make it. See [`Apply::adopt`](crate::Apply::adopt).
    #[error("{kind} {child} exists and was not made by this controller; adopt it to take it over")]
    #[non_exhaustive]
    NotAdopted {
        /// The child.
        child: Key,
        /// Its kind.
        kind: String,
    },

    /// [`Apply::replace`](crate::Apply::replace) would have had to delete an object that is only about to be adopted.
    #[error("{kind} {child} is not replaced, since this controller did not make it: {refusal}")]
    #[non_exhaustive]
    NotReplaced {
        /// The object.
        child: Key,
        /// Its kind.
        kind: String,
        /// Why the server does not let it be changed.
        refusal: String,
    },

    /// The child is being deleted.
    #[error("{child} is being deleted")]
    #[non_exhaustive]
    Deleting {
        /// The child.
        child: Key,
    },

    /// The owner is being deleted, so a new child would only be deleted again.
    #[error("{child} is not created, because its owner is being deleted")]
    #[non_exhaustive]
    OwnerDeleting {
        /// The child.
        child: Key,
    },
}
