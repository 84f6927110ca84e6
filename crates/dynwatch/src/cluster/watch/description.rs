//! A `Watch` that is not started as it is, but tells what a pass reads or owns, or may.

use super::{ReadinessRule, Watch};
use crate::{
    Error,
    cluster::{
        informer::{Identity, Namespaces},
        server::Selection,
    },
    values::error::Result,
};

pub(crate) struct Description {
    pub identity: Identity,
    pub has_own_namespaces: bool,
    pub keep_decoded: bool,
    pub readiness: Option<ReadinessRule>,
    pub plural: Option<String>,
    /// The first malformed part.
    pub error: Option<Error>,
}

impl<K> Watch<K> {
    pub(crate) fn into_description(self) -> Description {
        let Self { identity, has_own_namespaces, indexes, keep_decoded, readiness, plural, error, .. } = self;
        let unusable = match (indexes.first(), &identity.selection) {
            (Some((name, _)), _) => Some(Error::invalid("index", name, "only a declared watch can have one")),
            (_, Selection { trim: None, compress: false, .. }) => None,
            _ => Some(Error::invalid(
                "watch",
                &identity.kind.to_string(),
                "only a declared watch can trim or compress",
            )),
        };
        Description {
            identity,
            has_own_namespaces,
            keep_decoded,
            readiness,
            plural,
            error: error.or(unusable),
        }
    }
}

impl Description {
    pub fn check(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    pub fn check_is_whole_kind(&mut self) -> Result<()> {
        self.check()?;
        let Identity { kind, selection, namespaces, .. } = &self.identity;
        match selection.is_everything() && *namespaces == Namespaces::All {
            true => Ok(()),
            false => {
                Err(Error::invalid("watch", &kind.to_string(), "this call takes no selectors or namespaces"))
            }
        }
    }
}
