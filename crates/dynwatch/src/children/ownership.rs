//! Owner references and owner annotations, as plain operations on objects.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, core::ObjectMeta};
use serde::Serialize;

use super::body::strip_nulls;
use crate::{
    Entry, Key, OwnershipError, Partial,
    base::sealed::Token,
    object::{
        CHILD_KEY, IN_CLUSTER, NamedOwner, OWNER_KEY, OWNER_KIND, OWNER_UID, Record, group_kind, group_of,
        managed::APPLIED_BY,
    },
    values::error::Result,
};

/// On a kept child that names its owner in annotations only so that the garbage collector leaves it alone.
pub(super) const WITHHELD: &str = "dynwatch/reference-withheld";
/// All that a child loses when it is released.
pub(super) const OWNERSHIP_ANNOTATIONS: [&str; 6] =
    [OWNER_KEY, OWNER_KIND, OWNER_UID, CHILD_KEY, WITHHELD, APPLIED_BY];

/// Whether an owner reference is legal. An owner without a namespace has `""`.
pub(super) fn can_refer(childs_namespace: &str, owners_namespace: &str) -> bool {
    owners_namespace.is_empty() || owners_namespace == childs_namespace
}

/// An object that can be given an owner: any kube `Resource`, or a [`Partial`]. The trait is sealed.
pub trait Ownable: sealed::HasMetadata {}

impl<T: sealed::HasMetadata> Ownable for T {}

mod sealed {
    pub trait HasMetadata {
        fn edit(
            &mut self,
            _: super::Token,
            edit: impl FnOnce(&mut kube::core::ObjectMeta) -> Result<(), super::OwnershipError>,
        ) -> Result<(), super::OwnershipError>;
    }
}

impl<K: Resource> sealed::HasMetadata for K {
    fn edit(
        &mut self,
        _: Token,
        edit: impl FnOnce(&mut ObjectMeta) -> Result<(), OwnershipError>,
    ) -> Result<(), OwnershipError> {
        edit(self.meta_mut())
    }
}

impl sealed::HasMetadata for Partial {
    fn edit(
        &mut self,
        _: Token,
        edit: impl FnOnce(&mut ObjectMeta) -> Result<(), OwnershipError>,
    ) -> Result<(), OwnershipError> {
        let json = self.0.get_mut("metadata").ok_or(OwnershipError::MalformedChild)?;
        let mut given = json.clone();
        strip_nulls(&mut given);
        let mut metadata = serde_json::from_value(given).map_err(|_| OwnershipError::MalformedChild)?;
        edit(&mut metadata)?;
        *json = serde_json::to_value(metadata).map_err(|_| OwnershipError::MalformedChild)?;
        Ok(())
    }
}

/// A stored object, as its children name it. [`Context::apply`](crate::Context::apply) does all this by
/// itself; use it for objects that you write with kube.
///
/// ```
/// # use dynwatch::{Owner, OwnershipError, Partial};
/// # use serde_json::json;
/// let owner = Owner::new(&json!({
///     "apiVersion": "example.com/v1", "kind": "Shop",
///     "metadata": {"namespace": "a", "name": "shop", "uid": "1234"},
/// }))?;
/// let mut child = Partial::new(json!({"metadata": {"namespace": "b", "name": "config"}}));
/// assert!(matches!(owner.control(&mut child), Err(OwnershipError::OtherNamespace { .. })));
/// owner.annotate(&mut child)?;
/// # Ok::<(), OwnershipError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    api_version: String,
    kind: String,
    key: Key,
    uid: String,
    /// The children are in another cluster.
    is_abroad: bool,
}

impl Owner {
    /// From a typed object, a `DynamicObject` or JSON.
    ///
    /// # Errors
    /// [`OwnershipError::IncompleteOwner`] without an `apiVersion`, a kind, a name or a UID.
    pub fn new(object: &impl Serialize) -> Result<Self, OwnershipError> {
        let object = serde_json::to_value(object).unwrap_or_default();
        let field = |path: &str| {
            let text = path.split('.').fold(&object, |value, part| &value[part]).as_str();
            text.filter(|text| !text.is_empty())
                .ok_or_else(|| OwnershipError::IncompleteOwner { field: path.into() })
        };
        Ok(Self {
            api_version: field("apiVersion")?.into(),
            kind: field("kind")?.into(),
            key: Key::new(field("metadata.namespace").unwrap_or_default(), field("metadata.name")?),
            uid: field("metadata.uid")?.into(),
            is_abroad: false,
        })
    }

    pub(crate) fn of(record: &Record) -> Self {
        Self {
            api_version: record.api_version().into(),
            kind: record.kind().into(),
            key: record.key(),
            uid: record.uid().into(),
            is_abroad: false,
        }
    }

    /// `home` is the UID of the owner's cluster, if its children are in another.
    pub(super) fn seen_from(record: &Record, home: Option<&str>) -> Self {
        let Some(home) = home else { return Self::of(record) };
        let key = Key::new(record.namespace(), &format!("{}{IN_CLUSTER}{home}", record.name()));
        Self { key, is_abroad: true, ..Self::of(record) }
    }

    /// Whether the annotations name this owner or an earlier namesake.
    pub(super) fn is_named_by(&self, named: NamedOwner<'_>) -> bool {
        (named.namespace, named.name) == (self.key.namespace(), self.key.name())
            && group_kind(named.group, named.kind) == self.group_kind()
    }

    /// Adds a controller reference, which blocks foreground deletion of the owner. Doing it twice is
    /// harmless.
    ///
    /// # Errors
    /// Where a reference is not legal, or another owner controls the child. The child is unchanged then.
    pub fn control(&self, child: &mut impl Ownable) -> Result<(), OwnershipError> {
        child.edit(Token, |child| self.refer(child, true))
    }

    /// Adds a reference that does not control the child, which then lives until its last owner goes.
    ///
    /// # Errors
    /// Where a reference is not legal. The child is unchanged then.
    pub fn share(&self, child: &mut impl Ownable) -> Result<(), OwnershipError> {
        child.edit(Token, |child| self.refer(child, false))
    }

    /// Adds operator-sdk's `primary-resource` annotations and the owner's UID, which are legal anywhere.
    /// The garbage collector ignores them. One more has the child's own name, so that a copy of it does not go with the
    /// owner; so name the child first.
    ///
    /// # Errors
    /// If another owner controls the child. The child is unchanged then.
    pub fn annotate(&self, child: &mut impl Ownable) -> Result<(), OwnershipError> {
        self.name_in_annotations(child)?;
        child.edit(Token, |child| {
            let named = child.name.is_some().then(|| (CHILD_KEY.into(), annotated_key(&key_of(child))));
            let annotations = child.annotations.get_or_insert_default();
            annotations.remove(CHILD_KEY);
            annotations.extend(named);
            Ok(())
        })
    }

    /// Enough for a child that we apply, since our entry in its `managedFields` tells it from its copies.
    pub(super) fn name_in_annotations(&self, child: &mut impl Ownable) -> Result<(), OwnershipError> {
        child.edit(Token, |child| {
            self.check_free(child)?;
            let key = annotated_key(&self.key);
            let annotations =
                [(OWNER_KEY, key), (OWNER_KIND, self.group_kind()), (OWNER_UID, self.uid.clone())];
            child
                .annotations
                .get_or_insert_default()
                .extend(annotations.map(|(name, value)| (name.into(), value)));
            Ok(())
        })
    }

    /// Removes this owner from the child, in whichever form it is there.
    ///
    /// # Errors
    /// [`OwnershipError::MalformedChild`].
    pub fn release(&self, child: &mut impl Ownable) -> Result<(), OwnershipError> {
        child.edit(Token, |child| {
            let controlled = self.controller_of(child) == Some(Ok(()));
            if let Some(annotations) = child.annotations.as_mut().filter(|_| controlled) {
                annotations.retain(|name, _| !OWNERSHIP_ANNOTATIONS.contains(&name.as_str()));
            }
            child
                .owner_references
                .iter_mut()
                .for_each(|references| references.retain(|reference| reference.uid != self.uid));
            Ok(())
        })
    }

    /// For a child that is kept: takes this owner's reference off. One that it `controls` names it in annotations instead.
    pub(super) fn withhold(&self, child: &mut impl Ownable, controls: bool) -> Result<(), OwnershipError> {
        if controls {
            self.annotate(child)?;
        }
        child.edit(Token, |child| {
            if controls {
                child.annotations.get_or_insert_default().insert(WITHHELD.into(), "true".into());
            }
            child
                .owner_references
                .iter_mut()
                .for_each(|references| references.retain(|reference| reference.uid != self.uid));
            child.owner_references.take_if(|references| references.is_empty());
            Ok(())
        })
    }

    pub(super) fn stop_withholding(&self, child: &mut impl Ownable) -> Result<(), OwnershipError> {
        child.edit(Token, |child| {
            let is_tie = |name: &str| name != APPLIED_BY && OWNERSHIP_ANNOTATIONS.contains(&name);
            child.annotations.iter_mut().for_each(|annotations| annotations.retain(|name, _| !is_tie(name)));
            self.refer(child, true)
        })
    }

    pub(super) fn uid(&self) -> &str {
        &self.uid
    }

    pub(super) fn can_be_referred_from(&self, namespace: &str) -> bool {
        !self.is_abroad && can_refer(namespace, self.key.namespace())
    }

    pub(super) fn namespace(&self) -> &str {
        self.key.namespace()
    }

    fn group_kind(&self) -> String {
        group_kind(group_of(&self.api_version), &self.kind)
    }

    /// `Ok` if it is this owner, and the other's name if not. Annotations count by name alone, so that an
    /// owner can adopt what an earlier namesake has left.
    fn controller_of(&self, child: &ObjectMeta) -> Option<Result<(), String>> {
        if let Some(reference) =
            child.owner_references.iter().flatten().find(|reference| reference.controller == Some(true))
        {
            return Some(
                (reference.uid == self.uid)
                    .then_some(())
                    .ok_or(format!("{} {}", reference.kind, reference.name)),
            );
        }
        let annotations = child.annotations.as_ref()?;
        let key = annotations.get(OWNER_KEY)?;
        let kind = annotations.get(OWNER_KIND)?;
        let is_this = key.trim_start_matches('/') == annotated_key(&self.key).trim_start_matches('/')
            && *kind == self.group_kind();
        Some(is_this.then_some(()).ok_or(format!("{kind} {key}")))
    }

    fn check_free(&self, child: &ObjectMeta) -> Result<(), OwnershipError> {
        match self.controller_of(child) {
            _ if child.uid.as_ref() == Some(&self.uid) => {
                Err(OwnershipError::OwnsItself { child: key_of(child) })
            }
            Some(Err(controller)) => {
                Err(OwnershipError::AlreadyControlled { child: key_of(child), controller })
            }
            Some(Ok(())) | None => Ok(()),
        }
    }

    fn refer(&self, child: &mut ObjectMeta, controls: bool) -> Result<(), OwnershipError> {
        let key = key_of(child);
        match key.namespace() {
            namespace if self.can_be_referred_from(namespace) => {}
            "" => return Err(OwnershipError::ClusterScopedChild { child: key }),
            _ => return Err(OwnershipError::OtherNamespace { child: key }),
        }
        match self.check_free(child) {
            Err(OwnershipError::AlreadyControlled { .. }) if !controls => {}
            free => free?,
        }
        let references = child.owner_references.get_or_insert_default();
        let position = references.iter().position(|reference| reference.uid == self.uid);
        let reference = OwnerReference {
            api_version: self.api_version.clone(),
            kind: self.kind.clone(),
            name: self.key.name().into(),
            uid: self.uid.clone(),
            controller: controls.then_some(true),
            block_owner_deletion: controls.then_some(true),
        };
        match position {
            Some(position) if controls && references[position].controller != Some(true) => {
                references[position] = reference
            }
            // The garbage collector cannot look up a version that is no longer served.
            Some(position) => references[position].api_version = reference.api_version,
            None => references.push(reference),
        }
        Ok(())
    }
}

impl<K> From<&Entry<K>> for Owner {
    fn from(entry: &Entry<K>) -> Self {
        Self::of(&entry.record)
    }
}

/// As annotations hold it: with the slash also if there is no namespace.
pub(super) fn annotated_key(key: &Key) -> String {
    format!("{}/{}", key.namespace(), key.name())
}

/// Whether the object has its owner's annotations only because they were copied from another.
pub(super) fn names_another_child(object: &Record) -> bool {
    let Some(named) = object.annotation(CHILD_KEY) else { return false };
    let (namespace, name) = named.split_once('/').unwrap_or_default();
    // A manifest can leave its namespace to the request, or have one that its kind ignores.
    name != object.name()
        || !(namespace == object.namespace() || namespace.is_empty() || object.namespace().is_empty())
}

fn key_of(child: &ObjectMeta) -> Key {
    Key::new(child.namespace.as_deref().unwrap_or_default(), child.name.as_deref().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn owner(namespace: &str, name: &str) -> Owner {
        let metadata = json!({"namespace": namespace, "name": name, "uid": name});
        Owner::new(&json!({"apiVersion": "example.com/v1", "kind": "App", "metadata": metadata})).unwrap()
    }

    fn child(metadata: Value) -> Partial {
        Partial::new(json!({"metadata": metadata}))
    }

    #[test]
    fn each_illegal_case_has_its_own_error_and_changes_nothing() {
        let mut taken = child(json!({"namespace": "a", "name": "c"}));
        owner("a", "other").control(&mut taken).unwrap();
        for (before, expected) in [
            (
                child(json!({"namespace": "b", "name": "c"})),
                OwnershipError::OtherNamespace { child: Key::new("b", "c") },
            ),
            (child(json!({"name": "c"})), OwnershipError::ClusterScopedChild { child: Key::new("", "c") }),
            (
                child(json!({"namespace": "a", "name": "c", "uid": "app"})),
                OwnershipError::OwnsItself { child: Key::new("a", "c") },
            ),
            (child(json!(3)), OwnershipError::MalformedChild),
            (
                taken,
                OwnershipError::AlreadyControlled {
                    child: Key::new("a", "c"),
                    controller: "App other".into(),
                },
            ),
        ] {
            let mut after = before.clone();
            assert_eq!(owner("a", "app").control(&mut after), Err(expected));
            assert_eq!(after, before);
        }
        let unstored = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}});
        assert_eq!(
            Owner::new(&unstored),
            Err(OwnershipError::IncompleteOwner { field: "metadata.uid".into() })
        );
    }

    #[test]
    fn owning_is_idempotent_and_release_takes_only_its_own() {
        let app = owner("a", "app");
        let friend = owner("", "friend");
        let mut object = child(json!({"namespace": "a", "name": "c"}));
        for _ in 0..2 {
            app.control(&mut object).unwrap();
            app.share(&mut object).unwrap();
            friend.share(&mut object).unwrap();
        }
        let references =
            |object: &Partial| object.0["metadata"]["ownerReferences"].as_array().unwrap().clone();
        assert_eq!(
            references(&object).iter().map(|reference| reference["controller"] == true).collect::<Vec<_>>(),
            [true, false]
        );
        app.release(&mut object).unwrap();
        assert_eq!(
            references(&object),
            [json!({"apiVersion": "example.com/v1", "kind": "App", "name": "friend", "uid": "friend"})]
        );
    }

    #[test]
    fn annotations_are_operator_sdks() {
        let mut object = child(json!({"name": "c"}));
        owner("", "app").annotate(&mut object).unwrap();
        let expected = json!({
            "operator-sdk/primary-resource": "/app",
            "operator-sdk/primary-resource-type": "App.example.com",
            "dynwatch/owner-uid": "app",
            "dynwatch/child": "/c",
        });
        assert_eq!(object.0["metadata"]["annotations"], expected);
        assert!(owner("a", "other").annotate(&mut object).is_err());
    }
}
