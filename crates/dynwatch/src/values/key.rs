use std::{fmt, sync::Arc};

use kube::Resource;
use serde::Serializer;

use crate::base::text::breaks_lines;

/// Names an object within its kind. It prints as `namespace/name`, or `name` if cluster-scoped. Some kinds
/// allow a line break in a name, which then prints as `\n`.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    text: Arc<str>,
    slash: usize,
}

impl Key {
    /// `namespace` is `""` for a cluster-scoped object.
    pub fn new(namespace: &str, name: &str) -> Self {
        // Each event makes some, so a short one is put together on the stack.
        let (slash, mut buffer) = (namespace.len(), [b'/'; 96]);
        let short = buffer.get_mut(..slash + 1 + name.len()).and_then(|text| {
            text[..slash].copy_from_slice(namespace.as_bytes());
            text[slash + 1..].copy_from_slice(name.as_bytes());
            str::from_utf8(text).ok()
        });
        Self { text: short.map_or_else(|| [namespace, "/", name].concat().into(), Arc::from), slash }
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

    pub(crate) fn as_optional_text<S: Serializer>(
        key: &Option<Self>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serde::Serialize::serialize(&key.as_ref().map(Self::to_string), serializer)
    }

    /// For reports. A public `Serialize` would fix this form for good.
    pub(crate) fn as_text<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = if self.slash == 0 { self.name() } else { &self.text };
        if !text.contains(breaks_lines) {
            return f.pad(text);
        }
        let escape = |c: char| if breaks_lines(c) { c.escape_default().to_string() } else { c.into() };
        f.pad(&String::from_iter(text.chars().map(escape)))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_string().fmt(f)
    }
}
