//! Making foreign text safe to show.

/// Cuts `text` to at most `limit` bytes, marking the cut.
pub(crate) fn cut(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit.saturating_sub(3)));
        text.push_str("...");
    }
    text
}

/// Whether a character can end a line in a log, or steer a terminal.
pub(crate) fn breaks_lines(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}')
}

/// Text from a server or a user as one bounded line, so that it cannot forge a log line. A long one loses its middle,
/// because the cause of an error comes last.
pub fn one_line(text: &str) -> String {
    const LIMIT: usize = 1000;
    let (text, visible) = (text.trim(), |part: &str| part.replace(breaks_lines, " "));
    if text.len() <= LIMIT {
        return visible(text);
    }
    let (head, tail) =
        (text.floor_char_boundary(LIMIT / 2), text.ceil_char_boundary(text.len() - LIMIT / 2 + 5));
    format!("{} ... {}", visible(&text[..head]), visible(&text[tail..]))
}

/// The log lines that have been written, so that each is written once.
#[derive(Default)]
pub(crate) struct LoggedLines(std::collections::BTreeSet<String>);

impl LoggedLines {
    /// Past this many, all are forgotten and so may be logged again.
    const REMEMBERED: usize = 1024;

    /// False if the line is known.
    pub fn insert(&mut self, line: String) -> bool {
        if self.0.len() >= Self::REMEMBERED {
            self.0.clear();
        }
        self.0.insert(line)
    }
}

/// `a, b, c and 4 more`.
pub(crate) fn some_of(items: &[String], limit: usize, separator: &str) -> String {
    let shown = items[..items.len().min(limit)].join(separator);
    if items.len() > limit { format!("{shown} and {} more", items.len() - limit) } else { shown }
}

/// What serde expected, without the value that it found: that could be a secret.
pub fn without_values(error: &serde_json::Error) -> String {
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
