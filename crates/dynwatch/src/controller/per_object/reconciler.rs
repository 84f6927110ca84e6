use std::sync::Arc;

use crate::{Action, Context, Failure, values::error::Result};

/// Brings the cluster in line with objects of type `K`. Write its methods as `async fn`.
///
/// One object is never in two calls at once, and one that changes during a call is reconciled again. A
/// call is cancelled, by dropping its future, on a time-out, when its controller is stopped and when the
/// Lease is lost. A panic fails that call alone. An object that does not decode to `K` is skipped.
///
/// ```
/// # use std::sync::Arc;
/// # use dynwatch::{Action, Context, Failure, Reconciler};
/// # use k8s_openapi::api::core::v1::Service;
/// struct Printer;
///
/// impl Reconciler<Service> for Printer {
///     async fn reconcile(&self, service: Arc<Service>, cx: Context<Service>) -> Result<Action, Failure> {
///         println!("{} has {:?}", cx.key(), service.spec);
///         Ok(Action::done())
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a reconciler of `{K}`",
    note = "implement `dynwatch::Reconciler<{K}>`, or give a function or closure to `Manager::add_fn`"
)]
pub trait Reconciler<K>: Send + Sync + 'static {
    /// Called for each object, and again whenever it or something that it depends on changes. The `Arc` is shared.
    ///
    /// If the controller owns a kind, or may, or has a finalizer, it is not called for an object that is being
    /// deleted, since it would make again what is being removed.
    fn reconcile(
        &self,
        object: Arc<K>,
        cx: Context<K>,
    ) -> impl Future<Output = Result<Action, Failure>> + Send;

    /// Called instead of [`Self::reconcile`] while a kind named by
    /// [`Controller::requires`](crate::Controller::requires) is absent, forbidden or failing. Set
    /// [`Context::dependencies_condition`] here to tell the user. By default it does nothing.
    fn blocked(
        &self,
        object: Arc<K>,
        cx: Context<K>,
    ) -> impl Future<Output = Result<Action, Failure>> + Send {
        drop((object, cx));
        async { Ok(Action::done()) }
    }

    /// Called for an object that is being deleted, **if the controller has a
    /// [`finalizer`](crate::Controller::finalizer)**. [`Action::done`] removes the finalizer;
    /// [`Action::requeue_after`] or a failure keeps it. By default it does nothing.
    ///
    /// It also runs while the object's CRD is being deleted, and while a required kind is absent.
    fn cleanup(
        &self,
        object: Arc<K>,
        cx: Context<K>,
    ) -> impl Future<Output = Result<Action, Failure>> + Send {
        drop((object, cx));
        async { Ok(Action::done()) }
    }

    /// Called after an object has been deleted, unless a new one has its name by then; [`Context::key`]
    /// names it. It is not called for one that merely leaves a selector, a namespace set or the accepted
    /// versions, or whose kind goes while neither an event nor its CRD shows that it was deleted. By default it does
    /// nothing.
    ///
    /// Deletions while the operator is down are not seen; use a finalizer for what must happen.
    fn deleted(&self, cx: Context<K>) -> impl Future<Output = Result<Action, Failure>> + Send {
        drop(cx);
        async { Ok(Action::done()) }
    }
}

impl<K, R: Reconciler<K>> Reconciler<K> for Arc<R> {
    fn reconcile(
        &self,
        object: Arc<K>,
        cx: Context<K>,
    ) -> impl Future<Output = Result<Action, Failure>> + Send {
        R::reconcile(self, object, cx)
    }

    fn blocked(
        &self,
        object: Arc<K>,
        cx: Context<K>,
    ) -> impl Future<Output = Result<Action, Failure>> + Send {
        R::blocked(self, object, cx)
    }

    fn cleanup(
        &self,
        object: Arc<K>,
        cx: Context<K>,
    ) -> impl Future<Output = Result<Action, Failure>> + Send {
        R::cleanup(self, object, cx)
    }

    fn deleted(&self, cx: Context<K>) -> impl Future<Output = Result<Action, Failure>> + Send {
        R::deleted(self, cx)
    }
}

pub(crate) struct FromFn<S, R> {
    pub state: S,
    pub reconcile: R,
}

impl<K, S, F, R> Reconciler<K> for FromFn<S, R>
where
    S: Clone + Send + Sync + 'static,
    R: Fn(Arc<K>, Context<K>, S) -> F + Send + Sync + 'static,
    F: Future<Output = Result<Action, Failure>> + Send,
{
    fn reconcile(
        &self,
        object: Arc<K>,
        cx: Context<K>,
    ) -> impl Future<Output = Result<Action, Failure>> + Send {
        (self.reconcile)(object, cx, self.state.clone())
    }
}
