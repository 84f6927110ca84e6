//! End-to-end tests through the public API, against real API servers. One binary keeps linking short.

mod support;

mod additions;
mod adoption;
mod apply;
mod bad_input;
mod binaries;
mod bundle;
mod causes;
mod chaos;
mod claims;
mod cleanup;
mod controllers;
mod database;
mod edits;
mod faults;
mod first_values;
mod lifecycle;
mod named_kinds;
mod namesakes;
mod namespaces;
mod outages;
mod outdated_caches;
mod pruning;
mod readiness;
mod reads;

mod control_plane;
mod explore;
mod fields;
mod history;
mod http2;
mod limits;
mod long_lists;
mod loops;
mod manual;
mod odd_servers;
mod own_crds;
mod ownership;
mod plans;
mod released;
#[path = "released/api_0_2.rs"]
mod released_api_0_2;
#[path = "released/stored_0_2.rs"]
mod released_stored_0_2;
mod replacing;
mod replicas;
mod requests;
mod rights;
mod roles;
mod sets;
mod smaller_objects;
mod status;
mod status_now;
mod testkit;
mod trust;
mod unsent_status;
mod upgrades;
mod upstream_crds;
mod verdicts;
mod webapp;
mod webhooks;
mod world;
mod world_writes;
