//! Converts objects between the versions of a CRD, through one of them.

mod schema;

use std::{collections::BTreeMap, fmt, marker::PhantomData, time::Duration};

use dynwatch::{__private::invalid, Error, Failure};
use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    CustomResourceExt,
    core::{
        ApiResource,
        conversion::{ConversionRequest, ConversionResponse},
        crd::merge_crds,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    address::Endpoint,
    refusal::{Reason, Refusal, decode, encode, guarded},
};

pub(crate) const PATH: &str = "/convert";
/// The API server waits for 30 s.
const TIME_TO_ANSWER: Duration = Duration::from_secs(27);

/// The versions of a CRD, and how each converts to and from `Hub`, which is usually the newest.
///
/// The functions must lose nothing, so keep what one version cannot hold in an annotation. They must pass `metadata` on,
/// and may change only its labels and annotations. Besides:
///
/// - One object that fails to convert fails every list that holds it. Refuse bad objects in validation, not here.
/// - A server-side apply also has parts of objects converted. A required field that is missing is then zero or empty.
/// - They are called before any cache has synced, and must not read their own kind.
#[must_use]
pub struct Conversion<Hub> {
    crds: Vec<CustomResourceDefinition>,
    storage: Option<String>,
    converter: Converter,
    hub: PhantomData<fn() -> Hub>,
}

/// Told the kind of an object whose missing fields had to be filled in.
type OnPartial<'a> = &'a (dyn Fn(&str) + Sync);
type Step = Box<dyn Fn(Value, OnPartial<'_>) -> BoxFuture<'static, Result<Value, Refusal>> + Send + Sync>;

/// A conversion, without its types.
pub(crate) struct Converter {
    pub hub: ApiResource,
    /// By `apiVersion`: to the hub, and from it.
    spokes: BTreeMap<String, (Step, Step)>,
}

impl<Hub: CustomResourceExt + DeserializeOwned + Serialize> Default for Conversion<Hub> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Hub: CustomResourceExt + DeserializeOwned + Serialize> Conversion<Hub> {
    /// With the hub's version alone.
    pub fn new() -> Self {
        let converter = Converter { hub: Hub::api_resource(), spokes: BTreeMap::new() };
        Self { crds: vec![Hub::crd()], storage: None, converter, hub: PhantomData }
    }

    /// Adds the version of `K`.
    pub fn version<K, Up, Down>(
        mut self,
        to_hub: impl Fn(K) -> Up + Send + Sync + 'static,
        from_hub: impl Fn(Hub) -> Down + Send + Sync + 'static,
    ) -> Self
    where
        K: CustomResourceExt + DeserializeOwned + Serialize,
        Up: Future<Output = Result<Hub, Failure>> + Send + 'static,
        Down: Future<Output = Result<K, Failure>> + Send + 'static,
    {
        self.crds.push(K::crd());
        self.converter.spokes.insert(K::api_resource().api_version, (step(to_hub), step(from_hub)));
        self
    }

    /// The version in which objects are stored, such as `v1alpha1`. The default is the hub's.
    ///
    /// Store a new version only from the release after the one that has added it. The replicas of the release before can
    /// then convert it, during a rolling update and after a rollback.
    pub fn storage_version(mut self, version: &str) -> Self {
        self.storage = Some(version.trim().to_ascii_lowercase());
        self
    }

    /// With the CRD that has all versions, and calls the webhook.
    pub(crate) fn checked(self, endpoint: &Endpoint) -> Result<(Converter, CustomResourceDefinition), Error> {
        let Self { crds, storage, converter, .. } = self;
        let refuse = |why: &dyn fmt::Display| invalid("conversion", Hub::crd_name(), why);
        if converter.spokes.len() + 1 != crds.len()
            || converter.spokes.contains_key(&converter.hub.api_version)
        {
            return Err(refuse(&"it has a version twice"));
        }
        let storage = storage.as_ref().unwrap_or(&converter.hub.version);
        let mut crd = merge_crds(crds, storage).map_err(|why| refuse(&why))?;
        let webhook =
            json!({"conversionReviewVersions": ["v1"], "clientConfig": endpoint.client_config(PATH)});
        crd.spec.conversion = serde_json::from_value(json!({"strategy": "Webhook", "webhook": webhook}))
            .map_err(|why| refuse(&why))?;
        Ok((converter, crd))
    }
}

impl<Hub> fmt::Debug for Conversion<Hub> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Conversion({})", self.converter.hub.kind)
    }
}

fn step<From, To, F>(convert: impl Fn(From) -> F + Send + Sync + 'static) -> Step
where
    From: CustomResourceExt + DeserializeOwned + Serialize,
    To: Serialize,
    F: Future<Output = Result<To, Failure>> + Send + 'static,
{
    let mut schema = json!(From::crd().spec.versions.first())["schema"]["openAPIV3Schema"].take();
    // A schema leaves out `apiVersion`, `kind` and `metadata`.
    schema["x-kubernetes-preserve-unknown-fields"] = true.into();
    Box::new(move |mut object, on_partial| {
        let decoded = decode_whole::<From>(&object, &schema).or_else(|_| {
            schema::complete(&mut object, &schema);
            decode_whole(&object, &schema).inspect(|_| on_partial(&From::api_resource().kind))
        });
        let called = decoded.and_then(|object| Ok((encode(&object)?["metadata"].take(), convert(object))));
        let converting = async move {
            let (metadata, converting) = called?;
            let converted = encode(&converting.await?)?;
            if fixed_fields(&metadata).ne(fixed_fields(&converted["metadata"])) {
                let why = "the function must pass `metadata` on, and may change only labels and annotations";
                return Err(Refusal::new(Reason::Unusable, why));
            }
            Ok(converted)
        };
        converting.boxed()
    })
}

fn fixed_fields(metadata: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let fields = metadata.as_object().into_iter().flatten();
    fields.filter(|(name, _)| !["labels", "annotations"].contains(&name.as_str()))
}

/// Refuses a field that the type lacks, as after an upgrade of the CRD, since converting would drop it.
fn decode_whole<K: DeserializeOwned>(object: &Value, schema: &Value) -> Result<K, Refusal> {
    // serde cannot tell of a field beside flattened ones, and a schema that is written by hand may have too many.
    let mut unknown = schema::unknown_field(object, schema);
    let mut note = |path: serde_ignored::Path<'_>| {
        let path = path.to_string().replace(".?", "");
        if !matches!(path.split('.').next(), Some("apiVersion" | "kind" | "metadata")) {
            unknown.get_or_insert(path);
        }
    };
    let decoded = decode(serde_ignored::Deserializer::new(object, &mut note))?;
    let refusal = |path| {
        Refusal::new(
            Reason::Undecodable,
            format!("this release does not know the field {path}; is the CRD a newer release's?"),
        )
    };
    unknown.map_or(Ok(decoded), |path| Err(refusal(path)))
}

impl Converter {
    pub fn crd_name(&self) -> String {
        format!("{}.{}", self.hub.plural, self.hub.group)
    }

    fn spoke(&self, api_version: &str) -> Result<Option<&(Step, Step)>, Refusal> {
        match self.spokes.get(api_version) {
            None if api_version != self.hub.api_version => {
                Err(Refusal::new(Reason::Undecodable, format!("this release does not know {api_version}")))
            }
            spoke => Ok(spoke),
        }
    }

    async fn convert(
        &self,
        mut object: Value,
        wanted: &str,
        on_partial: OnPartial<'_>,
    ) -> Result<Value, Refusal> {
        let (from, to) =
            (self.spoke(object["apiVersion"].as_str().unwrap_or_default())?, self.spoke(wanted)?);
        // A partial object may have none.
        if object["metadata"].is_null() {
            object["metadata"] = json!({});
        }
        for step in from.map(|(to_hub, _)| to_hub).into_iter().chain(to.map(|(_, from_hub)| from_hub)) {
            object = step(object, on_partial).await?;
        }
        Ok(object)
    }
}

async fn convert_all(
    converters: &[Converter],
    objects: Vec<Value>,
    wanted: &str,
    on_partial: OnPartial<'_>,
) -> Result<Vec<Value>, Refusal> {
    let (group, mut converted) = (wanted.split('/').next().unwrap_or_default(), Vec::new());
    for object in objects {
        let [kind, namespace, name] =
            ["/kind", "/metadata/namespace", "/metadata/name"].map(|path| object.pointer(path)?.as_str());
        let which = Vec::from_iter(namespace.into_iter().chain(name)).join("/");
        let which = format!("{} {which}", kind.unwrap_or("an object"));
        let converter = converters.iter().find(|one| one.hub.group == group && Some(&*one.hub.kind) == kind);
        let answer = match converter {
            Some(converter) => converter.convert(object, wanted, on_partial).await,
            None => Err(Refusal::new(Reason::Undecodable, "this release does not convert that kind")),
        };
        converted.push(answer.map_err(|Refusal { reason, message }| {
            Refusal::new(reason, format!("cannot convert {which} to {wanted}: {message}"))
        })?);
        // A long list must not keep the thread from other requests, or from its own time-out.
        tokio::task::coop::consume_budget().await;
    }
    Ok(converted)
}

pub(crate) async fn review(
    converters: &[Converter],
    mut request: ConversionRequest,
    on_partial: OnPartial<'_>,
) -> (ConversionResponse, Option<Refusal>) {
    let objects = std::mem::take(&mut request.objects);
    let answer =
        guarded(TIME_TO_ANSWER, convert_all(converters, objects, &request.desired_api_version, on_partial))
            .await;
    let response = ConversionResponse::for_request(request);
    match answer {
        Ok(converted) => (response.success(converted), None),
        Err(refusal) => (response.failure(refusal.status()), Some(refusal)),
    }
}
