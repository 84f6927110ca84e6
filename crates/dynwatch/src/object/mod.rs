//! Objects as they are stored, and the entries that users read them through.
//!
//! `scan` turns the server's JSON into a `Record` without decoding it. An `Entry` is a record with the user's type,
//! and `readiness` judges one.

mod entry;
pub mod readiness;
mod record;
mod scan;

pub use entry::{Decodable, Entry};
pub(crate) use record::{
    Decoded, Link, NamedOwner, OWNER_KEY, OWNER_KIND, OWNER_UID, Record, group_kind, group_of, version_number,
};
pub(crate) use scan::{Page, Scanner, WatchEvent};
