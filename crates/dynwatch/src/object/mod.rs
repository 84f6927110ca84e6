//! Objects as they are stored, and the entries that users read them through.
//!
//! `scan` turns the server's JSON into a `Record` without decoding it. An `Entry` is a record with the user's type,
//! and `readiness` judges one. Of its `managed` fields, only a digest of what we have `applied` is kept.

mod applied;
mod entry;
pub mod managed;
pub mod readiness;
mod record;
mod scan;

pub(crate) use applied::{Digest, hash};
pub use entry::{Decodable, Entry};
pub(crate) use record::{
    Decoded, Link, NamedOwner, OWNER_KEY, OWNER_KIND, OWNER_UID, Record, group_kind, group_of, version_number,
};
pub(crate) use scan::{Page, Scanner, WatchEvent};
