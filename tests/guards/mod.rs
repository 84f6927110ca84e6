//! One bad pass cannot destroy data, and one tenant cannot stop another.

mod shards;
mod tenants;
