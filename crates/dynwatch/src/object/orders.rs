//! The annotations by which people steer an operator.

use std::collections::BTreeMap;

use super::Record;

pub(crate) const KEEP: &str = "dynwatch/keep";
pub(crate) const HELM_POLICY: &str = "helm.sh/resource-policy";
pub(crate) const PAUSED: &str = "dynwatch/paused";
/// The name of a guard follows.
pub(crate) const CONFIRM: &str = "dynwatch/confirm-";

/// The UIDs of clusters in which an owner's children are to be left.
pub(crate) const ABANDON: &str = "dynwatch/confirm-abandon";

/// Whoever writes `yes`, or leaves the value empty, means the same as with `true`.
pub(crate) fn is_on(value: &str) -> bool {
    !["false", "no", "off", "0"].iter().any(|word| value.trim().eq_ignore_ascii_case(word))
}

/// `annotation` gives the value of an object's annotation.
pub(crate) fn says_keep<T: AsRef<str>>(annotation: impl Fn(&'static str) -> Option<T>) -> bool {
    annotation(KEEP).is_some_and(|value| is_on(value.as_ref()))
        || annotation(HELM_POLICY).is_some_and(|value| value.as_ref().trim().eq_ignore_ascii_case("keep"))
}

impl Record {
    pub fn is_kept(&self) -> bool {
        says_keep(|name| self.annotation(name))
    }

    pub fn is_paused(&self) -> bool {
        self.annotation(PAUSED).is_some_and(|value| is_on(&value))
    }

    pub fn orders(&self) -> BTreeMap<String, String> {
        let mut annotations = self.annotations();
        annotations.retain(|name, _| {
            [KEEP, HELM_POLICY, PAUSED].contains(&name.as_str()) || name.starts_with(CONFIRM)
        });
        annotations
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keep_is_read_as_people_type_it() {
        for (name, value, expected) in [
            (KEEP, "true", true),
            (KEEP, "Yes", true),
            (KEEP, "", true),
            (KEEP, " False", false),
            (HELM_POLICY, " Keep ", true),
            (HELM_POLICY, "delete", false),
            ("keep", "true", false),
        ] {
            assert_eq!(says_keep(|asked| (asked == name).then_some(value)), expected, "{name}={value}");
        }
    }
}
