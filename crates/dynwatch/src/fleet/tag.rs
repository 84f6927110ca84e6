//! How an owner's record names a cluster: `NAMESPACE/NAME@UID`, and `~HASH` if the watches there are confined.

use std::fmt;

use crate::{
    Key,
    base::names::check_subdomain,
    cluster::{Passport, is_uid},
    object::IN_CLUSTER,
};

const CONFINED: char = '~';

/// The UID says which cluster it is, and the name where to look for that first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClusterTag {
    pub name: Key,
    pub uid: String,
    /// As [`Passport::confinement`].
    pub confinement: Option<u64>,
}

impl ClusterTag {
    pub fn of(passport: &Passport) -> Self {
        Self {
            name: Key::clone(&passport.name),
            uid: passport.uid.clone(),
            confinement: passport.confinement,
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (name, rest) = text.trim().split_once(IN_CLUSTER)?;
        let (namespace, name) = name.split_once('/').unwrap_or(("", name));
        let (uid, confinement) = match rest.split_once(CONFINED) {
            Some((uid, hash)) => (uid, Some(u64::from_str_radix(hash, 16).ok()?)),
            None => (rest, None),
        };
        let is_fit = (namespace.is_empty() || check_subdomain(namespace).is_ok())
            && check_subdomain(name).is_ok()
            && is_uid(uid);
        is_fit.then(|| Self { name: Key::new(namespace, name), uid: uid.into(), confinement })
    }

    /// Whether watches through this one take the place of those through `recorded`. Another name may be confined to
    /// other namespaces of the same cluster, and would show none of the children.
    pub fn covers(&self, recorded: &Self) -> bool {
        self.uid == recorded.uid
            && (self.name == recorded.name
                || self.confinement.is_none()
                || self.confinement == recorded.confinement)
    }
}

impl fmt::Display for ClusterTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{IN_CLUSTER}{}", self.name, self.uid)?;
        self.confinement.map_or(Ok(()), |hash| write!(f, "{CONFINED}{hash:x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_name_stands_in_only_if_it_sees_as_much() {
        for (present, recorded, covers) in [
            ("a@u~1", "a@u~2", true),
            ("a@v", "a@u", false),
            ("b@u", "a@u~1", true),
            ("b@u~1", "a@u~1", true),
            ("b@u~2", "a@u~1", false),
            ("b@u~1", "a@u", false),
        ] {
            let [present, recorded] = [present, recorded].map(|text| ClusterTag::parse(text).unwrap());
            assert_eq!(present.covers(&recorded), covers, "{present} {recorded}");
        }
    }
}
