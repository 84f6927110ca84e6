//! Objects as they are stored, and the entries that users read them through.
//!
//! `scan` turns the server's JSON into a `Record` without decoding it; `decoding` does that on demand. An `Entry` is a
//! record with the user's type, and `readiness` gives the `verdict` on one. Of its `managed` fields, only a `digest` of
//! what we have `applied` is kept. On request, a record is cut down by a `trim`, or `packed` with a `dictionary`.

mod applied;
mod decoding;
#[cfg_attr(not(feature = "compress"), path = "no_dictionary.rs")]
mod dictionary;
mod digest;
mod entry;
pub mod managed;
pub mod orders;
mod packed;
mod raw;
pub mod readiness;
mod record;
mod scan;
mod trim;
mod tripwire;
mod verdict;

pub(crate) use applied::{FieldNames, Receipt, hash, stable_hash};
pub(crate) use decoding::Decoded;
pub(crate) use dictionary::Dictionary;
pub(crate) use digest::Digest;
pub use entry::{Decodable, Entry};
pub(crate) use managed::ManagedFields;
pub(crate) use packed::Packer;
pub(crate) use record::{
    CHILD_KEY, CREATED_AS, IN_CLUSTER, Link, NamedOwner, OWNER_KEY, OWNER_KIND, OWNER_UID, Record,
    group_kind, group_of, version_number,
};
pub(crate) use scan::{Lookup, Page, Scanner, WatchEvent};
pub(crate) use trim::Trim;
pub use trim::Trimmed;
pub(crate) use tripwire::Tripwire;
pub(crate) use verdict::Verdict;
