//! The Secret through which all replicas share their CAs.

use std::time::{Duration, UNIX_EPOCH};

use dynwatch::{
    __private::{Remote, metadata_patch_of, wall, without_values},
    Failure, Key,
};
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{After, wrote};
use crate::certificates::{Authorities, Authority, Next};

const AUTHORITIES: &str = "authorities.json";

pub(crate) struct SharedSecret {
    pub remote: Remote,
    pub key: Key,
    pub lifetime: Duration,
}

/// The Secret as it was read.
pub(super) struct Reading {
    /// `None` if it is missing.
    metadata: Option<Value>,
    pub authorities: Option<Authorities>,
}

impl SharedSecret {
    pub(super) async fn read(&self) -> Result<Reading, Failure> {
        let secret = self.remote.get(&self.key).await?;
        let parse = |data: &Value| serde_json::from_slice(&ByteString::deserialize(data)?.0);
        let authorities =
            secret.as_ref().and_then(|secret| secret["data"].get(AUTHORITIES)).map(parse).transpose();
        let authorities = authorities.map_err(|why| {
            format!(
                "the Secret {} is malformed ({}); delete it to have a new CA made",
                self.key,
                without_values(&why)
            )
        })?;
        Ok(Reading { metadata: secret.map(|secret| secret["metadata"].clone()), authorities })
    }

    /// Takes the next step of the rotation, if one is due. Of replicas that try at once, one succeeds.
    pub(super) async fn advance(&self, reading: Reading, is_trusted: bool) -> Result<After, Failure> {
        let (now, lifetime) = (wall().duration_since(UNIX_EPOCH)?, self.lifetime.as_secs());
        let generate = || Authority::generate(now.as_secs(), lifetime);
        let next = match &reading.authorities {
            None => Authorities::new(generate()?),
            Some(stored) => match stored.advance(now.as_secs(), lifetime, is_trusted, generate)? {
                Next::Store(next) => *next,
                Next::WaitUntil(due) => return Ok(After::Rest(Duration::from_secs(due).saturating_sub(now))),
            },
        };
        let data = json!({AUTHORITIES: ByteString(serde_json::to_vec(&next)?), "ca.crt": ByteString(next.bundle().into())});
        let written = match reading.metadata {
            Some(metadata) => {
                let mut patch = metadata_patch_of(&metadata, json!({}));
                patch["data"] = data;
                self.remote.merge(&self.key, &patch).await
            }
            None => {
                let metadata = json!({"namespace": self.key.namespace(), "name": self.key.name()});
                let secret =
                    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data});
                self.remote.create(&self.key, secret).await
            }
        };
        if wrote(written)? && reading.authorities.is_none_or(|stored| stored.current != next.current) {
            tracing::info!("the Secret {} has a new CA for the webhooks", self.key);
        }
        Ok(After::Repeat)
    }
}
