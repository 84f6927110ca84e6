//! A Pod's token. It is bound to a Secret, and not to the Pod, so that it can be revoked while the Pod runs.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
    time::{Duration, Instant},
};

use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    core::v1::{Secret, ServiceAccount},
};
use kube::{Api, Client, api::ObjectMeta};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::volumes::write;
use crate::{Cluster, Result, error::Doing, eventually, manifest::text, relay};

/// The shortest that the server issues.
const LIFETIME: Duration = Duration::from_secs(600);
const RENEWED_AFTER: Duration = Duration::from_secs(480);

struct Issued {
    anchor: Secret,
    at: Instant,
}

pub(super) struct Token {
    cluster: Cluster,
    accounts: Api<ServiceAccount>,
    secrets: Api<Secret>,
    namespace: String,
    account: String,
    folder: PathBuf,
    kubeconfig: OnceLock<PathBuf>,
    issued: Mutex<Option<Issued>>,
}

impl Token {
    pub fn new(
        cluster: &Cluster,
        client: &Client,
        namespace: &str,
        account: &str,
        pod_folder: &Path,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            accounts: Api::namespaced(client.clone(), namespace),
            secrets: Api::namespaced(client.clone(), namespace),
            namespace: namespace.into(),
            account: account.into(),
            folder: pod_folder.join("serviceaccount"),
            kubeconfig: OnceLock::new(),
            issued: Mutex::default(),
        }
    }

    /// With `token`, `ca.crt` and `namespace`.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        std::fs::read(self.folder.join("token")).doing("read the token")
    }

    /// The Pod's spec decides, or else its account.
    pub async fn is_mounted(&self, spec: &Value) -> Result<bool> {
        let of_account = self
            .accounts
            .get_opt(&self.account)
            .await?
            .and_then(|account| account.automount_service_account_token);
        Ok(spec["automountServiceAccountToken"].as_bool().or(of_account).unwrap_or(true))
    }

    /// For a process that cannot find the token where a container would.
    pub fn kubeconfig(&self) -> Result<PathBuf> {
        if let Some(path) = self.kubeconfig.get() {
            return Ok(path.clone());
        }
        let mut config = self.cluster.config();
        config.auth_info = Default::default();
        config.auth_info.token_file = Some(self.folder.join("token").display().to_string());
        config.default_namespace = self.namespace.clone();
        self.cluster.kubeconfig(&config).inspect(|path| _ = self.kubeconfig.set(path.clone()))
    }

    pub async fn keep_fresh(&self) -> Result<()> {
        let mut issued = self.issued.lock().await;
        match &mut *issued {
            Some(issued) if issued.at.elapsed() < RENEWED_AFTER => {}
            Some(issued) => {
                self.issue(&issued.anchor).await?;
                issued.at = Instant::now();
            }
            None => *issued = Some(self.issue_on_new_anchor().await?),
        }
        Ok(())
    }

    pub async fn replace_and_revoke(&self) -> Result<()> {
        let mut issued = self.issued.lock().await;
        let Some(old) = issued.as_mut() else { return Ok(()) };
        let mut config = self.cluster.config();
        config.auth_info.token = Some(String::from_utf8_lossy(&self.read()?).into_owned().into());
        let old = std::mem::replace(old, self.issue_on_new_anchor().await?);
        drop(issued);
        self.delete(&old.anchor).await?;
        // The server remembers a good token for some seconds.
        let client = relay::upstream(config)?;
        let is_refused = || async {
            matches!(client.list_core_api_versions().await, Err(kube::Error::Api(status)) if status.code == 401)
        };
        eventually("the refusal of a revoked token", is_refused).await
    }

    pub async fn revoke(&self) -> Result<()> {
        match self.issued.lock().await.take() {
            Some(issued) => self.delete(&issued.anchor).await,
            None => Ok(()),
        }
    }

    async fn delete(&self, anchor: &Secret) -> Result<()> {
        match self
            .secrets
            .delete(anchor.metadata.name.as_deref().unwrap_or_default(), &Default::default())
            .await
        {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => Ok(deleted.map(drop)?),
        }
    }

    async fn issue_on_new_anchor(&self) -> Result<Issued> {
        if self.account == "default" {
            // A controller would have made it.
            let metadata = json!({"namespace": self.namespace, "name": "default"});
            self.cluster
                .apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}))
                .await?;
        }
        let metadata = ObjectMeta { generate_name: Some("testkit-token-".into()), ..ObjectMeta::default() };
        let anchor =
            self.secrets.create(&Default::default(), &Secret { metadata, ..Secret::default() }).await?;
        if let Err(error) = self.issue(&anchor).await {
            return self.delete(&anchor).await.and(Err(error));
        }
        Ok(Issued { anchor, at: Instant::now() })
    }

    async fn issue(&self, anchor: &Secret) -> Result<()> {
        let bound = json!({"apiVersion": "v1", "kind": "Secret", "name": anchor.metadata.name, "uid": anchor.metadata.uid});
        let request = json!({"spec": {"expirationSeconds": LIFETIME.as_secs(), "boundObjectRef": bound}});
        let issued: TokenRequest =
            self.accounts.create_subresource("token", &self.account, &Default::default(), &request).await?;
        write(&self.folder.join("ca.crt"), &std::fs::read(self.cluster.certificate()).doing("read the CA")?)?;
        write(&self.folder.join("namespace"), self.namespace.as_bytes())?;
        write(&self.folder.join("token"), text(&json!(issued)["status"]["token"]).as_bytes())
    }
}
