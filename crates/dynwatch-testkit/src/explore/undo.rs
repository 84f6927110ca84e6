//! Puts the cluster back as it was before a run.

use http::{Method, header};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use serde_json::{Value, json};

use crate::{
    Cluster, Error, Result,
    error::Doing,
    eventually,
    manifest::text,
    quiet::quietly,
    target::{CRDS, NAMESPACES, Target},
};

/// An object that a run has written.
#[derive(Clone)]
pub(super) struct Touched {
    pub target: Target,
    /// `None` if the run has created it.
    pub original: Option<Value>,
}

/// The moment at which a run began.
pub(super) struct Start {
    resource_version: String,
    second: i64,
}

impl Start {
    pub async fn now(admin: &Client) -> Result<Self> {
        let second = dynwatch_model::now().as_second();
        let list =
            call(admin, Method::GET, "/api/v1/namespaces?limit=1", Value::Null).await?.unwrap_or_default();
        Ok(Self { resource_version: text(&list["metadata"]["resourceVersion"]).into(), second })
    }

    /// Whether another controller has made the object during the run, as a StatefulSet makes a Pod. It must then be
    /// removed afterwards, and not put back.
    pub async fn is_before(&self, admin: &Client, target: &Target, object: &Value) -> bool {
        let created =
            text(&object["metadata"]["creationTimestamp"]).parse().map_or(i64::MIN, Timestamp::as_second);
        if created != self.second {
            return created > self.second;
        }
        // The time is given only to the second.
        let (collection, name, version) = (&target.collection, &target.id.name, &self.resource_version);
        let uri = format!(
            "{collection}?fieldSelector=metadata.name%3D{name}&resourceVersion={version}&resourceVersionMatch=Exact"
        );
        let then = call(admin, Method::GET, &uri, Value::Null).await;
        then.is_ok_and(|list| list.is_some_and(|list| list["items"] == json!([])))
    }
}

/// `None` for a 404. A PATCH is a merge patch.
pub(super) async fn call(client: &Client, method: Method, path: &str, body: Value) -> Result<Option<Value>> {
    let media_type =
        if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, media_type);
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    match quietly(client.request(request.body(body).doing("form a request")?)).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

/// The objects at `uri`, as they are to be put back.
pub(super) async fn list(admin: &Client, uri: &str) -> Result<Vec<Touched>> {
    let list = call(admin, Method::GET, uri, Value::Null).await?.unwrap_or_default();
    let Some(all) = uri.split('?').next().and_then(Target::of) else { return Ok(Vec::new()) };
    let touched = |object: &Value| {
        let [namespace, name] = ["namespace", "name"].map(|field| text(&object["metadata"][field]));
        let collection = match all.collection.rsplit_once('/') {
            Some((root, plural)) if namespace != all.id.namespace => {
                format!("{root}/{NAMESPACES}/{namespace}/{plural}")
            }
            _ => all.collection.clone(),
        };
        Some(Touched { target: Target::of(&format!("{collection}/{name}"))?, original: Some(object.clone()) })
    };
    Ok(list["items"].as_array().into_iter().flatten().filter_map(touched).collect())
}

/// It goes on after an error, and gives the first.
pub(super) async fn undo(cluster: &Cluster, admin: &Client, all: Vec<Touched>) -> Result<()> {
    // What holds other objects goes after them, and comes back before them.
    let (holders, others): (Vec<_>, Vec<_>) =
        all.iter().partition(|touched| matches!(touched.target.id.resource.as_str(), CRDS | NAMESPACES));
    let of = |all: &Vec<&Touched>, is_new| {
        Vec::from_iter(all.iter().copied().filter(|touched| touched.original.is_none() == is_new).cloned())
    };
    let mut results = Vec::new();
    for batch in [of(&others, true), of(&holders, true), of(&holders, false), of(&others, false)] {
        let undo = async |Touched { target, original }: &Touched| {
            let undone = match original {
                Some(original) => put_back_despite_conflicts(cluster, admin, target, original).await,
                None => remove(cluster, admin, target).await,
            };
            undone.doing(format_args!("undo the writes to {}", target.id))
        };
        results.extend(futures::future::join_all(batch.iter().map(undo)).await);
    }
    results.into_iter().collect()
}

/// Without waiting for finalizers, whose controllers may not run.
pub(super) async fn remove(cluster: &Cluster, admin: &Client, target: &Target) -> Result<()> {
    let path = target.object_path();
    if target.id.resource == CRDS {
        let crd = call(admin, Method::GET, &path, Value::Null).await?;
        return if let Some(crd) = crd { cluster.uninstall(&crd).await } else { Ok(()) };
    }
    let options = json!({"gracePeriodSeconds": 0, "propagationPolicy": "Background"});
    let left = call(admin, Method::DELETE, &path, options).await?;
    if left.is_none_or(|left| left["metadata"]["deletionTimestamp"].is_null()) {
        return Ok(());
    }
    let left = call(admin, Method::PATCH, &path, json!({"metadata": {"finalizers": null}})).await?;
    if let Some(mut namespace) = left.filter(|_| target.id.resource == NAMESPACES) {
        (namespace["spec"], namespace["metadata"]["resourceVersion"]) = (json!({}), Value::Null);
        call(admin, Method::PUT, &format!("{path}/finalize"), namespace).await?;
    }
    let is_gone = || async { matches!(call(admin, Method::GET, &path, Value::Null).await, Ok(None)) };
    eventually("it to go", is_gone).await
}

/// Other controllers may be writing to the object.
async fn put_back_despite_conflicts(
    cluster: &Cluster,
    admin: &Client,
    target: &Target,
    original: &Value,
) -> Result<()> {
    let mut retries = 0..5;
    loop {
        match put_back(cluster, admin, target, original.clone()).await {
            Err(Error::Api(kube::Error::Api(status))) if status.code == 409 && retries.next().is_some() => {}
            result => return result,
        }
    }
}

async fn put_back(cluster: &Cluster, admin: &Client, target: &Target, mut original: Value) -> Result<()> {
    let path = target.object_path();
    let mut stored = call(admin, Method::GET, &path, Value::Null).await?;
    // A namesake may differ in fields that cannot be changed.
    let is_replaced = |stored: &mut Value| {
        let metadata = &stored["metadata"];
        let holds_others = matches!(target.id.resource.as_str(), CRDS | NAMESPACES);
        !metadata["deletionTimestamp"].is_null()
            || (metadata["uid"] != original["metadata"]["uid"] && !holds_others)
    };
    if stored.take_if(is_replaced).is_some() {
        remove(cluster, admin, target).await?;
    }
    let based_on = |object: &mut Value, stored: Option<&Value>| {
        for field in ["uid", "resourceVersion"] {
            object["metadata"][field] =
                stored.map_or(Value::Null, |stored| stored["metadata"][field].clone());
        }
    };
    based_on(&mut original, stored.as_ref());
    let (method, to) =
        if stored.is_some() { (Method::PUT, &path) } else { (Method::POST, &target.collection) };
    let stored = call(admin, method, to, original.clone()).await?;
    let stored = stored.ok_or_else(|| Error::Setup("its kind or namespace is gone".into()))?;
    if target.id.resource == CRDS {
        return cluster.until_served(&stored).await;
    }
    if stored["status"] != original["status"] {
        based_on(&mut original, Some(&stored));
        call(admin, Method::PUT, &format!("{path}/status"), original).await?;
    }
    Ok(())
}
