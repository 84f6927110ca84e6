//! Finds the control-plane binaries, and fetches them on first use.

use std::{
    env::{self, consts},
    fs::{self, File},
    io::{Read, Seek, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use crate::{Error, Result, error::Doing};

const CONDA_VERSION: &str = "1.34.3";
const ENVTEST_VERSION: &str = "1.34.1";
const ENVTEST_RELEASES: &str = "https://github.com/kubernetes-sigs/controller-tools/releases/download";
const MAX_ARCHIVE_BYTES: u64 = 512 << 20;

/// Rust's name for a platform, the archive's name for it, and the archive's published SHA-512.
const ARCHIVES: [(&str, &str, &str); 4] = [
    (
        "macos-x86_64",
        "darwin-amd64",
        "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
    ),
    (
        "macos-aarch64",
        "darwin-arm64",
        "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
    ),
    (
        "linux-x86_64",
        "linux-amd64",
        "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
    ),
    (
        "linux-aarch64",
        "linux-arm64",
        "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
    ),
];

/// The folder that holds `etcd` and `kube-apiserver`. Blocks while it is fetched.
pub(crate) fn locate() -> Result<PathBuf> {
    if let Some(folder) = env::var_os("KUBEBUILDER_ASSETS").filter(|value| !value.is_empty()) {
        let folder = std::path::absolute(folder).doing("resolve KUBEBUILDER_ASSETS")?;
        return match ["etcd", "kube-apiserver"].into_iter().find(|name| !folder.join(name).is_file()) {
            Some(name) => Err(Error::Setup(format!("KUBEBUILDER_ASSETS: no {name} in {}", folder.display()))),
            None => Ok(folder),
        };
    }
    let cache = env::var_os("XDG_CACHE_HOME")
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .ok_or_else(|| Error::Setup("no home folder: set XDG_CACHE_HOME or KUBEBUILDER_ASSETS".into()))?
        .join("dynwatch-testkit");
    let platform = format!("{}-{}", consts::OS, consts::ARCH);
    if platform == "linux-x86_64" && on_path("micromamba") {
        return Ok(fill_once(&cache.join(format!("conda-{CONDA_VERSION}")), run_micromamba)?.join("bin"));
    }
    let (_, name, sha512) = ARCHIVES.iter().find(|archive| archive.0 == platform).ok_or_else(|| {
        Error::Setup(format!("no control-plane archive is known for {platform}: set KUBEBUILDER_ASSETS"))
    })?;
    let url =
        format!("{ENVTEST_RELEASES}/envtest-v{ENVTEST_VERSION}/envtest-v{ENVTEST_VERSION}-{name}.tar.gz");
    from_archive(&cache.join(format!("envtest-{ENVTEST_VERSION}")), &url, sha512)
}

fn on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

/// Runs `fill` unless an earlier call completed. A file lock keeps out other threads and processes.
fn fill_once(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let step = format!("fill {}", folder.display());
    let complete = folder.join("complete");
    if !complete.exists() {
        fs::create_dir_all(folder.parent().unwrap_or(folder)).doing(&step)?;
        let lock = File::create(folder.with_added_extension("lock")).doing(&step)?;
        lock.lock().doing(&step)?;
        if !complete.exists() {
            if folder.exists() {
                fs::remove_dir_all(folder).doing(&step)?;
            }
            fill(folder)?;
            File::create(&complete).doing(&step)?;
        }
    }
    Ok(folder.to_owned())
}

/// Not `eprintln!`, which the test harness would capture.
fn progress(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "dynwatch-testkit: {line}");
}

fn run_micromamba(prefix: &Path) -> Result<()> {
    progress(format_args!("installing Kubernetes {CONDA_VERSION} into {} (once)", prefix.display()));
    let output = Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge", "-p"])
        .arg(prefix)
        .args([&format!("kubernetes-server={CONDA_VERSION}"), "etcd"])
        .stdin(Stdio::null())
        .output()
        .doing("run micromamba")?;
    if !output.status.success() {
        return Err(Error::Setup(format!("micromamba failed: {}", String::from_utf8_lossy(&output.stderr))));
    }
    progress("installed");
    Ok(())
}

fn from_archive(folder: &Path, url: &str, sha512: &str) -> Result<PathBuf> {
    let unpacked = fill_once(folder, |folder| {
        let archive = download(url, sha512)?;
        tar::Archive::new(flate2::read::GzDecoder::new(archive)).unpack(folder).doing("unpack the archive")
    })?;
    Ok(unpacked.join("controller-tools/envtest"))
}

fn download(url: &str, sha512: &str) -> Result<File> {
    progress(format_args!("downloading {url} (once)"));
    let step = format!("download {url} (set KUBEBUILDER_ASSETS to use binaries of your own)");
    let tls =
        ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(crate::relay::crypto()).build();
    let request =
        ureq::get(url).config().tls_config(tls).timeout_global(Some(Duration::from_secs(900))).build();
    let mut response = request.call().doing(&step)?;
    let mut body = response.body_mut().with_config().limit(MAX_ARCHIVE_BYTES).reader();
    let mut file = tempfile::tempfile().doing(&step)?;
    let mut digest = ring::digest::Context::new(&ring::digest::SHA512);
    let (mut buffer, mut total) = (vec![0; 1 << 16], 0);
    while let count @ 1.. = body.read(&mut buffer).doing(&step)? {
        digest.update(&buffer[..count]);
        file.write_all(&buffer[..count]).doing(&step)?;
        if (total + count) >> 23 > total >> 23 {
            progress(format_args!("{} MiB", (total + count) >> 20));
        }
        total += count;
    }
    let actual = hex(digest.finish().as_ref());
    if actual != sha512 {
        return Err(Error::Setup(format!("{url} has SHA-512 {actual}, expected {sha512}")));
    }
    file.rewind().doing(&step)?;
    Ok(file)
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        net::TcpListener,
        os::unix::fs::PermissionsExt,
    };

    use super::*;

    /// Serves a small archive once; a second request is refused.
    fn serve_archive() -> (String, String) {
        let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(vec![], flate2::Compression::fast()));
        let mut header = tar::Header::new_gnu();
        header.set_size(4);
        header.set_mode(0o755);
        tar.append_data(&mut header, "controller-tools/envtest/etcd", &b"etcd"[..]).unwrap();
        let archive = tar.into_inner().unwrap().finish().unwrap();
        let sha512 = hex(ring::digest::digest(&ring::digest::SHA512, &archive).as_ref());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/envtest.tar.gz", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", archive.len()).unwrap();
            stream.write_all(&archive).unwrap();
        });
        (url, sha512)
    }

    #[test]
    fn parallel_callers_share_one_download() {
        let (cache, (url, sha512)) = (tempfile::tempdir().unwrap(), serve_archive());
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let etcd = from_archive(&cache.path().join("v1.2"), &url, &sha512).unwrap().join("etcd");
                    assert_eq!(fs::read(&etcd).unwrap(), b"etcd");
                    assert_ne!(etcd.metadata().unwrap().permissions().mode() & 0o100, 0);
                });
            }
        });
    }

    #[test]
    fn a_failed_tls_handshake_is_an_error_that_names_the_way_out() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}/envtest.tar.gz", listener.local_addr().unwrap());
        std::thread::spawn(move || drop(listener.accept()));
        assert!(download(&url, "00").unwrap_err().to_string().contains("KUBEBUILDER_ASSETS"));
    }

    #[test]
    fn a_wrong_checksum_leaves_nothing_and_the_next_try_works() {
        let cache = tempfile::tempdir().unwrap();
        let folder = cache.path().join("assets");
        let error = from_archive(&folder, &serve_archive().0, "00").unwrap_err();
        assert!(error.to_string().contains("expected 00"), "{error}");
        assert!(!folder.exists());

        let (url, sha512) = serve_archive();
        assert!(from_archive(&folder, &url, &sha512).unwrap().join("etcd").exists());
    }
}
