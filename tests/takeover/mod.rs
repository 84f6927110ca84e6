//! Taking over from another operator, or from Helm.

mod children;
mod owners;
mod whole;

use kube::{
    Api,
    api::{ApiResource, GroupVersionKind, Patch, PatchParams, PostParams, PropagationPolicy},
};

use crate::{
    children::{
        apply::{Rig, add_with},
        fields::{deployment, want},
    },
    support::*,
};

fn resource_of(object: &Value) -> ApiResource {
    let types: kube::core::TypeMeta = serde_json::from_value(object.clone()).unwrap();
    ApiResource::from_gvk(&GroupVersionKind::try_from(types).unwrap())
}

fn api(rig: &Rig, object: &Value) -> Result<Api<DynamicObject>> {
    Ok(Api::namespaced_with(rig.scene.cluster.client()?, &rig.scene.ns, &resource_of(object)))
}

/// As an operator that does not apply would.
async fn create_as(manager: &str, rig: &Rig, object: &Value) -> Result<Value> {
    let params = PostParams { field_manager: Some(manager.into()), ..PostParams::default() };
    Ok(json!(api(rig, object)?.create(&params, &serde_json::from_value(object.clone())?).await?))
}

async fn patch_as(manager: &str, rig: &Rig, object: &Value, patch: Value) -> Result<()> {
    let (api, name) = (api(rig, object)?, object["metadata"]["name"].as_str().unwrap());
    let params = PatchParams { field_manager: Some(manager.into()), ..PatchParams::default() };
    match patch.get("status") {
        Some(_) => api.patch_status(name, &params, &Patch::Merge(patch)).await?,
        None => api.patch(name, &params, &Patch::Merge(patch)).await?,
    };
    Ok(())
}

fn with_container(rig: &Rig, fields: Value) -> Value {
    let mut object = deployment(rig, json!({}));
    let container = &mut object["spec"]["template"]["spec"]["containers"][0];
    *container = merged(container.take(), fields);
    object
}

fn container(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["containers"][0]
}

fn is_marked(child: &Value) -> bool {
    exists(&child["metadata"]["annotations"]["dynwatch/applied-by"])
}
