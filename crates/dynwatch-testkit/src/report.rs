//! What an exploration has found.

use std::fmt;

/// The outcome of an [`Exploration`](crate::Exploration). It prints each trial that differs, with its differences.
#[derive(Clone)]
pub struct ExplorationReport {
    trials: usize,
    unreached: Vec<String>,
    differing: Vec<Differing>,
}

#[derive(Clone)]
struct Differing {
    trial: String,
    remark: String,
    lines: Vec<String>,
}

impl ExplorationReport {
    pub(crate) fn new() -> Self {
        Self { trials: 0, unreached: Vec::new(), differing: Vec::new() }
    }

    /// Gives the verdict.
    pub(crate) fn add(
        &mut self,
        trial: String,
        remark: String,
        has_struck: bool,
        differences: Vec<String>,
    ) -> &'static str {
        self.trials += 1;
        if !differences.is_empty() {
            self.differing.push(Differing { trial, remark, lines: differences });
            "DIFFERS"
        } else if has_struck {
            "same"
        } else {
            self.unreached.push(trial);
            "not reached"
        }
    }

    /// How many trials were run.
    pub fn trials(&self) -> usize {
        self.trials
    }

    /// The name of each trial that differs, with a line for each difference.
    pub fn differences(&self) -> impl Iterator<Item = (&str, &[String])> {
        self.differing.iter().map(|Differing { trial, lines, .. }| (trial.as_str(), lines.as_slice()))
    }

    /// The trials that tested nothing, because the operator did not make their write that time.
    pub fn unreached(&self) -> impl Iterator<Item = &str> {
        self.unreached.iter().map(String::as_str)
    }
}

impl fmt::Display for ExplorationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} trials differ from the clean runs", self.differing.len(), self.trials)?;
        for Differing { trial, remark, lines } in &self.differing {
            write!(f, "\n\n{trial}{remark}")?;
            lines.iter().try_for_each(|line| write!(f, "\n  {line}"))?;
        }
        if let Some((trial, _)) = self.differences().next() {
            write!(f, "\n\nTo run one again, add .only({trial:?})")?;
        }
        self.unreached().try_for_each(|trial| write!(f, "\nnot reached: {trial}"))
    }
}

/// A test that ends with `?` prints this form.
impl fmt::Debug for ExplorationReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
