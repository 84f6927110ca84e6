//! A settled operator writes nothing after a restart, though the server stores its bodies in another form.

use crate::{
    children::{apply::Rig, fields::deployment},
    support::*,
};

/// Starts a new process that applies the App's `spec.children`, and lets it settle. Gives its real writes, and its dry
/// runs.
async fn start_and_settle(rig: &mut Rig, are_watches_whole: bool) -> Result<(usize, usize)> {
    rig.renew();
    let before = (rig.real_writes(), rig.writes());
    let controller = Controller::new("apps", &rig.apps).may_own_any();
    let journal = add(&rig.manager, controller, move |app, cx| async move {
        for child in app.data["spec"]["children"].as_array().unwrap() {
            let (kind, body) = (Kind::of_manifest(child)?, Partial::new(child.clone()));
            match are_watches_whole {
                true => drop(cx.apply(&cx.owns(Watch::dynamic(kind)).await?.unwrap(), body).await?),
                false => drop(cx.apply(&cx.owns(Watch::metadata(kind)).await?.unwrap(), body).await?),
            }
        }
        Ok(Action::done())
    });
    let running = run(&rig.manager);
    let has_ended = |call: &Call| call.error.as_ref().is_none_or(|error| error.contains("answered"));
    until("a whole pass", || journal.calls().iter().any(has_ended)).await?;
    rig.poke(&journal).await?;
    running.stop().await?;
    assert_eq!(journal.calls().last().unwrap().error, None);
    let real = rig.real_writes() - before.0;
    Ok((real, rig.writes() - before.1 - real))
}

#[tokio::test]
async fn ordinary_manifests_take_not_even_a_dry_run() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.make_operator_admin().await?;
    let manifests = read_manifests(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/children/workloads.yaml"))?;
    rig.set_spec(json!({"children": manifests})).await?;
    assert!(start_and_settle(&mut rig, true).await?.0 >= manifests.len());
    for are_watches_whole in [true, false] {
        assert_eq!(start_and_settle(&mut rig, are_watches_whole).await?, (0, 0));
    }
    Ok(())
}

#[tokio::test]
async fn a_default_that_only_a_crd_knows_takes_one_dry_run_and_hides_no_change() -> Result<()> {
    let mut rig = Rig::new().await?;
    let rule = json!({"type": "object", "properties": {"path": {"type": "string"}, "weight": {"type": "integer", "default": 1}}});
    let mut crd = json!(rig.scene.crd("Route"));
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"] =
        json!({"rules": {"type": "array", "items": rule}});
    rig.scene.cluster.install(&crd).await?;
    for (rule, expected, weight) in [
        (json!({"path": "/", "weight": 2}), None, 2),
        (json!({"path": "/"}), Some((1, 1)), 1),
        (json!({"path": "/"}), Some((0, 1)), 1),
        (json!({"path": "/other"}), Some((1, 0)), 1),
    ] {
        let route = merged(rig.scene.object("Route", "r"), json!({"rules": [rule]}));
        rig.set_spec(json!({"children": [route]})).await?;
        let requests = start_and_settle(&mut rig, true).await?;
        assert_eq!(requests, expected.unwrap_or(requests), "{rule}");
        assert_eq!(rig.scene.get("Route", "r").await?["rules"][0]["weight"], weight);
    }
    Ok(())
}

#[tokio::test]
async fn an_edit_is_not_sent_again_either() -> Result<()> {
    let mut rig = Rig::new().await?;
    rig.scene.cluster.apply(&deployment(&rig, json!({}))).await?;
    for (policy, expected) in [("Never", [1, 1]), ("Never", [1, 1]), ("", [2, 3]), ("", [2, 4])] {
        rig.renew();
        let journal = rig.add_for(rig.built_in("apps/v1/Deployment"), Controller::edits, move |_, cx, watch| async move {
            let theirs = watch.installed_in(cx.key().namespace())?.unwrap().entries().remove(0);
            let container = json!({"name": "web", "imagePullPolicy": policy, "resources": {"limits": {"cpu": "2000m"}}});
            cx.edit(&watch, &theirs, json!({"spec": {"template": {"spec": {"containers": [container]}}}})).await?;
            Ok(Action::done())
        });
        let running = run(&rig.manager);
        rig.poke(&journal).await?;
        rig.poke(&journal).await?;
        running.stop().await?;
        assert_eq!([rig.real_writes(), rig.writes()], expected);
    }
    Ok(())
}

/// Optional fields of a Pod's spec, or of its container, each with values that people write. Some look alike and are not.
fn optional_fields() -> [(&'static str, Value); 2] {
    let from = |source: Value| json!([{"name": "A", "valueFrom": source}]);
    let volume = |source: Value| json!([{"name": "v", "emptyDir": {}}, merged(json!({"name": "w"}), source)]);
    let mount = |fields: Value| json!([merged(json!({"name": "v", "mountPath": "/v"}), fields)]);
    let token = |fields: Value| volume(json!({"projected": {"sources": [{"serviceAccountToken": fields}]}}));
    let affinity = |term: Value| {
        let term = merged(json!({"topologyKey": "zone"}), term);
        json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}})
    };
    let pod = json!({
        "hostNetwork": [false], "hostPID": [false, true], "hostIPC": [false, true],
        "automountServiceAccountToken": [false, true], "enableServiceLinks": [false, true],
        "terminationGracePeriodSeconds": [0, 30], "dnsPolicy": ["", "Default"],
        "priorityClassName": ["", "high"], "subdomain": ["", "a"], "hostname": ["", "a"],
        "nodeSelector": [{}, {"a": ""}], "imagePullSecrets": [[], [{"name": "a"}]],
        "securityContext": [{}, {"runAsUser": 0}, {"runAsNonRoot": false}, {"supplementalGroups": []}],
        "tolerations": [[], [{"operator": "Exists", "key": "", "effect": ""}], [{"key": "a", "value": ""}],
            [{"key": "a", "effect": "NoExecute"}], [{"key": "a", "effect": "NoExecute", "tolerationSeconds": 0}]],
        "affinity": [{}, affinity(json!({})), affinity(json!({"namespaceSelector": {}})), affinity(json!({"namespaces": []}))],
        "volumes": [
            volume(json!({"emptyDir": {"medium": "", "sizeLimit": "1024Mi"}})), volume(json!({"emptyDir": {"sizeLimit": "1G"}})),
            volume(json!({"persistentVolumeClaim": {"claimName": "a", "readOnly": false}})),
            volume(json!({"csi": {"driver": "a"}})), volume(json!({"csi": {"driver": "a", "readOnly": false}})),
            volume(json!({"secret": {"secretName": "a", "optional": false, "items": []}})),
            token(json!({"path": "a"})), token(json!({"path": "a", "expirationSeconds": 600})),
        ],
    });
    let container = json!({
        "args": [[], [""], ["a"]], "workingDir": ["", "/a"], "stdin": [false, true], "stdinOnce": [false, true],
        "tty": [false, true], "imagePullPolicy": ["", "Never"],
        "env": [
            [], [{"name": "A", "value": ""}], [{"name": "A", "value": "2000m"}], [{"name": "A", "value": "2"}],
            from(json!({"fieldRef": {"fieldPath": "metadata.name"}})),
            from(json!({"resourceFieldRef": {"resource": "limits.cpu"}})),
            from(json!({"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1000m"}})),
        ],
        "ports": [[], [{"containerPort": 1, "hostPort": 0, "name": ""}], [{"containerPort": 1, "protocol": "UDP"}]],
        "resources": [{}, {"limits": {}}, {"limits": {"cpu": 2}}, {"limits": {"cpu": "2000m"}}, {"limits": {"cpu": "2m"}},
            {"requests": {"memory": "1.5Gi", "cpu": 0}}, {"requests": {"memory": "1e9", "cpu": 0.1}}],
        "livenessProbe": [{"tcpSocket": {"port": 1}, "initialDelaySeconds": 0}, {"httpGet": {"port": 1, "path": ""}},
            {"httpGet": {"port": 1, "host": "", "httpHeaders": []}, "initialDelaySeconds": 5}],
        "securityContext": [{}, {"privileged": false}, {"readOnlyRootFilesystem": false}, {"capabilities": {"add": []}}],
        "volumeMounts": [[], mount(json!({"readOnly": false, "subPath": ""})), mount(json!({"readOnly": true}))],
    });
    [("/spec/template/spec", pod), ("/spec/template/spec/containers/0", container)]
}

/// Gives `count` of the optional fields another value, or takes them out.
fn vary(workload: &mut Value, count: usize, rng: &mut fastrand::Rng) {
    let all = optional_fields();
    for _ in 0..count {
        let (pointer, fields) = rng.choice(&all).unwrap();
        let (name, values) = rng.choice(fields.as_object().unwrap()).unwrap();
        let (parent, values) = (workload.pointer_mut(pointer).unwrap(), values.as_array().unwrap());
        // A mount needs its volume.
        match values.get(rng.usize(..values.len() + usize::from(name != "volumes"))) {
            Some(value) => parent[name] = value.clone(),
            None => drop(parent.as_object_mut().unwrap().remove(name)),
        }
    }
}

/// `TEMPLATE_SEED` replaces the seed.
#[tokio::test]
async fn any_pod_template_is_written_after_a_restart_only_if_it_has_changed_and_then_always() -> Result<()> {
    let mut rng =
        fastrand::Rng::with_seed(std::env::var("TEMPLATE_SEED").map_or(Ok(1), |seed| seed.parse())?);
    let mut rig = Rig::new().await?;
    let mut workloads = Vec::from_iter((0..40).map(|number| {
        let volumes = json!({"template": {"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}}});
        let mut workload =
            merged(deployment(&rig, volumes), json!({"metadata": {"name": format!("w{number}")}}));
        vary(&mut workload, number, &mut rng);
        workload
    }));
    for _release in 0..3 {
        workloads.iter_mut().for_each(|workload| vary(workload, rng.usize(1..3), &mut rng));
        rig.set_spec(json!({"children": workloads})).await?;
        start_and_settle(&mut rig, true).await?;
        for workload in &workloads {
            let stored = rig.scene.cluster.get(workload).await?.unwrap();
            let fresh = merged(workload.clone(), json!({"metadata": {"name": "fresh"}}));
            assert_eq!(
                stored["spec"],
                rig.scene.cluster.dry_run(&fresh).await?.object()["spec"],
                "{workload}"
            );
        }
        let (real, trials) = start_and_settle(&mut rig, true).await?;
        assert!(real == 0 && trials < workloads.len(), "{real} writes and {trials} dry runs");
    }
    Ok(())
}
