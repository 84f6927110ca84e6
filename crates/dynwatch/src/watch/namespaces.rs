//! The namespaces that match a label selector.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use kube::core::{PartialObjectMeta, Selector};
use tokio::sync::{Notify, watch};

use super::Group;
use crate::{
    Handle, NamespaceSet, Watch,
    error::Result,
    informer::{Members, Registry},
};

pub(crate) fn namespaces_matching(registry: &Arc<Registry>, selector: Selector) -> Result<NamespaceSet> {
    let text = selector.to_string();
    let namespaces = Watch::<PartialObjectMeta<Namespace>>::typed().labels(selector).start(registry)?;
    let sender = watch::Sender::new(Err(namespaces.availability()));
    let members = sender.clone();
    let task = registry.tasks.spawn(async move {
        let changed = Arc::new(Notify::new());
        let _listening = Group::of(&namespaces).notify(&changed);
        loop {
            let now = current(&namespaces);
            // Once known, the names stand through an outage or a 403: losing them would empty caches.
            sender.send_if_modified(|before| {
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
    });
    Ok(NamespaceSet::following(members, text, task.drop_guard()))
}

/// A terminating namespace stays until it is gone, so that finalizers in it can be removed.
fn current<K>(namespaces: &Handle<K>) -> Members {
    let view = namespaces.member.view();
    match view.state().is_readable() {
        true => Ok(view.readable().map(|namespace| namespace.name().to_owned()).collect()),
        false => Err(view.availability.clone()),
    }
}
