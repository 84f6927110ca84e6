use std::{fmt, str::FromStr};

use kube::core::Selector;

use crate::{
    Error, IntoSelector,
    base::{
        names::{check_label, check_subdomain},
        sealed::Token,
    },
    values::{error::Result, kind::canonical_group},
};

/// Describes a set of kinds, for [`Manager::watch_set`](crate::Manager::watch_set).
///
/// `"*.example.com".parse()` is the same as [`KindSelector::group`].
#[derive(Clone, Debug)]
pub struct KindSelector(pub(crate) Rule);

#[derive(Clone, Debug)]
pub(crate) enum Rule {
    Group(String),
    Category(String),
    CrdLabels(Selector),
}

impl KindSelector {
    /// Every kind of an API group that can be listed and watched. The core group is `core`.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed group.
    pub fn group(group: &str) -> Result<Self> {
        check_subdomain(&group.trim().to_ascii_lowercase())
            .map_err(|why| Error::invalid("group", group, format!("it {why}")))?;
        Ok(Self(Rule::Group(canonical_group(group))))
    }

    /// Every kind in a discovery category, as `kubectl get CATEGORY` would list.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed category.
    pub fn category(category: &str) -> Result<Self> {
        let clean = category.trim().to_ascii_lowercase();
        check_label(&clean).map_err(|why| Error::invalid("category", category, format!("it {why}")))?;
        Ok(Self(Rule::Category(clean)))
    }

    /// Every kind whose CRD has matching labels. This needs the right to list and watch CRDs.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed selector.
    pub fn crd_labels(selector: impl IntoSelector) -> Result<Self> {
        Ok(Self(Rule::CrdLabels(selector.into_selector(Token)?)))
    }
}

impl FromStr for KindSelector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::group(
            text.trim()
                .strip_prefix("*.")
                .ok_or_else(|| Error::invalid("set of kinds", text, "write *.group"))?,
        )
    }
}

impl fmt::Display for KindSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Rule::Group(group) if group.is_empty() => f.write_str("*.core"),
            Rule::Group(group) => write!(f, "*.{group}"),
            Rule::Category(category) => write!(f, "category {category}"),
            Rule::CrdLabels(selector) => write!(f, "CRDs labelled {selector}"),
        }
    }
}
