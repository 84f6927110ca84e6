//! The OLM bundle.

use anyhow::{Result, bail, ensure};
use dynwatch::__private::check_subdomain;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use ring::digest::{SHA256, digest};
use serde_json::{Map, Value, json};

use super::{
    HOME, OLDEST_KUBERNETES, WATCHED, confined,
    files::{Files, MARK, marked_yaml},
    image::Image,
    install::{Install, Registrar, without_namespace},
    workload::WEBHOOK_PORT,
};
use crate::assembly::Program;

const LONGEST_LABEL: usize = 63;

pub(crate) fn bundle(
    program: &Program<'_>,
    image: &str,
    channel: &str,
    installs_crds: bool,
) -> Result<Files> {
    let (name, channel) = (program.name, channel.trim());
    if let Err(why) = check_subdomain(channel) {
        bail!("invalid --channel {channel:?}: it {why}");
    }
    // OLM gives the rights of a confined operator in each namespace that it is to watch, or in all.
    let install = Install::new(program, HOME, confined(), Registrar::Olm, installs_crds)?;
    let lease = install.host.lease();
    ensure!(
        lease.is_none_or(|lease| lease.namespace() == HOME),
        "in a bundle, the Lease must be in the operator's namespace"
    );

    let mut reader = install.metrics_reader();
    reader["metadata"]["name"] = format!("{name}-metrics").into();
    let mut manifests = vec![
        (format!("{name}.clusterserviceversion"), service_version(&install, &Image::parse(image)?)?),
        (format!("{name}.clusterrole"), reader),
        (format!("{name}.service"), without_namespace(install.service())),
        (format!("{name}.poddisruptionbudget"), without_namespace(install.disruption_budget())),
    ];
    for crd in &install.assembly.crds {
        let crd_name = crd_name(crd);
        if let Err(why) = check_subdomain(&crd_name) {
            bail!("the name of the CRD {crd_name:?} {why}");
        }
        manifests.push((format!("{crd_name}.crd"), json!(crd)));
    }

    let annotations = [
        ("mediatype", "registry+v1"),
        ("manifests", "manifests/"),
        ("metadata", "metadata/"),
        ("package", name),
        ("channels", channel),
        ("channel.default", channel),
    ]
    .map(|(key, value)| (format!("operators.operatorframework.io.bundle.{key}.v1"), json!(value)));
    let labels = String::from_iter(annotations.iter().map(|(key, value)| format!("LABEL {key}={value}\n")));
    let dockerfile =
        format!("# {MARK}\nFROM scratch\n{labels}COPY manifests /manifests/\nCOPY metadata /metadata/\n");
    let mut files = Files::from([
        (
            "metadata/annotations.yaml".into(),
            marked_yaml(&json!({"annotations": Map::from_iter(annotations)}))?,
        ),
        ("bundle.Dockerfile".into(), dockerfile),
    ]);
    for (file, manifest) in manifests {
        files.insert(format!("manifests/{file}.yaml").into(), marked_yaml(&manifest)?);
    }
    Ok(files)
}

fn crd_name(crd: &CustomResourceDefinition) -> String {
    format!("{}.{}", crd.spec.names.plural, crd.spec.group)
}

/// No kind is listed as required, since the operator waits for any that is absent.
fn service_version(install: &Install<'_>, image: &Image) -> Result<Value> {
    let Program { name, version, about, .. } = install.program;
    let deployment = install.deployment(image)?;
    let (namespaced, cluster_wide) = rules(install)?;
    let permissions = |rules| json!([{"serviceAccountName": name, "rules": rules}]);
    let strategy = json!({
        "permissions": permissions(namespaced),
        "clusterPermissions": permissions(cluster_wide),
        "deployments": [{"name": name, "label": install.selector(), "spec": deployment["spec"]}],
    });
    let conversions =
        Vec::from_iter(install.assembly.crds.iter().filter_map(|crd| conversion_hook(name, crd)));
    let (admissions, reaches_all) = admission_hooks(install)?;
    // A CRD has one converter, and OLM would narrow a hook to the watched namespaces.
    let needs_all = reaches_all || !conversions.is_empty();
    let mode = |mode| json!({"type": mode, "supported": mode == "AllNamespaces" || !needs_all});
    let full_name = format!("{name}.v{}", version.to_lowercase().replace('+', "-"));
    ensure!(
        full_name.len() <= LONGEST_LABEL,
        "OLM makes a label of {full_name}, which has more than {LONGEST_LABEL} characters"
    );
    let modes = ["OwnNamespace", "SingleNamespace", "MultiNamespace", "AllNamespaces"].map(mode);
    let annotations = json!({
        "containerImage": image.to_string(),
        "description": about.lines().next().unwrap_or_default(),
        // So that a catalog needs no chain of releases.
        "olm.skipRange": format!("<{version}"),
    });
    Ok(json!({
        "apiVersion": "operators.coreos.com/v1alpha1",
        "kind": "ClusterServiceVersion",
        "metadata": {"name": full_name, "annotations": annotations},
        "spec": {
            "displayName": name,
            "description": about,
            "version": version,
            "minKubeVersion": OLDEST_KUBERNETES,
            "installModes": modes,
            "install": {"strategy": "deployment", "spec": strategy},
            "customresourcedefinitions": {"owned": Vec::from_iter(install.assembly.crds.iter().flat_map(owned_versions))},
            "webhookdefinitions": ([admissions, conversions].concat()),
            "relatedImages": [{"name": "operator", "image": image.to_string()}],
        },
    }))
}

/// Those for a namespace, and those for the cluster.
fn rules(install: &Install<'_>) -> Result<(Vec<Value>, Vec<Value>)> {
    let (mut namespaced, mut cluster_wide) = (Vec::new(), Vec::new());
    for role in install.roles()? {
        let Some(rules) = role["rules"].as_array() else { continue };
        match role["metadata"]["namespace"].as_str() {
            None => cluster_wide.extend_from_slice(rules),
            Some(HOME | WATCHED) => namespaced.extend_from_slice(rules),
            Some(other) => {
                bail!("the operator needs rights in the namespace {other}, and a bundle cannot name one")
            }
        }
    }
    Ok((namespaced, cluster_wide))
}

fn owned_versions(crd: &CustomResourceDefinition) -> impl Iterator<Item = Value> {
    let kind = &crd.spec.names.kind;
    crd.spec.versions.iter().map(move |version| {
        let description = version
            .schema
            .as_ref()
            .and_then(|schema| schema.open_api_v3_schema.as_ref()?.description.as_ref());
        json!({
            "name": crd_name(crd), "version": version.name, "kind": kind, "displayName": kind,
            "description": description.unwrap_or(kind),
        })
    })
}

/// OLM makes a label of it.
fn hook_name(verb: &str, subject: &str) -> String {
    let whole = format!("{verb}.{subject}");
    if whole.len() <= LONGEST_LABEL {
        return whole;
    }
    let hash = String::from_iter(
        digest(&SHA256, whole.as_bytes()).as_ref()[..4].iter().map(|byte| format!("{byte:02x}")),
    );
    format!("{}.{hash}", format!("{whole:.54}").trim_end_matches(['.', '-']))
}

fn hook(operator: &str, type_: &str, name: &str, path: &Value) -> Value {
    json!({
        "type": type_, "generateName": name, "webhookPath": path, "deploymentName": operator,
        "containerPort": 443, "targetPort": WEBHOOK_PORT, "admissionReviewVersions": ["v1"], "sideEffects": "None",
    })
}

fn conversion_hook(operator: &str, crd: &CustomResourceDefinition) -> Option<Value> {
    let service = crd.spec.conversion.as_ref()?.webhook.as_ref()?.client_config.as_ref()?.service.as_ref()?;
    let mut hook =
        hook(operator, "ConversionWebhook", &hook_name("convert", &crd_name(crd)), &json!(service.path));
    hook["conversionCRDs"] = json!([crd_name(crd)]);
    Some(hook)
}

/// OLM has no place for a hook's namespaces, for which it takes the watched ones, or for its match conditions. Also
/// tells whether some hook is for all namespaces.
fn admission_hooks(install: &Install<'_>) -> Result<(Vec<Value>, bool)> {
    let watched = json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": [WATCHED]}]});
    let mut hooks = Vec::new();
    let mut reaches_all = false;
    for configuration in install.assembly.webhooks.iter().flat_map(|webhooks| &webhooks.configurations) {
        let (type_, prefix) = match configuration["kind"] == "MutatingWebhookConfiguration" {
            true => ("MutatingAdmissionWebhook", "mutate"),
            false => ("ValidatingAdmissionWebhook", "validate"),
        };
        for entry in configuration["webhooks"].as_array().into_iter().flatten() {
            let name = entry["name"].as_str().unwrap_or_default();
            // A replica tests dynwatch's own exemptions too.
            let mut conditions = entry["matchConditions"].as_array().into_iter().flatten();
            ensure!(
                conditions.all(|condition| condition["name"]
                    .as_str()
                    .is_some_and(|name| name.starts_with("dynwatch/")))
                    && [&json!({}), &watched].contains(&&entry["namespaceSelector"]),
                "OLM cannot register the hook {name} safely: it has namespaces or conditions of its own, or is for a built-in kind"
            );
            reaches_all |= entry["namespaceSelector"] != watched;
            let path = &entry["clientConfig"]["service"]["path"];
            let mut hook = hook(install.program.name, type_, &hook_name(prefix, name), path);
            for field in ["rules", "objectSelector", "failurePolicy", "sideEffects", "timeoutSeconds"] {
                hook[field] = entry[field].clone();
            }
            hooks.push(hook);
        }
    }
    Ok((hooks, reaches_all))
}
