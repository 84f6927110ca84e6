//! What has been released. These files are never edited to follow a change: a failure here is a break for
//! users. They use nothing from `support`, which may change. A later release adds files of its own.

mod api_0_2;
mod stored_0_1;
mod stored_0_2;
