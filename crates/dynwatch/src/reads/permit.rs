//! The kinds that a controller has said its passes may name.

use crate::{
    Error, Kind,
    cluster::{Description, Namespaces, Question},
    values::{error::Result, selector::Fields},
};

#[derive(Clone)]
pub(crate) struct Permit {
    pub kind: Kind,
    pub plural: Option<String>,
    pub namespaces: Namespaces,
    has_own_namespaces: bool,
    /// The only object that may be read.
    pub name: Option<String>,
    pub owns: bool,
    fault: Option<String>,
}

impl Permit {
    pub fn new(watch: Description, owns: bool) -> Self {
        let selection = &watch.identity.selection;
        let plural = watch.plural;
        let name =
            selection.fields.only_name().filter(|name| !owns && selection.fields == Fields::named(name));
        let fault = match watch.error {
            Some(error) => Some(error.to_string()),
            None if !selection.is_everything() && (name.is_none() || !selection.labels.selects_all()) => {
                Some("a role has no selectors, but for `metadata.name=` on a kind that is only read".into())
            }
            None if watch.readiness.is_some() => Some("give the readiness rule to `Context::owns`".into()),
            None => None,
        };
        let name = name.map(Into::into);
        Self {
            kind: watch.identity.kind,
            plural,
            namespaces: watch.identity.namespaces,
            has_own_namespaces: watch.has_own_namespaces,
            name,
            owns,
            fault,
        }
    }

    fn is_for(&self, kind: &Kind) -> bool {
        let names = [Some(self.kind.name()), self.plural.as_deref()];
        let versions = self.kind.versions();
        self.kind.group() == kind.group()
            && names.iter().flatten().any(|name| name.eq_ignore_ascii_case(kind.name()))
            && (versions.is_empty() || kind.versions().iter().all(|version| versions.contains(version)))
    }

    fn lets_own(&self, kind: &Kind) -> bool {
        self.owns && self.is_for(kind)
    }

    fn lets_read(&self, kind: &Kind, question: &Question) -> bool {
        self.is_for(kind)
            && self.namespaces.contains(&question.namespace)
            && self.name.as_deref().is_none_or(|name| question.selection.fields == Fields::named(name))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Permits {
    /// With none, every kind may be read.
    pub kinds: Vec<Permit>,
    pub owns_any_kind: bool,
}

impl Permits {
    pub fn check(&self) -> Result<()> {
        for (position, permit) in self.kinds.iter().enumerate() {
            let is_repeated =
                permit.owns && self.kinds[..position].iter().any(|other| other.lets_own(&permit.kind));
            let repeated = is_repeated.then_some("it may be owned once; give all its namespaces there");
            if let Some(fault) = permit.fault.as_deref().or(repeated) {
                return Err(Error::invalid("permitted kind", &permit.kind.to_string(), fault));
            }
        }
        Ok(())
    }

    /// Gives the manager's namespaces to each that has none of its own.
    pub fn confined(mut self, namespaces: &Namespaces) -> Self {
        for permit in self.kinds.iter_mut().filter(|permit| !permit.has_own_namespaces) {
            permit.namespaces = namespaces.clone();
        }
        self
    }

    pub fn let_own_some(&self) -> bool {
        self.owns_any_kind || self.kinds.iter().any(|permit| permit.owns)
    }

    pub(super) fn to_read(&self, kind: &Kind, question: &Question) -> Option<&Permit> {
        self.kinds.iter().find(|permit| permit.lets_read(kind, question))
    }

    pub(super) fn to_own(&self, kind: &Kind) -> Option<&Permit> {
        self.kinds.iter().find(|permit| permit.lets_own(kind))
    }
}
