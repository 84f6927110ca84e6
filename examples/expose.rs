use dynwatch::{Action, Controller, Manager, Partial, Watch};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use serde_json::json;

/// Gives each Service labelled `expose` a Route, whenever Routes are served.
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt::init();
    let manager = Manager::builder(kube::Config::infer().await?, "expose").build()?;
    let services = manager.watch(Watch::<Service>::typed())?;
    let routes = manager.watch(Watch::dynamic("route.openshift.io/v1/Route".parse()?))?;

    let controller = Controller::new("routes", &services).owns(&routes);
    manager.add_fn(controller, routes, |service, cx, routes| async move {
        // `None`: not installed. `?`: not known right now, so this Service waits.
        if service.labels().contains_key("expose") && routes.installed()?.is_some() {
            let name = cx.key().name();
            let to = json!({"kind": "Service", "name": name});
            let route = json!({"metadata": {"name": name}, "spec": {"to": to}});
            cx.apply(&routes, Partial::new(route)).await?;
        }
        // Without the label, the Route goes.
        Ok(Action::done().prune())
    })?;
    Ok(manager.run(tokio::signal::ctrl_c()).await?)
}
