//! Kubernetes' rules for names.

/// An RFC 1123 label, such as a namespace.
pub fn check_label(text: &str) -> Result<(), String> {
    check(text, 63, is_lower_case_or_dash)
}

fn is_lower_case_or_dash(c: char) -> bool {
    c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-'
}

/// An RFC 1123 subdomain, such as an API group. Unlike DNS, Kubernetes limits only its total length.
pub fn check_subdomain(text: &str) -> Result<(), String> {
    if text.len() > 253 {
        return Err("is longer than 253 characters".into());
    }
    if !text.is_empty() && text.split('.').any(str::is_empty) {
        return Err("has a stray '.'".into());
    }
    text.split('.').try_for_each(|segment| check(segment, 253, is_lower_case_or_dash))
}

/// The value of a label. It may be empty.
pub(crate) fn check_label_value(text: &str) -> Result<(), String> {
    if text.is_empty() { Ok(()) } else { check_name_part(text) }
}

/// The key of a label, or a finalizer: a name with an optional `domain/` before it.
pub(crate) fn check_qualified(text: &str) -> Result<(), String> {
    match text.split_once('/') {
        Some((prefix, name)) => check_subdomain(prefix).and_then(|()| check_name_part(name)),
        None => check_name_part(text),
    }
}

fn check_name_part(text: &str) -> Result<(), String> {
    check(text, 63, |c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn check(text: &str, limit: usize, allowed: impl Fn(char) -> bool) -> Result<(), String> {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    if text.is_empty() {
        Err("is empty".into())
    } else if text.len() > limit {
        Err(format!("is longer than {limit} characters"))
    } else if let Some(c) = text.chars().find(|&c| !allowed(c)) {
        Err(if c.is_ascii_uppercase() {
            "must be lower case".into()
        } else {
            format!("may not contain {c:?}")
        })
    } else if !(text.starts_with(alphanumeric) && text.ends_with(alphanumeric)) {
        Err("must start and end with a letter or digit".into())
    } else {
        Ok(())
    }
}
