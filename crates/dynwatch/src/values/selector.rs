//! Label and field selectors, checked before they reach a URL.

use std::{collections::BTreeSet, fmt};

use kube::core::{Expression, Selector};
use serde_json::Value;

use crate::{
    base::{
        names::{check_label_value, check_qualified},
        sealed::Token,
    },
    values::error::{Error, Result},
};

const MAX_LENGTH: usize = 16 << 10;

/// A label selector: kube's [`Selector`] or [`Expression`], or text such as `"app=web,tier in (a,b)"`.
///
/// The trait is sealed.
pub trait IntoSelector: sealed::Parse {}

impl<T: sealed::Parse> IntoSelector for T {}

pub(crate) mod sealed {
    use super::Token;

    pub trait Parse {
        /// Checked and sorted, so that equal selectors print alike.
        fn into_selector(self, _: Token) -> Result<kube::core::Selector, crate::Error>;
    }
}

impl sealed::Parse for Selector {
    fn into_selector(self, _: Token) -> Result<Selector> {
        let text = self.to_string();
        checked(self, &text)
    }
}

impl sealed::Parse for Expression {
    fn into_selector(self, _: Token) -> Result<Selector> {
        Selector::from(self).into_selector(Token)
    }
}

impl sealed::Parse for String {
    fn into_selector(self, _: Token) -> Result<Selector> {
        self.as_str().into_selector(Token)
    }
}

impl sealed::Parse for &str {
    fn into_selector(self, _: Token) -> Result<Selector> {
        let mut in_set = false;
        let separates = |c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        };
        let terms = self.split(separates).filter(|_| !self.trim().is_empty());
        let expressions: Result<Vec<_>, _> =
            terms.take(MAX_LENGTH).map(|term| expression(term.trim())).collect();
        checked(expressions.map_err(|reason| Error::invalid("label selector", self, reason))?, self)
    }
}

fn expression(term: &str) -> Result<Expression, &'static str> {
    let text = |part: &str| part.trim().to_owned();
    if let Some((head, list)) = term.split_once('(') {
        let list = list.strip_suffix(')').ok_or("a '(' has no ')' at the end of its term")?;
        let values = list.split(',').filter(|_| !list.trim().is_empty()).map(text).collect();
        return match head.split_whitespace().collect::<Vec<_>>()[..] {
            [key, word] if word.eq_ignore_ascii_case("in") => Ok(Expression::In(text(key), values)),
            [key, word] if word.eq_ignore_ascii_case("notin") => Ok(Expression::NotIn(text(key), values)),
            _ => Err("a set is written `key in (a,b)` or `key notin (a,b)`"),
        };
    }
    Ok(match (comparison(term), term.strip_prefix('!')) {
        (Some((key, true, value)), _) => Expression::Equal(text(key), text(value)),
        (Some((key, false, value)), _) => Expression::NotEqual(text(key), text(value)),
        (None, Some(key)) => Expression::DoesNotExist(text(key)),
        (None, None) => Expression::Exists(text(term)),
    })
}

/// Splits `a=b`, `a==b` or `a!=b`; the flag is false for the last.
fn comparison(term: &str) -> Option<(&str, bool, &str)> {
    let (left, right) = term.split_once('=')?;
    Some(match left.strip_suffix('!') {
        Some(left) => (left, false, right),
        None => (left, true, right.strip_prefix('=').unwrap_or(right)),
    })
}

fn checked(expressions: impl IntoIterator<Item = Expression>, text: &str) -> Result<Selector> {
    let invalid = |reason| Error::invalid("label selector", text, reason);
    if text.len() > MAX_LENGTH {
        return Err(invalid(format!("it is longer than {MAX_LENGTH} characters")));
    }
    let sorted: BTreeSet<Expression> = expressions.into_iter().collect();
    for expression in &sorted {
        let (key, values): (_, Vec<_>) = match expression {
            Expression::In(_, values) | Expression::NotIn(_, values) if values.is_empty() => {
                return Err(invalid("a set has no values".into()));
            }
            Expression::In(key, values) | Expression::NotIn(key, values) => (key, values.iter().collect()),
            Expression::Equal(key, value) | Expression::NotEqual(key, value) => (key, vec![value]),
            Expression::Exists(key) | Expression::DoesNotExist(key) => (key, vec![]),
        };
        check_qualified(key).map_err(|why| invalid(format!("a key {why}")))?;
        for value in values {
            check_label_value(value).map_err(|why| invalid(format!("the value of {key} {why}")))?;
        }
    }
    Ok(sorted.into_iter().collect())
}

/// A field selector, as sorted terms of path, equality and value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Fields(BTreeSet<(String, bool, String)>);

impl Fields {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |reason: &str| Error::invalid("field selector", text, reason);
        if text.len() > MAX_LENGTH {
            return Err(invalid(&format!("it is longer than {MAX_LENGTH} characters")));
        }
        let mut escaped = false;
        let separates = |c| {
            let separates = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            separates
        };
        let mut terms = BTreeSet::new();
        for term in text.split(separates).filter(|_| !text.trim().is_empty()) {
            let (path, equal, value) =
                comparison(term).ok_or_else(|| invalid("a term is written `path=value` or `path!=value`"))?;
            let path = path.trim();
            let word = |part: &str| {
                !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "-_".contains(c))
            };
            if !path.split('.').all(word) {
                return Err(invalid("a path is written like `metadata.name`"));
            }
            let value = unescape(value.trim())
                .ok_or_else(|| invalid(r"write \, \= and \\ for , = and \ in a value"))?;
            terms.insert((path.into(), equal, value));
        }
        Ok(Self(terms))
    }

    pub fn named(name: &str) -> Self {
        Self([("metadata.name".into(), true, name.into())].into())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The one name that the selector allows, if it says so.
    pub fn only_name(&self) -> Option<&str> {
        self.0.iter().find(|(path, equal, _)| path == "metadata.name" && *equal).map(|term| term.2.as_str())
    }

    /// A field that `object` lacks counts as empty.
    /// `None` if the answer hangs on a field that the object lacks, since the server may give that a default.
    pub fn matches(&self, object: &Value) -> Option<bool> {
        let mut is_decided = true;
        for (path, equal, value) in &self.0 {
            let found = match path.split('.').fold(object, |value, part| &value[part]) {
                Value::Null => None,
                Value::String(text) => Some(text.clone()),
                other => Some(other.to_string()),
            };
            is_decided &= found.is_some();
            if found.is_some_and(|found| (found == *value) != *equal) {
                return Some(false);
            }
        }
        is_decided.then_some(true)
    }

    /// For an object that has its defaults, in which a missing field is empty.
    pub fn matches_stored(&self, object: &Value) -> bool {
        let is_missing = |path: &String| path.split('.').fold(object, |value, part| &value[part]).is_null();
        // Go leaves out zero values, which a selector writes as these.
        let missing_match = |(path, equal, value): &(String, bool, String)| {
            !is_missing(path) || ["", "false", "0"].contains(&value.as_str()) == *equal
        };
        self.matches(object) != Some(false) && self.0.iter().all(missing_match)
    }
}

fn unescape(text: &str) -> Option<String> {
    let (mut chars, mut plain) = (text.chars(), String::new());
    while let Some(c) = chars.next() {
        plain.push(match c {
            '\\' => chars.next().filter(|&next| r"\,=".contains(next))?,
            '=' => return None,
            _ => c,
        });
    }
    Some(plain)
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (path, equal, value)) in self.0.iter().enumerate() {
            let value = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            write!(
                f,
                "{}{path}{}{value}",
                if position == 0 { "" } else { "," },
                if *equal { "=" } else { "!=" }
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{sealed::Parse, *};

    #[test]
    fn label_selectors_are_normalised() {
        let selector = " b == 2 , a IN ( y, x ),!c,example.com/d!=, e ".into_selector(Token).unwrap();
        assert_eq!(selector.to_string(), "a in (x,y),b=2,example.com/d!=,e,!c");
        assert!(" ".into_selector(Token).unwrap().selects_all());
    }

    #[test]
    fn bad_label_selectors_name_the_cause() {
        for (text, cause) in [
            ("a=b,", "a key is empty"),
            ("a=b c", "the value of a may not contain ' '"),
            ("a in (b", "no ')'"),
            ("a in ()", "no values"),
            ("a of (b)", "a set is written"),
            ("app: web", "may not contain ':'"),
            (&"a,".repeat(1 << 20), "longer than"),
        ] {
            let error = text.into_selector(Token).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_value_cannot_add_a_term() {
        assert!(Expression::Equal("a".into(), "b,c=d".into()).into_selector(Token).is_err());
        assert_eq!(Fields::named(r"a,b=c\").to_string(), r"metadata.name=a\,b\=c\\");
        assert_eq!(Fields::parse(r"metadata.name == a\,b\=c\\").unwrap(), Fields::named(r"a,b=c\"));
    }

    #[test]
    fn field_selectors_parse_and_match() {
        let fields = Fields::parse("spec.size=3, type!=x").unwrap();
        assert!(fields.matches_stored(&json!({"spec": {"size": 3}})));
        assert!(!fields.matches_stored(&json!({"spec": {"size": 3}, "type": "x"})));
        for bad in ["name", "a b=c", "a=b=c", "a=b,", "=b"] {
            assert!(Fields::parse(bad).is_err(), "{bad}");
        }
    }
}
