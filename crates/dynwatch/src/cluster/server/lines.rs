//! Splits a watch stream into lines, copying only those that span chunks.

use super::Fault;

const KEPT_BUFFER_BYTES: usize = 16 << 10;

pub(super) struct Lines {
    partial: Vec<u8>,
    limit: usize,
}

impl Lines {
    pub fn new(limit: usize) -> Self {
        Self { partial: Vec::new(), limit }
    }

    /// Calls `each` for every line that `chunk` completes, blank ones apart.
    pub fn push(
        &mut self,
        mut chunk: &[u8],
        mut each: impl FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        loop {
            let end = memchr::memchr(b'\n', chunk);
            let piece = &chunk[..end.unwrap_or(chunk.len())];
            if self.partial.len() + piece.len() > self.limit {
                return Err(Fault::TooLarge(self.limit));
            }
            if end.is_none() || !self.partial.is_empty() {
                self.partial.extend_from_slice(piece);
            }
            let Some(end) = end else { return Ok(()) };
            match if self.partial.is_empty() { piece } else { &self.partial }.trim_ascii() {
                [] => {}
                line => each(line)?,
            }
            self.partial.clear();
            self.partial.shrink_to(KEPT_BUFFER_BYTES);
            chunk = &chunk[end + 1..];
        }
    }

    pub fn is_mid_line(&self) -> bool {
        !self.partial.trim_ascii().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        object::{Scanner, WatchEvent},
        testing::{seeded, widgets},
    };

    /// The objects read until the first fault, and that fault.
    fn read(stream: &[u8], chunk_sizes: &[usize], limit: usize) -> (Vec<String>, Option<String>) {
        let (mut lines, mut scanner, mut objects) =
            (Lines::new(limit), Scanner::new(&widgets("v1"), false), vec![]);
        let (mut rest, mut sizes) = (stream, chunk_sizes.iter().cycle());
        while !rest.is_empty() {
            let chunk = rest.split_off(..rest.len().min(*sizes.next().unwrap())).unwrap();
            let pushed = lines.push(chunk, |line| {
                if let WatchEvent::Changed(record) =
                    scanner.event(line, &|_, _| None).map_err(Fault::Malformed)?
                {
                    let _ = (record.key(), record.labels(), record.finalizers(), record.owners().count());
                    objects.push(record.json().into_owned());
                }
                Ok(())
            });
            assert!(lines.partial.len() <= limit);
            if let Err(fault) = pushed {
                return (objects, Some(fault.to_string()));
            }
        }
        (objects, None)
    }

    fn object() -> impl Strategy<Value = Value> {
        (".{1,12}", any::<String>()).prop_map(|(name, text)| {
            let owner = json!({"apiVersion": text, "kind": "K", "name": name, "uid": text});
            let metadata = json!({"name": name, "labels": {"a": text}, "ownerReferences": [owner]});
            json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": {text: "\n"}})
        })
    }

    fn stream(objects: &[Value]) -> Vec<u8> {
        objects
            .iter()
            .flat_map(|object| format!("{}\n", json!({"type": "ADDED", "object": object})).into_bytes())
            .collect()
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn events_survive_any_chunking(
            objects in prop::collection::vec(object(), 0..5),
            sizes in prop::collection::vec(1..300usize, 1..6),
        ) {
            let (read, fault) = read(&stream(&objects), &sizes, 1 << 20);
            prop_assert_eq!(fault, None);
            prop_assert_eq!(read.iter().map(|json| serde_json::from_str(json).unwrap()).collect::<Vec<Value>>(), objects);
        }

        #[test]
        fn damaged_streams_read_alike_in_any_chunking(
            objects in prop::collection::vec(object(), 0..4),
            noise in any::<Vec<u8>>(),
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
            sizes in prop::collection::vec(1..300usize, 1..6),
            limit in 100..2000usize,
        ) {
            let mut bytes = [stream(&objects), noise, b"\n".to_vec()].concat();
            for (index, byte) in damage {
                *index.get_mut(&mut bytes) = byte;
            }
            prop_assert_eq!(read(&bytes, &sizes, limit), read(&bytes, &[usize::MAX], limit));
        }
    }
}
