//! Keeps values that may be secret out of text. No I/O.
//!
//! A refusal can quote any part of the body and of the stored object. The API server does so in a few forms, whose
//! values [`without_quoted_values`] leaves out. A webhook or a rule can say anything, so [`Private`] also looks for the
//! values themselves.

use std::collections::BTreeSet;

use k8s_openapi::ByteString;
use kube::core::Status;
use serde::Deserialize;
use serde_json::Value;

use crate::base::random::HashSet;

pub(crate) const HIDDEN: &str = "(hidden)";
/// Each is followed by a value, as in `spec.type: Unsupported value: "x": supported values: ...`.
const QUOTING: [&str; 4] = ["Invalid value", "Unsupported value", "Duplicate value", "Not found"];
/// It bounds the work of searching a message.
const LONGEST_MESSAGE: usize = 8 << 10;

/// The server's message, with each field and cause.
pub(crate) fn without_quoted_values(status: &Status) -> String {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    // A field's cause can go on with a diff of the object.
    let has_diff = causes.any(|cause| !cause.field.is_empty() && cause.message.contains('\n'));
    let mut rest = if has_diff { status.message.lines().next().unwrap_or_default() } else { &status.message };
    let (mut shown, mut field) = (String::new(), "");
    while let Some((before, after)) = rest.split_once(": ") {
        let is_public = field.ends_with(".name") || field.ends_with(".labels");
        let is_quoting = QUOTING.iter().any(|words| before.ends_with(words)) && !is_public;
        let length = if is_quoting { value_length(after) } else { 0 };
        shown.extend([before, if length == 0 { ": " } else { "" }]);
        field = before;
        rest = &after[length..];
    }
    shown.push_str(rest);
    // An apply of the wrong type is answered with `expected map, got` and the value, whose end nothing marks.
    shown.truncate(shown.find(", got ").unwrap_or(shown.len()));
    if shown.len() > LONGEST_MESSAGE {
        // Between words, since a piece of a value could not be found.
        let head = &shown[..shown.floor_char_boundary(LONGEST_MESSAGE)];
        shown = format!("{}...", head.trim_end_matches(|c: char| !c.is_whitespace()));
    }
    shown
}

/// How much of `text` is one value, as JSON or as Go prints it. It is 0 if the server has left the value out.
fn value_length(text: &str) -> usize {
    let (mut depth, mut in_string, mut is_word) = (0, false, true);
    let mut bytes = text.bytes().enumerate().peekable();
    while let Some((at, byte)) = bytes.next() {
        let next = bytes.peek().map(|(_, next)| *next);
        match byte {
            b'\\' if in_string => drop(bytes.next()),
            b'"' => in_string = !in_string,
            _ if in_string => is_word = false,
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' if depth > 0 => {
                depth -= 1;
                is_word = false;
            }
            _ if depth > 0 => {}
            b']' => return at,
            b':' | b',' if next == Some(b' ') => return at,
            // But for Go's `interface {}`.
            b' ' if next != Some(b'{') => return if is_word { 0 } else { at },
            _ => {}
        }
    }
    text.len()
}

/// Values that no text may show.
#[derive(Default)]
pub(crate) struct Private {
    values: BTreeSet<String>,
    /// So many bytes in a row of a value are hidden too, since a message may quote a part.
    piece: Option<usize>,
}

impl Private {
    /// What a write to `path` may hold that is secret. `object` is its body, or the stored object.
    pub fn of_write(path: &str, object: &Value) -> Self {
        let mut private = Self::default();
        if is_about_secrets(path) {
            private.piece = Some(8);
            private.add_secret(object, 1);
            // A JSON Patch.
            object.as_array().into_iter().flatten().for_each(|step| private.add_data(&step["value"], 1));
        } else if !path.starts_with("/apis/rbac.authorization.k8s.io/") {
            // Shorter values and pieces are in many a message by chance.
            private.piece = Some(24);
            let mut public = BTreeSet::new();
            private.add_strings(object, false, &mut public);
            private.values.retain(|value| value.len() >= 4 && !public.contains(value.as_str()));
        }
        private
    }

    /// Adds the values of a Secret that have at least `shortest` bytes.
    pub fn add_secret(&mut self, secret: &Value, shortest: usize) {
        self.add_data(&secret["data"], shortest);
        self.add_data(&secret["stringData"], shortest);
    }

    fn add_data(&mut self, data: &Value, shortest: usize) {
        let forms = match data {
            Value::Object(fields) => return fields.values().for_each(|field| self.add_data(field, shortest)),
            Value::Array(items) => return items.iter().for_each(|item| self.add_data(item, shortest)),
            Value::String(text) => {
                let decoded = ByteString::deserialize(data).unwrap_or_default().0;
                vec![
                    text.clone(),
                    json_text(&ByteString(text.clone().into())),
                    String::from_utf8_lossy(&decoded).into(),
                ]
            }
            Value::Number(number) => vec![number.to_string()],
            Value::Null | Value::Bool(_) => Vec::new(),
        };
        for form in forms.iter().map(|form| form.trim()).filter(|form| form.len() >= shortest) {
            self.add(form);
        }
    }

    /// Also as it is written between quotes.
    fn add(&mut self, value: &str) {
        self.values.extend([value.into(), json_text(&value)]);
    }

    /// Names and labels go to `public`, since anyone who may list the object's kind sees those.
    fn add_strings<'a>(&mut self, value: &'a Value, is_public: bool, public: &mut BTreeSet<&'a str>) {
        match value {
            Value::String(text) if is_public => drop(public.insert(text)),
            Value::String(text) => self.add(text),
            Value::Array(items) => items.iter().for_each(|item| self.add_strings(item, is_public, public)),
            Value::Object(fields) => {
                for (name, field) in fields {
                    let is_name =
                        matches!(name.as_str(), "name" | "kind" | "apiVersion") && field.is_string();
                    let is_public = name != "annotations" && (is_public || is_name || name == "metadata");
                    self.add_strings(field, is_public, public);
                }
            }
            _ => {}
        }
    }

    pub fn hide_in(&self, text: &str) -> String {
        let mut is_hidden = vec![false; text.len()];
        let is_in_word = |at: usize| {
            text[..at].ends_with(char::is_alphanumeric) && text[at..].starts_with(char::is_alphanumeric)
        };
        for value in self.values.iter().filter(|value| value.len() <= text.len()) {
            let found = text.match_indices(value.as_str()).map(|(at, _)| at..at + value.len());
            found
                .filter(|at| !is_in_word(at.start) && !is_in_word(at.end))
                .for_each(|at| is_hidden[at].fill(true));
        }
        if let Some(piece) = self.piece {
            let in_text = HashSet::from_iter(text.as_bytes().windows(piece));
            let of_values = self.values.iter().flat_map(|value| value.as_bytes().windows(piece));
            let shared = HashSet::from_iter(of_values.filter(|piece| in_text.contains(piece)));
            for (at, _) in
                text.as_bytes().windows(piece).enumerate().filter(|(_, piece)| shared.contains(piece))
            {
                is_hidden[at..at + piece].fill(true);
            }
        }
        let mut shown = String::new();
        for (at, c) in text.char_indices() {
            if !is_hidden[at] {
                shown.push(c);
            } else if !shown.ends_with(HIDDEN) {
                shown.push_str(HIDDEN);
            }
        }
        shown
    }
}

/// A string's JSON, without the quotes around it.
fn json_text(string: &impl serde::Serialize) -> String {
    let json = serde_json::json!(string).to_string();
    json[1..json.len() - 1].into()
}

pub(crate) fn is_about_secrets(path: &str) -> bool {
    let steps = Vec::from_iter(path.trim_matches('/').split('/'));
    matches!(steps[..], ["api", _, "secrets"] | ["api", _, "namespaces", _, "secrets", ..])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::seeded;

    const SECRET: &str = "/api/v1/namespaces/a/secrets/b";

    fn shown(message: &str) -> String {
        without_quoted_values(&Status::failure(message, ""))
    }

    #[test]
    fn each_form_of_the_servers_loses_its_value_and_keeps_its_cause() {
        for (message, expected) in [
            (r#"a: Invalid value: "x\": y": too short"#, "a: Invalid value: too short"),
            (r#"[a: Duplicate value: 80, b: Not found: "x"]"#, "[a: Duplicate value, b: Not found]"),
            (r#"a: Invalid value: core.Spec{A:"}: ", B:(*int)(nil)}: fixed"#, "a: Invalid value: fixed"),
            (r#"a: Invalid value: map[string]interface {}{"k":"x"}: fixed"#, "a: Invalid value: fixed"),
            (r#"a: Invalid value: {"never": "closed: x"#, "a: Invalid value"),
            ("a: Invalid value: it is immutable", "a: Invalid value: it is immutable"),
            (r#"metadata.name: Invalid value: "A_": no"#, r#"metadata.name: Invalid value: "A_": no"#),
            ("errors:\n  .a: expected map, got &{x\n  .b: y}", "errors:\n  .a: expected map"),
        ] {
            assert_eq!(shown(message), expected);
        }
        assert!(shown(&format!("{} {}", "a ".repeat(LONGEST_MESSAGE / 2 - 2), "s3cret")).ends_with("a  ..."));
    }

    #[test]
    fn names_stay_and_other_values_go() {
        let env = json!([{"name": "TOKEN", "value": "s3cret"}, {"name": "APP", "value": "shop"}]);
        let pod = json!({"kind": "Pod", "metadata": {"name": "shop", "annotations": {"a": "pass\"word"}}, "env": env});
        let private = Private::of_write("/api/v1/namespaces/a/pods/shop", &pod);
        assert_eq!(
            private.hide_in(r#"Pod shop: TOKEN is s3cret, not s3crets or "pass\"word""#),
            r#"Pod shop: TOKEN is (hidden), not s3crets or "(hidden)""#
        );
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn no_value_of_a_secret_is_shown_in_any_form(value in "[0-9]{4}[ -~\n\u{e9}]{0,40}[0-9]", other in ".{0,80}") {
            let (encoded, digits) = (ByteString(value.clone().into()), &value[..4]);
            for secret in [json!({"data": {"a": encoded}}), json!({"stringData": {"a": value}})] {
                let message = format!("no: {value}, {value:?} or {}", json!(encoded));
                let text = Private::of_write(SECRET, &secret).hide_in(&message);
                prop_assert!(text.starts_with("no: ") && !text.contains(digits), "{text}");
                prop_assert!(!text.contains(&json_text(&encoded)), "{text}");
            }
            prop_assert_eq!(shown(&format!("a: Invalid value: {:?}: no", value + &other)), "a: Invalid value: no");
            shown(&format!("a: Invalid value: {other}"));
        }
    }
}
