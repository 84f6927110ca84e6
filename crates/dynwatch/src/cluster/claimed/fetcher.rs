//! Asks the server for the answers that no watch holds.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::Semaphore;

use super::question::Question;
use crate::{
    cluster::{
        informer::View,
        server::{Query, Transport},
    },
    object::Record,
    values::error::Result,
};

/// Each takes a connection, and a world may make all its reads side by side.
const AT_ONCE: usize = 16;

pub(super) struct Fetcher {
    transport: Arc<Transport>,
    turns: Semaphore,
    count: AtomicU64,
}

impl Fetcher {
    pub fn new(transport: Arc<Transport>) -> Self {
        Self { transport, turns: Semaphore::new(AT_ONCE), count: 0.into() }
    }

    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub async fn fetch(&self, question: &Question, view: &View) -> Result<Vec<Record>> {
        let served = view.served().cloned().ok_or_else(|| view.unavailable(&view.availability))?;
        let Question { namespace, selection, .. } = question.fitted_to(view);
        let query = Query { served, namespace, selection };
        let _turn = self.turns.acquire().await;
        self.count.fetch_add(1, Relaxed);
        match question.one_object_in(view) {
            Some(name) => Ok(Vec::from_iter(query.object(&self.transport, name).await?)),
            None => query.all(&self.transport).await,
        }
    }
}
