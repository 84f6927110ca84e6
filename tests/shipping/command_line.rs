//! What `run` brings, and what the commands refuse.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn watch_namespace_confines_the_operator_to_its_roles_and_the_log_can_be_json() -> Result<()> {
    let cluster = Cluster::start().await?;
    for namespace in ["ops", "a", "b"] {
        cluster.create_namespace(namespace).await?;
    }
    cluster.install(&printed(&["crd"]).await?[0]).await?;
    for manifest in
        printed(&["rbac", "--no-crds", "--operator-namespace", "ops", "--watch-namespaces", "a,b"]).await?
    {
        assert!(manifest["metadata"]["namespace"].is_string());
        cluster.apply(&manifest).await?;
    }
    let outside = cluster.apply(&app("default", "outside")).await?;
    let kubeconfig = cluster.kubeconfig(&cluster.user("ops", NAME).await?.config())?;
    let mut command =
        Process::command(OPERATOR, Some(&kubeconfig), &["run", "--leader-elect", "--log-format", "JSON"]);
    let mut operator = Process::spawn(command.env("WATCH_NAMESPACE", " A, b,"))?;
    for namespace in ["a", "b"] {
        cluster
            .apply(&merged(child("v1", "Secret", namespace, "env"), json!({"stringData": {"A": "1"}})))
            .await?;
        let made = cluster
            .apply(&merged(app(namespace, "x"), json!({"spec": {"envSecret": "env", "tls": false}})))
            .await?;
        cluster.wait_for(&made, |app| condition(app, "Ready")["reason"] == "ChildrenNotReady").await?;
    }
    assert_eq!(cluster.get(&outside).await?, Some(outside));
    assert!(cluster.get(&child("coordination.k8s.io/v1", "Lease", "ops", NAME)).await?.is_some());
    operator.signal("INT").await?;
    assert!(operator.exit().await?.success());
    let lines: Vec<Value> = operator.err().lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    assert!(
        lines.iter().any(|line| line["level"] == "INFO" && line["span"]["object"] == "a/x"),
        "{lines:#?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_command_that_cannot_work_says_why_and_writes_nothing() -> Result<()> {
    let (scene, folder) = (Scene::new().await?, tempfile::tempdir()?);
    let kubeconfig = scene.cluster.kubeconfig(&scene.user().await?.config())?;
    std::fs::write(folder.path().join("values.yaml"), "mine")?;
    for (binary, line, cause) in [
        (OPERATOR, "chart . --image a:1", "values.yaml was not generated"),
        (OPERATOR, "chart new --image user:hunter2@host/a", "invalid --image"),
        (OPERATOR, "chart new --image a:1 --shard a/b", "invalid Lease name"),
        (OPERATOR, "bundle new --image a:1 --channel a,b", "invalid --channel"),
        (OPERATOR, "manifests --watch-namespaces ,", "names no namespace"),
        (DATABASE_OPERATOR, "chart new --image a:1", "--buckets"),
        (OPERATOR, "run --listen 8080", ":8080 for all addresses"),
        (OPERATOR, "run --history", "--listen"),
        (
            OPERATOR,
            "run --metrics-listen 127.0.0.1:0 --metrics-cert-dir none",
            "cannot use tls.crt and tls.key in none",
        ),
        (EXAMPLES[2].0, "run --webhook 127.0.0.1:0 --webhook-service a", "has no hook"),
    ] {
        let mut command = Process::command(binary, Some(&kubeconfig), &Vec::from_iter(line.split(' ')));
        let refusal = output(command.current_dir(&folder)).await.unwrap_err().to_string();
        assert!(refusal.contains(cause) && !refusal.contains("hunter2"), "{line}: {refusal}");
    }
    assert_eq!(
        (std::fs::read_dir(&folder)?.count(), std::fs::read_to_string(folder.path().join("values.yaml"))?),
        (1, "mine".into())
    );
    Ok(())
}
