use anyhow::Result;
use dynwatch::{Action, Controller, Decodable, Handle, Key, Manager, State, Watch};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::core::{DynamicObject, PartialObjectMeta};
use serde_json::json;

use super::{READS, Task, advance, time};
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
        json!({
            "get": time(|call| cache.get(&keys[call * 7919 % count].0, &keys[call * 7919 % count].1)),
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

pub fn start(contender: &str, task: Task, subject: &str, config: kube::Config) -> Result<()> {
    let manager = Manager::builder(config, "bench").build()?;
    let certificates = || {
        let watch = Watch::<Certificate>::of(format!("{subject}/v1/Certificate").parse()?);
        manager.watch(if contender.ends_with("decoded") { watch.keep_decoded() } else { watch })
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
        Task::Follow => {
            for kind in subject.split(',') {
                add(&manager, Controller::new(kind, &manager.watch(Watch::dynamic(kind.parse()?))?), task)?;
            }
        }
    }
    tokio::spawn(manager.run(std::future::pending::<()>()));
    Ok(())
}
