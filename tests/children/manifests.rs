//! Manifests as they are published, and what the server makes hard about them.

use crate::{
    children::{
        apply::{Rig, add_with},
        fields::{deployment, want},
        readiness::pod_template,
    },
    support::*,
};

#[test]
fn a_list_of_manifests_is_refused_by_name() {
    for (api_version, kind) in [("v1", "List"), ("v1", "ConfigMapList"), ("apps/v1", "DeploymentList")] {
        let refusal =
            Kind::of_manifest(&json!({"apiVersion": api_version, "kind": kind, "items": []})).unwrap_err();
        assert!(refusal.to_string().contains(&format!("it is a {kind};")), "{refusal}");
    }
    assert!(
        Kind::of_manifest(
            &json!({"apiVersion": "a.test/v1", "kind": "AllowList", "metadata": {"name": "a"}, "items": []})
        )
        .is_ok()
    );
}

#[tokio::test]
async fn a_job_with_one_variable_twice_is_made_once_and_pruned_like_any_other() -> Result<()> {
    let mut rig = Rig::new().await?;
    let env = json!([{"name": "A", "value": "1"}, {"name": "A", "value": "$(A)2"}]);
    let pod = json!({"spec": {"containers": [{"name": "a", "image": "a", "env": env}]}});
    let spec = json!({"spec": {"template": merged(pod_template("Never"), pod)}});
    let job = merged(rig.manifest("batch/v1/Job", "child"), spec);
    rig.set_spec(json!({"child": job})).await?;
    let journal = add_with(&rig, "batch/v1/Job", Apply::once);
    let running = run(&rig.manager);
    rig.poke(&journal).await?;
    assert_eq!(journal.calls()[0].error, None);
    let stored = rig.scene.cluster.get(&job).await?.unwrap();
    assert_eq!(stored["spec"]["template"]["spec"]["containers"][0]["env"], env);
    running.stop().await?;

    // As a server before 1.30 has it.
    rig.scene.cluster.patch(&job, json!({"metadata": {"managedFields": [{}]}})).await?;
    let copy = copy_of(&stored, "copy");
    let copy = merged(copy, json!({"metadata": {"managedFields": null}, "spec": {"manualSelector": true}}));
    post(rig.scene.cluster, &format!("/apis/batch/v1/namespaces/{}/jobs", rig.scene.ns), &copy).await?;
    rig.renew();
    let journal = rig.add_mirror(rig.built_in("batch/v1/Job"), |controller| controller)?;
    let _running = run(&rig.manager);
    rig.poke(&journal).await?;
    assert_eq!(rig.scene.cluster.get(&job).await?, None);
    assert!(rig.scene.cluster.get(&copy).await?.is_some());
    Ok(())
}

#[tokio::test]
async fn a_crd_drops_its_conversion_though_an_injector_has_put_a_bundle_into_it() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.make_operator_admin().await?;
    let plain = json!(rig.scene.crd("Vendor"));
    let with = |conversion| merged(plain.clone(), json!({"spec": {"conversion": conversion}}));
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:1"}});
    let authority = rcgen::generate_simple_self_signed(["a".into()])?.cert.pem();
    let bundle =
        json!({"webhook": {"clientConfig": {"caBundle": k8s_openapi::ByteString(authority.into())}}});
    rig.add_mirror(rig.built_in("apiextensions.k8s.io/v1/CustomResourceDefinition"), |controller| {
        controller
    })?;
    let _running = run(&rig.manager);
    for dropped in [plain.clone(), with(json!({"strategy": "None"}))] {
        let converting = with(json!({"strategy": "Webhook", "webhook": webhook}));
        want(&rig, &converting, |crd| crd["spec"]["conversion"]["strategy"] == "Webhook").await?;
        rig.scene.cluster.patch(&plain, json!({"spec": {"conversion": bundle}})).await?;
        want(&rig, &dropped, |crd| crd["spec"]["conversion"] == json!({"strategy": "None"})).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_probe_that_is_dropped_goes_though_someone_has_tuned_it() -> Result<()> {
    let rig = Rig::new().await?;
    let (plain, probe) = (deployment(&rig, json!({})), "/spec/template/spec/containers/0/livenessProbe");
    let mut probed = plain.clone();
    probed["spec"]["template"]["spec"]["containers"][0]["livenessProbe"] = json!({"tcpSocket": {"port": 1}});
    rig.add_mirror(rig.built_in("apps/v1/Deployment"), |controller| controller)?;
    let _running = run(&rig.manager);
    let mut tuned = want(&rig, &probed, exists).await?;
    tuned.pointer_mut(probe).unwrap()["timeoutSeconds"] = 9.into();
    rig.scene.cluster.patch(&plain, json!({"spec": tuned["spec"]})).await?;
    want(&rig, &plain, |now| now.pointer(probe).is_none()).await.map(drop)
}

#[tokio::test]
async fn writes_land_though_managed_fields_name_versions_that_the_crd_has_dropped() -> Result<()> {
    for write in ["apply", "edit", "status"] {
        let rig = Rig::new().await?;
        let (cluster, all) =
            (rig.scene.cluster, rig.scene.crd("Part").versions(&["v1", "v1alpha1", "v1beta1"]));
        cluster.install(&all).await?;
        let part = merged(all.object(&rig.scene.ns, "part"), owned_by(&rig.app));
        cluster.apply(&merged(part.clone(), json!({"spec": {"live": 1}}))).await?;
        for version in ["v1alpha1", "v1beta1"] {
            let old = merged(part.clone(), json!({"apiVersion": format!("{}/{version}", rig.scene.group)}));
            cluster.patch(&old, json!({"spec": {version: 1}})).await?;
        }
        cluster.install(&rig.scene.crd("Part")).await?;
        let probe = merged(part.clone(), json!({"spec": {"live": 2}}));
        let parts = kube::Api::<DynamicObject>::namespaced_with(
            cluster.client()?,
            &rig.scene.ns,
            &kube::api::ApiResource::from_gvk(&kube::api::GroupVersionKind::gvk(
                &rig.scene.group,
                "v1",
                "Part",
            )),
        );
        let trial = kube::api::PatchParams::apply("probe").force().dry_run();
        eventually("the server to refuse applies", || async {
            parts.patch("part", &trial, &kube::api::Patch::Apply(&probe)).await.is_err()
        })
        .await?;

        let parts = rig.scene.watch(&rig.manager, "Part");
        let primary = if write == "status" { &parts } else { &rig.apps };
        add(&rig.manager, Controller::new("apps", primary).owns(&parts).edits(&parts), move |_, cx| {
            let parts = parts.clone();
            async move {
                let fields = json!({"metadata": {"name": "part"}, "spec": {"ours": 1}});
                let entry = parts.installed()?.unwrap().entry(cx.key().namespace(), "part")?.unwrap();
                match write {
                    "apply" => drop(cx.apply(&parts, Partial::new(fields)).await?),
                    "edit" => drop(cx.edit(&parts, &entry, fields).await?),
                    _ => cx.set_status(&fields["spec"]),
                }
                Ok(Action::done())
            }
        });
        let _running = run(&rig.manager);
        let place = if write == "status" { "status" } else { "spec" };
        let after = cluster.wait_for(&part, |part| part[place]["ours"] == 1).await?;
        assert_eq!([&after["spec"]["v1alpha1"], &after["spec"]["v1beta1"]], [1, 1], "{write}");
    }
    Ok(())
}

#[tokio::test]
async fn a_map_that_the_body_empties_stays_though_the_server_first_removes_it() -> Result<()> {
    let rig = Rig::new().await?;
    rig.scene.install("Rule").await?;
    let rule =
        |selector| merged(rig.scene.object("Rule", "r"), json!({"spec": {"n": 1, "selector": selector}}));
    rig.add_mirror(rig.scene.describe("Rule"), |controller| controller)?;
    let _running = run(&rig.manager);
    want(&rig, &rule(json!({"a": "b"})), exists).await?;
    want(&rig, &rule(json!({})), |rule| rule["spec"]["selector"] == json!({})).await.map(drop)
}
