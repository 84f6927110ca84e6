//! The namespaces that match a label selector.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use kube::core::{PartialObjectMeta, Selector};
use tokio::sync::Notify;

use super::ErasedSource;
use crate::{
    Handle, NamespaceSet, Watch,
    base::latest::Latest,
    cluster::informer::{NamespaceNames, Registry},
    values::error::Result,
};

pub(crate) fn namespaces_matching(registry: &Arc<Registry>, selector: Selector) -> Result<NamespaceSet> {
    let text = selector.to_string();
    let namespaces = Watch::<PartialObjectMeta<Namespace>>::typed().labels(selector).start(registry)?;
    let names = Latest::new(Err(namespaces.availability()));
    let published = names.clone();
    let task = registry
        .tasks
        .supervise("a set of namespaces", move || follow(namespaces.clone(), published.clone()));
    Ok(NamespaceSet::following(names, text, task.drop_guard()))
}

async fn follow<K>(namespaces: Handle<K>, names: Latest<NamespaceNames>) {
    let changed = Arc::new(Notify::new());
    let _listening = ErasedSource::of(&namespaces).notify(&changed);
    loop {
        let now = current(&namespaces);
        // Once known, the names stand through an outage or a 403: losing them would empty caches.
        names.edit_if(|before| {
            let changed = match (&*before, &now) {
                (Ok(before), now) => now.as_ref().is_ok_and(|now| now != before),
                (Err(_), _) => true,
            };
            if changed {
                *before = now;
            }
            changed
        });
        changed.notified().await;
    }
}

/// A terminating namespace stays until it is gone, so that finalizers in it can be removed.
fn current<K>(namespaces: &Handle<K>) -> NamespaceNames {
    let view = namespaces.erased.view();
    match view.state().is_readable() {
        true => Ok(view.readable().map(|namespace| namespace.name().to_owned()).collect()),
        false => Err(view.availability.clone()),
    }
}
