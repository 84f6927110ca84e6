use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;

/// tracing decides once per process whether a log line is wanted, so the test runs in a process of its own.
#[tokio::test]
async fn our_requests_are_muted_and_the_users_own_are_still_logged() {
    const IS_ALONE: &str = "DYNWATCH_TEST_IS_ALONE";
    static LINES: AtomicUsize = AtomicUsize::new(0);
    if std::env::var_os(IS_ALONE).is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        let output = alone
            .args(["--exact", std::thread::current().name().unwrap()])
            .env(IS_ALONE, "1")
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        return assert!(printed.contains(" 1 passed"), "{printed}");
    }
    let count = || {
        LINES.fetch_add(1, SeqCst);
        std::io::sink()
    };
    tracing_subscriber::fmt().with_env_filter("kube_client=error").with_writer(count).init();
    // Nothing can listen on port 0.
    let mut config = kube::Config::new(http::Uri::from_static("http://127.0.0.1:0"));
    config.root_cert = Some(Vec::new());
    let manager = Manager::builder(config, "test").build().unwrap();
    let widgets = manager.watch(Watch::dynamic(kind("Widget"))).unwrap();
    let client = manager.client();
    manager.run(widgets.wait_for(State::Failing)).await.unwrap();
    assert_eq!(LINES.load(SeqCst), 0);

    client.apiserver_version().await.unwrap_err();
    assert_eq!(LINES.load(SeqCst), 1);
}
