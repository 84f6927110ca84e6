//! Immutable fields, and replacing children.

use std::sync::Arc;

use kube::api::PropagationPolicy::{self, Background, Foreground, Orphan};

use crate::{
    children::{
        apply::{Rig, add_with},
        readiness::pod_template,
    },
    support::*,
};

/// Applies the App's `spec` as the object `child`, and gives for each failure whether it was for an immutable field.
fn apply_spec(rig: &Rig, kind: &str, replace: Option<PropagationPolicy>) -> (Journal, Arc<Mutex<Vec<bool>>>) {
    let verdicts = Arc::<Mutex<Vec<bool>>>::default();
    let notes = verdicts.clone();
    let journal = rig.add_for(rig.built_in(kind), Controller::owns, move |app, cx, children| {
        let body = Partial::new(merged(json!({"metadata": {"name": "child"}}), app.data["spec"].clone()));
        let (apply, notes) =
            (replace.clone().into_iter().fold(cx.apply(&children, body), Apply::replace), notes.clone());
        async move {
            apply.await.inspect_err(|error| notes.lock().push(error.is_immutable()))?;
            Ok(Action::done().prune())
        }
    });
    (journal, verdicts)
}

fn job(image: &str) -> Value {
    json!({"spec": {"template": merged(pod_template("Never"), json!({"spec": {"containers": [{"name": "a", "image": image}]}}))}})
}

fn stateful_set(size: &str) -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!({"spec": {
        "selector": {"matchLabels": {"a": "a"}}, "template": pod_template("Always"),
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }})
}

fn deletes(rig: &Rig) -> usize {
    rig.proxy.count(|request| request.method() == "DELETE")
}

#[tokio::test]
async fn each_kinds_words_for_an_immutable_field_are_told_from_other_refusals() -> Result<()> {
    let binding = |name| json!({"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name}});
    let service = |address: Value| json!({"spec": {"clusterIP": address, "ports": [{"port": 80}]}});
    let pod = |policy| json!({"spec": pod_template(policy)["spec"]});
    let labelled = |value| json!({"metadata": {"labels": {"a": value}}});
    for (kind, before, after, is_immutable) in [
        ("batch/v1/Job", job("one"), job("two"), true),
        ("apps/v1/StatefulSet", stateful_set("1Gi"), stateful_set("2Gi"), true),
        (
            "v1/ConfigMap",
            json!({"immutable": true, "data": {"a": "1"}}),
            json!({"immutable": true, "data": {"a": "2"}}),
            true,
        ),
        ("v1/Service", service(Value::Null), service("None".into()), true),
        ("v1/Pod", pod("Never"), pod("Always"), true),
        (
            "rbac.authorization.k8s.io/v1/RoleBinding",
            binding("system:basic-user"),
            binding("system:discovery"),
            true,
        ),
        (
            "v1/Service",
            service(Value::Null),
            merged(service(Value::Null), json!({"spec": {"type": "immutable"}})),
            false,
        ),
        ("v1/ConfigMap", labelled("fine"), labelled("field is immutable"), false),
    ] {
        let rig = Rig::new().await?;
        rig.set_spec(before).await?;
        let ((_, verdicts), _running) = (apply_spec(&rig, kind, None), run(&rig.manager));
        rig.scene.cluster.wait_for(&rig.manifest(kind, "child"), exists).await?;
        rig.set_spec(after).await?;
        until("a refusal", || !verdicts.lock().is_empty()).await?;
        assert_eq!((kind, verdicts.lock()[0], deletes(&rig)), (kind, is_immutable, 0));
    }
    Ok(())
}

#[tokio::test]
async fn a_child_is_replaced_with_its_propagation_also_across_a_restart() -> Result<()> {
    for (kind, [before, after], propagation, finalizer) in [
        ("apps/v1/StatefulSet", ["1Gi", "2Gi"].map(stateful_set), Orphan, Some("orphan")),
        ("batch/v1/Job", ["one", "two"].map(job), Foreground, Some("foregroundDeletion")),
        ("batch/v1/Job", ["one", "two"].map(job), Background, None),
    ] {
        let mut rig = Rig::new().await?;
        let (cluster, child) = (rig.scene.cluster, rig.manifest(kind, "child"));
        rig.set_spec(before).await?;
        let ((mut journal, _), mut running) =
            (apply_spec(&rig, kind, Some(propagation.clone())), run(&rig.manager));
        let uid = cluster.wait_for(&child, exists).await?["metadata"]["uid"].take();
        rig.set_spec(after).await?;
        if let Some(finalizer) = finalizer {
            cluster.wait_for(&child, |child| child["metadata"]["finalizers"] == json!([finalizer])).await?;
            running.stop().await?;
            let writes = rig.writes();
            rig.renew();
            ((journal, _), running) = (apply_spec(&rig, kind, Some(propagation)), run(&rig.manager));
            journal.failed("a", "still being deleted").await?;
            assert_eq!(rig.writes(), writes);
            // As the garbage collector would.
            cluster.patch(&child, json!({"metadata": {"finalizers": null}})).await?;
        }
        cluster.wait_for(&child, |child| exists(child) && child["metadata"]["uid"] != uid).await?;
        rig.poke(&journal).await?;
        let errors = metric(&rig.manager.metrics(), "controller_runtime_reconcile_errors_total", &[]);
        assert_eq!((deletes(&rig), errors), (1, Some(0.0)));
        drop(running);
    }
    Ok(())
}

#[tokio::test]
async fn nothing_is_deleted_for_a_body_that_cannot_be_created_or_a_spec_that_is_outdated() -> Result<()> {
    let rig = Rig::new().await?;
    rig.set_spec(job("one")).await?;
    let ((journal, _), _running) = (apply_spec(&rig, "batch/v1/Job", Some(Background)), run(&rig.manager));
    rig.scene.cluster.wait_for(&rig.manifest("batch/v1/Job", "child"), exists).await?;
    rig.set_spec(job("")).await?;
    journal.failed("a", "cannot replace Job").await?;

    rig.set_spec(job("one")).await?;
    rig.poke(&journal).await?;

    // The change is taken back while its dry run is under way.
    let is_dry_run = |request: &Request| request.method() == "POST";
    let (held, tries) = (rig.proxy.inject(Fault::stall(), is_dry_run), rig.proxy.count(is_dry_run));
    rig.set_spec(job("two")).await?;
    until("the dry run", || rig.proxy.count(is_dry_run) > tries).await?;
    rig.set_spec(job("one")).await?;
    drop(held);
    rig.poke(&journal).await?;
    assert_eq!(deletes(&rig), 0);
    Ok(())
}

#[tokio::test]
async fn a_body_that_differs_each_time_is_not_replaced_without_end() -> Result<()> {
    let rig = Rig::new().await?;
    rig.add(async |_, cx, maps| {
        let body = json!({"metadata": {"name": "child"}, "immutable": true, "data": {"n": fastrand::u64(..).to_string()}});
        cx.apply(&maps, Partial::new(body)).replace(Background).await?;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    until("the warning", || !logged(&[&rig.scene.ns, "data.n of ConfigMap", "itself"]).is_empty()).await?;
    assert!(deletes(&rig) < 12, "{} deletes", deletes(&rig));
    Ok(())
}

#[tokio::test]
async fn options_that_a_replacement_would_defeat_are_refused() -> Result<()> {
    let options: [fn(Apply<ConfigMap>) -> Apply<ConfigMap>; 3] =
        [Apply::once, Apply::shared, |apply| apply.initial("data")];
    for (option, name) in options.into_iter().zip(["`once`", "`shared`", "`initial`"]) {
        let rig = Rig::new().await?;
        let journal = rig.add(move |_, cx, maps| {
            let apply = option(cx.apply(&maps, named("child")).replace(Orphan));
            async { Ok(apply.await.map(|_| Action::done())?) }
        });
        let _running = run(&rig.manager);
        journal.failed("a", name).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_pod_that_gains_a_container_and_a_service_with_a_fixed_port_are_replaced() -> Result<()> {
    let container = |name| json!({"name": name, "image": "i"});
    // In the part of the range that the server gives out last.
    let service = |address, port| json!({"type": "NodePort", "clusterIP": address, "ports": [{"port": 80, "nodePort": port}]});
    for (kind, before, after) in [
        (
            "v1/Pod",
            json!({"containers": [container("a")]}),
            json!({"containers": [container("a"), container("b")]}),
        ),
        ("v1/Service", service("127.10.0.201", 30041), service("127.10.0.202", 30041)),
    ] {
        let rig = Rig::new().await?;
        let child = |spec| merged(rig.manifest(kind, "child"), json!({"spec": spec}));
        rig.set_spec(json!({"child": child(before)})).await?;
        let journal = add_with(&rig, kind, |apply| apply.replace(Background));
        let _running = run(&rig.manager);
        let first = rig.scene.cluster.wait_for(&child(json!({})), exists).await?;
        rig.set_spec(json!({"child": child(after)})).await?;
        let second = rig
            .scene
            .cluster
            .wait_for(&first, |now| exists(now) && now["metadata"]["uid"] != first["metadata"]["uid"])
            .await?;
        if kind == "v1/Service" {
            let theirs =
                merged(rig.manifest(kind, "theirs"), json!({"spec": service("127.10.0.203", 30042)}));
            rig.scene.cluster.apply(&theirs).await?;
            let ports = json!([{"name": "own", "port": 80, "nodePort": 30041}, {"name": "theirs", "port": 81, "nodePort": 30042}]);
            rig.set_spec(
                json!({"child": child(merged(service("127.10.0.204", 0), json!({"ports": ports})))}),
            )
            .await?;
            journal.failed("a", "already allocated").await?;
            assert_eq!(
                rig.scene.cluster.get(&second).await?.unwrap()["metadata"]["uid"],
                second["metadata"]["uid"]
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_rule_that_freezes_a_field_has_its_object_replaced_in_any_words_and_a_one_way_rule_does_not()
-> Result<()> {
    let rig = Rig::new().await?;
    let ruled = |rule: Value| json!({"type": "integer", "x-kubernetes-validations": [rule]});
    let properties = json!({
        "zone": ruled(json!({"rule": "self == oldSelf", "message": "pick it at creation"})),
        "tier": ruled(json!({"rule": "oldSelf==self"})),
        "size": ruled(json!({"rule": "self >= oldSelf", "message": "it cannot be changed downwards"})),
        "shards": {"type": "integer"},
    });
    let mut rule = json!({"rule": "self.shards == oldSelf.shards", "message": "no resharding"});
    if is_at_least(rig.scene.cluster, 28, "a rule with a reason").await? {
        rule["reason"] = "FieldValueForbidden".into();
    }
    let mut crd = json!(rig.scene.crd("Disk"));
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
        json!({"spec": {"type": "object", "properties": properties, "x-kubernetes-validations": [rule]}});
    rig.scene.cluster.install(&crd).await?;
    let (journal, _) = apply_spec(&rig, &format!("{}/v1/Disk", rig.scene.group), Some(Background));
    let mut spec = json!({"zone": 1, "tier": 1, "size": 1, "shards": 1});
    rig.set_spec(json!({"spec": spec})).await?;
    let _running = run(&rig.manager);
    rig.scene.until("Disk", "child", exists).await?;
    for field in ["zone", "tier", "shards"] {
        spec[field] = 2.into();
        rig.set_spec(json!({"spec": spec})).await?;
        rig.scene.until("Disk", "child", |disk| disk["spec"] == spec).await?;
    }
    rig.set_spec(json!({"spec": merged(spec, json!({"size": 0}))})).await?;
    journal.failed("a", "downwards").await?;
    assert_eq!(deletes(&rig), 3);
    Ok(())
}

#[tokio::test]
async fn a_fixed_field_of_a_built_in_kind_has_its_object_replaced_in_any_words() -> Result<()> {
    let rig = Rig::new().await?;
    let pod = |key| json!({"spec": merged(pod_template("Never")["spec"].take(), json!({"tolerations": [{"key": key, "operator": "Exists"}]}))});
    rig.set_spec(pod("one")).await?;
    let (_, _running) = (apply_spec(&rig, "v1/Pod", Some(Background)), run(&rig.manager));
    rig.scene.cluster.wait_for(&rig.manifest("v1/Pod", "child"), exists).await?;
    rig.set_spec(pod("two")).await?;
    let is_new = |pod: &Value| pod["spec"]["tolerations"][0]["key"] == "two";
    Ok(rig.scene.cluster.wait_for(&rig.manifest("v1/Pod", "child"), is_new).await.map(drop)?)
}

#[tokio::test]
async fn a_child_is_not_deleted_twice_for_one_body_also_after_a_restart() -> Result<()> {
    for kind in ["v1/ConfigMap", "v1/Secret"] {
        let mut rig = Rig::new().await?;
        let (cluster, child) = (rig.scene.cluster, rig.manifest(kind, "child"));
        let freeze = || cluster.patch(&child, json!({"immutable": true, "data": {"key": "them"}}));
        rig.set_spec(json!({"data": {"key": "ours"}})).await?;
        let ((journal, _), running) = (apply_spec(&rig, kind, Some(Background)), run(&rig.manager));
        rig.poke(&journal).await?;
        freeze().await?;
        cluster.wait_for(&child, |child| child["data"]["key"] == "ours").await?;
        freeze().await?;
        journal.failed("a", "once already").await?;
        running.stop().await?;

        rig.renew();
        let ((journal, _), _running) = (apply_spec(&rig, kind, Some(Background)), run(&rig.manager));
        // Nothing on a Secret may tell of its body, so only a process knows.
        if kind != "v1/Secret" {
            journal.failed("a", "once already").await?;
            assert_eq!(deletes(&rig), 1);
        }
        rig.set_spec(json!({"data": {"key": "next"}})).await?;
        cluster.wait_for(&child, |child| child["data"]["key"] == "next").await?;
    }
    Ok(())
}
