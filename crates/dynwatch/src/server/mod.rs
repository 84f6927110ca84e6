//! Talking to the API server: requests with deadlines, and the list-then-watch loop.

mod fault;
mod feed;
mod lines;
mod query;
mod transport;

pub(crate) use fault::Fault;
pub(crate) use feed::{Delivery, Feed, Report};
pub(crate) use query::{Query, Selection};
pub(crate) use transport::{Limits, Transport};
