//! Objects as they are stored, and the entries that users read them through.

mod entry;
mod record;
mod scan;

pub use entry::{Decodable, Entry};
pub(crate) use record::{
    Decoded, LastDecoded, Link, NamedOwner, OWNER_KEY, OWNER_KIND, OWNER_UID, Record, group_kind, group_of,
    version_number,
};
pub(crate) use scan::{Page, Scanner, WatchEvent};
