//! Building the contenders, and talking to one.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
};

pub const GO: &str = "controller-runtime";

const PATIENCE: Duration = Duration::from_secs(1800);

pub fn cargo(args: &str) -> Command {
    // `cargo run` sets these, and build scripts that read them would run again.
    let is_cargos = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(args.split(' ')).current_dir(env!("CARGO_MANIFEST_DIR")).env_clear();
    cargo.envs(std::env::vars_os().filter(|(name, _)| !is_cargos(&name.to_string_lossy())));
    cargo
}

pub struct Programs {
    plain: PathBuf,
    counting: PathBuf,
    go: Option<PathBuf>,
    /// Empty for all.
    only: Vec<String>,
}

impl Programs {
    pub async fn build(only: Vec<String>) -> Result<Self> {
        ensure!(cfg!(target_os = "linux") && !cfg!(debug_assertions), "run this on Linux, with --release");
        let (plain, sources) = (std::env::current_exe()?, Path::new(env!("CARGO_MANIFEST_DIR")));
        // `cargo run` builds only the binary that it runs.
        let built = cargo("build --quiet --release --bin bench-heap").status().await?;
        ensure!(built.success(), "cannot build bench-heap");
        let go = plain.with_file_name("bench-go");
        let go = match Command::new("go")
            .args(["build", "-o"])
            .arg(&go)
            .current_dir(sources.join(GO))
            .status()
            .await
        {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                eprintln!("Go is not installed, so controller-runtime is left out");
                None
            }
            built => Some(
                built?.success().then_some(go).context("cannot build the controller-runtime contender")?,
            ),
        };
        Ok(Self { counting: plain.with_file_name("bench-heap"), plain, go, only })
    }

    /// Those of `contenders` that can run here.
    pub fn available(&self, contenders: &[&'static str]) -> Vec<&'static str> {
        let is_chosen = |name: &&str| self.only.is_empty() || self.only.iter().any(|only| only == name);
        contenders.iter().copied().filter(|name| *name != GO || self.go.is_some()).filter(is_chosen).collect()
    }

    pub fn spawn(
        &self,
        contender: &str,
        task: &str,
        subject: &str,
        kubeconfig: &Path,
        count_heap: bool,
    ) -> Result<Contender> {
        let rust = if count_heap { &self.counting } else { &self.plain };
        let mut child = Command::new(self.go.as_ref().filter(|_| contender == GO).unwrap_or(rust))
            .args(["--contend", contender, task, subject])
            .env("KUBECONFIG", kubeconfig)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let (commands, answers) = (
            child.stdin.take().context("no pipe")?,
            BufReader::new(child.stdout.take().context("no pipe")?).lines(),
        );
        let (mut log, log_lines) =
            (BufReader::new(child.stderr.take().context("no pipe")?).lines(), Arc::new(AtomicUsize::new(0)));
        let counted = log_lines.clone();
        tokio::spawn(async move {
            while let Ok(Some(_)) = log.next_line().await {
                counted.fetch_add(1, Relaxed);
            }
        });
        let folder = PathBuf::from(format!("/proc/{}", child.id().context("it has exited")?));
        Ok(Contender {
            name: format!("{contender} ({task})"),
            _child: child,
            commands,
            answers,
            log_lines,
            folder,
        })
    }
}

#[derive(Debug, Deserialize)]
pub struct Stats {
    pub cpu_us: f64,
    pub heap: f64,
    pub tasks: f64,
    pub progress: f64,
    #[serde(default)]
    pub reads: Value,
}

pub struct Contender {
    name: String,
    _child: Child,
    commands: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    log_lines: Arc<AtomicUsize>,
    folder: PathBuf,
}

impl Contender {
    pub async fn ask(&mut self, command: &str) -> Result<Stats> {
        self.commands.write_all(format!("{command}\n").as_bytes()).await?;
        let answer = tokio::time::timeout(PATIENCE, self.answers.next_line()).await;
        let answer = answer.with_context(|| format!("{} did not answer `{command}`", self.name))??;
        Ok(serde_json::from_str(&answer.with_context(|| format!("{} has exited", self.name))?)?)
    }

    pub async fn until(&mut self, progress: usize) -> Result<Stats> {
        self.ask(&format!("until {progress}")).await
    }

    /// Waits until it uses next to no CPU for `quiet`.
    pub async fn settle(&mut self, quiet: Duration) -> Result<Stats> {
        let (mut before, began) = (self.ask("stats").await?, Instant::now());
        loop {
            ensure!(began.elapsed() < PATIENCE, "{} does not come to rest", self.name);
            tokio::time::sleep(quiet).await;
            let now = self.ask("stats").await?;
            if now.cpu_us - before.cpu_us < quiet.as_micros() as f64 / 50.0 {
                return Ok(now);
            }
            before = now;
        }
    }

    /// `VmRSS` or `VmHWM`, in bytes.
    pub fn memory(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(self.folder.join("status"))?;
        let kilobytes = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<f64>().ok());
        Ok(kilobytes.context("no such field")? * 1024.0)
    }

    pub fn reset_peak(&self) -> Result<()> {
        Ok(std::fs::write(self.folder.join("clear_refs"), "5")?)
    }

    pub fn descriptors(&self) -> Result<f64> {
        Ok(self.folder.join("fd").read_dir()?.count() as f64)
    }

    pub fn sockets(&self) -> Result<f64> {
        let targets =
            self.folder.join("fd").read_dir()?.filter_map(|entry| entry.ok()?.path().read_link().ok());
        Ok(targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count() as f64)
    }

    pub fn log_lines(&self) -> f64 {
        self.log_lines.load(Relaxed) as f64
    }
}
