//! Derived roles, as the server's authorizer reads them.

use k8s_openapi::api::{
    apps::v1::{Deployment, StatefulSet},
    rbac::v1::PolicyRule,
};

use crate::support::*;

fn rule(rule: Value) -> PolicyRule {
    serde_json::from_value(rule).unwrap()
}

#[tokio::test]
async fn edits_scales_hosts_and_own_rules_get_their_rights_and_no_more() -> Result<()> {
    let scene = Scene::new().await?;
    let (manager, ns) = (Manager::offline(&scene.ns, "test").build()?, &scene.ns);
    let apps = manager.watch(scene.describe("App").plural("apps").namespaces([ns]))?;
    let routes = Watch::dynamic("route.openshift.io/v1/Route".parse()?).plural("routes");
    let controller = Controller::new("apps", &apps)
        .owns(&manager.watch(routes.namespaces([ns]))?)
        .edits(&manager.watch(Watch::<Deployment>::typed().namespaces([ns]))?)
        .scales(&manager.watch(Watch::<StatefulSet>::typed().namespaces([ns]))?);
    Journal::of(&manager, controller);
    let options = Rbac::new(ns, ns)
        .rule(Some(ns), rule(json!({"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create"]})))
        .rule(None, rule(json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]})));
    for manifest in manager.rbac(options)? {
        scene.cluster.apply(&manifest).await?;
    }

    let is_allowed = async |namespace: &str, right: &str| {
        let [verb, group, resource, subresource] = std::array::from_fn(|at| right.split([' ', '/']).nth(at));
        let attributes = json!({"namespace": namespace, "verb": verb, "group": group, "resource": resource, "subresource": subresource});
        let review = json!({"spec": {"user": format!("system:serviceaccount:{ns}:{ns}"), "resourceAttributes": attributes}});
        let answer = post(scene.cluster, "/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await;
        answer.unwrap()["status"]["allowed"] == true
    };
    for (namespace, right) in [
        (ns.as_str(), "create route.openshift.io/routes/custom-host"),
        (ns, "update route.openshift.io/routes/custom-host"),
        (ns, "patch apps/deployments"),
        (ns, "patch apps/statefulsets/scale"),
        (ns, "get apps/statefulsets/scale"),
        (ns, "create /pods/exec"),
        ("", "get /nodes"),
    ] {
        eventually(right, || is_allowed(namespace, right)).await?;
    }
    for (namespace, right) in [
        (ns.as_str(), "create apps/deployments"),
        (ns, "delete apps/deployments"),
        (ns, "patch apps/statefulsets"),
        ("default", "create /pods/exec"),
    ] {
        assert!(!is_allowed(namespace, right).await, "{right}");
    }

    for (namespace, malformed, cause) in [
        (None, json!({"apiGroups": [""], "resources": ["pods"], "verbs": []}), "no verbs"),
        (None, json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["Get"]}), "lower case"),
        (None, json!({"resources": ["pods"], "verbs": ["get"]}), "the core group"),
        (Some("a"), json!({"nonResourceURLs": ["/metrics"], "verbs": ["get"]}), "cannot have a namespace"),
    ] {
        let refusal = manager.rbac(Rbac::new(ns, ns).rule(namespace, rule(malformed))).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
    Ok(())
}

#[tokio::test]
async fn two_installs_with_one_name_of_account_both_keep_their_rights() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("Widget").await?;
    let watches = |manager: &Manager| {
        anyhow::Ok((manager.watch(scene.describe("Widget").plural("widgets"))?, scene.config_maps(manager)))
    };
    let (homes, account) = ([scene.ns.clone(), scene.other_namespace("second").await?], &scene.ns);
    for home in &homes {
        let offline = Manager::offline(home, "test").build()?;
        let _declared = watches(&offline)?;
        for manifest in offline.rbac(Rbac::new(home, account))? {
            scene.cluster.apply(&manifest).await?;
        }
    }
    // The last first, so that its bindings have taken effect when the other is tried.
    for home in homes.iter().rev() {
        let manager = manager(scene.cluster.user(home, account).await?.config());
        let ((widgets, maps), _running) = (watches(&manager)?, run(&manager));
        tokio::try_join!(reach(&widgets, State::Ready), reach(&maps, State::Ready))?;
    }
    Ok(())
}
