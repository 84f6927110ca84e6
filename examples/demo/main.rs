mod actors;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Instant,
};

use anyhow::{Context as _, Result, bail};
use clap::Parser;
use dynwatch::{Action, Controller, Effect, History, Key, Manager, Reconciler};
use dynwatch_examples::webapp::{NAME, WebApp, WebAppSpec, WebApps};
use dynwatch_testkit::{Cluster, Crd, eventually, read_manifests};
use kube::CustomResourceExt;
use serde_json::Value;
use tokio::sync::watch;

const NAMESPACE: &str = "default";
const APP: &str = "shop";

/// Runs the WebApp operator on a real API server while Routes and cert-manager come and go.
#[derive(Parser)]
#[command(name = "demo")]
struct Args {
    /// Keeps the cluster and the operator up afterwards, until Ctrl-C, and prints the kubeconfig's path.
    #[arg(long)]
    keep: bool,
    /// Takes the Route and Certificate CRDs from the YAML files in this folder.
    #[arg(long, value_name = "DIR")]
    crds: Option<PathBuf>,
}

/// The Route and Certificate CRDs.
fn crds(folder: Option<&Path>) -> Result<[Value; 2]> {
    let stand_ins = [
        Crd::new("route.openshift.io", "Route", "routes"),
        Crd::new("cert-manager.io", "Certificate", "certificates"),
    ];
    let mut crds = [serde_json::to_value(&stand_ins[0])?, serde_json::to_value(&stand_ins[1])?];
    let Some(folder) = folder else { return Ok(crds) };
    let mut found = Vec::new();
    for file in folder.read_dir().with_context(|| format!("cannot read {}", folder.display()))? {
        let path = file?.path();
        if path.extension().is_some_and(|ending| {
            ["yaml", "yml", "json"].iter().any(|known| ending.eq_ignore_ascii_case(known))
        }) {
            found.extend(read_manifests(path)?);
        }
    }
    for crd in &mut crds {
        let name = &crd["metadata"]["name"];
        let Some(real) = found.iter().find(|manifest| manifest["metadata"]["name"] == *name) else {
            bail!("no file in {} holds the CRD {name}", folder.display());
        };
        *crd = real.clone();
    }
    Ok(crds)
}

struct Story<'a> {
    cluster: &'a Cluster,
    manager: Manager,
    operator: WebApps,
    tree: watch::Receiver<String>,
    began: Instant,
    last_act: Instant,
}

impl Story<'_> {
    fn act(&mut self, what: &str) {
        self.last_act = Instant::now();
        println!("{:>5.1} s  {what}", self.began.elapsed().as_secs_f64());
    }

    /// Waits for something to follow from the last act, and tells how long that took.
    async fn then(&self, what: &str, happened: impl Fn(&WebApps) -> Result<bool>) -> Result<()> {
        eventually(what, || async { happened(&self.operator).unwrap_or(false) }).await?;
        println!("{:>15} ms  {what}", format!("+{}", self.last_act.elapsed().as_millis()));
        Ok(())
    }

    async fn then_condition(&self, type_: &str, status: &str) -> Result<()> {
        let find = |operator: &WebApps| -> Result<_> {
            let app = operator.apps.get(NAMESPACE, APP)?.context("no WebApp")?;
            let mut conditions = app.status.iter().flat_map(|status| &status.conditions);
            Ok(conditions.find(|found| found.type_ == type_ && found.status == status).cloned())
        };
        self.then(&format!("{type_}={status}"), |operator| Ok(find(operator)?.is_some())).await?;
        if let Some(condition) = find(&self.operator)?.filter(|condition| !condition.message.is_empty()) {
            show(&condition.message);
        }
        Ok(())
    }

    async fn install_routes(&mut self, what: &str, crd: &Value) -> Result<()> {
        self.act(what);
        self.cluster.apply(crd).await?;
        self.then("Routes are watched", |operator| Ok(operator.routes.installed()?.is_some())).await?;
        self.then("Route created", |operator| Ok(operator.routes.get(NAMESPACE, APP)?.is_some())).await?;
        self.then("Ingress pruned", |operator| Ok(operator.ingresses.get(NAMESPACE, APP)?.is_none())).await
    }

    async fn install_cert_manager(&mut self, what: &str, crd: &Value) -> Result<()> {
        self.act(what);
        self.cluster.apply(crd).await?;
        self.then("Certificate created", |operator| Ok(operator.certificates.get(NAMESPACE, APP)?.is_some()))
            .await?;
        self.then_condition("DependenciesReady", "True").await
    }

    async fn plan_next_version(&self) -> Result<()> {
        let next = Manager::builder(self.cluster.config(), NAME).planning().build()?;
        let (operator, controller) = WebApps::describe(&next, None)?;
        next.add_fn(controller, operator, |app, cx, operator| async move {
            let mut app = WebApp::clone(&app);
            app.spec.replicas = app.spec.replicas.max(Some(2));
            operator.reconcile(app.into(), cx).await
        })?;
        show(&next.plan().await?);
        Ok(())
    }

    /// Shows the history, with only the last pass that has created something.
    async fn show_last_creation(&self) -> Result<()> {
        let find = || -> Option<History> {
            let histories = self.manager.history(&Key::new(NAMESPACE, APP)).ok()?;
            let mut history = histories.into_iter().find(|history| history.controller == "webapp")?;
            history.passes.retain(|pass| pass.writes.iter().any(|write| write.effect == Effect::Create));
            history.passes = vec![history.passes.pop()?];
            history.passes[0].writes.iter().any(|write| write.kind == "Ingress").then_some(history)
        };
        eventually("the end of that pass", || async { find().is_some() }).await?;
        show(&find().context("the pass is no longer on record")?);
        Ok(())
    }

    async fn tell(&mut self, [routes, certificates]: &[Value; 2]) -> Result<()> {
        self.act("Start the operator on an empty cluster");
        self.then("WebApps, Routes and Certificates are absent", |operator| {
            Ok(operator.apps.installed()?.is_none()
                && operator.routes.installed()?.is_none()
                && operator.certificates.installed()?.is_none())
        })
        .await?;

        self.act("Install the WebApp CRD, and create `shop` with tls: true");
        self.cluster.install(&WebApp::crd()).await?;
        let spec = WebAppSpec {
            env_secret: None,
            image: "shop:1".into(),
            replicas: Some(1),
            host: Some("shop.example.com".into()),
            tls: true,
        };
        self.cluster.apply(&WebApp::new(APP, spec)).await?;
        self.then("Deployment, Service and Ingress created", has_ingress).await?;
        self.then_condition("DependenciesReady", "False").await?;
        self.then_condition("Ready", "False").await?;

        self.install_routes("Install Routes", routes).await?;
        self.install_cert_manager("Install cert-manager", certificates).await?;

        self.act("No kubelet, router or issuer runs here, so the demo plays them");
        actors::play(self.cluster, &self.operator).await?;
        self.then_condition("Ready", "True").await?;
        eventually("a ready tree", || async { self.tree.borrow().matches("(ready)").count() == 6 }).await?;
        show(&*self.tree.borrow());

        self.act("Plan a next version, which runs at least two Pods, beside this one");
        self.plan_next_version().await?;

        self.act("Remove Routes");
        self.cluster.delete(routes).await?;
        self.then("Ingress is back", has_ingress).await?;
        self.act("Ask the history of `shop` why");
        self.show_last_creation().await?;
        self.act("Remove cert-manager");
        self.cluster.delete(certificates).await?;
        self.then_condition("DependenciesReady", "False").await?;

        self.install_routes("Reinstall Routes", routes).await?;
        self.install_cert_manager("Reinstall cert-manager", certificates).await?;
        self.act("Done: one process, no restart");
        Ok(())
    }
}

fn show(text: &impl ToString) {
    text.to_string().lines().for_each(|line| println!("{:22}{line}", ""));
}

fn has_ingress(operator: &WebApps) -> Result<bool> {
    Ok(operator.ingresses.get(NAMESPACE, APP)?.is_some())
}

/// Adds a second controller that only looks, to show the tree that the operator judges by.
fn follow_tree(manager: &Manager, operator: &WebApps) -> Result<watch::Receiver<String>> {
    let (sender, tree) = watch::channel(String::new());
    let controller = Controller::new("tree", &operator.apps)
        .descendants(&operator.deployments)
        .descendants(&operator.replica_sets)
        .descendants(&operator.pods)
        .descendants(&operator.services)
        .descendants(&operator.ingresses)
        .descendants(&operator.routes)
        .descendants(&operator.certificates);
    manager.add_fn(controller, sender, |_, cx, sender| async move {
        sender.send_replace(cx.children()?.to_string());
        Ok(Action::done())
    })?;
    Ok(tree)
}

async fn demo(args: Args) -> Result<()> {
    let crds = crds(args.crds.as_deref())?;
    println!("Starting etcd and kube-apiserver on loopback");
    let cluster = Cluster::start().await?;
    let manager = Manager::builder(cluster.config(), NAME).history(16, 100).build()?;
    let operator = WebApps::add(&manager, None)?;
    let tree = follow_tree(&manager, &operator)?;
    let mut story = Story {
        cluster: &cluster,
        manager: manager.clone(),
        operator,
        tree,
        began: Instant::now(),
        last_act: Instant::now(),
    };
    let mut result = Ok(());
    let telling = async {
        story.tell(&crds).await?;
        if args.keep {
            let stop = dynwatch_examples::shutdown_signal()?;
            println!(
                "The cluster stays up until Ctrl-C:\nexport KUBECONFIG={}",
                cluster.kubeconfig(&cluster.config())?.display()
            );
            stop.await;
        }
        Ok(())
    };
    manager.run(async { result = telling.await }).await?;
    result
}

fn main() -> ExitCode {
    dynwatch_examples::run("error", demo(Args::parse()))
}
