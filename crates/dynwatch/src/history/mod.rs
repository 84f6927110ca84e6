//! What the last passes have done, for people to read.
//!
//! Each pass has a `Trail`, on which its writes are noted. When the pass ends, that goes into the manager's `Archive`,
//! which is bounded. A `History` is what a user gets of it. None of these ever holds the value of a field.

mod archive;
mod report;
mod trail;

pub(crate) use archive::{Archive, Subject};
pub use report::{History, PastPass, PastWrite};
pub(crate) use trail::Trail;
