//! End-to-end tests through the public API, against real API servers. One binary keeps linking short.

mod support;

mod children;
mod clusters;
mod controllers;
mod examples;
mod explaining;
mod guards;
mod kit;
mod operating;
mod released;
mod servers;
mod shipping;
mod status;
mod takeover;
mod trust;
mod watching;
mod webhooks;
