//! Kubernetes' rules for names, and making foreign text safe to show.

/// An RFC 1123 label, such as a namespace.
pub(crate) fn check_label(text: &str) -> Result<(), String> {
    check(text, 63, |c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

/// An RFC 1123 subdomain, such as an API group.
pub(crate) fn check_subdomain(text: &str) -> Result<(), String> {
    if text.len() > 253 {
        return Err("is longer than 253 characters".into());
    }
    if !text.is_empty() && text.split('.').any(str::is_empty) {
        return Err("has a stray '.'".into());
    }
    text.split('.').try_for_each(check_label)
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

/// Cuts `text` to at most `limit` bytes, marking the cut.
pub(crate) fn cut(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit.saturating_sub(3)));
        text.push_str("...");
    }
    text
}

/// Text from a server or a user as one bounded line, so that it cannot forge a log line.
pub(crate) fn one_line(text: &str) -> String {
    let visible = |c: char| if c.is_control() { ' ' } else { c };
    cut(text.trim().chars().take(2000).map(visible).collect(), 1000)
}

/// `a, b, c and 4 more`.
pub(crate) fn some_of(items: &[String], limit: usize, separator: &str) -> String {
    let shown = items[..items.len().min(limit)].join(separator);
    if items.len() > limit { format!("{shown} and {} more", items.len() - limit) } else { shown }
}

/// What serde expected, without the value that it found: that could be a secret.
pub(crate) fn without_values(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let text = text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause);
    if !error.is_data() || text.starts_with("missing field") {
        text.into()
    } else if let Some((_, expected)) = text.rsplit_once(", expected ") {
        format!("expected {expected}")
    } else {
        "the value is not valid".into()
    }
}
