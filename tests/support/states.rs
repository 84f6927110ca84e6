//! Records the states that a watch goes through.

use std::{fmt, task::Waker};

use futures::{StreamExt, stream::BoxStream};

use super::*;

struct Recording {
    changes: BoxStream<'static, Availability>,
    states: Vec<State>,
    recorder: Waker,
}

impl Recording {
    /// True once the stream has ended.
    fn catch_up(&mut self) -> bool {
        let mut cx = std::task::Context::from_waker(&self.recorder);
        while let std::task::Poll::Ready(change) = self.changes.poll_next_unpin(&mut cx) {
            let Some(now) = change else { return true };
            self.states.push(now.state());
        }
        false
    }
}

pub struct States(Arc<Mutex<Recording>>);

/// Records every state that a watch goes through from now on.
pub fn states<K: 'static>(watch: &Handle<K>) -> States {
    let changes = watch.availability_changes().boxed();
    let recording = Recording { changes, states: Vec::new(), recorder: Waker::noop().clone() };
    let shared = Arc::new(Mutex::new(recording));
    let states = States(shared.clone());
    // The stream drops changes once 64 are unread, so a task keeps reading it.
    tokio::spawn(std::future::poll_fn(move |cx| {
        let mut recording = shared.lock();
        recording.recorder.clone_from(cx.waker());
        if recording.catch_up() { std::task::Poll::Ready(()) } else { std::task::Poll::Pending }
    }));
    states
}

impl States {
    /// It reads the stream itself, because a test can hear of a change before the recording task has run.
    pub fn so_far(&self) -> Vec<State> {
        let mut recording = self.0.lock();
        recording.catch_up();
        recording.states.clone()
    }
}

impl fmt::Debug for States {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.so_far().fmt(f)
    }
}
