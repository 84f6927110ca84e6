//! What makes a pass run, for one object or for a world.

mod causes;
mod claims;
mod ignored;
mod loops;
mod triggers;
pub mod world;
mod world_writes;
