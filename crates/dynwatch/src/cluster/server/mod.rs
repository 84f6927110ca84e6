//! Talking to the API server: requests with deadlines, and the list-then-watch loop.
//!
//! `transport` sends one request over the `wire`, and `query` forms those about one collection. A `Feed` lists and then
//! watches such a collection. Its `cursor` decides what it asks next, and when. The `witness` tells whether a refusal
//! can be believed, and `credentials` renews those. The transport to another cluster has a `passport`.

mod credentials;
mod cursor;
mod fault;
mod feed;
#[cfg(feature = "rustls-tls")]
mod http2;
mod lines;
mod metrics;
mod passport;
mod query;
mod reach;
mod transport;
mod wire;
mod witness;

pub(crate) use credentials::Credentials;
pub(crate) use cursor::Report;
pub(crate) use fault::Fault;
pub(crate) use feed::{Delivery, Feed};
pub(crate) use metrics::RequestMetrics;
pub(crate) use passport::{Passport, REPLACED, is_uid};
pub(crate) use query::{Query, Selection};
pub(crate) use transport::{Limits, Transport};
pub(crate) use wire::{Traffic, Wire, without_credentials};
pub(crate) use witness::Witness;
