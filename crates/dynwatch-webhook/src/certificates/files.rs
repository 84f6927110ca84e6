//! Certificates that someone else renews.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use dynwatch::{__private::Host, Failure};
use tokio::io::AsyncReadExt;
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, pem::PemObject};

use super::{Identity, certificates_in};
use crate::metrics::Metrics;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// From handing on a new CA to showing a certificate of it, for API servers to learn of that.
const HEAD_START: Duration = Duration::from_secs(2);
/// A Secret holds no more.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Files {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub ca: Option<PathBuf>,
}

/// The certificate, the key and the CA.
type Texts = (String, String, Option<String>);

async fn read(path: &Path) -> Result<String, Failure> {
    let mut text = String::new();
    let reading =
        async { tokio::fs::File::open(path).await?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text).await };
    match reading.await {
        Ok(length) if length as u64 <= MAX_FILE_BYTES => Ok(text),
        Ok(_) => Err(format!("{} is larger than 1 MiB", path.display()).into()),
        Err(why) => Err(format!("cannot read {}: {why}", path.display()).into()),
    }
}

impl Files {
    /// Shows the files whenever they have changed, and calls `on_change` with the CA's. Files that do not fit together, as halfway
    /// through a renewal, change nothing. API servers call us by `name`.
    pub async fn follow(
        &self,
        host: &Host,
        name: &str,
        identity: &Identity,
        metrics: &Metrics,
        on_change: impl Fn(Option<&String>),
    ) {
        let mut shown = Default::default();
        loop {
            metrics.certificate_reads.inc();
            if let Err(failure) = self.reload(&mut shown, name, identity, &on_change).await {
                metrics.certificate_errors.inc();
                host.skipped(format!("cannot load the webhooks' certificate: {failure}"));
                *identity.obstacle.lock() = failure.to_string();
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn read_all(&self) -> Result<Texts, Failure> {
        let ca = futures::future::OptionFuture::from(self.ca.as_deref().map(read)).await.transpose()?;
        Ok((read(&self.certificate).await?, read(&self.key).await?, ca))
    }

    async fn reload(
        &self,
        shown: &mut Option<Texts>,
        name: &str,
        identity: &Identity,
        on_change: impl Fn(Option<&String>),
    ) -> Result<(), Failure> {
        let found = self.read_all().await?;
        if shown.as_ref() == Some(&found) {
            return Ok(());
        }
        // A mix of an old CA and a new one can pass each check below.
        if self.read_all().await? != found {
            return Err("the files have changed while they were read".into());
        }
        let (certificate, key, ca) = &found;
        let unfit = |path: &Path, why: &str| format!("cannot use {}: {why}", path.display());
        if let Some((path, pem)) = self.ca.as_ref().zip(ca.as_ref()) {
            certificates_in(pem.as_bytes()).map_err(|why| unfit(path, why))?;
            // Many can read a `caBundle`.
            if pem.contains("PRIVATE KEY") {
                return Err(unfit(path, "it holds a private key").into());
            }
        }
        let chain = certificates_in(certificate.as_bytes()).map_err(|why| unfit(&self.certificate, why))?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
            .map_err(|_| unfit(&self.key, "it holds no private key in PEM form"))?;
        let show_on = |identity: &Identity| {
            identity.show(chain.clone(), key.clone_key()).map_err(|why| unfit(&self.key, &why.to_string()))
        };
        // The first certificate has none to fall back on. The readiness says what is wrong with it.
        if let Some(((.., before), ca)) = shown.as_ref().zip(ca.as_ref()) {
            let trial = Identity::new(None)?;
            show_on(&trial)?;
            let refused = |why| format!("calls would fail by its CA file: {why}");
            trial.check_trusted(ca.as_bytes(), name).map_err(refused)?;
            if before.as_ref() != Some(ca) {
                on_change(Some(ca));
                tokio::time::sleep(HEAD_START).await;
            }
        }
        show_on(identity)?;
        on_change(ca.as_ref());
        tracing::info!("the webhooks now use the certificate in {}", self.certificate.display());
        *shown = Some(found);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write, process::Command};

    use parking_lot::Mutex;

    use super::*;

    const NAME: &str = "hooks.operators.svc";

    struct Replica {
        files: Files,
        folder: tempfile::TempDir,
        identity: Identity,
        shown: Option<Texts>,
        /// The CA that it has last handed on for the bundles.
        ca: Mutex<String>,
    }

    impl Replica {
        async fn start() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let [certificate, key, ca] =
                ["tls.crt", "tls.key", "ca.crt"].map(|name| folder.path().join(name));
            let (files, identity) = (Files { certificate, key, ca: Some(ca) }, Identity::new(None).unwrap());
            let mut replica = Self { files, folder, identity, shown: None, ca: Mutex::default() };
            fs::write(replica.ca_file(), replica.issue(NAME)).unwrap();
            replica.reload().await.unwrap();
            replica
        }

        fn ca_file(&self) -> PathBuf {
            self.files.ca.clone().unwrap()
        }

        /// Writes a certificate and its key. Gives the CA, which is that certificate.
        fn issue(&self, name: &str) -> String {
            let issued = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
            fs::write(&self.files.certificate, issued.cert.pem()).unwrap();
            fs::write(&self.files.key, issued.signing_key.serialize_pem()).unwrap();
            issued.cert.pem()
        }

        async fn reload(&mut self) -> Result<(), String> {
            let on_change = |ca: Option<&String>| *self.ca.lock() = ca.unwrap().clone();
            let reloaded = self.files.reload(&mut self.shown, NAME, &self.identity, on_change).await;
            reloaded.map_err(|why| why.to_string())
        }

        /// The CA that it has handed on, and the certificates that it shows.
        fn state(&self) -> (String, Vec<Vec<u8>>) {
            (self.ca.lock().clone(), self.identity.chain.lock().iter().map(|der| der.to_vec()).collect())
        }
    }

    fn state_with(ca: &str) -> (String, Vec<Vec<u8>>) {
        (ca.into(), vec![certificates_in(ca.as_bytes()).unwrap()[0].to_vec()])
    }

    #[tokio::test(start_paused = true)]
    async fn a_renewed_certificate_waits_for_its_ca() {
        let mut replica = Replica::start().await;
        let (before, ca) = (replica.state(), replica.issue(NAME));
        assert!(replica.reload().await.unwrap_err().contains("lacks the certificate's CA"));
        assert_eq!(replica.state(), before);

        fs::write(replica.ca_file(), &ca).unwrap();
        replica.reload().await.unwrap();
        assert_eq!(replica.state(), state_with(&ca));
    }

    #[tokio::test(start_paused = true)]
    async fn a_renewal_for_another_name_changes_nothing() {
        let mut replica = Replica::start().await;
        let before = replica.state();
        fs::write(replica.ca_file(), replica.issue("other.operators.svc")).unwrap();
        assert!(replica.reload().await.unwrap_err().contains("another name"));
        assert_eq!(replica.state(), before);
    }

    #[tokio::test(start_paused = true)]
    async fn a_ca_that_is_rewritten_while_it_is_read_is_not_handed_on() {
        let mut replica = Replica::start().await;
        let (before, ca) = (replica.state(), replica.issue(NAME));
        let (path, whole) = (replica.ca_file(), replica.folder.path().join("whole"));
        fs::write(&whole, &ca).unwrap();
        // Through a pipe, the first reading gets PEM that is no certificate, as a mix of two is.
        fs::remove_file(&path).unwrap();
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        std::thread::spawn(move || {
            let mut pipe = fs::File::options().write(true).open(&path).unwrap();
            fs::rename(whole, path).unwrap();
            pipe.write_all(b"-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n").unwrap();
        });
        assert!(replica.reload().await.unwrap_err().contains("while they were read"));
        assert_eq!(replica.state(), before);

        replica.reload().await.unwrap();
        assert_eq!(replica.state(), state_with(&ca));
    }
}
