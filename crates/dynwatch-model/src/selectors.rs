//! Which objects a list, a watch or a deletion of many is about.

use kube::core::{Expression, Selector, SelectorExt};
use serde_json::Value;

use crate::{Answer, Key, Request, text};

pub(crate) struct FieldTerm {
    pub path: String,
    value: String,
    is_negated: bool,
}

pub(crate) struct Selection {
    namespace: String,
    labels: Selector,
    pub fields: Vec<FieldTerm>,
}

/// Splits at the commas outside of parentheses.
fn terms(selector: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    let is_end = move |c| {
        is_inside = (is_inside || c == '(') && c != ')';
        c == ',' && !is_inside
    };
    selector.split(is_end).map(str::trim).filter(|term| !term.is_empty())
}

/// The name, the value, and whether they must differ.
fn comparison(term: &str) -> Option<(&str, &str, bool)> {
    let (name, value) = term.split_once('=')?;
    let value = value.strip_prefix('=').unwrap_or(value);
    Some((name.trim_end_matches('!').trim(), value.trim(), name.ends_with('!')))
}

fn label_term(term: &str) -> Option<Expression> {
    let word = |word: &str| {
        let is_plain = word.trim().chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        is_plain.then(|| word.trim().to_owned())
    };
    if let Some((head, values)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let values = values.split(',').map(word).collect::<Option<_>>()?;
        return match head.trim().rsplit_once(' ')? {
            (name, "in") => Some(Expression::In(word(name)?, values)),
            (name, "notin") => Some(Expression::NotIn(word(name)?, values)),
            _ => None,
        };
    }
    Some(match (comparison(term), term.strip_prefix('!')) {
        (Some((name, value, false)), _) => Expression::Equal(word(name)?, word(value)?),
        (Some((name, value, true)), _) => Expression::NotEqual(word(name)?, word(value)?),
        (None, Some(name)) => Expression::DoesNotExist(word(name)?),
        (None, None) => Expression::Exists(word(term)?),
    })
}

fn field_term(term: &str) -> Option<FieldTerm> {
    comparison(term).map(|(path, value, is_negated)| FieldTerm {
        path: path.into(),
        value: value.into(),
        is_negated,
    })
}

impl Selection {
    pub fn of(request: &Request) -> Result<Self, Answer> {
        fn parse<T, C: FromIterator<T>>(selector: &str, term: fn(&str) -> Option<T>) -> Result<C, Answer> {
            let parsed = terms(selector).map(term).collect::<Option<C>>();
            parsed.ok_or_else(|| Answer::bad_request(format!("unable to parse the selector {selector:?}")))
        }
        Ok(Self {
            namespace: request.namespace.clone(),
            labels: parse(request.parameter("labelSelector"), label_term)?,
            fields: parse(request.parameter("fieldSelector"), field_term)?,
        })
    }

    /// If it asks for one name, a role can allow it by that.
    pub fn name(&self) -> Option<&str> {
        let term = self.fields.iter().find(|term| term.path == "metadata.name" && !term.is_negated)?;
        Some(&term.value)
    }

    pub fn selects(&self, key: &Key, object: &Value) -> bool {
        let has_field = |FieldTerm { path, value, is_negated }: &FieldTerm| {
            (text(path.split('.').fold(object, |parent, name| &parent[name])) == value) != *is_negated
        };
        let has_labels = || {
            let labels = object["metadata"]["labels"].as_object().into_iter().flatten();
            self.labels.matches(&labels.map(|(name, value)| (name.clone(), text(value).into())).collect())
        };
        (self.namespace.is_empty() || self.namespace == key.namespace)
            && self.fields.iter().all(has_field)
            && (self.labels.selects_all() || has_labels())
    }
}
