//! kube's runtime, as its documentation on optimisation advises.

use std::{convert::Infallible, fmt::Debug, hash::Hash, sync::Arc};

use anyhow::Result;
use futures::{Stream, StreamExt};
use k8s_openapi::{
    api::core::v1::{ConfigMap, Pod, Secret},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::DynamicObject,
    runtime::{
        Controller, WatchStreamExt, conditions,
        controller::Action,
        reflector::{self, ObjectRef, Store, store::Writer},
        wait::await_condition,
        watcher,
    },
};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{HOT, READS, Task, advance, time, webapp_with_kube};
use crate::data::{self, Certificate};

trait Watched:
    Resource<DynamicType: Clone + Debug + Eq + Hash + Unpin>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl Watched for Certificate {}

impl Watched for DynamicObject {}

impl Watched for Secret {}

impl Watched for Pod {}

fn cached<K: Watched>(
    client: Client,
    resource: &K::DynamicType,
    strip: bool,
) -> (Store<K>, impl Stream<Item = watcher::Result<K>> + Send + use<K>) {
    let writer = Writer::new(resource.clone());
    let (store, events) =
        (writer.as_reader(), watcher(Api::<K>::all_with(client, resource), watcher::Config::default()));
    let lean = events
        .default_backoff()
        .modify(move |object| _ = object.meta_mut().managed_fields.take_if(|_| strip));
    (store, reflector::reflector(writer, lean).touched_objects())
}

fn spawn<K: Watched>(controller: Controller<K>, task: Task) {
    let reconcile = move |object: Arc<K>, _| async move {
        let again = task.reconcile(object.meta().name.as_deref()).await;
        Ok::<_, Infallible>(again.map_or_else(Action::await_change, Action::requeue))
    };
    tokio::spawn(
        controller.run(reconcile, |_, _, _| Action::await_change(), Arc::new(())).for_each(async |_| ()),
    );
}

fn offer_reads<K: Watched>(store: Store<K>, resource: K::DynamicType) {
    let _ = READS.set(Box::new(move |count| {
        let keys: Vec<_> = (0..count)
            .map(data::key)
            .map(|(namespace, name)| ObjectRef::new_with(&name, resource.clone()).within(&namespace))
            .collect();
        let owners: Vec<_> = (0..data::OWNERS).map(data::owner_uid).collect();
        let owned_by = |uid: &String| {
            let mut objects = store.state();
            objects.retain(|object| object.owner_references().iter().any(|owner| owner.uid == *uid));
            objects
        };
        json!({
            "get": time(|call| store.get(&keys[call * 7919 % count])),
            "hot": time(|call| store.get(&keys[call % HOT * 7919 % count])),
            "list": time(|_| store.state()),
            "owned": time(|call| owned_by(&owners[call % owners.len()])),
        })
    }));
}

fn apps(client: Client, group: &str) -> Controller<DynamicObject> {
    let apps = data::resource(group, "App");
    Controller::new_with(Api::all_with(client, &apps), watcher::Config::default(), apps)
}

fn start_with<K: Watched>(
    client: Client,
    task: Task,
    group: &str,
    resource: K::DynamicType,
    strip: bool,
    watch_crd: bool,
) {
    let (store, objects) = cached::<K>(client.clone(), &resource, strip);
    match task {
        Task::Owners => spawn(apps(client, group).owns_stream_with(objects, resource), task),
        Task::Activate => {
            let name = format!("certificates.{group}");
            tokio::spawn(async move {
                if watch_crd {
                    let _ = await_condition(
                        Api::<CustomResourceDefinition>::all(client),
                        &name,
                        conditions::is_crd_established(),
                    )
                    .await;
                }
                tokio::spawn(objects.for_each(async |_| ()));
                store.wait_until_ready().await.map(|()| advance())
            });
        }
        _ => {
            offer_reads(store.clone(), resource.clone());
            spawn(Controller::for_stream_with(objects, store, resource), task);
        }
    }
}

fn read_secrets(client: Client) {
    let (secrets, changes) = cached::<Secret>(client.clone(), &(), true);
    let readers = Controller::new(
        Api::<ConfigMap>::namespaced(client, data::SECRETS_NAMESPACE),
        watcher::Config::default(),
    );
    let its_reader =
        |secret: Secret| Some(ObjectRef::new(&secret.name_any()).within(data::SECRETS_NAMESPACE));
    let reconcile = move |reader: Arc<ConfigMap>, secrets: Arc<Store<Secret>>| async move {
        secrets.wait_until_ready().await?;
        advance();
        secrets
            .get(&ObjectRef::new(&reader.name_any()).within(data::SECRETS_NAMESPACE))
            .inspect(|_| advance());
        Ok::<_, reflector::store::WriterDropped>(Action::await_change())
    };
    let running = readers.watches_stream(changes, its_reader).run(
        reconcile,
        |_, _, _| Action::await_change(),
        secrets.into(),
    );
    tokio::spawn(running.for_each(async |_| ()));
}

pub fn start(contender: &str, task: Task, group: &str, config: kube::Config) -> Result<()> {
    let client = Client::try_from(config)?;
    match contender {
        _ if task == Task::Secrets => read_secrets(client),
        _ if task == Task::WebApp => webapp_with_kube::start(client),
        _ if task == Task::Pods => start_with::<Pod>(client, task, group, (), true, false),
        // `owns` watches metadata alone, and stores nothing.
        "kube metadata" => spawn(
            apps(client.clone(), group).owns(Api::<Certificate>::all(client), watcher::Config::default()),
            task,
        ),
        "kube typed" => start_with::<Certificate>(client, task, group, (), true, false),
        _ => start_with::<DynamicObject>(
            client,
            task,
            group,
            data::resource(group, "Certificate"),
            false,
            contender.ends_with("CRD watch"),
        ),
    }
    Ok(())
}
