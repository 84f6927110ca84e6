//! One generated CA.

use std::time::Duration;

use dynwatch::Failure;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use serde::{Deserialize, Serialize};

use super::Identity;

/// How far an API server's clock may be behind ours, in seconds.
const CLOCK_SKEW: u64 = 86400;
/// The last second that a certificate can name.
const END_OF_TIME: u64 = 253_402_300_799;

/// It has no `Debug`, so that its key cannot end up in a log.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Authority {
    /// In PEM form, like the key.
    pub certificate: String,
    pub key: String,
    /// In seconds since 1970, like `expires`.
    pub created: u64,
    pub expires: u64,
}

impl Authority {
    pub fn generate(now: u64, lifetime: u64) -> Result<Self, Failure> {
        let key = KeyPair::generate()?;
        let mut authority = Self {
            certificate: String::new(),
            key: key.serialize_pem(),
            created: now,
            expires: now + lifetime,
        };
        authority.certificate = authority.own_params().self_signed(&key)?.pem();
        Ok(authority)
    }

    /// Has the server show a new certificate for `host`, which lasts as long as the CA. Its key stays in memory.
    pub fn certify(&self, host: &str, identity: &Identity) -> Result<(), Failure> {
        let mut params = self.lasting_as_long(CertificateParams::new([host.into()])?, "dynwatch webhook");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let own_key = KeyPair::from_pem(&self.key).map_err(|_| "the CA's key is malformed")?;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &Issuer::new(self.own_params(), own_key))?;
        identity.show(vec![certificate.into()], key.into())
    }

    /// The name must never change: a certificate finds the CA that an earlier release has stored by it.
    fn own_params(&self) -> CertificateParams {
        let mut params = self.lasting_as_long(CertificateParams::default(), "dynwatch webhook CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params
    }

    fn lasting_as_long(&self, mut params: CertificateParams, name: &str) -> CertificateParams {
        let time = |seconds: u64| date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds.min(END_OF_TIME));
        (params.not_before, params.not_after) =
            (time(self.created.saturating_sub(CLOCK_SKEW)), time(self.expires));
        params.distinguished_name.push(DnType::CommonName, name);
        params
    }
}
