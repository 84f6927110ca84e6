use std::{collections::BTreeMap, fmt, marker::PhantomData, sync::Arc};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::OwnerReference, jiff::Timestamp};
use kube::{Resource, core::ObjectMeta};
use serde::{Deserialize, de::DeserializeOwned};

use super::Record;
use crate::{Error, Key, values::error::Result};

/// A type that objects can be decoded to: k8s-openapi's, those from kube's derive, `DynamicObject`,
/// `kube::core::Object` and `PartialObjectMeta`. It is implemented for all that qualify.
pub trait Decodable: Resource + DeserializeOwned + Send + Sync + 'static {}

impl<K: Resource + DeserializeOwned + Send + Sync + 'static> Decodable for K {}

/// One state of a cached object. It is cheap to clone, and gives metadata without decoding.
pub struct Entry<K> {
    pub(crate) record: Record,
    keep_decoded: bool,
    /// `K` is not the watch's type, and so would not tell that the object is trimmed.
    is_retyped: bool,
    decodes_to: PhantomData<fn() -> K>,
}

impl<K> Entry<K> {
    pub(crate) fn new(record: Record, keep_decoded: bool) -> Self {
        Self { record, keep_decoded, is_retyped: false, decodes_to: PhantomData }
    }

    /// For a place that holds objects of many watches.
    pub(crate) fn retyped(record: Record) -> Self {
        Self { is_retyped: true, ..Self::new(record, false) }
    }

    /// The object's `apiVersion`.
    pub fn api_version(&self) -> &str {
        self.record.api_version()
    }

    /// The object's kind, as the server spells it.
    pub fn kind(&self) -> &str {
        self.record.kind()
    }

    /// The namespace; `""` for a cluster-scoped object.
    pub fn namespace(&self) -> &str {
        self.record.namespace()
    }

    /// The name.
    pub fn name(&self) -> &str {
        self.record.name()
    }

    /// The namespace and name.
    pub fn key(&self) -> Key {
        self.record.key()
    }

    /// `metadata.uid`.
    pub fn uid(&self) -> &str {
        self.record.uid()
    }

    /// `metadata.resourceVersion`.
    pub fn resource_version(&self) -> &str {
        self.record.resource_version()
    }

    /// `metadata.generation`, for kinds that have one.
    pub fn generation(&self) -> Option<i64> {
        self.record.generation()
    }

    /// Whether `metadata.deletionTimestamp` is set.
    pub fn is_deleting(&self) -> bool {
        self.record.is_deleting()
    }

    /// A copy of the labels.
    pub fn labels(&self) -> BTreeMap<String, String> {
        self.record.labels()
    }

    /// A copy of the annotations.
    pub fn annotations(&self) -> BTreeMap<String, String> {
        self.record.annotations()
    }

    /// `metadata.creationTimestamp`.
    pub fn created(&self) -> Option<Timestamp> {
        self.metadata().creation_timestamp.map(|time| time.0)
    }

    /// A copy of `metadata.ownerReferences`.
    pub fn owner_references(&self) -> Vec<OwnerReference> {
        self.metadata().owner_references.unwrap_or_default()
    }

    /// The rest of the object is skipped, so it need not fit `K`.
    fn metadata(&self) -> ObjectMeta {
        #[derive(Deserialize)]
        struct Head {
            metadata: ObjectMeta,
        }
        self.record.parse().map(|head: Head| head.metadata).unwrap_or_default()
    }

    /// Decodes the object to any type, such as a struct of the few fields that you need. It sees only what the watch
    /// keeps.
    ///
    /// # Errors
    /// [`Error::Decode`](crate::Error::Decode) if it does not fit.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        self.record.parse()
    }
}

impl<K: Decodable> Entry<K> {
    /// Decodes the object. It has no `managedFields`.
    ///
    /// # Errors
    /// [`Error::Decode`](crate::Error::Decode) if it does not fit `K`. That is logged once per object.
    /// [`Error::Invalid`] for a [`Trimmed`](crate::Trimmed) object in [`Children`](crate::Children) or a
    /// [`Topology`](crate::Topology), where it would pass for a whole one.
    pub fn object(&self) -> Result<Arc<K>> {
        if self.is_retyped && !self.record.preserved_verdict().is_empty() {
            let reason = "it is trimmed; read it from its watch, or with `parse`";
            return Err(Error::invalid("object", &self.record.to_string(), reason));
        }
        self.record.decode(self.keep_decoded)
    }
}

impl<K> Clone for Entry<K> {
    fn clone(&self) -> Self {
        Self { record: self.record.clone(), ..*self }
    }
}

/// Prints the kind and key, never the body.
impl<K> fmt::Debug for Entry<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.record, f)
    }
}
