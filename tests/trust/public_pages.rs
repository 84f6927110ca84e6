//! The pages that anyone can fetch name no tenant's object.

use k8s_openapi::api::core::v1::Secret;

use super::*;

#[tokio::test]
async fn what_passes_have_read_is_named_only_to_those_who_may_see_the_history() -> Result<()> {
    let scene = Scene::new().await?;
    scene.install("App").await?;
    scene.create("App", "a").await?;
    let (user, tenant) = (scene.user().await?, scene.other_namespace("tenant").await?);
    user.grant(None, &format!("*.{}", scene.group), OPERATE).await?;
    user.grant(Some(&tenant), "secrets", OPERATE).await?;
    let manager = builder(user.config()).history(1, 1).build()?;
    // It is forbidden, and its message names the namespace.
    let maps = manager.watch(Watch::<ConfigMap>::typed().namespace_set(&NamespaceSet::new([&tenant])?))?;
    let namespace = tenant.clone();
    let journal = add(&manager, Controller::new("apps", &scene.watch(&manager, "App")), move |_, cx| {
        let namespace = namespace.clone();
        async move {
            cx.get(Watch::<Secret>::typed(), &namespace, "merger-plans").await?;
            cx.list(Watch::<Secret>::typed().labels("deal=merger").namespaces([&namespace])).await?;
            let _forbidden = cx.get(Watch::<ConfigMap>::typed(), &namespace, "merger-date").await;
            Ok(Action::done())
        }
    });
    let (address, _running) = (manager.serve("127.0.0.1:0".parse()?)?, run(&manager));
    journal.reconciled("a").await?;
    says(&maps, State::Forbidden, &tenant).await?;
    until("a claim that is forbidden", || {
        manager.watch_statuses().iter().any(|watch| watch.is_claimed() && watch.state() == State::Forbidden)
    })
    .await?;

    let page = async |from, path| anyhow::Ok(fetch(from, address, path).await?.1);
    for (path, tells) in
        [("/debug/watches", "Secret"), ("/readyz", "is Forbidden"), ("/metrics", "ConfigMap")]
    {
        let page = page("127.0.0.1", path).await?;
        assert!(
            page.contains(tells) && !page.contains("merger") && !page.contains(&tenant),
            "{path}: {page}"
        );
    }
    assert!(manager.check_ready().unwrap_err().to_string().contains(&tenant));
    manager.serve_history(Callers::Loopback)?;
    assert!(page("127.0.0.1", "/debug/watches").await?.contains("merger-plans"));
    assert!(!page("127.0.0.2", "/debug/watches").await?.contains("merger"));
    Ok(())
}
