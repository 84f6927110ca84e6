//! What a server asks of each object that is written: a name, and a namespace that is open.

use http::Method;
use serde_json::Value;

use super::Refusal;
use crate::{Answer, Catalog, Key, Kind, Model, NAMESPACES, Request, is_deleting, items, text};

const LONGEST_PREFIX: usize = 58;

/// Checks that the body is about the object in the path, and makes a name from a `generateName`.
pub(super) fn name_object(model: &mut Model, kind: &Kind, request: &mut Request) -> Result<(), Answer> {
    if request.is_apply() && request.parameter("fieldManager").is_empty() {
        return Err(Answer::refusal(422, "Invalid", "").saying("fieldManager is required for an apply"));
    }
    if (request.method == Method::PATCH && !request.is_apply()) || request.subresource == "scale" {
        return Ok(());
    }
    let body = &request.body;
    let api_version = kind.api_version(&request.version);
    let must_name_type = request.is_apply() || kind.is_custom;
    let creates_by_apply =
        request.is_apply() && request.subresource.is_empty() && model.etcd.get(&kind.key(request)).is_none();
    for (what, found, wanted, is_required) in [
        ("apiVersion", &body["apiVersion"], &api_version, must_name_type),
        ("kind", &body["kind"], &kind.name, must_name_type),
        ("name", &body["metadata"]["name"], &request.name, request.method == Method::PUT || creates_by_apply),
        ("namespace", &body["metadata"]["namespace"], &request.namespace, false),
    ] {
        if !wanted.is_empty() && text(found) != wanted && (is_required || !text(found).is_empty()) {
            return Err(Answer::bad_request(format!(
                "the {what} in the body is {found}, and must be {wanted:?}"
            )));
        }
    }
    if request.is_apply() && !items(&body["metadata"]["managedFields"]).is_empty() {
        return Err(Answer::bad_request("metadata.managedFields must be nil"));
    }
    if request.method == Method::POST && !text(&body["metadata"]["resourceVersion"]).is_empty() {
        return Err(
            Answer::refusal(500, "", "").saying("resourceVersion should not be set on objects to be created")
        );
    }
    if request.key().name.is_empty() {
        let prefix = text(&body["metadata"]["generateName"]);
        if prefix.is_empty() {
            return Err(kind.invalid(
                "",
                "metadata.name",
                "Required value: name or generateName is required",
            ));
        }
        model.uids += 1;
        let name = format!("{}{:05}", &prefix[..prefix.floor_char_boundary(LONGEST_PREFIX)], model.uids);
        request.body["metadata"]["name"] = name.into();
    }
    Ok(())
}

/// For an object that does not exist yet.
pub(super) fn check_namespace(
    model: &Model,
    catalog: &Catalog,
    kind: &Kind,
    request: &Request,
) -> Result<(), Answer> {
    let creates = request.method != Method::PATCH || request.is_apply();
    let Some(namespaces) = catalog.kind(NAMESPACES).filter(|_| kind.is_namespaced && creates) else {
        return Ok(());
    };
    let name = &request.namespace;
    let namespace =
        model.etcd.get(&Key::new(NAMESPACES, "", name)).ok_or_else(|| namespaces.not_found(name))?;
    if !is_deleting(namespace) {
        return Ok(());
    }
    let why = format!(
        "is forbidden: unable to create new content in namespace {name} because it is being terminated"
    );
    let refusal = kind.refusal(403, "Forbidden", &request.key().name, &why);
    Err(refusal.caused_by(
        "NamespaceTerminating",
        "metadata.namespace",
        &format!("namespace {name} is being terminated"),
    ))
}

/// Lets a namespace go that nobody has emptied.
pub(super) fn finalize_namespace(
    model: &mut Model,
    kind: &Kind,
    request: &Request,
) -> Result<Answer, Refusal> {
    let stored: Value = kind.show(model.stored(kind, request)?, &request.version, false);
    let is_held = [&request.body["spec"], &stored["metadata"]]
        .iter()
        .any(|part| !items(&part["finalizers"]).is_empty());
    if request.method != Method::PUT || is_held || !is_deleting(&stored) {
        return Err(Refusal::NotModelled("the finalizers in a namespace's spec".into()));
    }
    model.etcd.remove(&kind.key(request));
    Ok(Answer::ok(stored))
}
