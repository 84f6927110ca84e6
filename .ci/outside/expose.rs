//! The test of the project that `install` makes from the README.

use std::process::{Child, Command};

use dynwatch_testkit::{Cluster, Crd};
use serde_json::json;

struct Operator(Child);

impl Drop for Operator {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

#[tokio::test]
async fn a_route_follows_its_crd() -> Result<(), Box<dyn std::error::Error>> {
    let cluster = Cluster::start().await?;
    let kubeconfig = cluster.kubeconfig(&cluster.config())?;
    let _operator =
        Operator(Command::new(env!("CARGO_BIN_EXE_expose")).env("KUBECONFIG", kubeconfig).spawn()?);
    let metadata = json!({"name": "shop", "labels": {"expose": "true"}});
    let spec = json!({"ports": [{"port": 80}]});
    cluster
        .apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}))
        .await?;
    let routes = Crd::new("route.openshift.io", "Route", "routes");
    cluster.install(&routes).await?;
    let route = cluster.wait_for(&routes.object("default", "shop"), |route| !route.is_null()).await?;
    assert_eq!(route["spec"]["to"]["name"], "shop");
    Ok(())
}
