//! Tells the requests that the model cannot answer as a real server would.

use http::Method;

use super::Refusal;
use crate::{Answer, Kind, Request, request::BodyType, selectors::Selection};

const PATHS: [&str; 6] = ["api", "apis", "healthz", "livez", "readyz", "version"];
const PARAMETERS: [&str; 17] = [
    "allowWatchBookmarks",
    "continue",
    "dryRun",
    "fieldManager",
    "fieldSelector",
    "fieldValidation",
    "force",
    "gracePeriodSeconds",
    "labelSelector",
    "limit",
    "propagationPolicy",
    "resourceVersion",
    "resourceVersionMatch",
    "sendInitialEvents",
    "timeout",
    "timeoutSeconds",
    "watch",
];

fn needs(what: impl Into<String>) -> Result<(), Refusal> {
    Err(Refusal::NotModelled(what.into()))
}

pub(super) fn check_form(request: &Request) -> Result<(), Refusal> {
    let is_json = |media_type: &str| {
        let is_other_view = media_type.contains("as=Table");
        media_type.contains("*/*") || (media_type.contains("application/json") && !is_other_view)
    };
    if !PATHS.contains(&request.uri.path().split('/').nth(1).unwrap_or_default()) {
        needs("that path")
    } else if request.impersonates {
        needs("impersonation")
    } else if request.body_type == BodyType::Other {
        needs("a strategic merge patch, or a body that is not JSON")
    } else if !request.accept.is_empty() && !request.accept.split(',').next().is_some_and(is_json) {
        needs(format!("an answer as {}", request.accept))
    } else {
        Ok(())
    }
}

fn is_selectable(kind: &Kind, path: &str) -> bool {
    matches!(
        (kind.built_in_name(), path),
        (_, "metadata.name" | "metadata.namespace")
            | ("pods", "spec.nodeName" | "spec.serviceAccountName" | "status.phase")
            | ("secrets", "type")
    )
}

pub(super) fn check_target(kind: &Kind, request: &Request) -> Result<(), Refusal> {
    let subresource = request.subresource.as_str();
    let is_about_one = !request.name.is_empty();
    let is_misplaced = match kind.is_namespaced {
        true => request.namespace.is_empty() && (is_about_one || request.is_write()),
        false => !request.namespace.is_empty(),
    };
    if kind.collection.is_empty() {
        return needs(format!("the kind {} of {}", kind.name, kind.api_version(&request.version)));
    }
    if is_misplaced {
        return Err(Answer::no_such_path().into());
    }
    if !subresource.is_empty() && !kind.shape(&request.version).has(subresource) {
        return Err(kind.not_found(&request.name).into());
    }
    if !matches!(subresource, "" | "status" | "scale") {
        return needs(format!("the subresource {subresource}"));
    }
    // A real server answers some of these with a 500.
    if subresource == "scale" && kind.is_custom && request.is_apply() {
        return needs("an apply to the scale of a custom kind");
    }
    let is_allowed = match request.method {
        Method::GET => true,
        Method::POST => !is_about_one,
        Method::PUT | Method::PATCH => is_about_one,
        Method::DELETE if is_about_one => subresource.is_empty(),
        Method::DELETE => kind.verbs.iter().any(|verb| verb == "deletecollection"),
        _ => false,
    };
    if !is_allowed {
        return Err(Answer::refusal(405, "MethodNotAllowed", "")
            .saying("the server does not allow this method")
            .into());
    }
    if let Some(name) = request.parameter_names().find(|name| !name.is_empty() && !PARAMETERS.contains(name))
    {
        return needs(format!("the parameter {name}"));
    }
    if request.is_watch() && is_about_one {
        return needs("a watch by a path with a name");
    }
    if kind.has_conversion_webhook && request.version != kind.storage {
        return needs("a conversion webhook");
    }
    match Selection::of(request)?.fields.iter().find(|term| !is_selectable(kind, &term.path)) {
        Some(term) => needs(format!("a field selector on {}", term.path)),
        None => Ok(()),
    }
}
