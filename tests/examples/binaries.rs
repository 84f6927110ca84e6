//! `follow` and `adopt` as scripts use them, and the README's program.

use crate::support::*;

const FOLLOW: &str = env!("CARGO_BIN_EXE_follow");
const ADOPT: &str = env!("CARGO_BIN_EXE_adopt");

#[tokio::test]
async fn follow_prints_each_state_and_reconcile_for_kinds_and_wildcards() -> Result<()> {
    let scene = Scene::new().await?;
    let (kind, wildcard) = (format!("WIDGETS.{}", scene.group), format!("*.{}", scene.group));
    let kubeconfig = scene.cluster.kubeconfig(&scene.config())?;
    let mut follow = Process::start(
        FOLLOW,
        Some(&kubeconfig),
        &["--poll", "0.2", "--namespace", &scene.ns, &kind, &wildcard],
    )?;
    follow.prints(json!({"watch": kind, "state": "Absent", "version": null})).await?;
    let (crd, zones) = (scene.install("Widget").await?, scene.crd("Zone").cluster_scoped());
    scene.cluster.install(&zones).await?;
    scene.cluster.apply(&zones.object("", "z")).await?;
    scene.create("Widget", "a").await?;
    let key = format!("{}/a", scene.ns);
    follow.prints(json!({"watch": kind, "reconciled": key, "exists": true})).await?;
    follow.prints(json!({"watch": wildcard, "kind": "Widget", "reconciled": key, "exists": true})).await?;
    follow.prints(json!({"watch": wildcard, "kind": "Zone", "reconciled": "z", "exists": true})).await?;
    assert!(follow.out().contains(&format!(r#"{{"watch":"{kind}","state":"Ready","version":"v1"}}"#)));

    let with_objects = Process::start(FOLLOW, Some(&kubeconfig), &["--objects", "--compress", &kind])?;
    until("an object", || {
        with_objects.out().iter().any(|line| line.contains(r#""exists":true,"object":{"apiVersion""#))
    })
    .await?;
    scene.cluster.uninstall(&crd).await?;
    follow.prints(json!({"watch": kind, "reconciled": key, "exists": false})).await?;
    follow.prints(json!({"watch": wildcard, "kind": "Widget", "state": "Absent", "version": null})).await?;
    follow.signal("TERM").await?;
    assert!(follow.exit().await?.success());
    Ok(())
}

#[tokio::test]
async fn follow_refuses_bad_arguments_with_their_cause() -> Result<()> {
    let scene = Scene::new().await?;
    let kubeconfig = scene.cluster.kubeconfig(&scene.config())?;
    for (args, cause) in [
        (&["Deployment"][..], "names no group"),
        (&["*"], "write *.group"),
        (&["--namespace", "a b", "v1/Pod"], "invalid namespace"),
        (&["--poll", "0", "v1/Pod"], "poll interval"),
        (&["--poll", "NaN", "v1/Pod"], "invalid --poll"),
    ] {
        let mut follow = Process::start(FOLLOW, Some(&kubeconfig), args)?;
        assert_eq!(follow.exit().await?.code(), Some(1));
        assert!(follow.err().contains(cause) && follow.out().is_empty(), "{}", follow.err());
    }
    Ok(())
}

#[tokio::test]
async fn adopt_works_in_bulk_and_reports_each_object() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    let (app, labelled) = (scene.create("App", "a").await?, json!({"metadata": {"labels": {"team": "a"}}}));
    let free = scene.create_with("ConfigMap", "free", labelled.clone()).await?;
    scene.create_with("ConfigMap", "taken", merged(owned_by(&free), labelled)).await?;
    let (kubeconfig, owner_kind) =
        (scene.cluster.kubeconfig(&scene.config())?, format!("apps.{}", scene.group));
    let adopt = async |owner: &str, args: &[&str]| {
        let mut process = Process::start(
            ADOPT,
            Some(&kubeconfig),
            &[&["-n", &scene.ns, &owner_kind, owner], args].concat(),
        )?;
        let succeeded = process.exit().await?.success();
        anyhow::Ok((
            succeeded,
            format!("{}|{}", process.out().join("|"), process.err()).replace(&format!("{}/", scene.ns), ""),
        ))
    };
    let owner_uid = async || {
        anyhow::Ok(scene.get("ConfigMap", "free").await?["metadata"]["ownerReferences"][0]["uid"].clone())
    };

    assert_eq!(
        adopt("a", &["v1/ConfigMap", "free", "--dry-run"]).await?,
        (true, "free\twould be adopted|".into())
    );
    assert_eq!(owner_uid().await?, Value::Null);
    let expected = "free\tadopted|taken\trefused: taken is controlled by ConfigMap free|error: 1 of 2 objects could not be adopted";
    assert_eq!(adopt("a", &["v1/ConfigMap", "-l", "team=a"]).await?, (false, expected.into()));
    assert_eq!(owner_uid().await?, app["metadata"]["uid"]);
    assert_eq!(
        adopt("a", &["v1/ConfigMap", "-l", "team=a", "--release"]).await?,
        (true, "free\treleased|taken\tunchanged|".into())
    );
    assert!(adopt("missing", &["v1/ConfigMap", "free"]).await?.1.contains("there is no"));
    assert!(adopt("a", &["v1/ConfgMap", "free"]).await?.1.contains("or misspelled"));
    Ok(())
}

#[tokio::test]
async fn the_readmes_program_is_the_expose_example_and_it_works() -> Result<()> {
    let program =
        include_str!("../../README.md").split("```rust\n").nth(1).and_then(|rest| rest.split("```").next());
    assert_eq!(program, Some(include_str!("../../examples/expose.rs")));

    let (cluster, operator) = cluster_with_operator().await?;
    let _expose = Process::start(env!("CARGO_BIN_EXE_expose"), Some(&cluster.kubeconfig(&operator)?), &[])?;
    let metadata = json!({"name": "shop", "labels": {"expose": "true"}});
    let service = cluster.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]}})).await?;
    let routes = crd("route.openshift.io", "Route");
    cluster.install(&routes).await?;
    let route = routes.object("default", "shop");
    cluster.wait_for(&route, |route| route["spec"]["to"]["name"] == "shop").await?;
    cluster.patch(&service, json!({"metadata": {"labels": null}})).await?;
    cluster.wait_for(&route, Value::is_null).await?;
    Ok(())
}
