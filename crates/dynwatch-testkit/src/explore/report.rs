//! What an exploration has found.

use std::fmt;

/// The outcome of an [`Exploration`](crate::Exploration). It prints each plan that differs, with its differences.
#[derive(Clone, Default)]
pub struct Report {
    plans: usize,
    unreached: Vec<String>,
    differing: Vec<(String, Vec<String>)>,
}

impl Report {
    /// Gives the verdict.
    pub(super) fn add(&mut self, plan: String, has_struck: bool, differences: Vec<String>) -> &'static str {
        self.plans += 1;
        if !differences.is_empty() {
            self.differing.push((plan, differences));
            "DIFFERS"
        } else if has_struck {
            "same"
        } else {
            self.unreached.push(plan);
            "not reached"
        }
    }

    /// How many plans were run.
    pub fn plans(&self) -> usize {
        self.plans
    }

    /// The name of each plan that differs, with a line for each difference.
    pub fn differences(&self) -> impl Iterator<Item = (&str, &[String])> {
        self.differing.iter().map(|(plan, lines)| (plan.as_str(), lines.as_slice()))
    }

    /// The plans that tested nothing, because the operator did not make their write that time.
    pub fn unreached(&self) -> impl Iterator<Item = &str> {
        self.unreached.iter().map(String::as_str)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} plans differ from the clean runs", self.differing.len(), self.plans)?;
        for (plan, lines) in self.differences() {
            write!(f, "\n\n{plan}")?;
            lines.iter().try_for_each(|line| write!(f, "\n  {line}"))?;
        }
        if let Some((plan, _)) = self.differences().next() {
            write!(f, "\n\nTo run one again, add .only({plan:?})")?;
        }
        self.unreached().try_for_each(|plan| write!(f, "\nnot reached: {plan}"))
    }
}

/// A test that ends with `?` prints this form.
impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
