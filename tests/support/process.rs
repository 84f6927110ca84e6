//! An example binary, run as its users would.

use std::{
    path::Path,
    process::{ExitStatus, Stdio},
    sync::Arc,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
};

use super::*;

type Lines = Arc<Mutex<Vec<String>>>;

pub struct Process {
    child: Child,
    out: Lines,
    err: Lines,
    readers: Vec<JoinHandle<()>>,
}

fn collect(pipe: impl AsyncRead + Send + Unpin + 'static, into: Lines) -> JoinHandle<()> {
    tokio::spawn(async move {
        let mut lines = BufReader::new(pipe).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            println!("| {line}");
            into.lock().push(line);
        }
    })
}

impl Process {
    /// With `None`, `KUBECONFIG` names a missing file, so the user's own is never read.
    pub fn start(binary: &str, kubeconfig: Option<&Path>, args: &[&str]) -> Result<Self> {
        Self::spawn(&mut Self::command(binary, kubeconfig, args))
    }

    /// What [`Self::start`] runs.
    pub fn command(binary: &str, kubeconfig: Option<&Path>, args: &[&str]) -> Command {
        let mut command = Command::new(binary);
        command.args(args).env("KUBECONFIG", kubeconfig.unwrap_or(Path::new("/nonexistent")));
        command.env_remove("KUBERNETES_SERVICE_HOST").env_remove("RUST_LOG").env_remove("WATCH_NAMESPACE");
        command
    }

    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let (out, err) = (Lines::default(), Lines::default());
        let readers = vec![
            collect(child.stdout.take().unwrap(), out.clone()),
            collect(child.stderr.take().unwrap(), err.clone()),
        ];
        Ok(Self { child, out, err, readers })
    }

    /// The manifests that a command prints.
    pub async fn yaml(binary: &str, args: &[&str]) -> Result<Vec<Value>> {
        let mut process = Self::start(binary, None, args)?;
        anyhow::ensure!(process.exit().await?.success(), process.err());
        Ok(serde_saphyr::from_multiple(&process.out().join("\n"))?)
    }

    pub fn out(&self) -> Vec<String> {
        self.out.lock().clone()
    }

    pub fn err(&self) -> String {
        self.err.lock().join("\n")
    }

    pub async fn prints(&self, line: Value) -> Result<()> {
        until(&line.to_string(), || {
            self.out
                .lock()
                .iter()
                .any(|text| serde_json::from_str(text).is_ok_and(|json: Value| json == line))
        })
        .await
    }

    pub async fn logs(&self, part: &str) -> Result<()> {
        until(part, || self.err().contains(part)).await
    }

    pub async fn signal(&self, name: &str) -> Result<()> {
        let id = self.child.id().expect("it is running").to_string();
        anyhow::ensure!(
            Command::new("/bin/sh").args(["-c", "kill -s $0 $1", name, &id]).status().await?.success()
        );
        Ok(())
    }

    pub async fn exit(&mut self) -> Result<ExitStatus> {
        let status = tokio::time::timeout(Duration::from_secs(240), self.child.wait()).await??;
        futures::future::try_join_all(self.readers.drain(..)).await?;
        Ok(status)
    }

    /// The address that the process logs after these words.
    pub async fn address_after(&self, words: &str) -> Result<std::net::SocketAddr> {
        self.logs(words).await?;
        Ok(self.err().split(words).nth(1).and_then(|rest| rest.lines().next()).unwrap().parse()?)
    }

    /// The status and body of a GET from the port that the process says it listens on.
    pub async fn get(&self, path: &str) -> Result<(u16, String)> {
        fetch("127.0.0.1", self.address_after("listening on ").await?, path).await
    }
}

/// The status and the body of a page, for a caller at `from`.
pub async fn fetch(from: &str, address: std::net::SocketAddr, path: &str) -> Result<(u16, String)> {
    let (socket, mut answer) = (tokio::net::TcpSocket::new_v4()?, String::new());
    socket.bind((from.parse::<std::net::IpAddr>()?, 0).into())?;
    let mut stream = socket.connect(address).await?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: test\r\n\r\n").as_bytes()).await?;
    stream.read_to_string(&mut answer).await?;
    let (head, body) = answer.split_once("\r\n\r\n").ok_or_else(|| anyhow::anyhow!("no answer"))?;
    Ok((head[9..12].parse()?, body.into()))
}
