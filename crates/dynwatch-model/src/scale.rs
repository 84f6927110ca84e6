//! The `scale` subresource: a view of two fields of its object.

use http::Method;
use kube::core::Selector;
use serde_json::{Value, json};

use crate::{Answer, Kind, Model, Request, kind::ScalePaths, request::BodyType};

fn steps(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.split('.').filter(|step| !step.is_empty())
}

impl ScalePaths {
    /// An object with only the wanted replicas.
    pub(crate) fn with_wanted(&self, replicas: Value) -> Value {
        steps(&self.wanted).rev().fold(replicas, |inner, step| json!({step: inner}))
    }
}

fn scale_of(kind: &Kind, paths: &ScalePaths, object: &Value) -> Value {
    let at = |path: &str| steps(path).fold(object, |parent, step| &parent[step]);
    let identity = ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"];
    let metadata =
        identity.into_iter().filter_map(|name| Some((name, object["metadata"].get(name)?.clone())));
    let mut scale = json!({
        "apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": Value::from_iter(metadata),
        "spec": {}, "status": {"replicas": at(&paths.found).as_u64().unwrap_or_default()},
    });
    if let Some(wanted) = at(&paths.wanted).as_u64().filter(|wanted| *wanted > 0) {
        scale["spec"]["replicas"] = wanted.into();
    }
    let selector = match &paths.selector {
        Some(path) => at(path).as_str().map(String::from),
        None if kind.is_custom => None,
        None => text_of_selector(at(".spec.selector")),
    };
    if let Some(selector) = selector {
        scale["status"]["selector"] = selector.into();
    }
    scale
}

fn text_of_selector(selector: &Value) -> Option<String> {
    let selector: k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector =
        serde_json::from_value(selector.clone()).ok()?;
    Some(Selector::try_from(selector).ok()?.to_string())
}

impl Model {
    pub(crate) fn scale(&mut self, kind: &Kind, request: &Request) -> Result<Answer, Answer> {
        let paths = kind.shape(&request.version).scale.ok_or_else(Answer::no_such_path)?;
        let stored = self.stored(kind, request)?;
        let mut scale = scale_of(kind, &paths, stored);
        match (&request.method, request.body_type) {
            (&Method::GET, _) if stored.pointer(&paths.wanted.replace('.', "/")).is_none() => {
                return Err(Answer::refusal(500, "InternalError", "")
                    .saying("the spec replicas field does not exist"));
            }
            (&Method::GET, _) => return Ok(Answer::ok(scale)),
            (&Method::PATCH, BodyType::JsonPatch) => {
                let patch: json_patch::Patch =
                    serde_json::from_value(request.body.clone()).map_err(Answer::bad_request)?;
                json_patch::patch(&mut scale, &patch)
                    .map_err(|why| kind.invalid(&request.name, "patch", &why.to_string()))?;
            }
            (&Method::PATCH, _) => json_patch::merge(&mut scale, &request.body),
            _ => scale = request.body.clone(),
        }
        let wanted = &scale["spec"]["replicas"];
        let Some(wanted) = wanted.as_u64().or(wanted.is_null().then_some(0)) else {
            return Err(kind.invalid(&request.name, "spec.replicas", "must be greater than or equal to 0"));
        };
        let mut of_object = request.clone();
        of_object.method = Method::PATCH;
        if request.body_type != BodyType::Apply {
            of_object.body_type = BodyType::Json;
        }
        of_object.body = paths.with_wanted(wanted.into());
        of_object.body["metadata"] = json!({"resourceVersion": scale["metadata"]["resourceVersion"]});
        Ok(Answer::ok(scale_of(kind, &paths, &self.write(kind, &of_object)?.body)))
    }
}
