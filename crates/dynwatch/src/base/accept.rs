//! The accept loop of the HTTP port and of the webhooks. It bounds the open connections, and never waits for a free berth:
//! idle callers could then keep a probe or the API server out.

use std::{
    fmt::Display,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

/// Serves each connection on a task in `connections`, and never ends. `dropped` hears why one is lost.
pub async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: &TcpListener,
    limit: usize,
    connections: &mut JoinSet<()>,
    dropped: impl Fn(&dyn Display),
    serve: impl Fn(TcpStream, SocketAddr, Arc<Berth>) -> F,
) {
    let mut berths = Berths::new(limit);
    loop {
        let accepted = tokio::select! {
            biased;
            Some(ended) = connections.join_next() => match ended.map_err(|error| error.try_into_panic()) {
                // For whoever supervises this task to count.
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                _ => continue,
            },
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, caller)) = accepted.inspect_err(|why| dropped(why)) else {
            // Out of file descriptors, most likely, which trying at once would not mend.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if let Some(berth) = berths.take(|| dropped(&format_args!("{limit} are open"))) {
            let serving =
                berth.evicted.clone().run_until_cancelled_owned(serve(stream, caller, berth.clone()));
            connections.spawn(async move { drop((serving.await, berth)) });
        }
    }
}

/// Held by one connection.
#[derive(Debug, Default)]
pub struct Berth {
    /// From a whole request to its answer.
    pub is_busy: AtomicBool,
    evicted: CancellationToken,
}

struct Berths {
    limit: usize,
    /// The oldest first.
    taken: Vec<Weak<Berth>>,
}

impl Berths {
    fn new(limit: usize) -> Self {
        Self { limit, taken: Vec::new() }
    }

    /// When all are taken, the oldest connection that is not busy loses its berth. `None` if all are busy.
    fn take(&mut self, on_full: impl FnOnce()) -> Option<Arc<Berth>> {
        self.taken.retain(|berth| berth.strong_count() > 0);
        if self.taken.len() >= self.limit {
            on_full();
            let is_idle =
                |berth: &Weak<Berth>| berth.upgrade().is_none_or(|berth| !berth.is_busy.load(Relaxed));
            let oldest = self.taken.iter().position(is_idle)?;
            self.taken.remove(oldest).upgrade().inspect(|berth| berth.evicted.cancel());
        }
        let berth = Arc::default();
        self.taken.push(Arc::downgrade(&berth));
        Some(berth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_idle_connection_gives_way_and_a_busy_one_never() {
        let (mut berths, full) = (Berths::new(3), std::cell::Cell::new(0));
        let mut take = || berths.take(|| full.set(full.get() + 1));
        let [busy, older, newer] = [(); 3].map(|()| take().unwrap());
        busy.is_busy.store(true, Relaxed);
        let fourth = take().unwrap();
        assert_eq!([&busy, &older, &newer].map(|berth| berth.evicted.is_cancelled()), [false, true, false]);
        [&newer, &fourth]
            .map(|berth| berth.is_busy.swap(true, Relaxed))
            .into_iter()
            .for_each(|was| assert!(!was));
        assert!(take().is_none());
        drop(busy);
        assert!(take().is_some());
        assert_eq!(full.get(), 2);
    }
}
