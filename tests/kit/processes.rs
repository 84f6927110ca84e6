//! The test kit leaves nothing behind.

use std::path::Path;

use crate::support::*;

/// Whether any process works in the folder. The servers' working directory is the cluster's.
fn is_in_use(folder: &Path) -> bool {
    let works_there = |entry: std::fs::DirEntry| {
        std::fs::read_link(entry.path().join("cwd"))
            .is_ok_and(|cwd| cwd.to_string_lossy().starts_with(&*folder.to_string_lossy()))
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().any(works_there)
}

#[tokio::test]
async fn a_panic_takes_the_cluster_down() -> Result<()> {
    let cluster = Cluster::start().await?;
    let folder = cluster.kubeconfig(&cluster.config())?.parent().unwrap().to_owned();
    assert_eq!(is_in_use(&folder), cfg!(target_os = "linux"));
    assert!(std::thread::spawn(move || panic!("a failing test drops {cluster:?}")).join().is_err());
    assert!(!folder.exists() && !is_in_use(&folder));
    Ok(())
}

#[tokio::test]
async fn the_demo_keeps_its_cluster_on_request_and_even_kill_9_takes_it_down() -> Result<()> {
    let mut demo = Process::start(env!("CARGO_BIN_EXE_demo"), None, &["--keep"])?;
    let kubeconfig = || {
        demo.out()
            .iter()
            .find_map(|line| Some(std::path::PathBuf::from(line.strip_prefix("export KUBECONFIG=")?)))
    };
    within(std::time::Duration::from_secs(240), "the story", || async {
        kubeconfig().is_some() || demo.err().contains("error:")
    })
    .await?;
    let kubeconfig = kubeconfig().ok_or_else(|| anyhow::anyhow!(demo.err()))?;
    assert!(demo.out().iter().any(|line| line.contains("└─ Pod shop-1-a (ready)")));
    let follow =
        Process::start(env!("CARGO_BIN_EXE_follow"), Some(&kubeconfig), &["webapps.demo.example.com"])?;
    follow
        .prints(json!({"watch": "webapps.demo.example.com", "reconciled": "default/shop", "exists": true}))
        .await?;

    demo.signal("KILL").await?;
    demo.exit().await?;
    let folder = kubeconfig.parent().unwrap();
    until("the cluster to go", || !folder.exists() && !is_in_use(folder)).await
}

#[tokio::test]
async fn a_kind_that_is_not_served_is_an_error_that_says_so() -> Result<()> {
    let scene = Scene::new().await?;
    let error = scene.cluster.get(&scene.object("Widget", "a")).await.unwrap_err();
    assert_eq!(error.to_string(), format!("{}/v1 does not serve Widget", scene.group));
    Ok(())
}

#[tokio::test]
async fn a_folder_without_binaries_is_an_error_that_says_so() -> Result<()> {
    let mut demo = Process::spawn(
        tokio::process::Command::new(env!("CARGO_BIN_EXE_demo")).env("KUBEBUILDER_ASSETS", "/nonexistent"),
    )?;
    assert!(!demo.exit().await?.success());
    assert_eq!(demo.err(), "error: KUBEBUILDER_ASSETS: no etcd in /nonexistent");
    Ok(())
}

#[tokio::test]
async fn manifests_are_read_as_kubectl_reads_them_or_refused_with_their_place() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let read = |text: &str| {
        std::fs::write(&file, text).unwrap();
        read_manifests(&file)
    };
    // The values are what kubectl 1.34 makes of these.
    for (written, value) in [
        ("0644", json!(420)),
        ("'0644'", json!("0644")),
        ("0o644", json!(420)),
        ("-0644", json!(-420)),
        ("0", json!(0)),
        ("0x1f", json!(31)),
        ("1_000", json!(1000)),
        ("1.10", json!(1.1)),
        ("yes", json!(true)),
        ("12:30", json!("12:30")),
        ("2020-01-01", json!("2020-01-01")),
    ] {
        assert_eq!(
            read(&format!("---\n---\nkind: A\na: [{written}]\n"))?,
            [json!({"kind": "A", "a": [value]})]
        );
    }
    for (text, place) in [
        ("// a comment\n{\n  \"kind\":\"Secret\",\"data\":\"hunter2\"\n}\n", "line 1"),
        ("// a comment: here\n", "line 1"),
        ("kind: A\n---\n- hunter2\n", "line 3"),
        ("kind: A\n---\n\nkind: Secret\ndata: {key: hunter2\n", "line "),
    ] {
        let refusal = read(text).unwrap_err().to_string();
        let names_place = refusal.contains(file.path().to_str().unwrap()) && refusal.contains(place);
        assert!(names_place && !refusal.contains("hunter2"), "{refusal}");
    }

    let scene = Scene::new().await?;
    let volume = "{name: v, secret: {secretName: s, defaultMode: 0644}}";
    let pod = format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: a, namespace: {}}}, spec: {{containers: [{{name: a, image: a}}], volumes: [{volume}]}}}}",
        scene.ns
    );
    assert_eq!(
        scene.cluster.apply(&read(&pod)?[0]).await?["spec"]["volumes"][0]["secret"]["defaultMode"],
        420
    );
    Ok(())
}
