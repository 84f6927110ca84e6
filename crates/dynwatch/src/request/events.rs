//! Kubernetes Events about an object.
//!
//! Not kube's recorder, which takes two Events with one reason for the same, and gives one about `team:reader` an
//! illegal name.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{
    api::{Patch, PatchParams, PostParams},
    core::Request,
};
use parking_lot::Mutex;
use serde_json::json;

use super::scope::Scope;
use crate::{
    Effect, Error, Key, PastWrite,
    base::{
        clock, random,
        text::{cut, one_line},
    },
    object::hash,
    values::error::Result,
};

/// The API server's limit on an Event's note.
const MAX_NOTE: usize = 1024;
/// As in client-go, an Event that comes again within this time only counts up the first.
const SERIES_GAP: Duration = Duration::from_secs(360);
/// Past this many series, all are forgotten, and each Event that comes again begins a new one.
const REMEMBERED_SERIES: usize = 1024;

#[derive(Clone)]
struct Series {
    name: String,
    count: u32,
    last_seen: Instant,
}

pub(super) struct Events {
    reporter: String,
    /// By a hash of the object and all that the Event says.
    series: Mutex<BTreeMap<u64, Series>>,
}

impl Events {
    pub fn new(reporter: String) -> Self {
        Self { reporter, series: Mutex::default() }
    }
}

impl Scope {
    /// Logs a warning, and publishes it if it can: the operator need not have the right, and a world's write need not have
    /// an owner.
    pub async fn warn(&self, reason: &str, note: String) {
        let note = one_line(&note);
        tracing::warn!("{note}");
        if let Err(error) = self.publish_event("Warning", reason, note).await {
            tracing::debug!("{error}");
        }
    }

    /// `type_` is `Normal` or `Warning`.
    pub async fn publish_event(&self, type_: &str, reason: &str, note: String) -> Result<()> {
        let object = self.object()?;
        let events = &self.author.events;
        let note = cut(note, MAX_NOTE);
        let namespace = Some(object.namespace()).filter(|namespace| !namespace.is_empty());
        let stored_in = namespace.unwrap_or("default");
        let collection = Request::new(format!("/apis/events.k8s.io/v1/namespaces/{stored_in}/events"));
        let send = async |request: Result<_, kube::core::request::Error>| {
            let request = request.map_err(|why| Error::invalid("Event", reason, why))?;
            self.sender.send(request, None, || format!("publish an Event about {object}")).await
        };
        let id = hash(&(object.uid(), type_, reason, &note));
        let now = clock::now();
        let time = MicroTime(clock::timestamp());

        let mut known =
            events.series.lock().get(&id).filter(|series| now < series.last_seen + SERIES_GAP).cloned();
        if let Some(Series { name, count, .. }) = &known {
            let patch = Patch::Merge(json!({"series": {"count": count + 1, "lastObservedTime": time}}));
            match send(collection.patch(name, &PatchParams::default(), &patch)).await {
                Err(error) if error.is_object_gone() => known = None,
                answer => drop(answer?),
            }
        }
        let series = match known {
            Some(series) => Series { count: series.count + 1, last_seen: now, ..series },
            None => {
                let name = event_name(object.name());
                let regarding = json!({
                    "apiVersion": object.api_version(), "kind": object.kind(),
                    "namespace": namespace, "name": object.name(), "uid": object.uid(),
                });
                let event = json!({
                    "apiVersion": "events.k8s.io/v1", "kind": "Event", "metadata": {"name": name}, "eventTime": time,
                    "type": type_, "reason": reason, "action": reason, "note": note, "regarding": regarding,
                    "reportingController": events.reporter, "reportingInstance": events.reporter,
                });
                send(collection.create(&PostParams::default(), event.to_string().into())).await?;
                Series { name, count: 1, last_seen: now }
            }
        };
        let effect = if series.count == 1 { Effect::Create } else { Effect::Update };
        self.sender.log.add(|| PastWrite::new(effect, "Event", Key::new(stored_in, &series.name)));
        let mut all = events.series.lock();
        if all.len() >= REMEMBERED_SERIES {
            all.clear();
        }
        all.insert(id, series);
        Ok(())
    }
}

/// An Event's name must be a DNS subdomain, which that of its object need not be.
fn event_name(object: &str) -> String {
    let legal = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let stem = String::from_iter(object.chars().take(200).map(legal));
    let stem = Some(stem.trim_matches('-')).filter(|stem| !stem.is_empty()).unwrap_or("event");
    format!("{stem}.{:x}", random::number(..))
}
