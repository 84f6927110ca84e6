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
    /// through a renewal, change nothing.
    pub async fn follow(
        &self,
        host: &Host,
        identity: &Identity,
        metrics: &Metrics,
        on_change: impl Fn(Option<&String>),
    ) {
        let mut shown = Default::default();
        loop {
            metrics.certificate_reads.inc();
            if let Err(failure) = self.reload(&mut shown, identity, &on_change).await {
                metrics.certificate_errors.inc();
                host.skipped(format!("cannot load the webhooks' certificate: {failure}"));
                *identity.obstacle.lock() = failure.to_string();
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn reload(
        &self,
        shown: &mut Option<(String, String, Option<String>)>,
        identity: &Identity,
        on_change: impl Fn(Option<&String>),
    ) -> Result<(), Failure> {
        let ca = futures::future::OptionFuture::from(self.ca.as_deref().map(read)).await.transpose()?;
        let found = (read(&self.certificate).await?, read(&self.key).await?, ca);
        if shown.as_ref() == Some(&found) {
            return Ok(());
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
        if shown.as_ref().is_some_and(|(.., before)| before != ca) {
            show_on(&Identity::new(None)?)?;
            on_change(ca.as_ref());
            tokio::time::sleep(HEAD_START).await;
        }
        show_on(identity)?;
        on_change(ca.as_ref());
        tracing::info!("the webhooks now use the certificate in {}", self.certificate.display());
        *shown = Some(found);
        Ok(())
    }
}
