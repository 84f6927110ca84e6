//! API servers and connections that misbehave.

mod chaos;
mod control_plane;
mod faults;
mod http2;
mod odd_servers;
mod outages;
