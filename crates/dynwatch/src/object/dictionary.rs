//! zstd, with a dictionary or without.

use parking_lot::Mutex;
use zstd::zstd_safe::{CCtx, CDict, CParameter, DCtx, DDict, compress_bound};

const LEVEL: i32 = 3;

pub(crate) struct Dictionary {
    compressing: CDict<'static>,
    decompressing: DDict<'static>,
}

/// A context takes 100 KB or more, so there are only as many as are in use at once.
fn with_context<C, T>(
    idle: &Mutex<Vec<C>>,
    new: fn() -> Option<C>,
    call: impl FnOnce(&mut C) -> Option<T>,
) -> Option<T> {
    let context = idle.lock().pop();
    let mut context = context.or_else(new)?;
    let result = call(&mut context);
    idle.lock().push(context);
    result
}

impl Dictionary {
    fn new(content: &[u8]) -> Option<Self> {
        Some(Self {
            compressing: CDict::try_create(content, LEVEL)?,
            decompressing: DDict::try_create(content)?,
        })
    }

    pub fn empty() -> Option<Self> {
        Self::new(&[])
    }

    /// Whole samples, evenly spread, of about `size` bytes in all. zstd's trainer would take 10 MB, which the allocator keeps.
    pub fn learn(samples: &[&[u8]], size: usize) -> Option<Self> {
        let total: usize = samples.iter().map(|sample| sample.len()).sum();
        Self::new(&Vec::from_iter(samples.iter().step_by(total.div_ceil(size).max(1)).copied()).concat())
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.compressing.sizeof() + self.decompressing.sizeof()
    }

    pub fn compress(&self, json: &str) -> Option<Box<[u8]>> {
        static IDLE: Mutex<Vec<CCtx<'static>>> = Mutex::new(Vec::new());
        let new = || {
            let mut context = CCtx::try_create()?;
            // The record knows both.
            context.set_parameter(CParameter::DictIdFlag(false)).ok()?;
            context.set_parameter(CParameter::ContentSizeFlag(false)).ok()?;
            Some(context)
        };
        let mut frame = Vec::with_capacity(compress_bound(json.len()));
        with_context(&IDLE, new, |context| {
            context.compress_with_cdict(&mut frame, json.as_bytes(), &self.compressing).ok()
        })?;
        Some(frame.as_slice().into())
    }

    pub fn decompress(&self, frame: &[u8], length: usize) -> Option<String> {
        static IDLE: Mutex<Vec<DCtx<'static>>> = Mutex::new(Vec::new());
        let mut json = Vec::with_capacity(length);
        with_context(&IDLE, DCtx::try_create, |context| {
            context.decompress_using_ddict(&mut json, frame, &self.decompressing).ok()
        })?;
        String::from_utf8(json).ok()
    }
}
