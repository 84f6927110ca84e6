use super::*;
use crate::base::clock;

/// Runs an operator through `minutes` of changes, and gives each request with its time.
async fn simulate(start: fn() -> Rig, seed: u64, minutes: u64) -> Vec<(Duration, String)> {
    fastrand::seed(seed);
    clock::set_wall(std::time::SystemTime::UNIX_EPOCH);
    let (began, rig) = (clock::now(), start());
    for minute in 0..minutes {
        (0..3).for_each(|number| rig.put(&format!("w{}", (minute + number) % 5), minute));
        match minute % 10 {
            3 => rig.server.uninstall("gadgets"),
            6 => rig.server.install("gadgets"),
            _ => {}
        }
        sleep(60 * SECOND).await;

        let (name, is_installed) = (format!("w{}", minute % 5), !(3..6).contains(&(minute % 10)));
        assert_eq!(rig.copied(&name), json!(is_installed.then_some(minute)));
        assert_eq!(rig.gadgets.installed().unwrap().is_some(), is_installed);
        let condition = &rig.server.get("widgets", &name)["status"]["conditions"][0];
        assert_eq!(condition["status"] == "True", is_installed);
        assert!(rig.manager.is_leader() && rig.manager.check_ready().is_ok());
    }
    rig.server.requests().into_iter().map(|(at, line)| (at - began, line)).collect()
}

fn on_a_paused_clock<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(test)
}

#[test]
fn a_manager_runs_for_a_simulated_hour() {
    let requests = on_a_paused_clock(simulate(|| Rig::start_with(|options| options), 1, 60));
    let polls = requests.iter().filter(|(_, line)| line.starts_with("GET /apis ")).count();
    assert!((1800..=1801).contains(&polls), "{polls}");
    // The wall clock has kept pace: the Gadgets last came back in minute 56.
    assert!(requests.iter().any(|(_, line)| line.contains(r#""lastTransitionTime":"1970-01-01T00:56:00Z"#)));
}

#[test]
fn a_seed_repeats_every_request_and_its_time() {
    let [first, again, other] = [1, 1, 2].map(|seed| on_a_paused_clock(simulate(Rig::start, seed, 8)));
    assert_eq!(first.iter().zip(&again).find(|(first, again)| first != again), None);
    assert!(first.len() == again.len() && first != other);
}

#[tokio::test(start_paused = true)]
async fn a_kind_that_flaps_faster_than_any_real_server_is_throttled() {
    let rig = Rig::start();
    for _ in 0..769 {
        rig.server.uninstall("gadgets");
        rig.server.install("gadgets");
        sleep(Duration::from_millis(13)).await;
    }
    let (lists, listings) =
        (rig.server.count("/gadgets?limit=500"), rig.server.count("GET /apis/example.com "));
    assert!((30..=11 + 5 * 10).contains(&lists), "{lists}");
    assert!((100..=41 + 20 * 10).contains(&listings), "{listings}");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_remembered_of_objects_that_have_gone() {
    let rig = Rig::start();
    (0..50).for_each(|number| rig.put(&format!("w{number}"), 1));
    sleep(SECOND).await;
    assert_eq!(rig.metric("dynwatch_remembered_objects"), 50);
    (0..20).for_each(|number| rig.server.delete("widgets", &format!("w{number}")));
    sleep(SECOND).await;
    assert_eq!(rig.metric("dynwatch_remembered_objects"), 30);
    rig.server.uninstall("widgets");
    sleep(5 * SECOND).await;
    assert_eq!((rig.metric("dynwatch_remembered_objects"), rig.deleted.lock().len()), (0, 50));
}
