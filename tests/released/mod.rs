//! What has been released. A failure here is a break for users. The program changes only with an upgrade step in the
//! changelog, and the stored objects never. They use nothing from `support`, which may change.

mod api_0_2;
mod stored_0_1;
mod stored_0_2;
mod stored_0_3;
