use anyhow::Result;
use dynwatch::{Action, Controller, Decodable, Handle, Key, Manager, State, Watch};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::core::{DynamicObject, PartialObjectMeta};
use serde_json::json;

use super::{HOT, READS, Task, advance, clusters, time, webapp::WebApps};
use crate::data::{self, Certificate};

fn add<K: Decodable>(manager: &Manager, controller: Controller<K>, task: Task) -> Result<()> {
    let concurrency = if matches!(task, Task::Sleep(_) | Task::Owners) { usize::MAX } else { 8 };
    manager.add_fn(controller.concurrency(concurrency), task, |object, _, task| async move {
        Ok(task
            .reconcile(object.meta().name.as_deref())
            .await
            .map_or_else(Action::done, Action::requeue_after))
    })?;
    Ok(())
}

fn offer_reads(certificates: Handle<Certificate>) {
    let _ = READS.set(Box::new(move |count| {
        let Ok(Some(cache)) = certificates.installed() else { return json!(null) };
        let keys: Vec<_> = (0..count).map(data::key).collect();
        let owner = |number| {
            let mut owner = DynamicObject::new("", &data::resource("", ""));
            owner.metadata.uid = Some(data::owner_uid(number));
            owner
        };
        let owners: Vec<_> = (0..data::OWNERS).map(owner).collect();
        let get = |number: usize| {
            let (namespace, name) = &keys[number * 7919 % count];
            cache.get(namespace, name)
        };
        json!({
            "get": time(get),
            "hot": time(|call| get(call % HOT)),
            "list": time(|_| cache.objects()),
            "owned": time(|call| cache.owned_by(&owners[call % owners.len()])),
        })
    }));
}

/// Each pass reads so many `names`, of which the first is its own.
fn read_secrets(manager: &Manager, is_declared: bool, names: usize) -> Result<()> {
    let readers = manager.watch(Watch::<ConfigMap>::typed().namespaces([data::SECRETS_NAMESPACE]))?;
    let declared = is_declared.then(|| manager.watch(Watch::<Secret>::typed())).transpose()?;
    let controller = declared.iter().fold(Controller::new("readers", &readers), |controller, secrets| {
        controller.references(secrets, |reader| [Key::of(reader)])
    });
    manager.add_fn(controller, declared, move |_, cx, declared| async move {
        advance();
        let own: usize = cx.key().name().trim_start_matches(|c: char| !c.is_ascii_digit()).parse()?;
        for name in (own..).step_by(data::READERS).take(names).map(data::secret_name) {
            match &declared {
                Some(secrets) => secrets.get(data::SECRETS_NAMESPACE, &name)?,
                None => cx.get(Watch::<Secret>::typed(), data::SECRETS_NAMESPACE, &name).await?.found(),
            }
            .ok_or("a Secret is missing")?;
        }
        advance();
        Ok(Action::done())
    })?;
    Ok(())
}

fn stored_as<K: Decodable>(contender: &str, watch: Watch<K>) -> Watch<K> {
    match contender.rsplit(' ').next() {
        Some("keep_decoded") => watch.keep_decoded(),
        Some("compressed") => watch.compress(),
        _ => watch,
    }
}

/// The example operator as it is. Its passes are counted by the manager's metrics.
fn run_webapps(manager: Manager) -> Result<()> {
    WebApps::add(&manager, None)?;
    let _ = READS.set(Box::new(move |_| {
        let metrics = manager.metrics();
        let totals = metrics.lines().filter(|line| line.starts_with("controller_runtime_reconcile_total"));
        json!({"passes": totals.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum::<f64>()})
    }));
    Ok(())
}

pub fn start(contender: &str, task: Task, subject: &str, config: kube::Config) -> Result<()> {
    let builder = Manager::builder(config, "bench");
    let manager =
        if contender.ends_with("history") { builder.history(16, 10_000) } else { builder }.build()?;
    let certificates = || {
        manager.watch(stored_as(
            contender,
            Watch::<Certificate>::of(format!("{subject}/v1/Certificate").parse()?),
        ))
    };
    match task {
        Task::Sync | Task::Sleep(_) => {
            add(&manager, Controller::new("certificates", &certificates()?), task)?;
            offer_reads(certificates()?);
        }
        Task::Owners => {
            let apps = manager.watch(Watch::dynamic(format!("{subject}/v1/App").parse()?))?;
            let controller = Controller::new("apps", &apps);
            let controller = match contender.ends_with("metadata") {
                true => controller.owns(&manager.watch(Watch::<PartialObjectMeta<Certificate>>::typed())?),
                false => controller.owns(&certificates()?),
            };
            add(&manager, controller, task)?;
        }
        Task::Activate => {
            let certificates = certificates()?;
            tokio::spawn(async move {
                certificates.wait_for(State::Ready).await.map(|_| advance())?;
                certificates.wait_for(State::Absent).await.map(|_| advance())
            });
        }
        Task::Secrets => read_secrets(&manager, contender.ends_with("declared"), subject.parse()?)?,
        Task::Pods if contender.ends_with("fields") => {
            let pods = manager.watch(Watch::<Pod>::typed().keep_only(["spec.nodeName", "status.phase"]))?;
            add(&manager, Controller::new("pods", &pods), task)?;
        }
        Task::Pods => {
            let pods = manager.watch(stored_as(contender, Watch::<Pod>::typed()))?;
            add(&manager, Controller::new("pods", &pods), task)?;
        }
        Task::Clusters => clusters::operate(&manager, subject)?,
        Task::ClusterChurn => clusters::churn(&manager, subject)?,
        Task::WebApp => run_webapps(manager.clone())?,
        Task::Namespaces => {
            let namespaces = (0..subject.parse()?).map(|number: usize| format!("tenant-{number}"));
            let changes =
                manager.watch(Watch::<ConfigMap>::typed().namespaces(namespaces))?.availability_changes();
            tokio::spawn(
                changes.for_each(async |now| (now.state() == State::Ready).then(advance).unwrap_or_default()),
            );
        }
        Task::Follow => {
            for kind in subject.split(',') {
                add(&manager, Controller::new(kind, &manager.watch(Watch::dynamic(kind.parse()?))?), task)?;
            }
        }
    }
    tokio::spawn(manager.run(std::future::pending::<()>()));
    Ok(())
}
