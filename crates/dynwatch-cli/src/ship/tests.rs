//! Operators that no example is like.

use std::{path::Path, process::Command, time::Duration};

use dynwatch::{Failure, LeaderElection, ManagerBuilder};
use dynwatch_webhook::Hook;
use k8s_openapi::api::{core::v1::Pod, rbac::v1::PolicyRule};
use kube::core::{ApiResource, GroupVersionKind};

use super::*;
use crate::Setup;

/// Each means something to YAML 1.1, to a template or to Helm.
const TEXTS: [&str; 16] = [
    "{{ fail 1 }}",
    "}} {{",
    "<no value>",
    "a\n---\nkind: Secret\n",
    "yes",
    "Off",
    "y",
    "1_000",
    "0777",
    "1e3",
    "1:30",
    "~",
    "2026-01-01",
    "# a: b",
    " \"a\" \\ \t\u{85}\u{2028}",
    "=",
];

fn program<'a>(set_up: &'a dyn Fn(&mut Setup) -> Result<(), Failure>) -> Program<'a> {
    Program {
        name: "on",
        version: "1.0.0-rc.1+Build",
        about: "{{ fail 1 }}\n--- yes",
        lease: LeaderElection::new(),
        configure: &|builder: ManagerBuilder| builder.shutdown_grace(Duration::from_secs(300)),
        set_up,
        own_flags: Vec::new(),
    }
}

fn crd_with_texts() -> Value {
    let field = |text: &&str| (text.to_string(), json!({"type": "string", "description": text}));
    let schema = json!({"type": "object", "properties": serde_json::Map::from_iter(TEXTS.iter().map(field))});
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
    let spec = json!({"group": "a.test", "names": {"kind": "App", "plural": "apps"}, "scope": "Namespaced", "versions": [version]});
    json!({"metadata": {"name": "apps.a.test", "labels": {"on": "1e3"}}, "spec": spec})
}

#[tokio::test]
#[ignore = "needs helm"]
async fn text_stays_text_for_helm_and_for_the_yaml_of_go() -> Result<()> {
    let crd = crd_with_texts();
    let (program, folder) = (program(&|_| Ok(())), tempfile::tempdir()?);
    let mut files = chart(&program, "a:1.10")?;
    let mut data: Value = serde_json::from_str(&files[Path::new("operator.json")])?;
    data["others"] = json!([{"kind": "Other", "metadata": crd["metadata"], "spec": crd["spec"]}]);
    files.insert("operator.json".into(), data.to_string());
    // kubectl and OLM read YAML with the same library.
    files.insert("plain.yaml".into(), to_yaml(&[&crd])?);
    let reader = r#"{{ dict "kind" "Read" "about" .Chart.Description "crd" (.Files.Get "plain.yaml" | fromYaml | toJson | b64enc) | toJson }}"#;
    files.insert("templates/read.yaml".into(), reader.into());
    write(folder.path(), &files)?;

    let mut helm = Command::new("helm");
    helm.env_clear().env("PATH", std::env::var("PATH")?).env("HOME", folder.path());
    let output = helm.args(["template", "a", "-n", "123"]).arg(folder.path()).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let rendered: Vec<Value> = serde_saphyr::from_multiple(&String::from_utf8(output.stdout)?)?;
    let of_kind = |kind: &str| rendered.iter().find(|manifest| manifest["kind"] == kind).unwrap();
    assert_eq!(of_kind("Other")["spec"], crd["spec"]);
    let read: k8s_openapi::ByteString = serde_json::from_value(of_kind("Read")["crd"].clone())?;
    assert_eq!(serde_json::from_slice::<Value>(&read.0)?, crd);
    // Helm makes one line of a description.
    assert_eq!(of_kind("Read")["about"], program.about.replace('\n', " "));
    let deployment = of_kind("Deployment");
    assert_eq!([&deployment["metadata"]["name"], &deployment["metadata"]["namespace"]], ["on", "123"]);
    assert_eq!(deployment["spec"]["template"]["spec"]["containers"][0]["image"], "a:1.10");
    Ok(())
}

#[tokio::test]
async fn the_grace_period_follows_the_drain_and_a_version_fits_a_label() -> Result<()> {
    let deployment = manifests(&program(&|_| Ok(())), Scope::default(), None, None, false)?.pop().unwrap();
    assert_eq!(deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"], 330);
    assert_eq!(
        deployment["spec"]["template"]["metadata"]["labels"]["app.kubernetes.io/version"],
        "1.0.0-rc.1_Build"
    );
    Ok(())
}

#[tokio::test]
async fn what_cannot_be_shipped_safely_is_refused() {
    let refusal = |program: Program<'_>| bundle(&program, "a:1", "stable", false).unwrap_err().to_string();
    let on_pods = |setup: &mut Setup| {
        Ok(setup.webhooks().unwrap().validate(Hook::<Pod>::typed(), (), |_, _, ()| async { Ok(()) })?)
    };
    let elsewhere = |setup: &mut Setup| {
        let rule: PolicyRule =
            serde_json::from_value(json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}))?;
        setup.rbac(|rbac| rbac.rule(Some("other"), rule));
        Ok(())
    };
    assert!(refusal(program(&on_pods)).contains("cannot register the hook pods.v1.core"));
    assert!(refusal(program(&elsewhere)).contains("rights in the namespace other"));
    assert!(refusal(Program { version: "1.0", ..program(&|_| Ok(())) }).contains("is not like 1.2.0"));
    let version = format!("1.0.0-{}", "a".repeat(60));
    assert!(refusal(Program { version: &version, ..program(&|_| Ok(())) }).contains("more than 63"));
    assert!(refusal(Program { name: "1st", ..program(&|_| Ok(())) }).contains("names a Service"));
}

#[tokio::test]
async fn a_crd_that_the_author_installs_anyway_is_no_obstacle_to_the_charts_flag() -> Result<()> {
    let set_up = |setup: &mut Setup| {
        setup.crd(serde_json::from_value(crd_with_texts())?);
        Ok(setup.manager().install_crd(serde_json::from_value(crd_with_texts())?, "1.0.0")?)
    };
    let choices = crate::assembly::Choices { installs_crds: true, ..Default::default() };
    assert!(json!(program(&set_up).offline("a", choices)?.roles()?).to_string().contains("apps.a.test"));
    Ok(())
}

#[tokio::test]
async fn olm_gets_a_hook_under_a_name_that_fits_a_label_and_may_not_narrow_it() -> Result<()> {
    let set_up = |setup: &mut Setup| {
        for version in ["v1", "v2"] {
            let kind = GroupVersionKind::gvk("postgres.operators.example.com", version, &"Long".repeat(10));
            let hook = Hook::<Value>::of(&ApiResource::from_gvk(&kind)).all_namespaces();
            setup.webhooks().unwrap().validate(hook, (), |_, _, ()| async { Ok(()) })?;
        }
        Ok(())
    };
    let files = bundle(&program(&set_up), "a:1", "stable", false)?;
    let spec = serde_saphyr::from_str::<Value>(&files[Path::new("manifests/on.clusterserviceversion.yaml")])?
        ["spec"]
        .take();
    let names = [0, 1].map(|at| spec["webhookdefinitions"][at]["generateName"].as_str().unwrap());
    assert!(names[0] != names[1] && names.iter().all(|name| name.len() <= 63), "{names:?}");
    assert_eq!([0, 1, 2, 3].map(|at| &spec["installModes"][at]["supported"]), [false, false, false, true]);
    Ok(())
}

#[tokio::test]
async fn a_release_that_has_dropped_its_last_hook_can_remove_the_configuration() -> Result<()> {
    let set_up = |setup: &mut Setup| setup.webhooks().map(drop).ok_or("they have an address".into());
    let install = manifests(&program(&set_up), Scope::default(), None, None, false)?;
    let rules = &install.iter().find(|manifest| manifest["kind"] == "ClusterRole").unwrap()["rules"];
    let rule = rules
        .as_array()
        .unwrap()
        .iter()
        .find(|rule| rule["resources"][0] == "validatingwebhookconfigurations");
    assert_eq!(rule.unwrap()["verbs"], json!(["delete", "get"]));
    assert!(json!(install).to_string().contains("--webhook-service=on:9443"));
    Ok(())
}
