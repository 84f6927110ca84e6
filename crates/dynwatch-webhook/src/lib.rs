//! Admission and conversion webhooks for a [`dynwatch::Manager`], with nothing else to install. They make and rotate
//! their own certificates, and register themselves.
//!
//! ```no_run
//! use dynwatch::Manager;
//! use dynwatch_webhook::{Address, Hook, Webhooks};
//! use k8s_openapi::api::apps::v1::Deployment;
//! use kube::ResourceExt;
//!
//! # async fn main_() -> Result<(), Box<dyn std::error::Error>> {
//! let manager = Manager::builder(kube::Config::infer().await?, "my-operator").build()?;
//! let mut webhooks = Webhooks::new(&manager, Address::service("my-operator", 443)?);
//! webhooks.validate(Hook::<Deployment>::typed().labels("team"), (), |deployment, _, ()| async move {
//!     match deployment.annotations().get("example.com/contact") {
//!         Some(_) => Ok(()),
//!         None => Err("say whom to call, in the annotation example.com/contact".into()),
//!     }
//! })?;
//! webhooks.serve("0.0.0.0:9443".parse()?)?;
//! manager.run(std::future::pending::<()>()).await?;
//! # Ok(()) }
//! ```
//!
//! | To | See |
//! |---|---|
//! | refuse an object, or warn about it | [`Webhooks::validate`], [`Admission`] |
//! | fill in defaults | [`Webhooks::mutate`] |
//! | serve several versions of a CRD | [`Webhooks::convert`], [`Conversion`] |
//! | use certificates that someone else renews | [`Certificates::files`] |
//! | register by hand | [`Webhooks::register`], [`Webhooks::manifests`] |

#![warn(missing_docs, missing_debug_implementations)]

// A module uses only those before it in this list.
// - `address`, `metrics`, `refusal`: where API servers call; what is counted; why a request is refused.
// - `admission`: validating and defaulting. An option of a hook: `hook.rs`; how it is registered: `rule.rs`;
//   what no hook gets: `exemptions.rs`; what survives defaulting: `patch.rs`; writes to `/scale`: `scale.rs`.
// - `conversion`: converting through a hub. Fields that are missing or unknown: `schema.rs`; what is left out
//   of a result: `additions.rs`.
// - `certificates`: what a handshake shows. The options: `choice.rs`; when a CA is replaced: `rotation.rs`;
//   what is in a certificate: `authority.rs`.
// - `server`: HTTPS. An answer: `router.rs`; limits: `mod.rs`, `body.rs`, `memory.rs`.
// - `upkeep`: the Secret, the configurations and each `caBundle`. What is written to those, and when a
//   replica is ready: `target.rs`; their owner: `anchor.rs`.
// - `webhooks`: the options, and handing all to the manager.
mod address;
mod admission;
mod certificates;
mod conversion;
mod metrics;
mod refusal;
mod server;
mod upkeep;
mod webhooks;

pub use address::Address;
pub use admission::{Admission, Hook};
pub use certificates::Certificates;
pub use conversion::Conversion;
pub use kube::core::admission::Operation;
pub use webhooks::Webhooks;
