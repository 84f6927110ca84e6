use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

pub(super) enum Certificate {
    SelfSigned(TlsAcceptor),
    /// Scrapes are rare, so it is read for each, and a renewal needs no more.
    Folder(PathBuf),
}

impl Certificate {
    /// `name` goes into a self-signed one.
    pub async fn new(folder: Option<PathBuf>, name: String) -> Result<Self> {
        let certificate = match folder {
            Some(folder) => Self::Folder(folder),
            None => {
                let made = rcgen::generate_simple_self_signed([name])?;
                Self::SelfSigned(acceptor(
                    made.cert.pem().as_bytes(),
                    made.signing_key.serialize_pem().as_bytes(),
                )?)
            }
        };
        certificate.acceptor().await?;
        Ok(certificate)
    }

    pub async fn acceptor(&self) -> Result<TlsAcceptor> {
        let folder = match self {
            Self::SelfSigned(acceptor) => return Ok(acceptor.clone()),
            Self::Folder(folder) => folder,
        };
        let read = |name| tokio::fs::read(folder.join(name));
        let loaded = async { acceptor(&read("tls.crt").await?, &read("tls.key").await?) };
        loaded.await.with_context(|| format!("cannot use tls.crt and tls.key in {}", folder.display()))
    }
}

#[allow(
    deprecated,
    reason = "it is dynwatch's default too, and a second provider in a program makes rustls panic"
)]
fn acceptor(chain: &[u8], key: &[u8]) -> Result<TlsAcceptor> {
    // The parser's errors can quote the key.
    let chain = CertificateDer::pem_slice_iter(chain)
        .collect::<Result<_, _>>()
        .ok()
        .context("the certificate is not PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key).ok().context("the key is not PEM")?;
    let config =
        ServerConfig::builder_with_provider(tokio_rustls::rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
    Ok(Arc::new(config).into())
}
