use std::{fmt, sync::Arc};

use kube::Resource;

/// Names an object within its kind. It prints as `namespace/name`, or `name` if cluster-scoped.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    text: Arc<str>,
    slash: usize,
}

impl Key {
    /// `namespace` is `""` for a cluster-scoped object.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { text: [namespace, "/", name].concat().into(), slash: namespace.len() }
    }

    /// The key of an object.
    pub fn of(object: &impl Resource) -> Self {
        let meta = object.meta();
        Self::new(meta.namespace.as_deref().unwrap_or_default(), meta.name.as_deref().unwrap_or_default())
    }

    /// The namespace; `""` for a cluster-scoped object.
    pub fn namespace(&self) -> &str {
        &self.text[..self.slash]
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.text[self.slash + 1..]
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if self.slash == 0 { self.name() } else { &self.text })
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_string().fmt(f)
    }
}
