//! What is queued, woken and remembered.

use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use super::ErasedHandle;
use crate::{Key, object::Record};

/// What a pass is about: one object of one watch, or the whole world.
#[derive(Clone)]
pub(crate) struct Work {
    /// `None` for the world.
    pub handle: Option<Arc<ErasedHandle>>,
    pub key: Key,
}

impl Work {
    pub fn object(handle: &Arc<ErasedHandle>, object: &Record) -> Self {
        Self { handle: Some(handle.clone()), key: object.key() }
    }

    pub fn world() -> Self {
        Self { handle: None, key: Key::new("", "") }
    }

    fn identity(&self) -> (Option<u64>, &Key) {
        (self.handle.as_ref().map(|handle| handle.id()), &self.key)
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.handle {
            Some(handle) => write!(f, "{} {}", handle.kind().name(), self.key),
            None => f.write_str("the world"),
        }
    }
}

impl PartialEq for Work {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Work {}

impl PartialOrd for Work {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Work {
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl Hash for Work {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
