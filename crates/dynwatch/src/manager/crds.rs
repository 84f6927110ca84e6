//! Has a manager install its own CRDs.

use std::sync::Arc;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;

use super::extension::Host;
use crate::{
    Error, Manager,
    crd::{Installation, Migration},
    values::error::Result,
};

impl Manager {
    /// Installs or upgrades one of the operator's own CRDs when the manager starts. `release` orders the replicas of a
    /// rolling update, and must be a semantic version. It needs the feature `crds`.
    ///
    /// ```
    /// # fn add<App: kube::CustomResourceExt>(manager: dynwatch::Manager) -> Result<(), dynwatch::Error> {
    /// manager.install_crd(App::crd(), env!("CARGO_PKG_VERSION"))?;
    /// # Ok(()) }
    /// ```
    ///
    /// - Until the server has established it under all its names, the manager is not ready and does not lead, so nothing reconciles. It keeps trying.
    /// - A CRD that a newer release has installed is left as it is.
    /// - A CRD is not replaced by one that lacks a version in which objects may be stored.
    /// - After a change of the storage version, the leader waits for the
    ///   [verdict delay](crate::ManagerBuilder::verdict_delay), stores each object anew, and trims
    ///   `status.storedVersions`. A later release can then drop the old version.
    ///
    /// [`Self::rbac`] includes the rights for all this.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed release or CRD, one that was given before, or a manager that is running
    /// already; [`Error::Stopped`].
    pub fn install_crd(&self, crd: CustomResourceDefinition, release: &str) -> Result<()> {
        let (core, host) = (self.core(), Host::of(self));
        let (runtime, crds) = (&core.runtime, host.remote::<CustomResourceDefinition>());
        core.check_not_stopping()?;
        if runtime.tasks.is_running() {
            return Err(Error::invalid("call", "install_crd", "the manager is running already"));
        }
        let installation = Arc::new(Installation::new(crd, release, crds.clone())?);
        let (name, kind) = (installation.key.name(), installation.kind());
        core.installations.add(installation.clone())?;
        let (group, plural) = (&crds.served.group, &crds.served.plural);
        core.allow("", group, plural, Some(name), &["get", "create", "patch", "update"]);
        core.allow("", group, &format!("{plural}/status"), Some(name), &["patch"]);
        core.allow("", &kind.group, &kind.plural, None, &["list", "patch"]);
        if runtime.layers.is_dry_run {
            return Ok(());
        }

        let migration = Migration::new(
            installation.clone(),
            runtime.layers.clone(),
            runtime.cluster.registry.verdict_delay,
        );
        let migration = Arc::new(migration);
        core.add_leader_task(format!("migrate {name}"), move || migration.clone().run());
        runtime.tasks.supervise("the installation of a CRD", move || installation.clone().run());
        Ok(())
    }
}
