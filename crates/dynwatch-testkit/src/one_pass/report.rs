//! What one pass has done, and how that prints.

use std::{collections::BTreeSet, fmt, time::Duration};

use dynwatch::__private::PassEnd;
use http::{Method, StatusCode};
use serde_json::Value;

use super::recorder::Exchange;
use crate::{
    flat::{A_TIME, Fields, ORDER, is_time, shown, written_fields},
    manifest::text,
    target::Id,
};

/// The heading of a write says these, or they differ from one cluster to the next.
const UNSHOWN: [&str; 6] = [
    "apiVersion",
    "kind",
    "metadata.creationTimestamp",
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
];

/// What [one pass](crate::OnePass) has written, and what comes next. It prints as a diff that is the same in each run, and
/// shows no value of a Secret.
///
/// ```text
/// create configmaps default/settings
///   + data.colour: "red"
///   + metadata.ownerReferences[a].kind: "Widget"
/// update widgets.example.com default/a/status
///   ~ status.colour: "blue" -> "red"
/// event Normal Painted: it is red now
/// next: after 3600s
/// ```
#[derive(Clone)]
pub struct PassReport {
    /// Each with the lines of its diff.
    writes: Vec<(String, Vec<String>)>,
    events: Vec<String>,
    status: Value,
    end: PassEnd,
}

/// A list's item has its name in its path. An owner is known by that and its kind.
fn is_shown(path: &str, value: &str) -> bool {
    let repeats_step = |field: &str| path.ends_with(&format!("[{}].{field}", value.trim_matches('"')));
    let is_owner_detail = path.starts_with("metadata.ownerReferences[") && !path.ends_with(".kind");
    !(UNSHOWN.contains(&path) || repeats_step("name") || repeats_step("type") || is_owner_detail)
}

/// Times and UIDs differ from run to run.
fn masked(value: String) -> String {
    let text = value.trim_matches('"');
    let lengths =
        text.split('-').map(|part| part.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(part.len()));
    if lengths.eq([8, 4, 4, 4, 12].map(Some)) {
        "a UID".into()
    } else if is_time(text) {
        A_TIME.into()
    } else {
        value
    }
}

fn diff(id: &Id, before: &Value, after: &Value) -> Vec<String> {
    let [before, after] = [before, after].map(|object| {
        let all = if object.is_null() { Fields::new() } else { written_fields(object) };
        Fields::from_iter(all.into_iter().filter(|(path, value)| is_shown(path, value)))
    });
    let line = |path: &String| {
        let [old, new] = [&before, &after].map(|fields| fields.get(path));
        let [old_text, new_text] = [old, new].map(|value| masked(shown(id, path, value)));
        let has_parts = |fields: &Fields| fields.keys().any(|other| other.starts_with(&format!("{path}.")));
        let items = |names: &str| BTreeSet::from_iter(names.split(", ").map(String::from));
        match (old, new) {
            _ if old == new => None,
            // Other lines tell of the parts that a map has gained or lost, and of a list's items.
            (None, Some(only)) | (Some(only), None)
                if only == "{}" && (has_parts(&before) || has_parts(&after)) =>
            {
                None
            }
            _ if path.ends_with(ORDER) && old.map(|names| items(names)) != new.map(|names| items(names)) => {
                None
            }
            (None, _) => Some(format!("+ {path}: {new_text}")),
            (_, None) => Some(format!("- {path}: {old_text}")),
            _ => Some(format!("~ {path}: {old_text} -> {new_text}")),
        }
    };
    BTreeSet::from_iter(before.keys().chain(after.keys())).into_iter().filter_map(line).collect()
}

impl PassReport {
    pub(super) fn new(exchanges: Vec<Exchange>, end: PassEnd) -> Self {
        let mut report = Self { writes: Vec::new(), events: Vec::new(), status: Value::Null, end };
        for Exchange { method, target, code, before, after } in exchanges {
            if !code.is_success() {
                report.writes.push((format!("fail {method} {target} with {}", code.as_u16()), Vec::new()));
            } else if method == Method::DELETE {
                report.writes.push((format!("delete {target}"), Vec::new()));
            } else if after["kind"] == "Event" {
                let note = text(after.get("note").unwrap_or(&after["message"]));
                report.events.push(format!("{} {}: {note}", text(&after["type"]), text(&after["reason"])));
            } else {
                let verb = if code == StatusCode::CREATED { "create" } else { "update" };
                report.writes.push((format!("{verb} {target}"), diff(&target.id, &before, &after)));
                if target.subresource == "status" {
                    report.status = after["status"].clone();
                }
            }
        }
        report
    }

    /// The heading of each write, in order: `create`, `update` or `delete` and the object, or as in
    /// `fail PATCH services default/shop with 500`. Events are not among them.
    pub fn writes(&self) -> Vec<&str> {
        self.writes.iter().map(|(heading, _)| heading.as_str()).collect()
    }

    /// The whole status that the pass's last write of one has left; `Null` if it has written none.
    pub fn status(&self) -> &Value {
        &self.status
    }

    /// Each Event that it has published, as in `Warning Reason: the note`.
    pub fn events(&self) -> &[String] {
        &self.events
    }

    /// The text of its error. A pass that waits for a watch, or has met a conflict, has none.
    pub fn failure(&self) -> Option<&str> {
        self.end.failure.as_deref()
    }

    /// The delay after which it has asked to run again.
    pub fn requeue_after(&self) -> Option<Duration> {
        self.end.requeue_after
    }

    /// What leads to the next pass, in words: `a retry`, `after 60s`, `at a timer of dynwatch's own`,
    /// `when Route is known`, or else `on a change`.
    pub fn next(&self) -> String {
        let PassEnd { is_retried, requeue_after, has_timer, waits_for, .. } = &self.end;
        let mut all = Vec::from_iter(is_retried.then(|| "a retry".to_owned()));
        all.extend(requeue_after.map(|delay| format!("after {delay:.0?}")));
        all.extend(has_timer.then(|| "at a timer of dynwatch's own".to_owned()));
        all.extend(BTreeSet::from_iter(waits_for).iter().map(|kind| format!("when {kind} is known")));
        if all.is_empty() { "on a change".into() } else { all.join(", or ") }
    }
}

impl fmt::Display for PassReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, lines) in &self.writes {
            writeln!(f, "{heading}")?;
            lines.iter().try_for_each(|line| writeln!(f, "  {line}"))?;
        }
        self.events.iter().try_for_each(|event| writeln!(f, "event {event}"))?;
        self.failure().into_iter().try_for_each(|failure| writeln!(f, "failure: {failure}"))?;
        write!(f, "next: {}", self.next())
    }
}

/// A failed assertion prints this form.
impl fmt::Debug for PassReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
