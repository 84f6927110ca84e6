//! Malformed descriptions are refused at once, with their cause.

use std::time::Duration;

use crate::support::*;

fn offline() -> ManagerBuilder {
    builder(Config::new("http://127.0.0.1:1".parse().unwrap()))
}

#[track_caller]
fn refused<T>(result: Result<T, Error>, cause: &str) {
    let error = result.err().expect("it was accepted").to_string();
    assert!(error.contains(cause), "{error}");
}

#[tokio::test]
async fn watches() -> Result<()> {
    let (manager, maps) = (offline().build()?, Watch::<ConfigMap>::typed);
    refused(manager.watch(maps().labels("app=a b")), "label selector \"app=a b\"");
    refused(manager.watch(maps().fields("name")), "field selector");
    refused(manager.watch(maps().namespaces(["a/../b"])), "namespace \"a/../b\"");
    refused(manager.watch(maps().namespaces([""])), "it is empty");
    refused(manager.watch(maps().namespaces([""; 0])), "leave it out to watch all");
    refused(manager.watch(maps().index("i", |_| None).index("i", |_| None)), "already has one");
    refused(
        manager.watch_set(KindSelector::group("a.b")?, |kind| Watch::dynamic(kind).labels("=")),
        "label selector",
    );
    refused("example.com".parse::<KindSelector>(), "write *.group");
    refused(NamespaceSet::new(["a_b"]), "may not contain '_'");
    refused(manager.namespaces_matching("a=b")?.replace(["a"]), "follows a selector");

    let _same =
        [manager.watch(maps().namespaces([" Shop "]))?, manager.watch(maps().namespaces(["shop", "shop"]))?];
    assert_eq!(
        manager
            .watch_statuses()
            .iter()
            .filter(|status| status.watch() == "v1/ConfigMap namespaces=shop")
            .count(),
        1
    );
    Ok(())
}

#[tokio::test]
async fn managers() {
    refused(
        Manager::builder(Config::new("http://127.0.0.1:1".parse().unwrap()), "My Operator").build(),
        "manager name",
    );
    refused(offline().poll_interval(Duration::ZERO).build(), "poll interval");
    refused(offline().watch_timeout(Duration::MAX).build(), "watch time-out");
    refused(offline().max_message_bytes(1).build(), "64 KiB");
    refused(offline().concurrency(0).build(), "concurrency");
    let second = Duration::from_secs(1);
    refused(
        offline().leader_election(LeaderElection::new().timing(second, second, second)).build(),
        "longer than the next",
    );
    refused(offline().leader_election(LeaderElection::new().name("a b")).build(), "Lease name");
}

#[test]
fn building_outside_a_runtime() {
    refused(offline().build(), "tokio runtime");
}

#[tokio::test]
async fn controllers() -> Result<()> {
    let (manager, other) = (offline().build()?, offline().build()?);
    let watch = |manager: &Manager| manager.watch(Watch::dynamic("a.b/v1/Widget".parse().unwrap())).unwrap();
    let (widgets, foreign) = (watch(&manager), watch(&other));
    let add = |controller| manager.add(controller, Journal::default());
    refused(add(Controller::new(" ", &widgets)), "controller name");
    refused(add(Controller::new("a", &widgets).finalizer("example.com/clean up")), "invalid finalizer");
    refused(add(Controller::new("a", &widgets).concurrency(0)), "concurrency");
    refused(add(Controller::new("a", &widgets).resync(Duration::ZERO)), "resync");
    refused(add(Controller::new("a", &widgets).owns(&foreign)), "another manager");
    refused(
        add(Controller::new("a", &widgets).backoff(Duration::MAX, Duration::from_secs(1))),
        "longer than the longest",
    );
    refused(add(Controller::new("a", &widgets).filter(&foreign, |_, _| true)), "has not declared");
    let owner =
        Owner::new(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n", "uid": "1"}}))?;
    refused(manager.adopt(&owner, &foreign, Adoption::named(["a"])).await, "another manager");
    refused(Manager::offline("ns", "test").build()?.run(async {}).await, "offline");
    add(Controller::new("a/b", &widgets).timeout(Duration::MAX).resync(Duration::MAX))?;
    refused(add(Controller::new("a-b", &widgets)), "already has a controller named \"a/b\"");
    refused(manager.rbac(Rbac::new("ns", "account")), "Watch::plural");
    Ok(())
}
