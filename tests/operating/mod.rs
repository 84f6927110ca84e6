//! Running an operator: replicas, roles, limits and its own CRDs.

mod additions;
mod every_replica;
mod limits;
mod own_crds;
mod proxies;
mod replicas;
mod requests;
mod roles;
