//! Asks the server for the answers that no watch holds.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::question::Question;
use crate::{
    base::shared::shared,
    cluster::{
        informer::View,
        server::{Query, Transport},
    },
    object::Record,
    values::error::Result,
};

/// For the passes of one namespace. Each takes a connection, and a world may make all its reads side by side.
const AT_ONCE: usize = 16;
const AT_ONCE_IN_ALL: usize = 4 * AT_ONCE;

pub(super) struct Fetcher {
    transport: Arc<Transport>,
    /// By namespace, while it has a fetch under way.
    turns: Mutex<BTreeMap<String, Weak<Semaphore>>>,
    all_turns: Semaphore,
    count: AtomicU64,
}

impl Fetcher {
    pub fn new(transport: Arc<Transport>) -> Self {
        Self {
            transport,
            turns: Mutex::default(),
            all_turns: Semaphore::new(AT_ONCE_IN_ALL),
            count: 0.into(),
        }
    }

    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub async fn fetch(&self, question: &Question, view: &View, asker: &str) -> Result<Vec<Record>> {
        let served = view.served().cloned().ok_or_else(|| view.unavailable(&view.availability))?;
        let Question { namespace, selection, .. } = question.fitted_to(view);
        let query = Query { served, namespace, selection };
        let _turn = shared(&self.turns, asker.into(), || Semaphore::new(AT_ONCE)).acquire_owned().await;
        let _turn_of_all = self.all_turns.acquire().await;
        self.count.fetch_add(1, Relaxed);
        match question.one_object_in(view) {
            Some(name) => Ok(Vec::from_iter(query.object(&self.transport, name).await?)),
            None => query.all(&self.transport).await,
        }
    }
}
