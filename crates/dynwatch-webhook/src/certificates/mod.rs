//! What the server shows in a handshake.
//!
//! Either each replica signs a certificate for itself with a shared `authority`, which `rotation` replaces in time, or
//! it reads `files`.

mod authority;
mod choice;
mod files;
mod rotation;

use std::{sync::Arc, time::UNIX_EPOCH};

pub use choice::Certificates;
pub(crate) use choice::Origin;
use dynwatch::{__private::wall, Failure};
pub(crate) use files::Files;
use parking_lot::Mutex;
pub(crate) use rotation::{Authorities, Next};
use tokio::sync::watch;
use tokio_rustls::rustls::{
    self,
    CertificateError::{
        BadSignature, Expired, ExpiredContext, NotValidForName, NotValidForNameContext, UnknownIssuer,
    },
    RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

pub(crate) use self::authority::Authority;

/// The server's side of TLS.
pub(crate) struct Identity {
    /// `None` until there is a certificate.
    pub config: watch::Sender<Option<Arc<ServerConfig>>>,
    /// Why there is none yet.
    pub obstacle: Mutex<String>,
    chain: Mutex<Vec<CertificateDer<'static>>>,
    clients: Arc<dyn ClientCertVerifier>,
}

#[allow(
    deprecated,
    reason = "it is dynwatch's default too, and a second provider in a program makes rustls panic"
)]
fn provider() -> Arc<CryptoProvider> {
    tokio_rustls::rustls::crypto::ring::default_provider().into()
}

/// The error never quotes the text, which might be a key by mistake.
fn certificates_in(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    certificates.ok().filter(|all| !all.is_empty()).ok_or("it holds no certificate in PEM form")
}

impl Identity {
    pub fn new(client_ca: Option<&[u8]>) -> Result<Self, Failure> {
        let clients = match client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(pem) => {
                let mut roots = RootCertStore::empty();
                certificates_in(pem)?.into_iter().try_for_each(|certificate| roots.add(certificate))?;
                // API servers never show a certificate for a conversion, so it is the router that demands one.
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
                    .allow_unauthenticated()
                    .build()?
            }
        };
        Ok(Self {
            config: watch::Sender::new(None),
            obstacle: Mutex::new("it is starting".into()),
            chain: Mutex::default(),
            clients,
        })
    }

    pub fn asks_clients(&self) -> bool {
        self.clients.offer_client_auth()
    }

    /// Fails if the key is not the certificate's.
    pub fn show(
        &self,
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<(), Failure> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(self.clients.clone())
            .with_single_cert(chain.clone(), key)?;
        *self.chain.lock() = chain;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        self.config.send_replace(Some(config.into()));
        Ok(())
    }

    /// Why an API server that has this `caBundle` would refuse our certificate for `host`.
    pub fn check_trusted(&self, bundle: &[u8], host: &str) -> Result<(), &'static str> {
        let (chain, authorities) = (self.chain.lock().clone(), certificates_in(bundle)?);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        let (Ok(verifier), Ok(host), [own, rest @ ..]) = (verifier, ServerName::try_from(host), &chain[..])
        else {
            return Ok(());
        };
        let now = UnixTime::since_unix_epoch(wall().duration_since(UNIX_EPOCH).unwrap_or_default());
        let Err(rustls::Error::InvalidCertificate(why)) =
            verifier.verify_server_cert(own, rest, &host, &[], now)
        else {
            return Ok(());
        };
        match why {
            UnknownIssuer | BadSignature if !authorities.contains(own) => {
                Err("it lacks the certificate's CA")
            }
            Expired | ExpiredContext { .. } => Err("the certificate has expired"),
            NotValidForName | NotValidForNameContext { .. } => Err("the certificate is for another name"),
            // Go accepts some that rustls does not, and a wrong verdict would empty the Service.
            _ => Ok(()),
        }
    }

    /// Waits until there is a certificate.
    pub async fn shown(&self) {
        let _ = self.config.subscribe().wait_for(Option::is_some).await;
    }

    pub fn check_ready(&self) -> Result<(), Failure> {
        match self.config.borrow().is_some() {
            true => Ok(()),
            false => Err(format!("there is no certificate yet: {}", self.obstacle.lock()).into()),
        }
    }
}
