//! The requests that no hook may refuse: those by which objects are collected, let go and stored anew.
//!
//! Each is said twice. The API server tests it in CEL, so that it holds while no replica runs. A replica tests it too,
//! for servers before 1.28 and for OLM, which have no such conditions.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    ResourceExt,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, Operation},
    },
};

/// The last is any controller of a controller manager that does not give each an account of its own.
const COLLECTORS: [&str; 4] = [
    "system:serviceaccount:kube-system:generic-garbage-collector",
    "system:serviceaccount:kube-system:namespace-controller",
    "system:serviceaccount:kube-system:pod-garbage-collector",
    "system:kube-controller-manager",
];

/// Each name with an expression that is true of the requests that a hook on these operations is to get.
pub(super) fn conditions(operations: &[Operation]) -> Vec<(String, String)> {
    let differs = |part: &str, ignored: &str| {
        let [new, old] = ["object", "oldObject"].map(|object| format!("{object}{part}"));
        format!(
            "{new}.exists(k, !(k in {ignored}) && (!(k in {old}) || {new}[k] != {old}[k])) || {old}.exists(k, !(k in {ignored}) && !(k in {new}))"
        )
    };
    let metadata = differs(".metadata", "['finalizers', 'managedFields', 'ownerReferences']");
    let mut updating =
        format!("request.operation != 'UPDATE' || {metadata} || {}", differs("", "['metadata']"));
    if operations.contains(&Operation::Delete) {
        let owners = |object| {
            format!("(has({object}.metadata.ownerReferences) ? {object}.metadata.ownerReferences : [])")
        };
        updating += &format!(
            " || {}.exists(new, !{}.exists(old, old.uid == new.uid))",
            owners("object"),
            owners("oldObject")
        );
    }
    let is_collected =
        format!("request.userInfo.username in {COLLECTORS:?} || has(oldObject.metadata.deletionTimestamp)");
    let all = [
        (Operation::Update, "dynwatch/not-bookkeeping", updating),
        (
            Operation::Delete,
            "dynwatch/not-collecting",
            format!("request.operation != 'DELETE' || !({is_collected})"),
        ),
    ];
    let due = all.into_iter().filter(|(operation, ..)| operations.contains(operation));
    due.map(|(_, name, expression)| (name.into(), expression)).collect()
}

/// A new owner can get an object deleted, so a hook on deletes must hear of that. The delete of an object that is going
/// already is a kubelet's last word on a Pod.
pub(super) fn is_exempt(request: &AdmissionRequest<DynamicObject>, operations: &[Operation]) -> bool {
    match (&request.object, &request.old_object) {
        (Some(new), Some(old)) => {
            let is_known =
                |owner: &OwnerReference| old.owner_references().iter().any(|known| known.uid == owner.uid);
            if operations.contains(&Operation::Delete) && !new.owner_references().iter().all(is_known) {
                return false;
            }
            let mut metadata = new.metadata.clone();
            metadata.finalizers.clone_from(&old.metadata.finalizers);
            metadata.managed_fields.clone_from(&old.metadata.managed_fields);
            metadata.owner_references.clone_from(&old.metadata.owner_references);
            metadata == old.metadata && new.data == old.data
        }
        (_, old) => {
            let is_going = old.as_ref().is_some_and(|old| old.metadata.deletion_timestamp.is_some());
            let user = request.user_info.username.as_deref().unwrap_or_default();
            request.operation == Operation::Delete && (is_going || COLLECTORS.contains(&user))
        }
    }
}
