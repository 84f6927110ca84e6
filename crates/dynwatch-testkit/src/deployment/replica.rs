//! The life of one Pod.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1 as core;
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{
    Image, Shared, actions, environment, image::Container, items, process::Process, rollout::Standing,
    token::Token, unsupported, volumes,
};
use crate::{Cluster, Error, Result, error::Doing, manifest::text};

/// Before a restart, and between looks at the Pod and its volumes.
const PAUSE: Duration = Duration::from_secs(1);
/// A Service goes on leading to a replica that is told to stop, as in a cluster.
const SERVICE_LAG: Duration = Duration::from_secs(1);
/// A kubelet gives this much after SIGTERM, even if `preStop` has used up the grace period.
const LEAST_GRACE: Duration = Duration::from_secs(2);

/// One replica of a [`RunningDeployment`](super::RunningDeployment), as it was when this was asked for.
#[derive(Clone, Debug)]
pub struct Replica {
    name: String,
    ip: IpAddr,
    log: PathBuf,
    state: State,
}

#[derive(Clone, Debug, Default)]
struct State {
    is_ready: bool,
    /// Set when it is told to stop while ready.
    serves_until: Option<Instant>,
    restarts: usize,
    last_exit: Option<ExitStatus>,
    /// What has last failed.
    trouble: Option<String>,
    /// Why it cannot start until someone changes something.
    refusal: Option<String>,
    has_ended: bool,
}

impl Replica {
    /// Its Pod's.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its container's ports are.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// Whether it runs, and passes its readiness probe.
    pub fn is_ready(&self) -> bool {
        self.state.is_ready
    }

    /// How often it has been started again.
    pub fn restarts(&self) -> usize {
        self.state.restarts
    }

    /// How its process has last ended, if one has.
    pub fn last_exit(&self) -> Option<ExitStatus> {
        self.state.last_exit
    }

    /// All that its processes have printed until now.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

pub(super) struct Pod {
    pub cluster: Cluster,
    pub client: Client,
    pub namespace: String,
    pub name: String,
    pub ip: IpAddr,
    pub folder: PathBuf,
    pub template: Value,
    pub token: Token,
    stop: CancellationToken,
    deployment_uid: Value,
    image: Option<Image>,
    state: Mutex<State>,
}

impl Pod {
    pub fn new(shared: &Shared, client: &Client, deployment: &Value) -> Self {
        let (metadata, template) = (&deployment["metadata"], &deployment["spec"]["template"]);
        let name = format!("{:.50}-{:08x}", text(&metadata["name"]).replace('.', "-"), fastrand::u32(..));
        let folder = shared.cluster.janitor().folder().join(&name);
        let (namespace, account) =
            (text(&metadata["namespace"]), template["spec"]["serviceAccountName"].as_str());
        Self {
            cluster: shared.cluster.clone(),
            client: client.clone(),
            namespace: namespace.into(),
            // Clear of 127.0.0.1 and of the Services' range.
            ip: [127, fastrand::u8(20..255), fastrand::u8(..), fastrand::u8(1..255)].into(),
            token: Token::new(&shared.cluster, client, namespace, account.unwrap_or("default"), &folder),
            stop: CancellationToken::new(),
            deployment_uid: metadata["uid"].clone(),
            image: shared.images.get(text(&template["spec"]["containers"][0]["image"])).cloned(),
            state: Mutex::default(),
            template: template.clone(),
            name,
            folder,
        }
    }

    pub fn container(&self) -> &Value {
        &self.template["spec"]["containers"][0]
    }

    /// `port` is a number, or the name of one of the container's.
    pub fn address(&self, port: &Value) -> Result<SocketAddr> {
        let named = items(&self.container()["ports"]).iter().find(|declared| declared["name"] == *port);
        let number = named.map_or(port, |declared| &declared["containerPort"]).as_u64();
        let number = number.ok_or_else(|| Error::Manifest(format!("the container has no port {port}")))?;
        Ok(SocketAddr::new(self.ip, number as u16))
    }

    pub fn log_path(&self) -> PathBuf {
        self.folder.join("log")
    }

    pub fn replica(&self) -> Replica {
        Replica {
            name: self.name.clone(),
            ip: self.ip,
            log: self.log_path(),
            state: self.state.lock().clone(),
        }
    }

    pub fn standing(&self, deployment: &Value) -> Standing {
        Standing {
            is_current: deployment["metadata"]["uid"] == self.deployment_uid
                && deployment["spec"]["template"] == self.template,
            is_ready: self.state.lock().is_ready,
            is_stopping: self.stop.is_cancelled(),
        }
    }

    pub fn is_serving(&self) -> bool {
        let state = self.state.lock();
        state.serves_until.map_or(state.is_ready, |end| Instant::now() < end)
    }

    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.serves_until = state.is_ready.then(|| Instant::now() + SERVICE_LAG);
        self.stop.cancel();
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().has_ended
    }

    pub fn refusal(&self) -> Option<String> {
        self.state.lock().refusal.clone()
    }

    pub fn describe(&self) -> String {
        let replica = self.replica();
        let (state, log) = (&replica.state, replica.log());
        let tail =
            Vec::from_iter(log.lines().rev().take(10)).into_iter().rev().collect::<Vec<_>>().join("\n");
        format!("{}: {state:?}; its log ends:\n{tail}", self.name)
    }

    fn note(&self, trouble: String) {
        if self.state.lock().trouble.replace(trouble.clone()).as_ref() != Some(&trouble) {
            tracing::info!("{}: {trouble}", self.name);
        }
    }

    fn api(&self) -> Api<core::Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Until it is told to stop, or its Pod is deleted.
    pub async fn run(self: Arc<Self>) {
        let mut stored = None;
        while !self.stop.is_cancelled() {
            match self.run_once(&mut stored).await {
                Ok(()) => continue,
                Err(Error::Manifest(why)) => self.state.lock().refusal = Some(why),
                Err(error) => self.note(error.to_string()),
            }
            self.stop.run_until_cancelled(sleep(PAUSE)).await;
        }
        let deleted = self.api().delete(&self.name, &DeleteParams::default()).await;
        let deleted =
            deleted.err().filter(|error| !matches!(error, kube::Error::Api(status) if status.is_not_found()));
        if let Some(error) = self.token.revoke().await.err().or(deleted.map(Into::into)) {
            tracing::warn!("cannot clean up after {}: {error}", self.name);
        }
        self.state.lock().has_ended = true;
    }

    /// The server judges it, as by its namespace's Pod Security level, and fills in its defaults.
    async fn create(&self) -> Result<Value> {
        let spec = &self.template["spec"];
        if items(&spec["containers"]).len() != 1 || !items(&spec["initContainers"]).is_empty() {
            return Err(unsupported("a Pod with more than one container"));
        }
        actions::check(self)?;
        let mut pod = self.template.clone();
        pod["metadata"]["name"] = json!(self.name);
        let pod = serde_json::from_value(pod).doing("read the Pod template")?;
        match self.api().create(&Default::default(), &pod).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 422) => {
                Err(Error::Manifest(status.message))
            }
            created => {
                let mut pod = json!(created?);
                pod["spec"]["nodeName"] = "testkit".into();
                pod["spec"]["serviceAccountName"] =
                    spec["serviceAccountName"].as_str().unwrap_or("default").into();
                pod["status"] = json!({"podIP": self.ip, "podIPs": self.ip, "hostIP": "127.0.0.1"});
                Ok(pod)
            }
        }
    }

    /// One process, from its start to its end.
    async fn run_once(&self, stored: &mut Option<Value>) -> Result<()> {
        let unknown =
            || Error::Manifest(format!("nothing was given for the image {}", self.container()["image"]));
        let image = self.image.as_ref().ok_or_else(unknown)?;
        let pod = match stored {
            Some(pod) => pod,
            None => stored.insert(self.create().await?),
        };
        self.token.keep_fresh().await?;
        let mounts = volumes::project(self, pod).await?;
        let container = Container::new(image, self, environment::variables(self, pod).await?, mounts)?;
        let mut process = Process::start(&container, &container.main_command())?;
        {
            let mut state = self.state.lock();
            state.refusal = None;
            state.restarts += usize::from(state.last_exit.is_some());
        }

        self.set_ready(false).await;
        let exit = tokio::select! {
            exit = process.wait() => Some(exit),
            () = self.stop.cancelled() => None,
            () = self.tend(pod) => None,
            why = self.probe(&container) => {
                self.note(format!("it is not live: {why}"));
                None
            }
        };
        self.set_ready(false).await;
        let exit = match exit {
            Some(exit) => exit,
            None => self.terminate(&container, process).await,
        };
        self.state.lock().last_exit = Some(exit);
        self.stop.run_until_cancelled(sleep(PAUSE)).await;
        Ok(())
    }

    /// Keeps its files up to date, until its Pod is deleted.
    async fn tend(&self, pod: &Value) {
        while !matches!(self.api().get_opt(&self.name).await, Ok(None)) {
            if let Err(error) = self.token.keep_fresh().await.and(volumes::project(self, pod).await) {
                self.note(error.to_string());
            }
            sleep(PAUSE).await;
        }
        self.stop();
    }

    /// Follows its readiness, until it fails its start-up or liveness probe. Gives the reason.
    async fn probe(&self, container: &Container<'_>) -> String {
        if let Err(why) = actions::Probe::of(container, "startupProbe").until_passed_or_failed().await {
            return why;
        }
        let readiness = async {
            let mut probe = actions::Probe::of(container, "readinessProbe");
            loop {
                probe.until_passed(|why| self.note(format!("it is not ready: {why}"))).await;
                self.set_ready(true).await;
                probe.until_failed().await;
                self.set_ready(false).await;
            }
        };
        let mut liveness = actions::Probe::of(container, "livenessProbe");
        tokio::select! {
            why = liveness.until_failed() => why,
            never = readiness => never,
        }
    }

    async fn set_ready(&self, is_ready: bool) {
        let restarts = {
            let mut state = self.state.lock();
            state.is_ready = is_ready;
            state.trouble.take_if(|_| is_ready);
            state.restarts
        };
        let (name, image) = (&self.container()["name"], &self.container()["image"]);
        let container = json!({"name": name, "image": image, "imageID": "", "ready": is_ready, "restartCount": restarts, "state": {"running": {}}});
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        let status = json!({"status": {"phase": "Running", "podIP": self.ip, "conditions": [ready], "containerStatuses": [container]}});
        if let Err(error) =
            self.api().patch_status(&self.name, &PatchParams::default(), &Patch::Merge(status)).await
        {
            self.note(format!("cannot write its status: {error}"));
        }
    }

    async fn terminate(&self, container: &Container<'_>, mut process: Process) -> ExitStatus {
        let seconds = self.template["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
        let deadline = Instant::now() + Duration::from_secs(seconds.min(u32::MAX.into()));
        if let Some(hook) = self.container().pointer("/lifecycle/preStop")
            && let Ok(Err(why)) = timeout_at(deadline, actions::call(container, hook)).await
        {
            self.note(format!("its preStop hook has failed: {why}"));
        }
        process.signal(rustix::process::Signal::TERM);
        match timeout_at(deadline.max(Instant::now() + LEAST_GRACE), process.wait()).await {
            Ok(exit) => exit,
            Err(_) => {
                process.signal(rustix::process::Signal::KILL);
                process.wait().await
            }
        }
    }
}
