use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::*;

#[derive(Deserialize, Serialize)]
struct Widget {
    spec: Spec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Spec {
    size: Option<u32>,
    order: String,
    parts: Vec<Part>,
}

#[derive(Deserialize, Serialize)]
struct Part {
    name: String,
    count: Option<u32>,
}

#[tokio::test]
async fn a_validator_refuses_warns_and_reads_watches() -> Result<()> {
    let stage = Stage::new().await?;
    let (scene, cluster) = (&stage.scene, stage.scene.cluster);
    let _replica = stage
        .start(|manager| {
            let gadgets = manager.watch(scene.describe("Gadget").plural("gadgets"))?;
            let mut webhooks = stage.webhooks(manager);
            let hook =
                stage.hook::<Widget>().operations([Operation::Create, Operation::Update, Operation::Delete]);
            webhooks.validate(hook, gadgets, |widget, admission, gadgets| async move {
                if gadgets.installed()?.is_none() {
                    admission.warn("Gadgets are not installed,\nso \"tls\" will wait");
                }
                let (user, old) = (admission.user().username.clone().unwrap(), admission.old()?);
                match admission.operation() {
                    Operation::Delete if widget.spec.order == "keep" => Err("it is to be kept".into()),
                    _ if old.is_some_and(|old| old.spec.size > widget.spec.size) => {
                        Err(format!("{user} cannot shrink it (dry run: {})", admission.is_dry_run()).into())
                    }
                    _ => Ok(()),
                }
            })?;
            Ok(webhooks)
        })
        .await?;
    let (small, large) =
        (stage.widget(json!({"size": 1})), stage.widget(json!({"size": 2, "order": "keep"})));
    let warns =
        async |lines: &[&str]| cluster.dry_run(&large).await.is_ok_and(|answer| answer.warnings() == lines);
    eventually("the warning", || warns(&["Gadgets are not installed, so \"tls\" will wait"])).await?;
    scene.install("Gadget").await?;
    eventually("no warning", || warns(&[])).await?;

    cluster.apply(&large).await?;
    let name = format!("admission webhook \"widgets.v1.{}\" denied the request: ", scene.group);
    assert!(
        refusal(cluster.apply(&small).await)
            .contains(&format!("{name}admin cannot shrink it (dry run: false)"))
    );
    assert!(refusal(cluster.dry_run(&small).await).contains("(dry run: true)"));
    assert!(refusal(cluster.delete(&large).await).contains("it is to be kept"));
    cluster.patch(&large, json!({"spec": {"order": null}})).await?;
    Ok(cluster.delete(&large).await?)
}

#[tokio::test]
async fn defaults_leave_alone_what_the_type_does_not_know() -> Result<()> {
    let stage = Stage::new().await?;
    let _replica = stage
        .start(|manager| {
            let mut webhooks = stage.webhooks(manager);
            webhooks.mutate(stage.hook::<Widget>(), 3, |mut widget, _, size| async move {
                widget.spec.size.get_or_insert(size);
                widget.spec.parts.iter_mut().for_each(|part| part.count = part.count.or(Some(1)));
                widget.spec.parts.retain(|part| part.name != "retired");
                Ok(widget)
            })?;
            Ok(webhooks)
        })
        .await?;
    let parts =
        json!([{"name": "retired", "x": 0}, {"name": "a", "x/~": 1}, {"name": "b", "count": 5, "x": 2}]);
    let sent = stage.widget(json!({"newer": {"ratio": 0.1, "large": 9007199254740993u64}, "parts": parts}));
    let cluster = stage.scene.cluster;
    eventually("a default", || async {
        cluster.dry_run(&sent).await.is_ok_and(|answer| answer.object()["spec"]["size"] == 3)
    })
    .await?;
    let parts = json!([{"name": "a", "count": 1, "x/~": 1}, {"name": "b", "count": 5, "x": 2}]);
    assert_eq!(
        cluster.apply(&sent).await?["spec"],
        merged(sent["spec"].clone(), json!({"size": 3, "parts": parts}))
    );
    Ok(())
}

#[tokio::test]
async fn a_panic_a_time_out_and_an_object_that_does_not_decode_refuse_that_request_alone() -> Result<()> {
    let stage = Stage::new().await?;
    let (scene, cluster) = (&stage.scene, stage.scene.cluster);
    let older = json!({"metadata": {"finalizers": ["a.test/hold"]}, "spec": {"size": "hunter2"}});
    let older = scene.create_with("Widget", "older", older).await?;
    let (entered, release) =
        (std::sync::Arc::new(tokio::sync::Notify::new()), std::sync::Arc::new(tokio::sync::Notify::new()));
    let replica = stage
        .start(|manager| {
            let (mut webhooks, hook) = (stage.webhooks(manager), stage.hook::<Widget>());
            let state = (entered.clone(), release.clone());
            // A refusal must not depend on the failure policy.
            webhooks.validate(
                hook.timeout(Duration::from_secs(10)).fail_open(),
                state,
                |widget, admission, state| async move {
                    admission.warn("seen");
                    match widget.spec.order.as_str() {
                        "panic" => panic!("as ordered"),
                        "hang" => std::future::pending().await,
                        "wait" => {
                            state.0.notify_one();
                            state.1.notified().await;
                        }
                        _ => {}
                    }
                    Ok(())
                },
            )?;
            Ok(webhooks)
        })
        .await?;
    stage.until_witnessed().await?;

    let send = async |spec: Value| cluster.dry_run(&stage.widget(spec)).await;
    let others = async {
        assert!(refusal(send(json!({"order": "panic"})).await).contains("the webhook panicked"));
        let undecodable = refusal(send(json!({"size": "hunter2"})).await);
        assert!(
            undecodable.contains("does not decode: expected u32 at spec.size")
                && !undecodable.contains("hunter2")
        );
        let deep = (0..200).fold(json!(1), |inner, _| json!({"a": inner}));
        assert!(refusal(send(deep).await).contains("recursion limit exceeded"));
        assert!(stage.is_witnessed().await);
    };
    let (hanging, ()) = tokio::join!(send(json!({"order": "hang"})), others);
    assert!(refusal(hanging).contains("did not finish in 9s"));
    let counted = ["panic", "timeout", "undecodable"]
        .map(|cause| replica.count("dynwatch_webhook_refusals_total", cause));
    assert_eq!(counted, [1.0, 1.0, 2.0]);
    assert_eq!(replica.count("controller_runtime_webhook_panics_total", ""), 1.0);
    assert_eq!(replica.count("controller_runtime_webhook_latency_seconds_count", ""), replica.answered());
    assert_eq!(
        (logged(&[&scene.ns, "does not decode"]).len(), logged(&[&scene.ns, "hunter2"]).len()),
        (2, 0)
    );

    // What is stored may not fit, and must still be able to go, or to be mended.
    cluster.patch(&older, json!({"metadata": {"finalizers": null}})).await?;
    assert!(
        refusal(cluster.patch(&older, json!({"metadata": {"labels": {"a": "b"}}})).await)
            .contains("does not decode")
    );
    cluster.patch(&older, json!({"spec": {"size": 1}})).await?;

    // A request under way outlasts the shutdown.
    let manager = replica.manager.clone();
    let stopping = async {
        entered.notified().await;
        assert_eq!(replica.count("controller_runtime_webhook_requests_in_flight", ""), 1.0);
        let releasing = async {
            until("the shutdown", || manager.check_ready().is_err()).await?;
            release.notify_one();
            Ok(())
        };
        tokio::try_join!(replica.running.stop(), releasing)
    };
    let (answer, stopped) = tokio::join!(send(json!({"order": "wait"})), stopping);
    stopped?;
    assert_eq!(answer?.warnings(), ["seen"]);
    assert!(send(json!({"order": "panic"})).await?.warnings().is_empty(), "it fails open");
    Ok(())
}

#[tokio::test]
async fn a_hook_gets_only_what_it_selects_and_never_blocks_the_operators_own_namespace() -> Result<()> {
    let stage = Stage::new().await?;
    let (scene, cluster) = (&stage.scene, stage.scene.cluster);
    let (chosen, other) = (scene.other_namespace("chosen").await?, scene.other_namespace("other").await?);
    let _replica = stage
        .start(|manager| {
            let mut webhooks = stage.webhooks(manager);
            let hook = Hook::<ConfigMap>::typed()
                .labels("team in (a)")
                .namespaces([&scene.ns, &chosen.to_uppercase()]);
            webhooks.validate(hook, (), |_, _, ()| async { Err("no".into()) })?;
            Ok(webhooks)
        })
        .await?;
    let is_allowed = async |namespace: &str, team: &str| {
        let map = merged(config_map(namespace, "a"), json!({"metadata": {"labels": {"team": team}}}));
        cluster.dry_run(&map).await.is_ok()
    };
    eventually("a refusal", || async { !is_allowed(&chosen, "a").await }).await?;
    assert!(
        is_allowed(&chosen, "b").await && is_allowed(&other, "a").await && is_allowed(&scene.ns, "a").await
    );
    Ok(())
}

#[tokio::test]
async fn malformed_hooks_and_options_are_refused_at_once() -> Result<()> {
    let manager = Manager::offline("operators", "test").build()?;
    let new = || Webhooks::new(&manager, Address::service("hooks", 443).unwrap());
    let (hook, mut webhooks) = (Hook::<ConfigMap>::typed, new());
    let mut add = |hook| webhooks.mutate(hook, (), |map, _, ()| async { Ok(map) });
    add(hook())?;
    for (malformed, cause) in [
        (hook(), "there is one already"),
        (hook().operations([Operation::Delete]), "for validation, Delete"),
        (hook().operations([]), "operations"),
        (hook().timeout(Duration::from_secs(31)), "from 1 to 30"),
        (hook().labels("a in b").fail_open(), "selector"),
        (hook().namespaces(["a b"]), "invalid namespace"),
        (hook().namespaces([""; 0]), "no namespace"),
    ] {
        assert!(refusal(add(malformed)).contains(cause), "{cause}");
    }
    assert!(refusal(Address::service("a.b", 443)).contains("may not contain '.'"));
    let with = |certificates| refusal(new().certificates(certificates).serve(LOOPBACK.into()));
    assert!(with(Certificates::generated(Duration::MAX)).contains("20 years"));
    assert!(with(Certificates::default().ca_file("ca.crt")).contains("their own CA"));
    assert!(
        refusal(new().require_client_certificate("text").serve(LOOPBACK.into())).contains("no certificate")
    );
    new().serve(LOOPBACK.into())?;
    assert!(refusal(new().serve(LOOPBACK.into())).contains("serves webhooks already"));
    Ok(())
}
