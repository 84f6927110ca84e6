//! Where the user wants the certificates to come from.

use std::{path::PathBuf, time::Duration};

use dynwatch::{__private::invalid, Error};

use super::Files;

const YEAR: Duration = Duration::from_secs(365 * 86400);

/// Where the webhooks' certificates come from, for [`Webhooks::certificates`](crate::Webhooks::certificates). By default
/// they are generated, under a CA that lasts a year.
///
/// ```
/// # use dynwatch_webhook::Certificates;
/// let from_cert_manager = Certificates::files("/certs/tls.crt", "/certs/tls.key").ca_file("/certs/ca.crt");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Certificates {
    origin: Origin,
    ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Generated { ca_lifetime: Duration },
    Files(Files),
}

impl Certificates {
    /// Made by the operator, under a CA that all replicas share in a Secret. The CA is valid for `ca_lifetime`, from 30 s
    /// to 20 years, and is replaced after half of that.
    pub fn generated(ca_lifetime: Duration) -> Self {
        Self { origin: Origin::Generated { ca_lifetime }, ca_file: None }
    }

    /// PEM files that someone else renews. They are read again every second.
    pub fn files(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        let files = Files { certificate: certificate.into(), key: key.into(), ca: None };
        Self { origin: Origin::Files(files), ca_file: None }
    }

    /// The CA of those [files](Self::files), which each replica puts into each `caBundle`. Without it, that is left to
    /// someone else too.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    pub(crate) fn checked(&self) -> Result<Origin, Error> {
        match (self.origin.clone(), self.ca_file.clone()) {
            (Origin::Files(files), ca) => Ok(Origin::Files(Files { ca, ..files })),
            (_, Some(ca)) => {
                Err(invalid("CA file", &ca.to_string_lossy(), "generated certificates have their own CA"))
            }
            (Origin::Generated { ca_lifetime }, None)
                if !(Duration::from_secs(30)..=20 * YEAR).contains(&ca_lifetime) =>
            {
                Err(invalid(
                    "lifetime of the CA",
                    &format!("{ca_lifetime:?}"),
                    "it must be from 30 s to 20 years",
                ))
            }
            (generated, None) => Ok(generated),
        }
    }
}

impl Default for Certificates {
    fn default() -> Self {
        Self::generated(YEAR)
    }
}
