//! Stands in for `dictionary.rs` without the feature `compress`. None can be made, so no record is ever packed.

pub(crate) struct Dictionary(std::convert::Infallible);

impl Dictionary {
    pub fn empty() -> Option<Self> {
        None
    }

    pub fn learn(_: &[&[u8]], _: usize) -> Option<Self> {
        None
    }

    pub fn bytes(&self) -> usize {
        match self.0 {}
    }

    pub fn compress(&self, _: &str) -> Option<Box<[u8]>> {
        match self.0 {}
    }

    pub fn decompress(&self, _: &[u8], _: usize) -> Option<String> {
        match self.0 {}
    }
}
