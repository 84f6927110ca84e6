use std::{fmt, sync::Arc};

/// What [`Context::get`](crate::Context::get) has found. "Not known" is no answer, but an error.
#[non_exhaustive]
pub enum Presence<K> {
    /// The object exists.
    Found(Arc<K>),
    /// The kind is installed, and has no such object.
    NotFound,
    /// The kind is known not to be installed.
    NotInstalled,
}

impl<K> Presence<K> {
    /// The object, if it exists.
    pub fn found(self) -> Option<Arc<K>> {
        if let Self::Found(object) = self { Some(object) } else { None }
    }
}

/// Never the body: it could be a Secret.
impl<K> fmt::Debug for Presence<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Found(_) => "Found",
            Self::NotFound => "NotFound",
            Self::NotInstalled => "NotInstalled",
        })
    }
}
