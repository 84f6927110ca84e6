//! Where a watched object lives, on the server and in the cache.

use std::sync::Arc;

use kube::core::SelectorExt;
use serde_json::Value;

use crate::{
    Error, Key, State,
    cluster::{ErasedHandle, Fault, Informer, Selection, Store, Transport},
    object::{Record, Scanner},
    values::{error::Result, served::Served},
};

pub(crate) struct Place {
    pub served: Arc<Served>,
    pub key: Key,
    pub store: Arc<Store>,
    pub terminating: bool,
    informer: Arc<Informer>,
}

impl Place {
    /// # Errors
    /// Unless the object's kind is installed and its namespace can be read.
    pub fn find(handle: &ErasedHandle, key: Key) -> Result<Self> {
        let view = handle.view();
        let lane = handle.lane(&view, key.namespace(), key.name())?;
        let served = lane.served.clone().filter(|_| lane.state().is_readable());
        Ok(Self {
            served: served.ok_or_else(|| view.unavailable(&lane.availability))?,
            key,
            store: lane.store.clone(),
            terminating: lane.state() == State::Terminating,
            informer: handle.informer().clone(),
        })
    }

    /// Like [`Self::find`], for an object that a user has passed in.
    pub fn of(handle: &ErasedHandle, object: &Record) -> Result<Self> {
        let place = Self::find(handle, object.key())?;
        if (object.group(), object.kind()) != (&place.served.group, &place.served.kind) {
            return Err(Error::invalid(
                "entry",
                &format!("{object:?}"),
                format!("the watch is of {}", handle.kind()),
            ));
        }
        Ok(place)
    }

    /// Like [`Self::of`]. `None` if the kind has gone, and the object with it.
    pub fn if_installed(handle: &ErasedHandle, object: &Record) -> Result<Option<Self>> {
        match Self::of(handle, object) {
            Err(Error::Unavailable(unavailable)) if unavailable.state() == State::Absent => Ok(None),
            place => place.map(Some),
        }
    }

    pub fn selection(&self) -> &Selection {
        &self.informer.identity.selection
    }

    pub fn informer(&self) -> &Informer {
        &self.informer
    }

    /// `None` in the manager's own.
    pub fn cluster(&self) -> Option<&Key> {
        Some(&self.informer.transport.passport.as_ref()?.name)
    }

    pub fn cached(&self) -> Option<Record> {
        self.store.get(self.key.namespace(), self.key.name())
    }

    pub fn record(&self, body: &[u8]) -> Result<Record> {
        let record = self.selection().scanner(&self.served).next_state(body, &|_, _| self.cached());
        record.map_err(|why| Fault::Malformed(why).during(self.doing("read")))
    }

    /// With its body, even for a watch of metadata. It is not for the cache.
    pub fn whole_record(&self, body: &[u8]) -> Result<Record> {
        Scanner::new(&self.served, false)
            .object(body)
            .map_err(|why| Fault::Malformed(why).during(self.doing("read")))
    }

    /// The whole object in an answer, with `managedFields`.
    pub fn json(&self, body: &[u8]) -> Result<Value> {
        Transport::json(body).map_err(|fault| fault.during(self.doing("read")))
    }

    /// Names a request for an error.
    pub fn doing(&self, verb: &str) -> String {
        let cluster = self.cluster().map(|name| format!(" in the cluster {name}")).unwrap_or_default();
        format!("{verb} {} {}{cluster}", self.served.kind, self.key)
    }

    /// Takes in the answer to a write.
    pub fn wrote(&self, body: &[u8]) -> Result<Record> {
        self.record(body).inspect(|record| self.show(record, body))
    }

    pub(super) fn selects(&self, record: &Record, body: &[u8]) -> bool {
        let Selection { labels, fields, .. } = self.selection();
        (labels.selects_all() || labels.matches(&record.labels()))
            && (fields.is_empty() || !self.json(body).is_ok_and(|json| fields.matches(&json) == Some(false)))
    }

    pub(super) fn show(&self, record: &Record, body: &[u8]) {
        if self.selects(record, body) {
            self.store.wrote(record)
        } else {
            self.store.wrote_unselected(record)
        }
    }

    pub(super) fn collection(&self) -> kube::core::Request {
        kube::core::Request::new(self.served.path(self.key.namespace()))
    }
}
