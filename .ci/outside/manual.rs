#[path = "../../examples/bundle-operator/operator.rs"]
pub mod bundle;
#[path = "../../examples/webapp-operator/operator.rs"]
pub mod webapp;

#[cfg(doctest)]
#[doc = include_str!("../manual.md")]
mod manual {}
