//! A user's own metrics, readiness checks and leader's tasks.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn own_metrics_are_added_and_a_broken_source_spoils_no_other() -> Result<()> {
    let manager = Scene::in_memory().await?.manager();
    manager.add_metrics(|| Ok("backups_total{db=\"a\"} 3".into()))?;
    manager.add_metrics(|| Err("no encoder".into()))?;
    manager.add_metrics(|| panic!("a bug"))?;
    manager.add_metrics(|| Ok("restores_total{db=\"a\"} 1\n".into()))?;
    let text = manager.metrics();
    assert!(text.ends_with("\nbackups_total{db=\"a\"} 3\nrestores_total{db=\"a\"} 1\n"), "{text}");
    let counts = [("dynwatch_skipped_total", "metrics"), ("dynwatch_panics_total", "user")];
    assert_eq!(counts.map(|(name, label)| metric(&text, name, &[label])), [Some(1.0); 2]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_own_check_decides_readiness_and_not_health() -> Result<()> {
    let (manager, is_up) = (Scene::in_memory().await?.manager(), Arc::new(AtomicBool::new(true)));
    let flag = is_up.clone();
    manager.add_ready_check(" storage ", move || {
        if flag.load(SeqCst) { Ok(()) } else { Err("no\nanswer".into()) }
    })?;
    assert!(manager.add_ready_check(" ", || Ok(())).is_err());
    let running = run(&manager);
    until("readiness", || manager.check_ready().is_ok()).await?;
    is_up.store(false, SeqCst);
    manager.add_ready_check("buggy", || panic!("a bug"))?;
    assert_eq!(manager.check_ready().unwrap_err().to_string(), "storage: no answer\nbuggy: it panicked");
    assert!(manager.check_health().is_ok());
    running.stop().await?;
    assert!(matches!(manager.add_ready_check("late", || Ok(())), Err(Error::Stopped { .. })));
    Ok(())
}

type Log = Arc<Mutex<Vec<String>>>;

struct NotesEnd(Log, &'static str);

impl Drop for NotesEnd {
    fn drop(&mut self) {
        self.0.lock().push(format!("{} ends", self.1));
    }
}

#[tokio::test]
async fn a_leaders_task_runs_on_one_replica_at_a_time() -> Result<()> {
    let (scene, log) = (Scene::new().await?, Log::default());
    let replica = async |name: &'static str| {
        let (proxy, log) = (Proxy::start(scene.config()).await?, log.clone());
        let second = Duration::from_secs(1);
        let election = LeaderElection::new().namespace(&scene.ns).identity(name).timing(
            5 * second,
            3 * second,
            second / 4,
        );
        let manager = builder(proxy.config()).leader_election(election).build()?;
        manager.add_leader_task("backups", move || {
            log.lock().push(format!("{name} begins"));
            let notes_end = NotesEnd(log.clone(), name);
            async move { (std::future::pending().await, notes_end).0 }
        })?;
        anyhow::Ok((run(&manager), proxy))
    };
    let lines = |count| {
        until("the log", {
            let log = log.clone();
            move || log.lock().len() >= count
        })
    };
    let (_first, proxy) = replica("first").await?;
    lines(1).await?;
    let (second, _proxy) = replica("second").await?;
    let outage = proxy.inject(Fault::status(503, "down"), Request::is_write);
    lines(3).await?;
    drop(outage);
    second.stop().await?;
    lines(5).await?;
    assert_eq!(*log.lock(), ["first begins", "first ends", "second begins", "second ends", "first begins"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_leaders_task_starts_again_after_a_failure_or_a_panic_unless_that_is_terminal() -> Result<()> {
    let (scene, starts) = (Scene::in_memory().await?, Arc::new(AtomicU32::new(0)));
    let ((manager, proxy), count) = (scene.proxied().await?, starts.clone());
    let _watch = scene.watch(&manager, "Absent");
    manager.add_leader_task(&scene.ns, move || {
        let start = count.fetch_add(1, SeqCst);
        async move {
            match start {
                0 => panic!("a bug"),
                1 | 2 => Err("down".into()),
                _ => Err(Terminal::new("hopeless").into()),
            }
        }
    })?;
    let _running = run(&manager);
    until("the last start", || starts.load(SeqCst) == 4).await?;
    polls(&proxy, 8).await?;
    assert_eq!(metric(&manager.metrics(), "dynwatch_leader_task_failures_total", &[&scene.ns]), Some(4.0));
    assert_eq!(logged(&[&scene.ns, "task failed: down"]).len(), 1);
    Ok(())
}
