//! `database-operator` under its generated role, with the real controller manager.

mod fakes;

use std::time::Duration;

use dynwatch_examples::database::{Buckets, Databases, NAME};
use fakes::Fakes;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::Api;

use crate::{examples::webapp::child, support::*};

const OPERATOR: &str = env!("CARGO_BIN_EXE_database-operator");

fn database(spec: Value) -> Value {
    let defaults = json!({"image": "db:1", "replicas": 1, "storageGiB": 1});
    merged(
        child("demo.example.com/v1", "Database", "default", "shop"),
        json!({"spec": merged(defaults, spec)}),
    )
}

fn core(kind: &str, name: &str) -> Value {
    child("v1", kind, "default", name)
}

/// A cluster with what the binary prints installed, and the operator's settings.
async fn prepare() -> Result<(Cluster, Config, Fakes)> {
    let admission = ["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"];
    let cluster = Cluster::builder().api_server_args(&admission).start().await?;
    cluster.install(&Process::yaml(OPERATOR, &["crd"]).await?[0]).await?;
    for manifest in Process::yaml(OPERATOR, &["rbac"]).await? {
        cluster.apply(&manifest).await?;
    }
    let metadata =
        json!({"name": "fake", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}});
    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata});
    cluster
        .apply(&merged(class, json!({"provisioner": "example.com/fake", "allowVolumeExpansion": true})))
        .await?;
    // Without the controllers of volumes, which would find that the claims have none.
    let controllers = "--controllers=statefulset,job,garbagecollector,pvc-protection";
    cluster.start_controller_manager(&[controllers, "--kube-api-qps=500", "--kube-api-burst=500"])?;
    let (config, fakes) = (cluster.user("default", NAME).await?.config(), Fakes::start(&cluster).await?);
    Ok((cluster, config, fakes))
}

fn uid(object: &Value) -> &Value {
    &object["metadata"]["uid"]
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-controller-manager, and the upstream CRDs in DYNWATCH_CRDS"]
async fn a_database_is_made_rolled_grown_and_deleted_with_upstream_crds() -> Result<()> {
    let (cluster, config, fakes) = prepare().await?;
    let proxy = Proxy::start(config).await?;
    let kubeconfig = cluster.kubeconfig(&proxy.config())?;
    let start = || Process::start(OPERATOR, Some(&kubeconfig), &["run", "--buckets", &fakes.buckets_url]);
    let is_ready = |database: &Value| {
        let ready = condition(database, "Ready");
        ready["status"] == "True" && ready["observedGeneration"] == database["metadata"]["generation"]
    };
    let pods = async || {
        anyhow::Ok([
            cluster.wait_for(&core("Pod", "shop-0"), exists).await?,
            cluster.wait_for(&core("Pod", "shop-1"), exists).await?,
        ])
    };

    // The bucket is made, but its ID never arrives.
    fakes.buckets.lock().loses_answers = true;
    let (mut operator, shop) = (start()?, cluster.apply(&database(json!({"replicas": 2}))).await?);
    let status = cluster.wait_for(&shop, is_ready).await?;
    assert_eq!(condition(&status, "BackupsFailing")["status"], "True");
    assert_eq!(
        (&status["status"]["initialized"], &status["status"]["bucketId"]),
        (&json!(true), &Value::Null)
    );
    assert_eq!(
        pods().await?.map(|pod| pod["metadata"]["labels"]["demo.example.com/role"].clone()),
        ["primary", "replica"]
    );
    let (secret, job) = (core("Secret", "shop"), child("batch/v1", "Job", "default", "shop-init"));
    let password = cluster.patch(&secret, json!({"metadata": {"labels": null}})).await?["data"].take();
    cluster.delete(&job).await?;

    operator.signal("TERM").await?;
    operator.exit().await?;
    fakes.buckets.lock().is_down = false;
    let mut operator = start()?;
    let status = cluster.wait_for(&shop, |shop| exists(&shop["status"]["bucketId"])).await?;
    assert!(condition(&status, "BackupsFailing").is_null());
    assert!(fakes.buckets.lock().buckets.keys().eq([status["status"]["bucketId"].as_str().unwrap()]));

    let before = pods().await?;
    cluster.patch(&shop, json!({"spec": {"settings": {"max_connections": "200"}}})).await?;
    for pod in &before {
        let is_new =
            |now: &Value| uid(now) != uid(pod) && exists(&now["metadata"]["labels"]["demo.example.com/role"]);
        cluster.wait_for(pod, is_new).await?;
    }
    cluster.wait_for(&shop, is_ready).await?;

    let before = pods().await?;
    cluster.patch(&shop, json!({"spec": {"storageGiB": 2}})).await?;
    cluster.wait_for(&shop, is_ready).await?;
    let servers = cluster.wait_for(&child("apps/v1", "StatefulSet", "default", "shop"), exists).await?;
    assert_eq!(servers["spec"]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"], "2Gi");
    for (before, now) in before.iter().zip(pods().await?) {
        assert_eq!((uid(&now), &now["metadata"]["ownerReferences"][0]["uid"]), (uid(before), uid(&servers)));
        let claim =
            core("PersistentVolumeClaim", &format!("data-{}", now["metadata"]["name"].as_str().unwrap()));
        assert_eq!(
            cluster.wait_for(&claim, exists).await?["spec"]["resources"]["requests"]["storage"],
            "2Gi"
        );
    }
    let shrunk = cluster.patch(&shop, json!({"spec": {"storageGiB": 1}})).await;
    assert!(shrunk.unwrap_err().to_string().contains("cannot shrink"));

    // The ServiceMonitor is the last thing that a pass applies, so by then a restart would have shown its writes.
    operator.signal("TERM").await?;
    operator.exit().await?;
    let writes = || proxy.count(|request| request.is_write() && !about("leases")(request));
    // Before the start, since a pass that meets the kind while it is syncing says so in the status.
    cluster.install(&upstream_crd("prometheus-servicemonitor")).await?;
    let (settled, _operator) = (writes(), start()?);
    cluster.wait_for(&child("monitoring.coreos.com/v1", "ServiceMonitor", "default", "shop"), exists).await?;
    assert_eq!(
        writes() - settled,
        1,
        "{:?}",
        Vec::from_iter(proxy.requests().iter().rev().filter(|request| request.is_write()).take(8))
    );
    assert_eq!(
        (cluster.wait_for(&secret, exists).await?["data"].take(), cluster.get(&job).await?),
        (password.clone(), None)
    );

    cluster.delete(&shop).await?;
    for gone in [shop, core("Pod", "shop-0")] {
        cluster.wait_for(&gone, Value::is_null).await?;
    }
    assert_eq!(cluster.get(&secret).await?.unwrap()["data"], password);
    let state = fakes.buckets.lock();
    assert_eq!((state.made, state.buckets.len()), (1, 0));
    Ok(())
}

/// What the controller manager has made is not undone with the operator's writes.
async fn remove_pods_and_claims(cluster: &Cluster) -> Result<(), dynwatch_testkit::Error> {
    let client = cluster.client()?;
    let (pods, claims) = (
        Api::<Pod>::default_namespaced(client.clone()),
        Api::<PersistentVolumeClaim>::default_namespaced(client),
    );
    let (options, all) = (Default::default(), Default::default());
    eventually("a clean namespace", || async {
        let _ = tokio::join!(pods.delete_collection(&options, &all), claims.delete_collection(&options, &all));
        matches!(tokio::try_join!(pods.list(&all), claims.list(&all)), Ok((pods, claims)) if pods.items.is_empty() && claims.items.is_empty())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-controller-manager"]
async fn no_trial_changes_the_password_makes_a_second_bucket_or_loses_the_pods() -> Result<()> {
    let (real, config, fakes) = prepare().await?;
    let (shop, monitors, url) =
        (database(json!({})), crd("monitoring.coreos.com", "ServiceMonitor"), fakes.buckets_url.clone());
    real.install(&monitors).await?;
    let operator = move |config| {
        let buckets = Buckets::new(&url);
        async {
            let manager = Manager::builder(config, NAME).leader_election(LeaderElection::new()).build()?;
            Databases::add(&manager, buckets?)?;
            anyhow::Ok(manager.run(std::future::pending::<()>()).await?)
        }
    };
    // The controller manager may take a while to start, and a clean run would not wait for it.
    let orphan = merged(
        core("ConfigMap", "orphan"),
        owned_by(&merged(core("Pod", "gone"), json!({"metadata": {"uid": "1"}}))),
    );
    real.wait_for(&real.apply(&orphan).await?, Value::is_null).await?;

    let lasting = Mutex::new(Vec::new());
    let note_what_must_last = async || {
        let (secret, pod) =
            (real.get(&core("Secret", "shop")).await?, real.get(&core("Pod", "shop-0")).await?);
        lasting.lock().push(secret.zip(pod).map(|(secret, pod)| json!([secret["data"], uid(&pod)])));
        Ok::<_, dynwatch_testkit::Error>(())
    };
    let report = real
        .explore(config, operator)
        .step(async |cluster| {
            (*fakes.buckets.lock(), *lasting.lock()) = Default::default();
            remove_pods_and_claims(&real).await?;
            cluster.apply(&shop).await
        })
        .step(async |cluster| {
            note_what_must_last().await?;
            cluster.patch(&shop, json!({"spec": {"storageGiB": 2}})).await
        })
        .step(async |cluster| {
            note_what_must_last().await?;
            cluster.delete(&shop).await
        })
        .check(async |_| match &lasting.lock()[..] {
            [Some(before), Some(after)] if before == after => Ok(()),
            _ => Err("the password or the Pod has not lasted".into()),
        })
        .check(async |_| {
            let state = fakes.buckets.lock();
            let (made, left) = (state.made, state.buckets.len());
            ((made, left) == (1, 0))
                .then_some(())
                .ok_or(format!("{made} buckets were made, and {left} are left"))
        })
        .optional(&monitors)
        .quiet(Duration::from_secs(1))
        .patience(Duration::from_secs(30))
        .run()
        .await?;
    println!("{report}");
    assert!(report.trials() - report.unreached().count() >= 4 * 15, "{report}");
    Ok(())
}

#[tokio::test]
async fn an_address_of_the_bucket_service_that_cannot_work_is_refused() -> Result<()> {
    let mut operator = Process::start(OPERATOR, None, &["run", "--buckets", "buckets:8080"])?;
    assert!(
        !operator.exit().await?.success() && operator.err().contains("like http://HOST:PORT"),
        "{}",
        operator.err()
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_release_with_another_template_restarts_a_tenth_of_the_databases_at_a_time() -> Result<()> {
    let (cluster, config) = cluster_with_operator().await?;
    cluster.install(&Process::yaml(OPERATOR, &["crd"]).await?[0]).await?;
    let fakes = Fakes::start(&cluster).await?;
    let kubeconfig = cluster.kubeconfig(&config)?;
    let start = || Process::start(OPERATOR, Some(&kubeconfig), &["run", "--buckets", &fakes.buckets_url]);
    let servers = Vec::from_iter(
        (0..20).map(|number| child("apps/v1", "StatefulSet", "default", &format!("d{number}"))),
    );
    let mut operator = start()?;
    for server in &servers {
        let made =
            cluster.apply(&merged(database(json!({})), json!({"metadata": server["metadata"]}))).await?;
        cluster.wait_for(&made, |database| exists(condition(database, "Ready"))).await?;
    }
    operator.signal("TERM").await?;
    operator.exit().await?;
    // As an earlier release would have left them.
    let stamp = json!({"annotations": {"dynwatch/template-hash": "1"}});
    let template = json!({"metadata": {"annotations": {"demo.example.com/settings": "earlier"}}});
    for server in &servers {
        cluster.patch(server, json!({"metadata": stamp, "spec": {"template": template}})).await?;
    }

    let _operator = start()?;
    let halted = async |count: usize| {
        let held = async || {
            let all = Api::<dynwatch_examples::database::Database>::all(cluster.client().unwrap());
            all.list(&Default::default())
                .await
                .unwrap()
                .iter()
                .filter(|it| exists(condition(&json!(it), "Held")))
                .count()
        };
        eventually("the roll-out to halt", || async { held().await == 20 - count }).await?;
        let mut restarted = Vec::new();
        for server in &servers {
            restarted.extend(
                cluster.get(server).await?.filter(|server| !server["spec"].to_string().contains("earlier")),
            );
        }
        assert_eq!(restarted.len(), count);
        anyhow::Ok(restarted)
    };
    for server in halted(2).await? {
        let status = json!({
            "observedGeneration": server["metadata"]["generation"], "currentRevision": "2", "updateRevision": "2",
            "replicas": 1, "readyReplicas": 1, "currentReplicas": 1, "updatedReplicas": 1, "availableReplicas": 1,
        });
        cluster.patch_status(&server, status).await?;
    }
    halted(4).await.map(drop)
}
