//! Puts the cluster back as it was before a run.

use http::{Method, header};
use kube::Client;
use serde_json::{Value, json};

use super::target::{CRDS, NAMESPACES, Target};
use crate::{Cluster, Error, Result, error::Doing, eventually, quiet::quietly};

/// An object that a run has written.
#[derive(Clone)]
pub(super) struct Touched {
    pub target: Target,
    /// `None` if the run has created it.
    pub original: Option<Value>,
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

pub(super) async fn undo(cluster: &Cluster, admin: &Client, all: Vec<Touched>) -> Result<()> {
    // What holds other objects goes after them, and comes back before them.
    let (holders, others): (Vec<_>, Vec<_>) =
        all.iter().partition(|touched| matches!(touched.target.id.resource.as_str(), CRDS | NAMESPACES));
    let of = |all: &Vec<&Touched>, is_new| {
        Vec::from_iter(all.iter().copied().filter(|touched| touched.original.is_none() == is_new).cloned())
    };
    for batch in [of(&others, true), of(&holders, true), of(&holders, false), of(&others, false)] {
        let undo = async |Touched { target, original }: &Touched| {
            let undone = match original {
                Some(original) => put_back(cluster, admin, target, original.clone()).await,
                None => remove(cluster, admin, target).await,
            };
            undone.doing(format_args!("undo the writes to {}", target.id))
        };
        futures::future::try_join_all(batch.iter().map(undo)).await?;
    }
    Ok(())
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

async fn put_back(cluster: &Cluster, admin: &Client, target: &Target, mut original: Value) -> Result<()> {
    let path = target.object_path();
    let mut stored = call(admin, Method::GET, &path, Value::Null).await?;
    if stored.take_if(|stored| !stored["metadata"]["deletionTimestamp"].is_null()).is_some() {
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
