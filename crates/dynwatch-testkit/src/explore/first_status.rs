//! dynwatch waits some seconds for a custom child's first status, and no controller writes one here. Slow runs would
//! outlast that wait and fast ones would not. An empty status ends it with the same verdict, at the same point in each run.

use dynwatch::Readiness;
use http::Method;
use kube::Client;
use serde_json::{Value, json};

use super::undo::call;
use crate::{Error, Result, target::Target};

/// True if the object was a child that waited for one, and has got it.
pub(super) async fn give_first_status(admin: &Client, target: &Target) -> Result<bool> {
    let is_waiting = |object: &Value| {
        let metadata = &object["metadata"];
        let is_child = metadata["ownerReferences"].is_array()
            || metadata["annotations"]["dynwatch/applied-by"].is_string();
        is_child && object["status"].is_null() && Readiness::of(object) == Readiness::Ready
    };
    let path = target.object_path();
    if !call(admin, Method::GET, &path, Value::Null).await?.is_some_and(|object| is_waiting(&object)) {
        return Ok(false);
    }
    match call(admin, Method::PATCH, &format!("{path}/status"), json!({"status": {}})).await {
        // Its schema requires more.
        Err(Error::Api(kube::Error::Api(status))) if status.code == 422 => Ok(false),
        answer => Ok(answer?.is_some_and(|object| !object["status"].is_null())),
    }
}
