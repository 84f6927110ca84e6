//! Which namespaces a watch covers.

use std::{
    collections::BTreeSet,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use tokio_util::sync::DropGuard;

use crate::{
    Availability, Error,
    base::{
        latest::{Follower, Latest},
        names::check_label,
    },
    values::error::Result,
};

/// The names, or why they are not known.
pub(crate) type NamespaceNames = Result<BTreeSet<String>, Availability>;

/// A set of namespaces that changes while watches follow it; see [`Watch::namespace_set`](crate::Watch::namespace_set).
///
/// Make one from a list with [`NamespaceSet::new`], or from a label selector with
/// [`Manager::namespaces_matching`](crate::Manager::namespaces_matching). When a namespace leaves the
/// set, its objects leave the caches, and that never counts as a deletion.
///
/// ```
/// # use dynwatch::{NamespaceSet, Watch};
/// # use k8s_openapi::api::core::v1::Pod;
/// let tenants = NamespaceSet::new(["shop"])?;
/// let pods = Watch::<Pod>::typed().namespace_set(&tenants);
/// tenants.replace(["shop", "blog"])?;
/// # Ok::<(), dynwatch::Error>(())
/// ```
#[derive(Clone)]
pub struct NamespaceSet(Arc<NamespaceSetState>);

struct NamespaceSetState {
    number: u64,
    names: Latest<NamespaceNames>,
    /// The selector that a task follows, until this guard is dropped.
    following: Option<(String, DropGuard)>,
}

impl NamespaceSet {
    /// A set that you change with [`Self::replace`]. It may be empty.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed name.
    pub fn new(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Ok(Self::numbered(Latest::new(Ok(Namespaces::check(names)?)), None))
    }

    pub(crate) fn following(names: Latest<NamespaceNames>, selector: String, task: DropGuard) -> Self {
        Self::numbered(names, Some((selector, task)))
    }

    fn numbered(names: Latest<NamespaceNames>, following: Option<(String, DropGuard)>) -> Self {
        static SETS: AtomicU64 = AtomicU64::new(1);
        Self(Arc::new(NamespaceSetState { number: SETS.fetch_add(1, Ordering::Relaxed), names, following }))
    }

    /// Tells sets apart.
    pub(crate) fn number(&self) -> u64 {
        self.0.number
    }

    /// Replaces the names. Namespaces that stay are not listed again.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed name, or if the set follows a selector. Nothing changes then.
    pub fn replace(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        if let Some((selector, _)) = &self.0.following {
            return Err(Error::invalid(
                "namespace set",
                selector,
                "it follows a selector and cannot be replaced",
            ));
        }
        self.0.names.set(Ok(Namespaces::check(names)?));
        Ok(())
    }
}

impl fmt::Debug for NamespaceSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NamespaceSet").field(&*self.0.names.read()).finish()
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Namespaces {
    All,
    Fixed(BTreeSet<String>),
    Set(NamespaceSet),
}

impl Namespaces {
    /// A namespace is always lower case, so `Shop` can only mean `shop`.
    pub fn check(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<BTreeSet<String>> {
        names.into_iter().map(|name| Self::check_one(name.as_ref())).collect()
    }

    pub fn fixed(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let names = Self::check(names)?;
        if names.is_empty() {
            return Err(Error::invalid("list of namespaces", "", "it is empty; leave it out to watch all"));
        }
        Ok(Self::Fixed(names))
    }

    pub fn check_one(name: &str) -> Result<String> {
        let clean = name.trim().to_ascii_lowercase();
        check_label(&clean).map_err(|why| Error::invalid("namespace", name, format!("it {why}")))?;
        Ok(clean)
    }

    /// `""` stands for all.
    pub fn contains(&self, namespace: &str) -> bool {
        match self {
            Self::All => true,
            Self::Fixed(names) => names.contains(namespace),
            Self::Set(set) => set.0.names.read().as_ref().is_ok_and(|names| names.contains(namespace)),
        }
    }

    /// All namespaces show as the one name `""`.
    pub fn follow(&self) -> Follower<NamespaceNames> {
        match self {
            Self::All => Latest::new(Ok([String::new()].into())).follow(),
            Self::Fixed(names) => Latest::new(Ok(names.clone())).follow(),
            Self::Set(set) => set.0.names.follow(),
        }
    }

    fn identity(&self) -> (Option<&BTreeSet<String>>, u64) {
        match self {
            Self::All => (None, 0),
            Self::Fixed(names) => (Some(names), 0),
            Self::Set(set) => (None, set.number()),
        }
    }
}

impl PartialEq for Namespaces {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Namespaces {}

impl std::hash::Hash for Namespaces {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
