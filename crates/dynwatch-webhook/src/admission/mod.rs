//! Validating and defaulting.
//!
//! `hook` says which requests a function gets, less the `exemptions`, and `rule` registers that. A `Reviewer` calls it for one, and `patch` lays what a defaulting
//! function has changed over the object that was sent. `scale` makes a whole object of a new number of replicas.

mod exemptions;
mod hook;
mod patch;
mod rule;
mod scale;

use std::{
    fmt,
    marker::PhantomData,
    sync::{Arc, OnceLock},
};

use dynwatch::{
    __private::{Host, one_line},
    Failure, Key,
};
use futures::{FutureExt, future::BoxFuture};
pub use hook::Hook;
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::{
    ResourceExt,
    core::{
        DynamicObject, SelectorExt,
        admission::{AdmissionRequest, AdmissionResponse, Operation},
    },
};
use parking_lot::Mutex;
pub(crate) use rule::{Phase, Rule};
use scale::Scaler;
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
    /// The stored object, if the request has only its Scale.
    scaled: OnceLock<Value>,
    warnings: Mutex<Vec<String>>,
}

impl<K> Admission<K> {
    /// Whether it creates, updates, deletes or connects.
    pub fn operation(&self) -> Operation {
        self.review.request.operation.clone()
    }

    /// The object that it is about, also if it is for a subresource. A name that is yet to be generated is empty.
    pub fn key(&self) -> Key {
        let request = &self.review.request;
        Key::new(request.namespace.as_deref().unwrap_or_default(), &request.name)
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
        let sent = || self.review.request.old_object.as_ref().map(|old| decode(encode(old)?));
        let old = self.review.scaled.get().map(decode).or_else(sent);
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
    scaler: Option<Scaler>,
}

impl Reviewer {
    pub fn validating<K, F>(
        host: &Host,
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
        Self { scaler: Scaler::new(host, &rule), rule, phase: Phase::Validating, function }
    }

    pub fn defaulting<K, F>(
        host: &Host,
        rule: Rule,
        set: impl Fn(K, Admission<K>) -> F + Send + Sync + 'static,
    ) -> Self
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
        Self { scaler: Scaler::new(host, &rule), rule, phase: Phase::Mutating, function }
    }

    /// Adds what it reads to the derived role.
    pub fn allow(&self) {
        self.scaler.iter().for_each(|scaler| scaler.allow(&self.rule));
    }

    pub async fn review(
        &self,
        request: AdmissionRequest<DynamicObject>,
    ) -> (AdmissionResponse, Option<Refusal>) {
        let allowed = AdmissionResponse::from(&request);
        let review = Arc::new(Review { request, scaled: OnceLock::new(), warnings: Mutex::default() });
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
        let is_status =
            review.request.sub_resource.as_deref().is_some_and(|name| rule::STATUS_PATHS.contains(&name));
        let needs_no_call = match object.as_ref().zip(old_object.as_ref()) {
            _ if self.rule.subresource.is_some() => false,
            // Servers before 1.28 ignore the hook's condition, and send each of these.
            Some((new, old)) if is_status => {
                new.labels() == old.labels() && new.annotations() == old.annotations()
            }
            _ => exemptions::is_exempt(&review.request, &self.rule.operations),
        };
        if needs_no_call {
            return Ok(allowed);
        }
        let sent = encode(&object.as_ref().or(old_object.as_ref()))?;
        let changed =
            match self.scaler.as_ref().filter(|_| review.request.sub_resource.as_deref() == Some("scale")) {
                Some(scaler) => self.call_for_scale(scaler, &sent, review).await?,
                None => (self.function)(&sent, review.clone()).await?,
            };
        let Some(changed) = changed else { return Ok(allowed) };
        let patched = allowed.with_patch(json_patch::diff(&sent, &changed));
        patched.map_err(|why| Refusal::new(Reason::Unusable, why.to_string()))
    }

    /// Gives the Scale as it should be stored. It can take no change of the function's but that of the replicas.
    async fn call_for_scale(
        &self,
        scaler: &Scaler,
        scale: &Value,
        review: &Arc<Review>,
    ) -> Result<Option<Value>, Refusal> {
        let Some(scaled) = scaler.find(scale, &self.rule).await? else { return Ok(None) };
        // A Scale leaves out a zero.
        let object = scaled.with_replicas(scale["spec"]["replicas"].as_i64().unwrap_or_default().into());
        let labels = serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default();
        if !self.rule.labels.matches(&labels) {
            return Ok(None);
        }
        review.scaled.get_or_init(|| scaled.stored.clone());
        let Some(changed) = (self.function)(&object, review.clone()).await? else { return Ok(None) };
        let mut scale = scale.clone();
        json_patch::merge(
            &mut scale,
            &serde_json::json!({"spec": {"replicas": scaled.replicas_of(&changed)}}),
        );
        Ok(Some(scale))
    }
}

pub(crate) fn refused(mut response: AdmissionResponse, refusal: &Refusal) -> AdmissionResponse {
    (response.allowed, response.result) = (false, refusal.status());
    response
}
