//! The Helm chart.
//!
//! Its templates are the same for every operator. All that comes from the code is data in `operator.json`, which they lay
//! the values over. So no name or description is ever read as a template.

use anyhow::Result;
use dynwatch::{Manager, Rbac};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use super::{
    HOME, OLDEST_KUBERNETES, WATCHED, confined,
    files::{Files, MARK, marked_yaml},
    image::Image,
    install::{Install, RBAC, Registrar},
    workload::resources,
};
use crate::{assembly::Program, flags::Scope};

const TEMPLATES: [(&str, &str); 6] = [
    ("_helpers.tpl", include_str!("templates/_helpers.tpl")),
    ("crds.yaml", include_str!("templates/crds.yaml")),
    ("deployment.yaml", include_str!("templates/deployment.yaml")),
    ("monitor.yaml", include_str!("templates/monitor.yaml")),
    ("others.yaml", include_str!("templates/others.yaml")),
    ("rbac.yaml", include_str!("templates/rbac.yaml")),
];

pub(crate) fn chart(program: &Program<'_>, image: &str) -> Result<Files> {
    let image = Image::parse(image)?;
    let data = data(program, &image)?;
    let about = json!({
        "apiVersion": "v2", "type": "application",
        // Without `-0`, Helm would refuse a version with a suffix, as those of EKS and GKE have.
        "kubeVersion": format!(">={OLDEST_KUBERNETES}-0"),
        "name": program.name, "description": program.about, "version": program.version, "appVersion": program.version,
    });
    let mut values = format!("# {MARK}\n{}", include_str!("values.yaml"));
    // JSON is YAML too. The repository comes last, since its host could be spelt like a placeholder.
    for (placeholder, value) in [
        ("\"RESOURCES\"", resources()),
        ("\"DIGEST\"", json!(image.digest)),
        ("\"TAG\"", json!(image.tag)),
        ("\"REPOSITORY\"", json!(image.repository)),
    ] {
        values = values.replacen(placeholder, &value.to_string(), 1);
    }
    let mut files = Files::from([
        ("Chart.yaml".into(), marked_yaml(&about)?),
        ("operator.json".into(), format!("{data:#}\n")),
        ("values.yaml".into(), values),
        ("values.schema.json".into(), include_str!("values.schema.json").replacen("MARK", MARK, 1)),
    ]);
    for (name, text) in TEMPLATES {
        files.insert(format!("templates/{name}").into(), format!("{{{{- /* {MARK} */ -}}}}\n{text}"));
    }
    Ok(files)
}

fn data(program: &Program<'_>, image: &Image) -> Result<Value> {
    let install = Install::new(program, HOME, Scope::default(), Registrar::Operator, false)?;
    let roles = Install::new(program, HOME, confined(), Registrar::Operator, false)?.roles()?;
    let (per_namespace, shared): (Vec<_>, Vec<_>) =
        roles.into_iter().partition(|role| role["metadata"]["namespace"] == WATCHED);
    let others = [install.metrics_reader(), install.service(), install.disruption_budget()];
    Ok(json!({
        "$comment": MARK,
        "crds": Vec::from_iter(install.assembly.crds.iter().map(outline)),
        "serviceAccount": install.assembly.service_account(),
        "roles": {
            "allNamespaces": install.roles()?,
            "someNamespaces": shared,
            // The code may ask for a Role of its own in a namespace that is also watched.
            "eachNamespace": renamed(per_namespace, &format!("{}-watch.{HOME}", program.name)),
            "crds": crd_roles(&install)?,
        },
        "deployment": install.deployment(image)?,
        "others": ([&others[..], &install.shells()].concat()),
        "monitor": monitor(&install),
    }))
}

/// What the chart checks a stored CRD against.
fn outline(crd: &CustomResourceDefinition) -> Value {
    let versions = Vec::from_iter(crd.spec.versions.iter().map(|version| &version.name));
    json!({"name": crd.metadata.name, "versions": versions})
}

fn renamed(mut roles: Vec<Value>, name: &str) -> Vec<Value> {
    for role in &mut roles {
        role["metadata"]["name"] = name.into();
        role.get_mut("roleRef").into_iter().for_each(|reference| reference["name"] = name.into());
    }
    roles
}

/// What `--install-crd` needs.
fn crd_roles(install: &Install<'_>) -> Result<Vec<Value>> {
    let Program { name, version, .. } = install.program;
    let manager = Manager::offline(HOME, name).build()?;
    install.assembly.crds.iter().try_for_each(|crd| manager.install_crd(crd.clone(), version))?;
    let roles = manager.rbac(Rbac::new(HOME, name))?.iter().map(|role| json!(role)).collect();
    Ok(renamed(roles, &format!("{name}-crds.{HOME}")))
}

/// It has a token of its own, which may only get the path `/metrics`. So Prometheus needs no role, and never shows its own
/// token. The template fills in the certificate, and has Prometheus check it.
fn monitor(install: &Install<'_>) -> Value {
    let name = format!("{}-metrics", install.program.name);
    let mut token =
        install.object("v1", "Secret", &name, json!({"type": "kubernetes.io/service-account-token"}));
    token["metadata"]["annotations"] = json!({"kubernetes.io/service-account.name": name});
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": install.metrics_reader()["metadata"]["name"]},
        "subjects": [{"kind": "ServiceAccount", "namespace": HOME, "name": name}],
    });
    let endpoint = json!({
        "port": "metrics",
        "scheme": "https",
        "authorization": {"credentials": {"name": name, "key": "token"}},
    });
    let spec = json!({"selector": {"matchLabels": install.selector()}, "endpoints": [endpoint]});
    json!({
        "serviceMonitor": install.object("monitoring.coreos.com/v1", "ServiceMonitor", install.program.name, json!({"spec": spec})),
        "certificate": install.object("v1", "Secret", &format!("{name}-tls"), json!({"type": "kubernetes.io/tls"})),
        "access": [
            install.object("v1", "ServiceAccount", &name, json!({})),
            token,
            install.cluster_object(&format!("{RBAC}/v1"), "ClusterRoleBinding", &name, binding),
        ],
    })
}
