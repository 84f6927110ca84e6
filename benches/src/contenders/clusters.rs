//! An operator whose owners each have three children in a cluster of their own.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use dynwatch::{Action, ClusterConfig, Context, Controller, Failure, Manager, Partial, Watch};
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use kube::{Config, ResourceExt, config::Kubeconfig};
use parking_lot::Mutex;
use serde_json::json;

use super::{READS, advance};

/// Every fourth cluster is reached through the second kubeconfig.
pub const DOOMED_EVERY: usize = 4;
const AT_ONCE: usize = 50;

/// The name of each owner with each value that it has had.
type Done = Arc<Mutex<BTreeSet<[String; 2]>>>;

/// `subject` is `RUN,CLUSTERS,KUBECONFIG,KUBECONFIG`. The owners are in the namespace RUN. Each is named as its cluster is,
/// and as its namespace there: RUN-NUMBER.
fn clusters(subject: &str) -> Result<(&str, Vec<(String, ClusterConfig)>)> {
    let [run, count, healthy, doomed] =
        *Vec::from_iter(subject.split(',')).first_chunk().context("a bad subject")?;
    let cluster = |number: usize| {
        let path = if number % DOOMED_EVERY == 1 { doomed } else { healthy };
        let (name, config) = (format!("{run}-{number}"), Config::try_from(Kubeconfig::read_from(path)?)?);
        Ok((name.clone(), ClusterConfig::from(config).namespaces([name])))
    };
    Ok((run, (0..count.parse()?).map(cluster).collect::<Result<_>>()?))
}

async fn reconcile(owner: Arc<ConfigMap>, cx: Context<ConfigMap>, done: Done) -> Result<Action, Failure> {
    let (name, value) =
        (owner.name_any(), owner.data.iter().flatten().map(|(_, value)| &**value).collect::<String>());
    let there = cx.in_cluster("", &name).await?.ok_or("no such cluster")?;
    let child = || {
        Partial::new(json!({"metadata": {"namespace": name, "name": "child", "labels": {"value": value}}}))
    };
    there.apply(&there.owns(Watch::<ConfigMap>::typed()).await?.ok_or("no ConfigMaps")?, child()).await?;
    there.apply(&there.owns(Watch::<Secret>::typed()).await?.ok_or("no Secrets")?, child()).await?;
    there.apply(&there.owns(Watch::<ServiceAccount>::typed()).await?.ok_or("no accounts")?, child()).await?;
    done.lock().insert([name, value]).then(advance);
    Ok(Action::done())
}

pub fn operate(manager: &Manager, subject: &str) -> Result<()> {
    let (run, clusters) = clusters(subject)?;
    clusters.into_iter().try_for_each(|(name, config)| manager.add_cluster(&name, config))?;
    let owners = manager.watch(Watch::typed().namespaces([run]))?;
    Ok(manager
        .add_fn(Controller::new("owners", &owners).may_own_any(), Done::default(), reconcile)
        .map(drop)?)
}

/// Adds clusters with a controller and three watches each, and removes them once those are ready.
pub fn churn(manager: &Manager, subject: &str) -> Result<()> {
    manager.in_each_cluster(|cluster| {
        let controller = Controller::new("maps", &cluster.watch(Watch::<ConfigMap>::typed())?)
            .owns(&cluster.watch(Watch::<Secret>::typed())?)
            .owns(&cluster.watch(Watch::<ServiceAccount>::typed())?);
        Ok(cluster.add_fn(controller, (), |_, _, ()| async { Ok(Action::done()) }).map(drop)?)
    })?;
    let (mut clusters, manager, reporter) = (clusters(subject)?.1, manager.clone(), manager.clone());
    let _ = READS.set(Box::new(move |_| json!(reporter.metrics().lines().count())));
    tokio::spawn(async move {
        while !clusters.is_empty() {
            let (names, configs): (Vec<_>, Vec<_>) = clusters.drain(..AT_ONCE.min(clusters.len())).unzip();
            names.iter().zip(configs).try_for_each(|(name, config)| manager.add_cluster(name, config))?;
            let all_ready = format!("dynwatch_cluster_watches{{state=\"Ready\"}} {}\n", 3 * names.len());
            while !manager.metrics().contains(&all_ready) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            names.iter().filter(|name| manager.remove_cluster(name)).for_each(|_| advance());
        }
        anyhow::Ok(())
    });
    Ok(())
}
