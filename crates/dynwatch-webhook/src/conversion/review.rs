//! A request for a conversion, and its answer. Only one of its objects is parsed at a time.

use std::time::Duration;

use dynwatch::__private::without_values;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{Converter, OnPartial};
use crate::refusal::{Reason, Refusal, guarded};

/// The API server waits for 30 s.
const TIME_TO_ANSWER: Duration = Duration::from_secs(27);

#[derive(Deserialize)]
pub(crate) struct Review<'a> {
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
struct Request<'a> {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    wanted: String,
    #[serde(borrow)]
    objects: Vec<&'a RawValue>,
}

async fn convert(
    converters: &[Converter],
    object: &RawValue,
    wanted: &str,
    on_partial: OnPartial<'_>,
) -> Result<Value, Refusal> {
    let undecodable = |why| {
        Refusal::new(Reason::Undecodable, format!("an object does not decode: {}", without_values(&why)))
    };
    let object: Value = serde_json::from_str(object.get()).map_err(undecodable)?;
    let [kind, namespace, name] =
        ["/kind", "/metadata/namespace", "/metadata/name"].map(|path| object.pointer(path)?.as_str());
    let which = Vec::from_iter(namespace.into_iter().chain(name)).join("/");
    let which = format!("{} {which}", kind.unwrap_or("an object"));
    let group = wanted.split('/').next().unwrap_or_default();
    let answer = match converters.iter().find(|one| one.hub.group == group && Some(&*one.hub.kind) == kind) {
        Some(converter) => converter.convert(object, wanted, on_partial).await,
        None => Err(Refusal::new(Reason::Undecodable, "this release does not convert that kind")),
    };
    answer.map_err(|Refusal { reason, message }| {
        Refusal::new(reason, format!("cannot convert {which} to {wanted}: {message}"))
    })
}

/// The text of the answer.
pub(crate) async fn answer(
    converters: &[Converter],
    review: Review<'_>,
    on_partial: OnPartial<'_>,
) -> (String, Option<Refusal>) {
    let Request { uid, wanted, objects } = review.request;
    let start = |result: Value| {
        let types = r#""apiVersion":"apiextensions.k8s.io/v1","kind":"ConversionReview""#;
        format!(r#"{{{types},"response":{{"uid":{},"result":{result},"convertedObjects":["#, json!(uid))
    };
    let converting = async {
        let mut text = start(json!({"status": "Success"}));
        text.reserve_exact(objects.iter().map(|object| object.get().len() * 9 / 8).sum());
        for (position, object) in objects.iter().enumerate() {
            text.extend((position > 0).then_some(','));
            text += &convert(converters, object, &wanted, on_partial).await?.to_string();
            // A long list must not keep the thread from other requests, or from its own time-out.
            tokio::task::yield_now().await;
        }
        Ok(text)
    };
    let (text, refusal) = match guarded(TIME_TO_ANSWER, converting).await {
        Ok(text) => (text, None),
        Err(refusal) => (start(json!(refusal.status())), Some(refusal)),
    };
    (text + "]}}", refusal)
}
