//! The compressed form of a record: its routing fields as plain text, and its JSON as a frame.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{
    dictionary::Dictionary,
    record::{OwnerSpans, Record, Span, Spans, Text},
    scan::append,
};

/// A dictionary in the service of one watch.
pub(crate) struct Packer {
    pub dictionary: Dictionary,
    /// The size of all the watch's frames, whichever dictionary they were made with.
    pub tally: Arc<AtomicUsize>,
}

struct Frame {
    bytes: Box<[u8]>,
    packer: Arc<Packer>,
}

impl Frame {
    fn new(json: &str, packer: &Arc<Packer>) -> Option<Self> {
        let bytes = packer.dictionary.compress(json)?;
        packer.tally.fetch_add(bytes.len(), Relaxed);
        Some(Self { bytes, packer: packer.clone() })
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        self.packer.tally.fetch_sub(self.bytes.len(), Relaxed);
    }
}

pub(super) struct Packed {
    pub text: Box<str>,
    /// Replaced when a better dictionary has been learned.
    frame: Mutex<Frame>,
}

impl Packed {
    /// Only a lack of memory can make zstd fail. The text is then empty, which decodes to nothing.
    pub fn json(&self, length: usize) -> String {
        let frame = self.frame.lock();
        frame.packer.dictionary.decompress(&frame.bytes, length).unwrap_or_default()
    }
}

impl Record {
    /// The same state, compressed.
    pub fn packed(self, packer: &Arc<Packer>) -> Self {
        let stored = &*self.0;
        let Text::Plain(whole) = &stored.text else { return self };
        let Some(frame) = Frame::new(&self.json(), packer) else { return self };
        let mut text = String::with_capacity(256);
        let mut copy = |span: Span| {
            let part = span.of(whole);
            // An owner's group and namespace are mostly the child's.
            let known = text.find(part).map(|at| Span { start: at as u32, end: (at + part.len()) as u32 });
            known.unwrap_or_else(|| append(&mut text, part))
        };
        let mut spans = Spans {
            api_version: copy(stored.spans.api_version),
            kind: copy(stored.spans.kind),
            namespace: copy(stored.spans.namespace),
            name: copy(stored.spans.name),
            uid: copy(stored.spans.uid),
            resource_version: copy(stored.spans.resource_version),
            ..stored.spans
        };
        let owners = Vec::from_iter(stored.owners.iter().map(|owner| OwnerSpans {
            link: owner.link,
            group: copy(owner.group),
            kind: copy(owner.kind),
            namespace: copy(owner.namespace),
            name: copy(owner.name),
            uid: copy(owner.uid),
        }));
        spans.tail = append(&mut text, &whole[stored.spans.tail as usize..]).start;
        let text = Text::Packed(Box::new(Packed { text: text.as_str().into(), frame: frame.into() }));
        Self::new(
            text,
            spans,
            owners,
            self.generation().unwrap_or_default(),
            self.is_deleting(),
            stored.appliers,
        )
    }

    /// Compresses it again in place, if it is compressed.
    pub fn repack(&self, packer: &Arc<Packer>) {
        let Text::Packed(packed) = &self.0.text else { return };
        if Arc::ptr_eq(&packed.frame.lock().packer, packer) {
            return;
        }
        if let Some(frame) =
            Some(self.json()).filter(|json| !json.is_empty()).and_then(|json| Frame::new(&json, packer))
        {
            *packed.frame.lock() = frame;
        }
    }

    /// The size of its JSON as it is stored.
    pub fn stored_len(&self) -> usize {
        match &self.0.text {
            Text::Plain(_) => self.json_len(),
            Text::Packed(packed) => packed.frame.lock().bytes.len(),
        }
    }
}
