use kube::{ResourceExt, core::Object};

use super::*;

const OURS: &str = r#"dynwatch_panics_total{code="dynwatch"}"#;
const USERS: &str = r#"dynwatch_panics_total{code="user"}"#;

impl Rig {
    fn panic_once_on(&self, part: &'static str) {
        let mut is_armed = true;
        self.server.panic_on(move |request| request.contains(part) && std::mem::take(&mut is_armed));
    }
}

#[tokio::test(start_paused = true)]
async fn each_task_starts_again_after_a_panic() {
    for request in [
        "GET /apis ",
        "GET /apis/example.com/v1 ",
        "/customresourcedefinitions?watch",
        "/widgets?watch",
        "PUT /apis/coordination",
        "/widgets/a/status",
    ] {
        let rig = Rig::start();
        rig.put("a", 1);
        sleep(SECOND).await;
        rig.panic_once_on(request);
        rig.server.uninstall("gadgets");
        sleep(150 * SECOND).await;
        assert_eq!(rig.metric(OURS), 1, "{request}");

        let before = rig.server.count(request);
        rig.server.install("gadgets");
        rig.put("a", 2);
        sleep(150 * SECOND).await;
        assert!(rig.server.count(request) > before, "{request} was never sent again");
        assert_eq!((rig.copied("a"), rig.deleted.lock().len()), (json!(2), 0), "{request}");
        assert!(rig.manager.is_leader() && rig.manager.check_health().is_ok(), "{request}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_keeps_panicking_is_unknown_and_unhealthy_and_then_misses_nothing() {
    let rig = Rig::start();
    rig.put("a", 1);
    rig.put("b", 1);
    sleep(SECOND).await;
    rig.server.panic_on(|request| request.contains("/widgets?"));
    sleep(150 * SECOND).await;
    assert!(rig.widgets.installed().is_err());
    assert_eq!(rig.manager.check_health().unwrap_err().to_string(), "a watch keeps panicking");

    rig.server.delete("widgets", "a");
    rig.put("b", 2);
    rig.server.panic_on(|_| false);
    sleep(75 * SECOND).await;
    assert_eq!((rig.copied("b"), rig.deleted.lock().clone()), (json!(2), vec!["a".into()]));
    assert!(rig.manager.check_health().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_task_that_cannot_start_again_fails_the_health_check_for_good() {
    let rig = Rig::start();
    rig.manager.core().runtime.tasks.spawn("the queue", async { panic!("a planted bug") });
    sleep(600 * SECOND).await;
    assert_eq!(rig.manager.check_health().unwrap_err().to_string(), "the queue has panicked");
    assert!(rig.manager.check_ready().is_err());
}

#[derive(Clone)]
struct Touchy;

impl<'de> serde::Deserialize<'de> for Touchy {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        assert_ne!(String::deserialize(input)?, "bad", "a user's bug");
        Ok(Self)
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_deserialize_or_an_index_costs_one_object() {
    let rig = Rig::start();
    let watch = Watch::<Object<Touchy, Value>>::of(kind("Widget")).index("all", |widget| {
        assert_ne!(widget.name_any(), "unindexed", "a user's bug");
        ["all".into()]
    });
    let widgets = rig.manager.watch(watch).unwrap();
    for (name, spec) in [("before", "good"), ("undecoded", "bad"), ("unindexed", "good"), ("after", "good")] {
        rig.server.write("widgets", name, &json!({"spec": spec}));
        sleep(SECOND).await;
    }
    let cache = widgets.installed().unwrap().unwrap();
    let indexed = cache.indexed("all", "all").unwrap();
    assert_eq!(Vec::from_iter(indexed.iter().map(Entry::name)), ["after", "before"]);
    assert!(matches!(cache.get("ns", "undecoded"), Err(Error::Decode { .. })));
    assert_eq!((cache.len(), widgets.availability().state()), (4, State::Ready));
    assert!(rig.metric(USERS) > 0 && rig.metric(OURS) == 0 && rig.manager.check_health().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_readiness_rule_or_a_description_costs_one_object() {
    let rig = Rig::start();
    let judged = Watch::dynamic(kind("Gadget")).readiness(|_| panic!("a user's bug"));
    let (gadgets, seen) = (rig.manager.watch(judged).unwrap(), Arc::new(Mutex::new(Vec::new())));
    let judge = Controller::new("judge", &rig.widgets).descendants(&gadgets);
    let note = async |_, cx: Context<DynamicObject>, seen: Arc<Mutex<Vec<Readiness>>>| {
        *seen.lock() = cx.children()?.iter().map(|child| child.readiness().clone()).collect();
        Ok(Action::done())
    };
    rig.manager.add_fn(judge, seen.clone(), note).unwrap();
    let describe = |kind: Kind| {
        assert_ne!(kind.name(), "Gadget", "a user's bug");
        Watch::metadata(kind)
    };
    let set = rig.manager.watch_set("*.example.com".parse().unwrap(), describe).unwrap();
    rig.put("a", 1);
    sleep(SECOND).await;

    assert!(matches!(seen.lock()[..], [Readiness::Unknown(_)]));
    assert_eq!(Vec::from_iter(set.members().unwrap().iter().map(|member| member.kind().name())), ["Widget"]);
    assert!(rig.metric(USERS) >= 2 && rig.metric(OURS) == 0 && rig.manager.check_health().is_ok());
}
