//! Validating and defaulting.
//!
//! `hook` says which requests a function gets, a `Reviewer` calls it for one, and `patch` lays what a defaulting
//! function has changed over the object that was sent.

mod hook;
mod patch;

use std::{fmt, marker::PhantomData, sync::Arc};

use dynwatch::{__private::one_line, Failure};
use futures::{FutureExt, future::BoxFuture};
pub use hook::Hook;
pub(crate) use hook::{Phase, Rule};
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::{
    DynamicObject,
    admission::{AdmissionRequest, AdmissionResponse, Operation},
};
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::refusal::{Reason, Refusal, decode, encode, guarded};

/// The request that a validating or defaulting function is called for.
pub struct Admission<K> {
    review: Arc<Review>,
    decodes_to: PhantomData<fn() -> K>,
}

struct Review {
    request: AdmissionRequest<DynamicObject>,
    warnings: Mutex<Vec<String>>,
}

impl<K> Admission<K> {
    /// Whether it creates, updates or deletes.
    pub fn operation(&self) -> Operation {
        self.review.request.operation.clone()
    }

    /// Who has sent it.
    pub fn user(&self) -> &UserInfo {
        &self.review.request.user_info
    }

    /// If so, nothing will be stored, and the function must change nothing anywhere else.
    pub fn is_dry_run(&self) -> bool {
        self.review.request.dry_run
    }

    /// Shows a line to the sender, as `kubectl` does with `Warning:`, whether or not the request is allowed. Keep it
    /// under 256 characters, where the API server may cut it.
    pub fn warn(&self, text: impl AsRef<str>) {
        self.review.warnings.lock().push(one_line(text.as_ref()));
    }

    /// The stored object, or `None` for a create.
    ///
    /// # Errors
    /// If it does not decode. The request may be just what mends that, so think before you pass the error on.
    pub fn old(&self) -> Result<Option<K>, Failure>
    where
        K: DeserializeOwned,
    {
        let old = self.review.request.old_object.as_ref().map(|old| decode(encode(old)?));
        old.transpose().map_err(|refusal| format!("as it is stored, {}", refusal.message).into())
    }
}

impl<K> fmt::Debug for Admission<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Admission({:?} {:?})", self.operation(), self.review.request.name)
    }
}

/// Gives the object as it should be stored, if that is not as it was sent.
type Function = dyn Fn(&Value, Arc<Review>) -> BoxFuture<'_, Result<Option<Value>, Refusal>> + Send + Sync;

/// A hook with its function.
pub(crate) struct Reviewer {
    pub rule: Rule,
    pub phase: Phase,
    function: Box<Function>,
}

impl Reviewer {
    pub fn validating<K, F>(
        rule: Rule,
        validate: impl Fn(K, Admission<K>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        K: DeserializeOwned,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let function: Box<Function> = Box::new(move |sent, review| {
            let called =
                decode(sent).map(|object| validate(object, Admission { review, decodes_to: PhantomData }));
            async move { Ok(called?.await.map(|()| None)?) }.boxed()
        });
        Self { rule, phase: Phase::Validating, function }
    }

    pub fn defaulting<K, F>(rule: Rule, set: impl Fn(K, Admission<K>) -> F + Send + Sync + 'static) -> Self
    where
        K: DeserializeOwned + Serialize,
        F: Future<Output = Result<K, Failure>> + Send + 'static,
    {
        let function: Box<Function> = Box::new(move |sent, review| {
            let admission = Admission { review, decodes_to: PhantomData };
            let called = decode(sent).and_then(|object| Ok((encode(&object)?, set(object, admission))));
            let merging = async move {
                let (before, setting) = called?;
                let after = encode(&setting.await?)?;
                (before != after).then(|| patch::merged::<K>(sent, &before, &after)).transpose()
            };
            merging.boxed()
        });
        Self { rule, phase: Phase::Mutating, function }
    }

    pub async fn review(
        &self,
        request: AdmissionRequest<DynamicObject>,
    ) -> (AdmissionResponse, Option<Refusal>) {
        let allowed = AdmissionResponse::from(&request);
        let review = Arc::new(Review { request, warnings: Mutex::default() });
        let answer = guarded(self.rule.time_to_answer(), self.answer(&review, allowed.clone())).await;
        let (mut response, refusal) = match answer {
            Ok(response) => (response, None),
            Err(refusal) => (refused(allowed, &refusal), Some(refusal)),
        };
        response.warnings = Some(std::mem::take(&mut *review.warnings.lock()));
        (response, refusal)
    }

    async fn answer(
        &self,
        review: &Arc<Review>,
        allowed: AdmissionResponse,
    ) -> Result<AdmissionResponse, Refusal> {
        let AdmissionRequest { object, old_object, .. } = &review.request;
        if object.as_ref().zip(old_object.as_ref()).is_some_and(|(new, old)| is_bookkeeping(old, new)) {
            return Ok(allowed);
        }
        let sent = encode(&object.as_ref().or(old_object.as_ref()))?;
        let Some(changed) = (self.function)(&sent, review.clone()).await? else { return Ok(allowed) };
        let patched = allowed.with_patch(json_patch::diff(&sent, &changed));
        patched.map_err(|why| Refusal::new(Reason::Unusable, why.to_string()))
    }
}

pub(crate) fn refused(mut response: AdmissionResponse, refusal: &Refusal) -> AdmissionResponse {
    (response.allowed, response.result) = (false, refusal.status());
    response
}

/// An object that today's rules would refuse must still be able to lose its finalizers, and to be stored anew.
fn is_bookkeeping(old: &DynamicObject, new: &DynamicObject) -> bool {
    let mut metadata = new.metadata.clone();
    metadata.finalizers.clone_from(&old.metadata.finalizers);
    metadata.managed_fields.clone_from(&old.metadata.managed_fields);
    metadata == old.metadata && new.data == old.data
}
