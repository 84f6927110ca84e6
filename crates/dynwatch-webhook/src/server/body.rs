//! Reads a request's body, within bounds on its size, its time and the memory of all bodies together.

use std::time::Duration;

use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::{Semaphore, SemaphorePermit};

/// No API server waits longer for the answer.
const READING_TIME: Duration = Duration::from_secs(30);

/// A request that gets no review.
pub(super) struct Rejection(pub StatusCode, pub String);

/// Each sort of request has its own, since anyone may ask for a conversion.
pub(super) struct Bodies {
    max_each: usize,
    max_in_all: usize,
    /// A permit is a byte.
    memory: Semaphore,
}

impl Bodies {
    /// Each has two objects, of at most 3 MiB as they were sent. Encoding them as JSON can add to that.
    pub fn of_admissions() -> Self {
        Self::new(16 << 20, 256 << 20)
    }

    /// Each has a page of a list, or a whole list if its client has asked for no pages.
    pub fn of_conversions() -> Self {
        Self::new(256 << 20, 512 << 20)
    }

    fn new(max_each: usize, max_in_all: usize) -> Self {
        Self { max_each, max_in_all, memory: Semaphore::new(max_in_all) }
    }

    /// The permit holds the body's share of the memory.
    pub async fn read(&self, mut body: Incoming) -> Result<(Vec<u8>, SemaphorePermit<'_>), Rejection> {
        let limit = self.max_each;
        let too_large = || {
            Rejection(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {} MiB", limit >> 20))
        };
        let share = |bytes: usize| {
            let why = || format!("the bodies under way have more than {} MiB", self.max_in_all >> 20);
            self.memory
                .try_acquire_many(bytes as u32)
                .map_err(|_| Rejection(StatusCode::SERVICE_UNAVAILABLE, why()))
        };
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let reading = async {
            let (mut bytes, mut held) = (Vec::new(), share(0)?);
            while let Some(frame) = body.frame().await {
                let frame = frame.map_err(|why| Rejection(StatusCode::BAD_REQUEST, why.to_string()))?;
                let Some(chunk) = frame.data_ref() else { continue };
                if bytes.len() + chunk.len() > limit {
                    return Err(too_large());
                }
                held.merge(share(chunk.len())?);
                bytes.extend_from_slice(chunk);
            }
            Ok((bytes, held))
        };
        let too_slow = || Rejection(StatusCode::REQUEST_TIMEOUT, format!("the body took {READING_TIME:?}"));
        tokio::time::timeout(READING_TIME, reading).await.unwrap_or_else(|_| Err(too_slow()))
    }
}
