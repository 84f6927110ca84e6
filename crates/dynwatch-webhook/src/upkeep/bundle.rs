//! What a `caBundle` is to hold. No I/O.

/// With files, the replicas may each be at another CA.
const MAX_OTHERS: usize = 6;

#[derive(Clone, Copy)]
pub(super) enum Bundle<'a> {
    /// Someone else keeps it.
    Theirs,
    Exactly(&'a str),
    /// Beside what other replicas have put there.
    Including(&'a str),
}

fn certificates(pem: &str) -> impl Iterator<Item = &str> {
    let blocks = pem.split_inclusive("-----END CERTIFICATE-----");
    blocks.filter_map(|block| {
        block
            .rfind("-----BEGIN CERTIFICATE-----")
            .filter(|_| block.ends_with('-'))
            .map(|start| &block[start..])
    })
}

impl Bundle<'_> {
    /// `None` leaves `stored` as it is.
    pub fn over(self, stored: &str) -> Option<String> {
        let holds = |pem: &str, certificate: &str| certificates(pem).any(|other| other == certificate);
        match self {
            Self::Theirs => None,
            Self::Exactly(ours) => Some(ours.into()),
            Self::Including(ours) if certificates(ours).all(|certificate| holds(stored, certificate)) => None,
            Self::Including(ours) => {
                let others =
                    Vec::from_iter(certificates(stored).filter(|certificate| !holds(ours, certificate)));
                Some([&others[others.len().saturating_sub(MAX_OTHERS)..], &[ours]].concat().join("\n"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_with_other_cas_add_theirs_and_then_leave_each_others_alone() {
        let cas = Vec::from_iter(
            (0..9).map(|n| format!("# {n}\n-----BEGIN CERTIFICATE-----\n{n}\n-----END CERTIFICATE-----\n")),
        );
        let mut stored = "a placeholder".to_owned();
        for (at, ca) in cas.iter().enumerate() {
            stored = Bundle::Including(ca).over(&stored).unwrap();
            let recent = &cas[at.saturating_sub(MAX_OTHERS)..=at];
            assert!(recent.iter().all(|ca| Bundle::Including(ca).over(&stored).is_none()));
            assert_eq!(
                (certificates(&stored).count(), stored.contains("placeholder")),
                (recent.len(), false)
            );
        }
    }
}
