//! `webapp-operator` from its chart alone.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use kube::{
    Api,
    api::{Patch, PatchParams},
};

use super::*;

const NEXT_IMAGE: &str = "example.com/webapp-operator:2";

/// Every object in the cluster.
async fn inventory(cluster: &Cluster) -> Result<BTreeSet<String>> {
    let (client, mut all) = (cluster.client()?, BTreeSet::new());
    let discovery = kube::Discovery::new(client.clone()).run().await?;
    for (resource, details) in discovery.groups().flat_map(|group| group.resources_by_stability()) {
        // The last would have the server dial components that it does not have.
        if details.supports_operation("list")
            && !["Event", "ComponentStatus"].contains(&resource.kind.as_str())
        {
            let objects =
                Api::<DynamicObject>::all_with(client.clone(), &resource).list(&Default::default()).await?;
            let name = |object: &DynamicObject| {
                format!("{} {}/{}", resource.kind, object.namespace().unwrap_or_default(), object.name_any())
            };
            all.extend(objects.iter().map(name));
        }
    }
    // The server makes these for CRDs, for Services, and for itself.
    all.retain(|name| {
        !["APIService ", "IPAddress ", "Lease kube-system/", "ConfigMap kube-system/"]
            .iter()
            .any(|start| name.starts_with(start))
    });
    Ok(all)
}

/// Edits a WebApp until told to stop. Gives the number of edits, or the first wrong answer.
async fn write_steadily(cluster: &Cluster, name: &str, is_done: &AtomicBool) -> Result<usize> {
    let mut config = cluster.config();
    config.default_retry = false;
    let apps = Api::<dynwatch_examples::webapp::WebApp>::namespaced(config.try_into()?, "shop");
    let mut writes = 0;
    while !is_done.load(Relaxed) {
        let patch = json!({"metadata": {"annotations": {"write": writes.to_string()}}});
        apps.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        let bad =
            apps.patch(name, &PatchParams::default(), &Patch::Merge(json!({"spec": {"host": "a b"}}))).await;
        ensure!(
            bad.as_ref().is_err_and(|why| why.to_string().contains("DNS name")),
            "not validated: {bad:?}"
        );
        writes += 1;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(writes)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm"]
async fn an_operator_lives_its_whole_life_from_its_chart() -> Result<()> {
    let (cluster, chart) = (Cluster::start().await?, generate(OPERATOR, "chart", &[]).await?);
    if !takes_installs(&cluster).await? {
        return Ok(());
    }
    let helm = |line| helm(Some(&cluster), chart.path(), line);
    restricted_namespace(&cluster, "ops").await?;
    cluster.create_namespace("shop").await?;
    let before = inventory(&cluster).await?;

    let operator =
        cluster.run_deployment("ops", NAME, [IMAGE, NEXT_IMAGE].map(|name| (name, Image::binary(OPERATOR))));
    helm("install web CHART -n ops --wait --timeout 3m").await?;
    let first = operator.rolled_out().await?;
    assert_eq!(first.len(), 2);
    until_validated(&cluster, "shop").await?;
    is_served(&cluster, "shop", "a").await?;

    operator.replace_tokens().await?;
    is_served(&cluster, "shop", "b").await?;

    cluster.install(&crd("route.openshift.io", "Route")).await?;
    let mut children = Vec::new();
    for name in ["a", "b"] {
        cluster.wait_for(&child("networking.k8s.io/v1", "Ingress", "shop", name), Value::is_null).await?;
        for (api_version, kind) in
            [("apps/v1", "Deployment"), ("v1", "Service"), ("route.openshift.io/v1", "Route")]
        {
            children.push(cluster.wait_for(&child(api_version, kind, "shop", name), exists).await?);
        }
    }

    let mut older = cluster.get(&webapp_crd()).await?.unwrap();
    make_older(&mut older);
    cluster
        .patch(
            &older,
            json!({"spec": older["spec"], "metadata": {"annotations": older["metadata"]["annotations"]}}),
        )
        .await?;
    let is_done = AtomicBool::new(false);
    let upgrade = async {
        helm("upgrade web CHART -n ops --set-string image.tag=2").await?;
        let second = operator.rolled_out().await?;
        until("a new leader", || second.iter().any(|replica| replica.log().contains("leading"))).await?;
        // Its pass comes after those of the others, which a new leader has queued first.
        cluster.apply(&app("shop", "c")).await?;
        cluster.wait_for(&child("route.openshift.io/v1", "Route", "shop", "c"), exists).await?;
        is_done.store(true, Relaxed);
        anyhow::Ok(second)
    };
    let (second, on_a, on_b) = tokio::try_join!(
        upgrade,
        write_steadily(&cluster, "a", &is_done),
        write_steadily(&cluster, "b", &is_done)
    )?;
    println!("{} writes during the upgrade", on_a + on_b);
    assert!(
        on_a.min(on_b) >= 10 && second.iter().all(|new| first.iter().all(|old| old.name() != new.name()))
    );
    assert_eq!(columns(&cluster.get(&webapp_crd()).await?.unwrap()), 3);
    until_validated(&cluster, "shop").await?;
    for child in &children {
        assert_eq!(cluster.get(child).await?.as_ref(), Some(child));
    }

    for log in operator.replicas().iter().map(|replica| replica.log()) {
        assert!(!log.contains("orbidden"), "{log}");
    }

    helm("uninstall web -n ops").await?;
    operator.stopped().await?;
    for replica in operator.replicas() {
        assert!(
            replica.restarts() == 0 && replica.last_exit().is_some_and(|exit| exit.success()),
            "{replica:?}\n{}",
            replica.log()
        );
    }
    let users = ["a", "b", "c"]
        .map(|name| ["WebApp", "Deployment", "Service", "Route"].map(|kind| format!("{kind} shop/{name}")));
    let crds = ["webapps.demo.example.com", "routes.route.openshift.io"]
        .map(|name| format!("CustomResourceDefinition /{name}"));
    assert_eq!(
        &inventory(&cluster).await? - &before,
        BTreeSet::from_iter(users.into_iter().flatten().chain(crds))
    );
    // No webhook is left to refuse it.
    eventually("a write", || async { cluster.apply(&app("shop", "d")).await.is_ok() }).await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs helm, umoci and bubblewrap, and webapp-operator linked statically, as .ci/run does"]
async fn the_image_runs_read_only_as_any_user_on_its_in_cluster_configuration() -> Result<()> {
    let (cluster, chart, work) =
        (Cluster::start().await?, generate(OPERATOR, "chart", &[]).await?, tempfile::tempdir()?);
    if !takes_installs(&cluster).await? {
        return Ok(());
    }
    let script = r#""$0" "$1" image.tar && mkdir layout && tar -xf image.tar -C layout && umoci unpack --rootless --image layout:latest unpacked"#;
    let packer = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/oci-image");
    output(tokio::process::Command::new("/bin/sh").args(["-c", script, packer, OPERATOR]).current_dir(&work))
        .await?;
    let files =
        std::fs::read_dir(work.path().join("unpacked/rootfs"))?.map(|entry| entry.unwrap().file_name());
    assert_eq!(Vec::from_iter(files), [NAME]);
    let dynamic = output(
        tokio::process::Command::new(packer).args([DATABASE_OPERATOR, "other.tar"]).current_dir(&work),
    )
    .await;
    assert!(dynamic.unwrap_err().to_string().contains("needs shared libraries"));

    restricted_namespace(&cluster, "ops").await?;
    helm(Some(&cluster), chart.path(), "install web CHART -n ops --set replicaCount=1").await?;
    let operator =
        cluster.run_deployment("ops", NAME, [(IMAGE, Image::unpacked(work.path().join("unpacked")))]);
    let replica = operator.rolled_out().await?.remove(0);
    until_validated(&cluster, "default").await?;
    operator.replace_tokens().await?;
    is_served(&cluster, "default", "a").await?;
    let lease = cluster.get(&child("coordination.k8s.io/v1", "Lease", "ops", NAME)).await?.unwrap();
    assert!(lease["spec"]["holderIdentity"].as_str().unwrap().starts_with(replica.name()));
    assert_eq!(get_securely((replica.ip(), 8443).into(), None, &cluster.config(), "/metrics").await?.0, 200);

    // As the kernel sees the one process whose root is the image, and which has this Pod's name.
    let read = |process: &Path, file| std::fs::read_to_string(process.join(file)).unwrap_or_default();
    let mut processes = std::fs::read_dir("/proc")?.map(|entry| entry.unwrap().path());
    let is_ours = |process: &std::path::PathBuf| {
        read(process, "cmdline").starts_with(&format!("/{NAME}\0"))
            && read(process, "environ").contains(replica.name())
    };
    let process = processes.find(is_ours).unwrap();
    assert!(
        read(&process, "uid_map").trim().starts_with("1000650000 ")
            && !read(&process, "environ").contains("KUBECONFIG")
    );
    assert!(read(&process, "mountinfo").lines().any(|line| line.contains(" / ro,")));

    helm(Some(&cluster), chart.path(), "uninstall web -n ops").await?;
    operator.stopped().await?;
    let ended = operator.replicas().remove(0);
    assert!(ended.restarts() == 0 && ended.last_exit().unwrap().success(), "{}", ended.log());
    Ok(())
}
