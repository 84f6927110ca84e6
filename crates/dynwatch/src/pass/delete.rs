//! A delete as users write it.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures::future::BoxFuture;
use kube::api::PropagationPolicy;

use super::Pass;
#[cfg(doc)]
use crate::Error;
use crate::{
    Context, Entry, Handle, cluster::ErasedHandle, object::Record, request::DeleteOptions,
    values::error::Result,
};

impl<K> Context<K> {
    /// Deletes an object of an owned watch, if it still has the UID and the resourceVersion of `entry`. One that is gone
    /// is no error. One that is [marked to be kept](crate::Action::prune) stays, which is logged and counted.
    ///
    /// # Errors
    /// When awaited: [`Error::Api`] with code 409 if it has changed, [`Error::Invalid`] for a watch that is not owned, or is
    /// [without deleting](crate::Controller::owns_without_deleting), and the request's errors.
    pub fn delete<C>(&self, watch: &Handle<C>, entry: &Entry<C>) -> Delete {
        Delete::new(self.pass.clone(), watch, entry)
    }
}

/// A delete that runs when it is awaited, and does not wait for the object to go. It comes from [`Context::delete`].
///
/// ```
/// # use std::time::Duration;
/// # use dynwatch::{Context, Entry, Error, Handle};
/// # use k8s_openapi::api::core::v1::Pod;
/// # async fn restart<K>(cx: Context<K>, pods: Handle<Pod>, pod: Entry<Pod>) -> Result<(), Error> {
/// cx.delete(&pods, &pod).grace_period(Duration::from_secs(5)).even_if_changed().await
/// # }
/// ```
#[must_use = "nothing is deleted until this is awaited"]
pub struct Delete {
    pass: Arc<Pass>,
    handle: Arc<ErasedHandle>,
    object: Record,
    options: DeleteOptions,
    running: Option<BoxFuture<'static, Result<()>>>,
}

impl Delete {
    pub(crate) fn new<K>(pass: Arc<Pass>, watch: &Handle<K>, entry: &Entry<K>) -> Self {
        Self {
            pass,
            handle: watch.erased.clone(),
            object: entry.record.clone(),
            options: DeleteOptions::default(),
            running: None,
        }
    }

    /// Says what becomes of the object's own children. With `Orphan` they stay, and with `Foreground` the object stays
    /// until they have gone. The default is `Background`.
    pub fn propagation(mut self, policy: PropagationPolicy) -> Self {
        self.options.propagation = policy;
        self
    }

    /// Gives a Pod this long to stop, rounded up to seconds, in place of its own period. With zero, the Pod goes at once,
    /// though its containers may still run.
    pub fn grace_period(mut self, period: Duration) -> Self {
        self.options.grace_seconds =
            Some(period.as_nanos().div_ceil(1_000_000_000).try_into().unwrap_or(u32::MAX));
        self
    }

    /// Drops the precondition on the resourceVersion, as for a Pod whose status keeps changing. A namesake still stays. The
    /// object is read first, to see that it is not to be kept.
    pub fn even_if_changed(mut self) -> Self {
        self.options.may_have_changed = true;
        self
    }
}

impl Future for Delete {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let Self { pass, handle, object, options, running } = self.get_mut();
        let start = || -> BoxFuture<'static, _> {
            let (pass, handle, object, options) =
                (pass.clone(), handle.clone(), object.clone(), options.clone());
            Box::pin(async move { pass.children().delete(&handle, &object, &options).await })
        };
        running.get_or_insert_with(start).as_mut().poll(cx)
    }
}

impl fmt::Debug for Delete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Delete({:?}, {:?})", self.object, self.options.propagation)
    }
}
