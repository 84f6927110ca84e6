//! What is generated to ship an operator.
//!
//! An `Install` has the objects for one namespace. They are printed as they are, or packed into a `chart` or a `bundle`,
//! whose `files` are then written.

mod bundle;
mod chart;
mod files;
mod image;
mod install;
#[cfg(test)]
mod tests;
mod workload;

use anyhow::Result;
use serde_json::{Value, json};

pub(crate) use self::{
    bundle::bundle,
    chart::chart,
    files::{to_yaml, write},
};
use self::{
    image::Image,
    install::{Install, Registrar},
};
use crate::{assembly::Program, flags::Scope};

/// Stands for the namespace that a chart or a bundle is installed in.
const HOME: &str = "dynwatch-release-namespace";
/// Stands for each namespace that it is told to watch.
const WATCHED: &str = "dynwatch-watched-namespace";
/// An older server refuses the disruption budget's `unhealthyPodEvictionPolicy`.
const OLDEST_KUBERNETES: &str = "1.27.0";

fn confined() -> Scope {
    Scope { namespace: None, watch_namespaces: Some(WATCHED.into()) }
}

/// They hold no CRD. Deleting them would delete every object of its kind, and applying older ones would drop fields.
pub(crate) fn manifests(
    program: &Program<'_>,
    scope: Scope,
    namespace: Option<String>,
    image: Option<String>,
    installs_crds: bool,
) -> Result<Vec<Value>> {
    let image = image.unwrap_or_else(|| {
        tracing::warn!("without --image, the Deployment names an image that does not exist");
        format!("example.com/{}:{}", program.name, program.version.replace('+', "_"))
    });
    // Someone else's namespace must not be relabelled, or deleted along with the install.
    let given = namespace.or(scope.namespace.clone());
    let own_namespace = given.is_none().then(|| {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": program.name, "labels": labels}})
    });
    let install = Install::new(
        program,
        given.as_deref().unwrap_or(program.name),
        scope,
        Registrar::Operator,
        installs_crds,
    )?;
    Ok([
        Vec::from_iter(own_namespace),
        vec![install.assembly.service_account()],
        install.roles()?,
        vec![install.metrics_reader(), install.service(), install.disruption_budget()],
        install.shells(),
        vec![install.deployment(&Image::parse(&image)?)?],
    ]
    .concat())
}
