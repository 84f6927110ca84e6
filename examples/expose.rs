use dynwatch::{Action, Context, Controller, Failure, Handle, Manager, Partial, Reconciler, Watch};
use k8s_openapi::api::core::v1::Service;
use kube::core::DynamicObject;
use serde_json::json;
use std::sync::Arc;

/// Gives each Service labelled `expose=true` a Route, whenever Routes are served.
struct Expose {
    routes: Handle<DynamicObject>,
}

impl Reconciler<Service> for Expose {
    async fn reconcile(&self, _: Arc<Service>, cx: Context<Service>) -> Result<Action, Failure> {
        // `None`: not installed. `?`: not known right now, so this Service waits.
        if self.routes.installed()?.is_some() {
            let name = cx.key().name();
            let to = json!({"kind": "Service", "name": name});
            let route = json!({"metadata": {"name": name}, "spec": {"to": to}});
            cx.apply(&self.routes, Partial::new(route)).await?;
        }
        Ok(Action::done())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt::init();
    let manager = Manager::builder(kube::Config::infer().await?, "expose").build()?;
    let services = manager.watch(Watch::<Service>::typed().labels("expose=true"))?;
    let routes = manager.watch(Watch::dynamic("route.openshift.io/v1/Route".parse()?))?;
    manager.add(Controller::new("routes", &services).owns(&routes), Expose { routes })?;
    Ok(manager.run(tokio::signal::ctrl_c()).await?)
}
