//! Each pass knows why it runs.

use std::{sync::Arc, time::Duration};

use crate::support::*;

/// The causes of each pass, as they print.
#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<String>>>);

impl Heard {
    fn note(&self, causes: &Causes) {
        self.0.lock().push(causes.to_string());
    }

    /// Waits for a pass with this cause, and forgets all up to that one.
    async fn of(&self, cause: &str) -> Result<String> {
        let find = || self.0.lock().iter().position(|causes| causes.split("; ").any(|one| one == cause));
        until(cause, || find().is_some())
            .await
            .map_err(|error| error.context(format!("{:?}", self.0.lock())))?;
        let position = find().unwrap();
        Ok(self.0.lock().drain(..=position).next_back().unwrap())
    }
}

#[tokio::test(start_paused = true)]
async fn each_sort_of_cause_reaches_the_context_the_span_and_the_metric() -> Result<()> {
    let scene = Scene::in_memory().await?;
    let (manager, heard, ns) = (scene.manager(), Heard::default(), &scene.ns);
    scene.install("App").await?;
    scene.create("App", "a").await?;
    let (apps, widgets, maps) =
        (scene.watch(&manager, "App"), scene.watch(&manager, "Widget"), scene.config_maps(&manager));
    let (trigger, mut triggers) = tokio::sync::mpsc::unbounded_channel();
    let keys = futures::stream::poll_fn(move |cx| triggers.poll_recv(cx));
    let controller = Controller::new("causes", &apps).owns(&maps).uses(&widgets).triggered_by(keys);
    let (notes, endings) = (heard.clone(), Arc::new(Mutex::new(Vec::<Result<Action, Failure>>::new())));
    manager.add_fn(controller, (maps, endings.clone()), move |_, cx, (maps, endings)| {
        let notes = notes.clone();
        async move {
            cx.apply(&maps, named("child")).await?;
            cx.get(Watch::<k8s_openapi::api::core::v1::Secret>::typed(), cx.key().namespace(), "read")
                .await?;
            let ending = endings.lock().pop_if(|_| cx.causes().to_string().contains("trigger"));
            notes.note(cx.causes());
            ending.unwrap_or(Ok(Action::done()))
        }
    })?;
    let _running = run(&manager);

    assert_eq!(heard.of("start").await?, "start");
    heard.of(&format!("ConfigMap {ns}/child added")).await?;
    scene.patch("App", "a", json!({"spec": {"size": 1}})).await?;
    heard.of(&format!("App {ns}/a updated")).await?;
    scene.delete("ConfigMap", "child").await?;
    heard.of(&format!("ConfigMap {ns}/child deleted")).await?;
    scene.cluster.apply(&crate::examples::webapp::child("v1", "Secret", ns, "read")).await?;
    heard.of(&format!("Secret {ns}/read added")).await?;
    let crd = scene.install("Widget").await?;
    heard.of("Widget is Ready").await?;
    scene.cluster.uninstall(&crd).await?;
    heard.of("Widget is Absent").await?;
    for (ending, cause) in
        [(Err("no".into()), "retry"), (Ok(Action::requeue_after(Duration::from_millis(20))), "timer")]
    {
        endings.lock().push(ending);
        trigger.send(Key::new(ns, "a"))?;
        heard.of("trigger").await?;
        heard.of(cause).await?;
    }

    let deleted = format!("causes=ConfigMap {ns}/child deleted");
    let lines = logged(&["created ConfigMap", ns]).concat().replace(|c: char| c.is_control(), "");
    assert!(
        ["[0m", "[1m", "[2m", "[3m"]
            .iter()
            .fold(lines, |text, colour| text.replace(colour, ""))
            .contains(&deleted)
    );
    let count = |cause| {
        metric(&manager.metrics(), "dynwatch_reconcile_causes_total", &[&format!("cause=\"{cause}\"")])
    };
    assert_eq!(
        ["start", "trigger", "retry", "timer", "resync"].map(count),
        [1.0, 2.0, 1.0, 1.0, 0.0].map(Some)
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn what_comes_during_a_pass_is_merged_up_to_the_limit_and_the_rest_is_counted() -> Result<()> {
    let scene = Scene::in_memory().await?;
    let (manager, heard, gate) = (scene.manager(), Heard::default(), Arc::new(tokio::sync::Mutex::new(())));
    scene.install("App").await?;
    let app = scene.create("App", "a").await?;
    let (apps, maps, closed) = (scene.watch(&manager, "App"), scene.config_maps(&manager), gate.lock().await);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    // A mapper runs after the owners have been queued.
    let controller = Controller::new("merged", &apps).owns(&maps).watches(&maps, move |map| {
        noted.lock().push(map.name().to_owned());
        None
    });
    manager.add_fn(controller, (heard.clone(), gate.clone()), |_, cx, (heard, gate)| async move {
        heard.note(cx.causes());
        drop(gate.lock().await);
        Ok(Action::done())
    })?;
    let _running = run(&manager);
    heard.of("start").await?;
    for number in 0..11 {
        scene.create_with("ConfigMap", &format!("m{number}"), owned_by(&app)).await?;
    }
    until("the last event", || seen.lock().contains(&"m10".into())).await?;
    drop(closed);

    let expected = Vec::from_iter((0..8).map(|number| format!("ConfigMap {}/m{number} added", scene.ns)));
    assert_eq!(heard.of("and 3 more").await?, expected.join("; ") + "; and 3 more");
    assert_eq!(metric(&manager.metrics(), "dynwatch_reconcile_causes_total", &["\"more\""]), Some(3.0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_late_kind_and_the_resync_are_causes_for_objects_and_for_worlds() -> Result<()> {
    let scene = Scene::in_memory().await?;
    let (manager, objects, worlds) = (scene.manager(), Heard::default(), Heard::default());
    let (apps, resync) = (scene.watch(&manager, "App"), Duration::from_secs(1));
    manager.add_fn(
        Controller::new("objects", &apps).resync(resync),
        objects.clone(),
        |_, cx, heard| async move {
            heard.note(cx.causes());
            Ok(Action::done())
        },
    )?;
    let heard = worlds.clone();
    let controller = WorldController::new("world").watches(&apps).debounce(Duration::ZERO, Duration::ZERO);
    manager.add_world(controller.resync(resync), move |world: World| {
        heard.note(world.causes());
        async { Ok(()) }
    })?;
    let _running = run(&manager);
    worlds.of("start").await?;
    scene.install("App").await?;
    worlds.of("App is Ready").await?;
    scene.create("App", "a").await?;
    for heard in [objects, worlds] {
        let causes = heard.of(&format!("App {}/a added", scene.ns)).await?;
        assert!(!causes.contains("start"), "{causes}");
        heard.of("resync").await?;
    }
    Ok(())
}

#[tokio::test]
async fn requests_are_counted_and_timed_also_those_of_the_client() -> Result<()> {
    let scene = Scene::new().await?;
    let (manager, proxy) = scene.proxied().await?;
    let (maps, _running) = (scene.config_maps(&manager), run(&manager));
    reach(&maps, State::Ready).await?;
    let api = kube::Api::<ConfigMap>::namespaced(manager.client(), &scene.ns);
    assert!(api.delete("none", &Default::default()).await.is_err());
    let _stalled = proxy.inject(Fault::stall(), Request::is_write);
    let deleting = async { api.delete("none", &Default::default()).await };
    tokio::select! {
        _ = deleting => panic!("it was not stalled"),
        sent = until("the request", || proxy.count(Request::is_write) == 2) => sent?,
    }

    let host = format!("host=\"{}\"", proxy.config().cluster_url.authority().unwrap());
    let total = |labels: [&str; 2]| {
        metric(&manager.metrics(), "rest_client_requests_total", &[labels[0], labels[1], &host])
    };
    assert_eq!([total(["\"404\"", "DELETE"]), total(["<error>", "DELETE"])], [Some(1.0); 2]);
    assert!(total(["\"200\"", "GET"]) >= Some(2.0));
    let timed =
        metric(&manager.metrics(), "rest_client_request_duration_seconds_count", &["verb=\"DELETE\""]);
    assert_eq!(timed, Some(2.0));
    Ok(())
}
