//! Bounds the memory of all requests under way.
//!
//! Parsed JSON can take a hundred times its text, so a body is weighed before it is parsed. One that does not fit yet
//! waits for the others.

use dynwatch::{__private::invalid, Error};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::body::Bodies;

pub(crate) const DEFAULT_MEMORY: usize = 80 << 20;
/// An admission has two objects, of at most 3 MiB as they were sent. Encoding them as JSON can add to that.
const MAX_ADMISSION_BYTES: usize = 16 << 20;

pub(crate) struct RequestMemory {
    pub(super) admissions: Bodies,
    /// Each has a page of a list, or a whole list if its client has asked for no pages.
    pub(super) conversions: Bodies,
    /// A permit is a byte.
    parsed: Semaphore,
    max_parsed: usize,
}

impl RequestMemory {
    pub fn new(bytes: usize) -> Result<Self, Error> {
        if !(20 << 20..=4 << 30).contains(&(bytes as u64)) {
            return Err(invalid(
                "memory for requests",
                &bytes.to_string(),
                "it is in bytes, from 20 MiB to 4 GiB",
            ));
        }
        let fifth = bytes / 5;
        Ok(Self {
            admissions: Bodies::new(fifth.min(MAX_ADMISSION_BYTES), fifth),
            conversions: Bodies::new(fifth, fifth),
            parsed: Semaphore::new(3 * fifth),
            max_parsed: 3 * fifth,
        })
    }

    /// The error says that it will never fit.
    pub(super) async fn reserve(&self, bytes: usize) -> Result<SemaphorePermit<'_>, String> {
        let too_much = || {
            let limit = self.max_parsed >> 20;
            format!(
                "it would take more than {limit} MiB to parse; the operator's `request_memory` sets that limit"
            )
        };
        let permits = u32::try_from(bytes).ok().filter(|_| bytes <= self.max_parsed).ok_or_else(too_much)?;
        self.parsed.acquire_many(permits).await.map_err(|_| too_much())
    }
}

/// In bytes, about the most that a `serde_json::Value` of it takes.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Weight {
    pub whole: usize,
    /// Of the values at the depth that was asked for.
    pub heaviest: usize,
    pub count: usize,
}

/// `depth` is how many maps and lists lie around the objects in it.
pub(super) fn weigh(json: &[u8], depth: usize) -> Weight {
    let mut weight = Weight::default();
    let (mut level, mut part) = (0_usize, 0_usize);
    let (mut is_in_string, mut is_escaped) = (false, false);
    let mut is_bookkeeping = false;
    for (position, &byte) in json.iter().enumerate() {
        let was_in_string = is_in_string;
        is_in_string ^= byte == b'"' && !is_escaped;
        is_escaped = is_in_string && byte == b'\\' && !is_escaped;
        let bytes = match byte {
            _ if was_in_string => 1,
            b'{' | b'[' => {
                if level == depth + 2 {
                    is_bookkeeping = json[..position].ends_with(br#""managedFields":"#);
                }
                level += 1;
                match (byte, json.get(position + 1)) {
                    // Anywhere else, a Rust type may fill it with defaults.
                    (_, Some(b'}')) if is_bookkeeping && level > depth + 2 => 0,
                    // The first node of a B-tree, or room for four items.
                    (b'{', _) => 640,
                    _ => 144,
                }
            }
            b'}' | b']' => {
                level = level.saturating_sub(1);
                0
            }
            b',' | b':' => 64,
            b'"' => 24,
            _ => 0,
        };
        let is_between = !was_in_string && byte == b',' && level <= depth;
        weight.count += usize::from(is_between);
        part = if is_between { 0 } else { part.saturating_add(bytes) };
        weight.heaviest = weight.heaviest.max(part);
        weight.whole = weight.whole.saturating_add(bytes);
    }
    weight
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structure_weighs_more_than_text_and_the_heaviest_object_is_found() {
        let text = |text: &str| weigh(serde_json::json!([text]).to_string().as_bytes(), 1).whole;
        assert_eq!(text(r#"{"a":[\\"#), text(&"a".repeat(12)));
        let empty_maps_in =
            |name: &str| weigh(format!(r#"{{"metadata":{{"{name}":[{{}},{{}}]}}}}"#).as_bytes(), 0).whole;
        assert_eq!(empty_maps_in("somethingElse") - empty_maps_in("managedFields"), 2 * 640);
        let map = r#"{"a":1}"#;
        let Weight { whole, heaviest, count } = weigh(format!("[{map},[{map},{map}],{map}]").as_bytes(), 1);
        assert!(
            whole > 4 * 640 && (2 * 640..3 * 640).contains(&heaviest) && count == 2,
            "{whole} {heaviest} {count}"
        );
    }
}
