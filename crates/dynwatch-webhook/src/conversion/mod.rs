//! Converts objects between the versions of a CRD, through one of them.
//!
//! `review` takes a request apart. The user's functions get each object as a `version`'s Rust type, which fills in what
//! it lacks, and `additions` takes that out of the result again. One with several `variants` of an enum is split first.

mod additions;
mod review;
mod schema;
mod variants;
mod version;

use std::{borrow::Cow, collections::BTreeMap, fmt, marker::PhantomData};

use dynwatch::{__private::invalid, Error, Failure};
use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    CustomResourceExt,
    core::{ApiResource, crd::merge_crds},
};
pub(crate) use review::answer;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use self::version::{Reading, Version};
use crate::{
    address::Endpoint,
    refusal::{Reason, Refusal, decode, encode},
};

pub(crate) const PATH: &str = "/convert";

/// The versions of a CRD, and how each converts to and from `Hub`, which is usually the newest.
///
/// The functions must lose nothing, so keep what one version cannot hold in an annotation. They must pass `metadata` on,
/// and may change only its labels and annotations. Besides:
///
/// - One object that fails to convert fails every list that holds it. Refuse bad objects in validation, not here.
/// - A server-side apply also has parts of objects converted. The function then gets defaults for what is missing, and zero
///   or empty values for required fields. What it makes of those is left out of the result.
/// - To learn what that is, it is called again with other values, so it must have no side effect.
/// - They are called before any cache has synced, and must not read their own kind.
///
/// ```
/// # use dynwatch::Failure;
/// # use dynwatch_webhook::{Conversion, Webhooks};
/// # mod v1 {
/// #     #[derive(Clone, Debug, kube::CustomResource, schemars::JsonSchema, serde::Deserialize, serde::Serialize)]
/// #     #[kube(group = "example.com", version = "v1", kind = "Pool", namespaced)]
/// #     pub struct PoolSpec { pub size: i32 }
/// # }
/// # mod v2 {
/// #     #[derive(Clone, Debug, kube::CustomResource, schemars::JsonSchema, serde::Deserialize, serde::Serialize)]
/// #     #[kube(group = "example.com", version = "v2", kind = "Pool", namespaced)]
/// #     pub struct PoolSpec { pub replicas: i32 }
/// # }
/// async fn up(old: v1::Pool) -> Result<v2::Pool, Failure> {
///     Ok(v2::Pool { metadata: old.metadata, spec: v2::PoolSpec { replicas: old.spec.size } })
/// }
///
/// async fn down(new: v2::Pool) -> Result<v1::Pool, Failure> {
///     Ok(v1::Pool { metadata: new.metadata, spec: v1::PoolSpec { size: new.spec.replicas } })
/// }
///
/// # fn set_up(webhooks: &mut Webhooks) -> Result<(), dynwatch::Error> {
/// let crd = webhooks.convert(Conversion::new().version(up, down))?;
/// # Ok(()) }
/// ```
///
#[doc = include_str!("../../reference/conversion.md")]
#[must_use]
pub struct Conversion<Hub> {
    crds: Vec<CustomResourceDefinition>,
    storage: Option<String>,
    converter: Converter,
    hub: PhantomData<fn() -> Hub>,
}

/// Told the kind of an object whose missing fields had to be filled in.
type OnPartial<'a> = &'a (dyn Fn(&str) + Sync);
type Step = Box<dyn Fn(&Value) -> BoxFuture<'static, Result<Value, Refusal>> + Send + Sync>;

/// A conversion, without its types.
pub(crate) struct Converter {
    pub hub: ApiResource,
    /// By `apiVersion`, with the hub's.
    versions: BTreeMap<String, Version>,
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
        let versions = [(Hub::api_resource().api_version, Version::of::<Hub>())].into();
        let converter = Converter { hub: Hub::api_resource(), versions, spokes: BTreeMap::new() };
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
        self.converter.versions.insert(K::api_resource().api_version, Version::of::<K>());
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
    From: DeserializeOwned + Serialize,
    To: Serialize,
    F: Future<Output = Result<To, Failure>> + Send + 'static,
{
    Box::new(move |object| {
        let called = decode::<From>(object)
            .and_then(|object| Ok((encode(&object)?["metadata"].take(), convert(object))));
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

impl Converter {
    pub fn crd_name(&self) -> String {
        format!("{}.{}", self.hub.plural, self.hub.group)
    }

    fn version(&self, api_version: &str) -> Result<&Version, Refusal> {
        let unknown =
            || Refusal::new(Reason::Undecodable, format!("this release does not know {api_version}"));
        self.versions.get(api_version).ok_or_else(unknown)
    }

    /// Calls the user's functions. `object` must decode.
    async fn call(&self, object: &Value, from: &Version, to: &Version) -> Result<Value, Refusal> {
        let in_hub = match self.spokes.get(&from.api_version) {
            Some((to_hub, _)) => Cow::Owned(to_hub(object).await?),
            None => Cow::Borrowed(object),
        };
        match self.spokes.get(&to.api_version) {
            Some((_, from_hub)) => from_hub(&in_hub).await,
            None => Ok(in_hub.into_owned()),
        }
    }

    async fn convert(
        &self,
        mut object: Value,
        wanted: &str,
        on_partial: OnPartial<'_>,
    ) -> Result<Value, Refusal> {
        let from = self.version(object["apiVersion"].as_str().unwrap_or_default())?;
        let to = self.version(wanted)?;
        // A partial object may have none.
        if object["metadata"].is_null() {
            object["metadata"] = json!({});
        }
        let reading = from.read(&object);
        // Also if it can be read, since a flattened enum takes its first variant and ignores the rest.
        let forms = if from.has_enums {
            variants::split(&object, &from.schema, reading.is_err())
        } else {
            Vec::new()
        };
        if forms.is_empty() {
            return self.convert_read(&object, reading?, [from, to], on_partial).await;
        }
        drop(reading);
        let mut sum = Value::Null;
        for form in forms {
            let converted = self.convert_read(&form, from.read(&form)?, [from, to], on_partial).await?;
            if !variants::unite(&mut sum, &converted) {
                let why = "an apply switches an enum to another variant, and that version cannot hold both; use a plain patch";
                return Err(Refusal::new(Reason::Unusable, why));
            }
        }
        Ok(sum)
    }

    async fn convert_read(
        &self,
        object: &Value,
        reading: Reading,
        [from, to]: [&Version; 2],
        on_partial: OnPartial<'_>,
    ) -> Result<Value, Refusal> {
        if reading.completed.is_some() {
            on_partial(&self.hub.kind);
        }
        let converted = self.call(reading.completed.as_ref().unwrap_or(object), from, to).await?;
        Ok(additions::Route { converter: self, from, to }
            .without_additions(converted, object, &reading)
            .await)
    }
}
