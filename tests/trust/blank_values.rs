//! `false`, `0`, `""`, `[]` and `{}`, which the server often does not store.

use super::*;
use crate::children::readiness::pod_template;

const NETWORK_POLICY: &str = "networking.k8s.io/v1/NetworkPolicy";
const DEPLOYMENT: &str = "apps/v1/Deployment";

fn deployment() -> Value {
    json!({"spec": {"selector": {"matchLabels": {"a": "a"}}, "template": pod_template("Always")}})
}

#[tokio::test]
async fn a_deny_all_policy_that_someone_opens_is_closed_again() -> Result<()> {
    let rig = Rig::new().await?;
    let spec = json!({"spec": {"podSelector": {}, "policyTypes": ["Ingress"], "ingress": []}});
    let (cluster, policy) = (rig.scene.cluster, merged(rig.manifest(NETWORK_POLICY, "deny"), spec));
    rig.set_spec(json!({"children": [policy]})).await?;
    let (journal, _running) = mirror(&rig, NETWORK_POLICY)?;
    assert_settled(&rig, &journal).await?;
    cluster.patch(&policy, json!({"spec": {"ingress": [{}]}})).await?;
    cluster.wait_for(&policy, |policy| policy["spec"]["ingress"].is_null()).await?;
    assert_settled(&rig, &journal).await
}

#[tokio::test]
async fn host_network_is_switched_off_again_also_if_the_operator_was_down() -> Result<()> {
    let mut rig = Rig::new().await?;
    let host_network = |is_on| json!({"spec": {"template": {"spec": {"hostNetwork": is_on}}}});
    let child = merged(merged(rig.manifest(DEPLOYMENT, "web"), deployment()), host_network(false));
    let is_off = |child: &Value| child["spec"]["template"]["spec"]["hostNetwork"].is_null();
    rig.set_spec(json!({"children": [child]})).await?;
    let (journal, running) = mirror(&rig, DEPLOYMENT)?;
    assert_settled(&rig, &journal).await?;
    rig.scene.cluster.patch(&child, host_network(true)).await?;
    rig.scene.cluster.wait_for(&child, is_off).await?;

    running.stop().await?;
    rig.scene.cluster.patch(&child, host_network(true)).await?;
    rig.renew();
    let (journal, _running) = mirror(&rig, DEPLOYMENT)?;
    rig.scene.cluster.wait_for(&child, is_off).await?;
    assert_settled(&rig, &journal).await
}

#[tokio::test]
async fn what_the_cluster_fills_in_is_not_blanked_again() -> Result<()> {
    let selector = json!({"matchLabels": {"aggregate-to": "nothing"}});
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]});
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let hooks = |bundle| {
        let config = json!({"url": "https://127.0.0.1:1", "caBundle": bundle});
        json!({"webhooks": [{
            "name": "a.b.c", "admissionReviewVersions": ["v1"], "sideEffects": "None", "clientConfig": config,
        }]})
    };
    for (kind, wanted, filled_in, field) in [
        (
            "rbac.authorization.k8s.io/v1/ClusterRole",
            json!({"aggregationRule": {"clusterRoleSelectors": [selector]}, "rules": []}),
            json!({"rules": [rule]}),
            "/rules",
        ),
        (
            "v1/PersistentVolumeClaim",
            json!({"spec": merged(claim, json!({"volumeName": ""}))}),
            json!({"spec": {"volumeName": "bound"}}),
            "/spec/volumeName",
        ),
        (
            "admissionregistration.k8s.io/v1/ValidatingWebhookConfiguration",
            hooks(""),
            hooks("aW5qZWN0ZWQ="),
            "/webhooks/0/clientConfig/caBundle",
        ),
    ] {
        let mut rig = Rig::new().await?;
        rig.make_operator_admin().await?;
        let (cluster, child) = (rig.scene.cluster, merged(rig.manifest(kind, &rig.scene.ns), wanted));
        rig.set_spec(json!({"children": [child]})).await?;
        let (journal, _running) = mirror(&rig, kind)?;
        rig.poke(&journal).await?;
        let writes = rig.writes();
        rig.heard(&journal, cluster.patch(&child, filled_in.clone())).await?;
        rig.poke(&journal).await?;
        assert_eq!(cluster.get(&child).await?.unwrap().pointer(field), filled_in.pointer(field), "{kind}");
        assert_eq!(rig.writes(), writes, "{kind}");
    }
    Ok(())
}

#[tokio::test]
async fn what_the_cluster_fills_in_can_still_be_named_as_initial() -> Result<()> {
    let rig = Rig::new().await?;
    let journal = rig.add_for(rig.built_in("v1/Pod"), Controller::owns, async |_, cx, pods| {
        let pod = merged(pod_template("Never"), json!({"metadata": {"name": "a"}, "spec": {"nodeName": ""}}));
        cx.apply(&pods, Partial::new(pod)).initial("spec.nodeName").await?;
        Ok(Action::done())
    });
    let _running = run(&rig.manager);
    assert_settled(&rig, &journal).await?;
    assert_eq!(journal.calls().last().unwrap().error, None);
    Ok(())
}

/// A kind, the least body of it, and fields as JSON pointers, each with its blank value and another.
type Sample = (&'static str, Value, Vec<(String, Value, Value)>);

fn samples() -> [Sample; 4] {
    let field = |pointer: &str, blank: Value, other: Value| (pointer.to_owned(), blank, other);
    let in_pod = |name: &str, blank, other| field(&format!("/spec/template/spec/{name}"), blank, other);
    // Items that their names do not tell apart, and some without a name.
    let container = json!({
        "name": "a", "image": "a", "ports": [{"containerPort": 80}, {"containerPort": 81}],
        "volumeMounts": [{"name": "v", "mountPath": "/a"}, {"name": "v", "mountPath": "/b"}],
    });
    let pod = json!({"containers": [container], "volumes": [{"name": "v", "emptyDir": {}}]});
    [
        (
            DEPLOYMENT,
            merged(deployment(), json!({"spec": {"template": {"spec": pod}}})),
            vec![
                field("/spec/paused", json!(false), json!(true)),
                field("/spec/minReadySeconds", json!(0), json!(5)),
                in_pod("hostPID", json!(false), json!(true)),
                in_pod("priorityClassName", json!(""), json!("high")),
                in_pod("tolerations", json!([]), json!([{"operator": "Exists"}])),
                in_pod("nodeSelector", json!({}), json!({"a": "b"})),
                in_pod("containers/0/args", json!([]), json!(["--insecure"])),
                in_pod("containers/0/imagePullPolicy", json!(""), json!("Never")),
                in_pod("containers/0/ports/1/hostPort", json!(0), json!(8081)),
                in_pod("containers/0/volumeMounts/1/readOnly", json!(false), json!(true)),
            ],
        ),
        (
            NETWORK_POLICY,
            json!({"spec": {"policyTypes": ["Ingress", "Egress"]}}),
            vec![
                field("/spec/ingress", json!([]), json!([{}])),
                field("/spec/egress", json!([]), json!([{}])),
                field("/spec/podSelector", json!({}), json!({"matchLabels": {"a": "b"}})),
            ],
        ),
        (
            "v1/Service",
            json!({"spec": {"ports": [{"port": 80}]}}),
            vec![
                field("/spec/publishNotReadyAddresses", json!(false), json!(true)),
                field("/spec/externalIPs", json!([]), json!(["192.0.2.1"])),
                field("/spec/selector", json!({}), json!({"a": "b"})),
                field("/spec/ports/0/name", json!(""), json!("web")),
            ],
        ),
        (
            "rbac.authorization.k8s.io/v1/RoleBinding",
            json!({"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:basic-user"}}),
            vec![field("/subjects", json!([]), json!([{"kind": "User", "name": "stranger"}]))],
        ),
    ]
}

fn set(object: &mut Value, pointer: &str, value: &Value) {
    let (parent, name) = pointer.rsplit_once('/').unwrap();
    object.pointer_mut(parent).unwrap()[name] = value.clone();
}

/// Applies the App's `spec` as the object `child`, or edits that object with it.
fn write_spec<K: Decodable>(rig: &Rig, watch: Watch<K>, is_edit: bool) -> Journal {
    let declare = |controller: Controller<DynamicObject>, watch: &Handle<K>| match is_edit {
        true => controller.edits(watch),
        false => controller.owns(watch),
    };
    rig.add_for(watch, declare, move |app, cx, watch| async move {
        let body = &app.data["spec"];
        if !is_edit {
            cx.apply(&watch, Partial::new(body.clone())).await?;
        } else if let Some(cache) = watch.installed_in(cx.key().namespace())?
            && let Some(child) = cache.entry(cx.key().namespace(), "child")?
        {
            cx.edit(&watch, &child, body).await?;
        }
        Ok(Action::done())
    })
}

/// `BLANK_SEED` replaces the seed.
#[tokio::test]
async fn any_blank_field_that_is_changed_from_outside_comes_back() -> Result<()> {
    let seed = std::env::var("BLANK_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let mut rng = fastrand::Rng::with_seed(seed);
    for (kind, least, fields) in samples() {
        let mut rig = Rig::new().await?;
        let (cluster, least) = (rig.scene.cluster, merged(rig.manifest(kind, "child"), least));
        for (is_edit, form) in
            [false, true].into_iter().flat_map(|is_edit| (0..3).map(move |form| (is_edit, form)))
        {
            let start = |rig: &mut Rig| {
                rig.renew();
                let journal = match form {
                    0 => write_spec(rig, rig.built_in(kind), is_edit),
                    1 => write_spec(rig, rig.built_in(kind).keep_only(["status"]), is_edit),
                    _ => write_spec(
                        rig,
                        Watch::metadata(kind.parse().unwrap()).namespaces([&rig.scene.ns]),
                        is_edit,
                    ),
                };
                (journal, run(&rig.manager))
            };
            let count = rng.usize(1..=fields.len());
            let (chosen, mut body) = (rng.choose_multiple(&fields, count), least.clone());
            chosen.iter().for_each(|(pointer, blank, _)| set(&mut body, pointer, blank));
            cluster.delete(&least).await?;
            if is_edit {
                cluster.apply(&least).await?;
            }
            rig.set_spec(body).await?;
            let (mut journal, mut running) = start(&mut rig);
            for round in 0..3 {
                let (pointer, _, other) = chosen[rng.usize(..count)];
                println!("{kind}, edit: {is_edit}, form {form}: {pointer}");
                assert_settled(&rig, &journal).await?;
                let (writes, label) =
                    (rig.writes(), json!({"metadata": {"labels": {"round": round.to_string()}}}));
                journal.again("a", cluster.patch(&least, label)).await?;
                rig.poke(&journal).await?;
                assert_eq!(rig.writes(), writes, "a change of another field has caused a write");
                let before = cluster.get(&least).await?.unwrap();
                let mut changed = merged(before.clone(), json!({"metadata": {"managedFields": null}}));
                set(&mut changed, pointer, other);
                if round == 2 {
                    running.stop().await?;
                    cluster.patch(&least, changed).await?;
                    (journal, running) = start(&mut rig);
                } else {
                    cluster.patch(&least, changed).await?;
                }
                cluster.wait_for(&least, |now| now.pointer(pointer) == before.pointer(pointer)).await?;
            }
            running.stop().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_blank_field_of_a_status_comes_back_in_built_in_and_custom_kinds() -> Result<()> {
    let rig = Rig::new().await?;
    let (cluster, web) = (rig.scene.cluster, merged(rig.manifest(DEPLOYMENT, "web"), deployment()));
    let web = cluster.apply(&web).await?;
    let blanks = json!({"a": false, "b": 0, "c": "", "d": []});
    let others = json!({"a": true, "b": 1, "c": "x", "d": [1]});
    let cases = [
        (rig.manager.watch(rig.built_in(DEPLOYMENT))?, &web, json!({"replicas": 0}), json!({"replicas": 3})),
        (rig.apps.clone(), &rig.app, blanks, others),
    ];
    let _running = run(&rig.manager);
    for (watch, object, blanks, others) in cases {
        let name = object["metadata"]["name"].as_str().unwrap();
        let journal = add(&rig.manager, Controller::new(name, &watch), move |_, cx| {
            cx.set_status(&blanks);
            async { Ok(Action::done()) }
        });
        journal.reconciled(name).await?;
        let is_ours = |stored: &Value| managers(stored).contains(&format!("test/{name}").as_str());
        let before = cluster.wait_for(object, |stored| name == "web" || is_ours(stored)).await?;
        for (field, other) in others.as_object().unwrap() {
            cluster.patch_status(object, json!({field: other})).await?;
            cluster.wait_for(object, |now| now["status"] == before["status"]).await?;
        }
    }
    Ok(())
}
