//! The `Ready` condition, from the children that are not ready. No I/O and no clock.

use crate::{Condition, Readiness, base::text::some_of, object::Record};

/// Keeps a condition's message readable when a Deployment has a thousand Pods.
const NAMED_IN_MESSAGE: usize = 10;

#[derive(Clone)]
pub(super) struct UnreadyChild {
    pub readiness: Readiness,
    pub text: String,
    /// The direct child that it is, or lies below.
    pub top: Record,
}

/// All that keeps an object from being ready.
#[derive(Clone)]
pub(crate) struct Unready {
    pub(super) children: Vec<UnreadyChild>,
    /// The watches that may hide children or show them out of date.
    pub(super) doubts: Vec<String>,
    /// An apply of the pass has failed or is unfinished, so a child may be missing or outdated.
    pub(super) lacks_an_apply: bool,
}

impl Unready {
    pub fn condition(&self) -> Condition {
        let any = |test: fn(&Readiness) -> bool| self.children.iter().any(|child| test(&child.readiness));
        let (status, reason) = if !self.doubts.is_empty() {
            (None, "ChildrenUnknown")
        } else if any(|readiness| matches!(readiness, Readiness::Failed(_))) {
            (Some(false), "ChildrenFailed")
        } else if any(|readiness| !matches!(readiness, Readiness::Unknown(_))) {
            (Some(false), "ChildrenNotReady")
        } else if !self.children.is_empty() {
            (None, "ChildrenUnknown")
        } else if self.lacks_an_apply {
            return Condition::new("Ready", None, "ChildrenUnknown", "a child has not been applied");
        } else {
            (Some(true), "ChildrenReady")
        };
        let causes = self.doubts.iter().chain(self.children.iter().map(|child| &child.text));
        Condition::new(
            "Ready",
            status,
            reason,
            some_of(&Vec::from_iter(causes.cloned()), NAMED_IN_MESSAGE, "; "),
        )
    }

    /// The condition as it was, and as it is once some direct children have gone. `None` if they make no difference.
    pub fn change_without(&self, is_gone: impl Fn(&Record) -> bool) -> Option<[Condition; 2]> {
        self.children.iter().find(|child| is_gone(&child.top))?;
        let mut rest = self.clone();
        rest.children.retain(|child| !is_gone(&child.top));
        Some([self.condition(), rest.condition()])
    }
}
