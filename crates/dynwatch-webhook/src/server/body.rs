//! Reads a request's body, within bounds on its size, its time and the memory of all bodies together.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// No API server waits longer for the answer.
const READING_TIME: Duration = Duration::from_secs(30);

/// A body of up to this size waits for its share. A larger one, or one of unknown size, takes its share as it comes.
const USUAL_BYTES: usize = 5 << 20;
const WAITING_TIME: Duration = Duration::from_secs(8);

/// A request that gets no review.
pub(super) struct Rejection(pub StatusCode, pub String);

/// Each sort of request has its own, since anyone may ask for a conversion.
pub(super) struct Bodies {
    max_each: usize,
    max_in_all: usize,
    /// A permit is a byte.
    memory: Arc<Semaphore>,
}

impl Bodies {
    pub fn new(max_each: usize, max_in_all: usize) -> Self {
        Self { max_each, max_in_all, memory: Semaphore::new(max_in_all).into() }
    }

    /// The permit holds the body's share of the memory.
    pub async fn read(&self, mut body: Incoming) -> Result<(Vec<u8>, OwnedSemaphorePermit), Rejection> {
        let limit = self.max_each;
        let too_large = || {
            Rejection(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {} MiB", limit >> 20))
        };
        let too_many = || {
            let why = format!("the bodies under way have more than {} MiB", self.max_in_all >> 20);
            Rejection(StatusCode::SERVICE_UNAVAILABLE, why)
        };
        let share =
            |bytes: usize| self.memory.clone().try_acquire_many_owned(bytes as u32).map_err(|_| too_many());
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        // A burst must not get past a hook that fails open.
        let declared = body.size_hint().exact().map(|bytes| bytes as usize);
        let usual = declared.filter(|bytes| *bytes <= USUAL_BYTES).unwrap_or_default();
        let waited =
            tokio::time::timeout(WAITING_TIME, self.memory.clone().acquire_many_owned(usual as u32)).await;
        let mut held = waited.ok().and_then(Result::ok).ok_or_else(too_many)?;
        let reading = async {
            let mut bytes = Vec::with_capacity(held.num_permits());
            while let Some(frame) = body.frame().await {
                let frame = frame.map_err(|why| Rejection(StatusCode::BAD_REQUEST, why.to_string()))?;
                let Some(chunk) = frame.data_ref() else { continue };
                if bytes.len() + chunk.len() > limit {
                    return Err(too_large());
                }
                if bytes.len() + chunk.len() > bytes.capacity() {
                    // Not doubled, since all of it is counted.
                    let ahead = (bytes.len() * 9 / 8).min(declared.unwrap_or(limit));
                    let capacity = ahead.max(bytes.len() + chunk.len());
                    held.merge(share(capacity - bytes.capacity())?);
                    bytes.reserve_exact(capacity - bytes.len());
                }
                bytes.extend_from_slice(chunk);
            }
            Ok((bytes, held))
        };
        let too_slow = || Rejection(StatusCode::REQUEST_TIMEOUT, format!("the body took {READING_TIME:?}"));
        tokio::time::timeout(READING_TIME, reading).await.unwrap_or_else(|_| Err(too_slow()))
    }
}
