//! End-to-end tests through the public API, against real API servers. One binary keeps linking short.

mod support;

mod additions;
mod adoption;
mod apply;
mod bad_input;
mod binaries;
mod chaos;
mod cleanup;
mod controllers;
mod edits;
mod faults;
mod first_values;
mod lifecycle;
mod namespaces;
mod outages;
mod outdated_caches;
mod pruning;
mod readiness;
mod reads;

mod control_plane;
mod explore;
mod fields;
mod limits;
mod long_lists;
mod loops;
mod odd_servers;
mod ownership;
mod released;
mod replacing;
mod replicas;
mod requests;
mod rights;
mod roles;
mod sets;
mod status;
mod status_now;
mod testkit;
mod unsent_status;
mod upgrades;
mod upstream_crds;
mod verdicts;
mod webapp;
mod world;
mod world_writes;
