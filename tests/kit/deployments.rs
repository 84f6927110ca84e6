//! The stand-in for the kubelet, with a shell as the image.

use std::time::Duration;

use dynwatch_testkit::{Image, RunningDeployment};

use crate::{examples::webapp::child, support::*};

/// Applies a Deployment of one replica that runs `script`, and starts it.
async fn run_script(scene: &Scene, script: &str, container: Value, pod: Value) -> Result<RunningDeployment> {
    let container =
        merged(json!({"name": "main", "image": "shell", "command": ["/sh", "-c", script]}), container);
    let labels = json!({"app": "a"});
    let template =
        json!({"metadata": {"labels": labels}, "spec": merged(json!({"containers": [container]}), pod)});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    scene.cluster.apply(&merged(deployment(scene), json!({"spec": spec}))).await?;
    Ok(scene.cluster.run_deployment(&scene.ns, "a", [("shell", Image::binary("/bin/sh"))]))
}

fn deployment(scene: &Scene) -> Value {
    child("apps/v1", "Deployment", &scene.ns, "a")
}

async fn prints(running: &RunningDeployment, line: &str) -> Result<()> {
    until(line, || {
        running.replicas().iter().any(|replica| replica.log().lines().any(|printed| printed == line))
    })
    .await
}

#[tokio::test]
async fn a_replica_gets_its_environment_and_files_and_waits_for_what_is_missing() -> Result<()> {
    let scene = Scene::new().await?;
    scene.create_with("ConfigMap", "map", json!({"data": {"MODE": "fast"}})).await?;
    let container = json!({
        "envFrom": [{"prefix": "APP_", "configMapRef": {"name": "map"}}],
        "env": [
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}},
            {"name": "FILES", "value": "/tmp"},
            {"name": "LISTEN", "value": ":8080"},
        ],
        "volumeMounts": [{"name": "files", "mountPath": "/tmp"}],
    });
    let sources = json!([
        {"configMap": {"name": "map", "items": [{"key": "MODE", "path": "mode"}]}},
        {"downwardAPI": {"items": [{"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}}]}},
    ]);
    let script = r#"test -s $KUBECONFIG && echo "$(APP_MODE) $POD $PASSWORD $LISTEN ${CARGO:-clean}"; while sleep 0.1; do cat $FILES/labels $FILES/mode; echo; done"#;
    let running = run_script(
        &scene,
        script,
        container,
        json!({"volumes": [{"name": "files", "projected": {"sources": sources}}]}),
    )
    .await?;
    until("the trouble", || format!("{:?}", running.replicas()).contains("there is no Secret login")).await?;
    scene
        .cluster
        .apply(&merged(child("v1", "Secret", &scene.ns, "login"), json!({"stringData": {"password": "p"}})))
        .await?;

    let replica = running.rolled_out().await?.remove(0);
    assert!(replica.ip().is_loopback());
    prints(&running, &format!("fast {} p {}:8080 clean", replica.name(), replica.ip())).await?;
    prints(&running, r#"app="a"fast"#).await?;
    scene.patch("ConfigMap", "map", json!({"data": {"MODE": "slow"}})).await?;
    prints(&running, r#"app="a"slow"#).await?;

    scene.cluster.delete(&child("v1", "Pod", &scene.ns, replica.name())).await?;
    until("another replica", || running.replicas().get(1).is_some_and(|replica| replica.is_ready())).await
}

#[tokio::test]
async fn a_replica_is_restarted_when_it_is_not_live_and_is_stopped_by_hook_signal_and_force() -> Result<()> {
    use std::os::unix::process::ExitStatusExt;
    let scene = Scene::new().await?;
    let exec = |script: &str| json!({"exec": {"command": ["sh", "-c", script]}});
    let container = json!({
        "env": [{"name": "SCRATCH", "value": "/scratch"}],
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        // Both pass from the second start on.
        "readinessProbe": exec("test -e $SCRATCH/stopped"),
        "livenessProbe": merged(exec("test -e $SCRATCH/stopped"), json!({"initialDelaySeconds": 2, "failureThreshold": 1, "timeoutSeconds": 30})),
        "lifecycle": {"preStop": exec("echo hook")},
    });
    let script = "trap 'echo signal; test -e $SCRATCH/stopped || { : >$SCRATCH/stopped; exit 0; }' TERM; echo start; while :; do sleep 0.1; done";
    let pod = json!({"terminationGracePeriodSeconds": 5, "volumes": [{"name": "scratch", "emptyDir": {}}]});
    let running = run_script(&scene, script, container, pod).await?;
    until("a restart", || {
        running.replicas().first().is_some_and(|replica| replica.log().matches("start").count() == 2)
    })
    .await?;
    let replica = running.rolled_out().await?.remove(0);
    assert_eq!((replica.restarts(), replica.last_exit().and_then(|exit| exit.code())), (1, Some(0)));
    let is_shown = |pod: &Value| {
        let container = &pod["status"]["containerStatuses"][0];
        container["ready"] == true && container["restartCount"] == 1
    };
    scene.cluster.wait_for(&child("v1", "Pod", &scene.ns, replica.name()), is_shown).await?;

    let deleted = std::time::Instant::now();
    scene.cluster.delete(&deployment(&scene)).await?;
    running.stopped().await?;
    let replica = running.replicas().remove(0);
    assert!(deleted.elapsed() >= Duration::from_secs(5));
    assert_eq!(replica.last_exit().and_then(|exit| exit.signal()), Some(9));
    assert_eq!(replica.log(), "start\nhook\nsignal\n".repeat(2));
    assert_eq!(scene.cluster.get(&child("v1", "Pod", &scene.ns, replica.name())).await?, None);
    Ok(())
}

#[tokio::test]
async fn a_pod_that_cannot_be_played_or_is_not_admitted_fails_the_wait_with_its_cause() -> Result<()> {
    let elsewhere = json!({"readinessProbe": {"tcpSocket": {"host": "127.0.0.1", "port": 1}}});
    let host_path = json!({"volumes": [{"name": "v", "hostPath": {"path": "/"}}]});
    for (container, pod, level, cause) in [
        (json!({"image": "other"}), json!({}), "privileged", "nothing was given for the image"),
        (json!({"env": [{"name": "KUBECONFIG"}]}), json!({}), "privileged", "sets KUBECONFIG"),
        (elsewhere, json!({}), "privileged", "a readinessProbe with gRPC, HTTPS or a host"),
        (
            json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}),
            host_path,
            "privileged",
            "cannot play the volume",
        ),
        (json!({}), json!({}), "restricted", "violates PodSecurity"),
    ] {
        let scene = Scene::new().await?;
        let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}});
        scene.cluster.patch(&child("v1", "Namespace", "", &scene.ns), labels).await?;
        let refusal =
            run_script(&scene, "exit 1", container, pod).await?.rolled_out().await.unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    Ok(())
}

#[tokio::test]
async fn a_mended_deployment_rolls_out_and_nothing_outlasts_its_replica() -> Result<()> {
    let scene = Scene::new().await?;
    let script = "sleep 600 & echo $!; test -e $KUBECONFIG || echo no token; wait";
    let pod = json!({"automountServiceAccountToken": false});
    let running = run_script(&scene, script, json!({"image": "other"}), pod).await?;
    let mut spec = scene.cluster.get(&deployment(&scene)).await?.unwrap()["spec"].take();
    assert!(running.rolled_out().await.is_err());
    spec["template"]["spec"]["containers"][0]["image"] = "shell".into();
    scene.cluster.patch(&deployment(&scene), json!({"spec": spec})).await?;
    let replica = running.rolled_out().await?.remove(0);
    prints(&running, "no token").await?;

    let sleeper = format!("/proc/{}/cmdline", replica.log().lines().next().unwrap());
    let sleeps = || std::fs::read_to_string(&sleeper).is_ok_and(|line| line.starts_with("sleep"));
    until("the grandchild", sleeps).await?;
    scene.cluster.delete(&deployment(&scene)).await?;
    running.stopped().await?;
    until("the grandchild's end", || !sleeps()).await
}
