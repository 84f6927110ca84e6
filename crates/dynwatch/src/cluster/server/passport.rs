//! Which other cluster a transport leads to, and whether it may be used.
//!
//! An address can come to lead elsewhere with no error, so the cluster is asked who it is after each list and before writes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Fault, Transport};
use crate::{
    Key, State, Unavailable,
    base::{clock, latest::Latest},
    values::state::Wait,
};

const REMOVED: &str = "has been removed";
pub(crate) const REPLACED: &str = "now leads to another cluster";

/// A write that cannot destroy anything rests on a confirmation of this age.
const FRESH: Duration = Duration::from_secs(1);
const KUBE_SYSTEM: &str = "/api/v1/namespaces/kube-system";

pub(crate) struct Passport {
    pub name: Arc<Key>,
    /// Of the namespace `kube-system`.
    pub uid: String,
    /// A hash of the namespaces that its watches are confined to, if they are. Owners store it.
    pub confinement: Option<u64>,
    /// Unique in the process. A cluster that is added again has another.
    pub number: u64,
    /// Told when a request suggests that the cluster should be looked at.
    pub doubt: Notify,
    /// Why it may not be used, and how often that has changed.
    trouble: Latest<(Option<String>, u64)>,
    removed: CancellationToken,
    confirmed: Mutex<Instant>,
}

impl Passport {
    pub fn new(name: Key, uid: String, confinement: Option<u64>, removed: CancellationToken) -> Self {
        Self {
            name: name.into(),
            uid,
            confinement,
            number: Wait::new().watch,
            doubt: Notify::new(),
            trouble: Latest::default(),
            removed,
            confirmed: clock::now().into(),
        }
    }

    /// `trouble` follows "the cluster NAME". Gives what to wake, if it is news.
    pub fn set_trouble(&self, trouble: Option<String>) -> Option<Wait> {
        let mut news = None;
        self.trouble.edit_if(|(known, epoch)| {
            if *known != trouble {
                *known = trouble;
                *epoch += 1;
                news = Some(Wait { watch: self.number, epoch: *epoch });
            }
            news.is_some()
        });
        news
    }

    pub fn is_removed(&self) -> bool {
        self.removed.is_cancelled()
    }

    pub fn check(&self) -> Result<(), Unavailable> {
        let (trouble, epoch) = &*self.trouble.read();
        let Some(trouble) = self.is_removed().then_some(REMOVED).or(trouble.as_deref()) else {
            return Ok(());
        };
        let wait = Wait { watch: self.number, epoch: *epoch };
        Err(Unavailable::new(format!("the cluster {} {trouble}", self.name), State::Failing, wait))
    }

    fn check_identity(&self, uid: &str) -> Result<(), Fault> {
        if uid == self.uid {
            return Ok(());
        }
        self.set_trouble(Some(REPLACED.into()));
        self.doubt.notify_one();
        Err(Fault::broken(format!("the address {REPLACED}")))
    }

    /// For users' requests. Their client has connections of its own, which may lead elsewhere than the transport's.
    pub async fn confirm_through(&self, client: &kube::Client) -> kube::Result<()> {
        let request = http::Request::get(KUBE_SYSTEM).body(Vec::new()).map_err(kube::Error::HttpError)?;
        let answer = client.request_text(request).await?;
        let namespace: Value = serde_json::from_str(&answer).unwrap_or_default();
        let uid = namespace["metadata"]["uid"].as_str().unwrap_or_default();
        self.check_identity(uid).map_err(|fault| kube::Error::Service(fault.into()))
    }

    /// Watches wait here, so that they neither knock at a dead cluster nor sleep through its return.
    pub(super) async fn until_usable(&self) -> Result<(), Fault> {
        let usable = self.trouble.follow().wait_for(|(trouble, _)| trouble.is_none());
        let waited = self.removed.run_until_cancelled(usable).await;
        waited.ok_or_else(|| Fault::broken(format!("the cluster {REMOVED}")))
    }
}

impl Transport {
    /// The UID of `kube-system`.
    pub async fn identity(&self) -> Result<String, Fault> {
        let answer = self.fetch(Self::get(KUBE_SYSTEM, "application/json")?).await?;
        let namespace: Value = Self::json(answer.body())?;
        // It goes into annotations and commands, and the server may be a tenant's.
        let uid = namespace["metadata"]["uid"].as_str().filter(|uid| is_uid(uid));
        uid.map(Into::into).ok_or_else(|| Fault::Malformed("kube-system has no UID".into()))
    }

    /// Succeeds at once for the manager's own cluster.
    pub async fn confirm_identity(&self) -> Result<(), Fault> {
        let Some(passport) = &self.passport else { return Ok(()) };
        let asked = clock::now();
        let identity = Box::pin(self.identity()).await.inspect_err(|_| passport.doubt.notify_one())?;
        passport.check_identity(&identity)?;
        *passport.confirmed.lock() = asked;
        Ok(())
    }

    pub async fn confirm_identity_for(&self, method: &http::Method) -> Result<(), Fault> {
        let is_due = |passport: &Passport| {
            method == http::Method::DELETE || clock::since(*passport.confirmed.lock()) >= FRESH
        };
        if self.passport.as_ref().is_some_and(is_due) { self.confirm_identity().await } else { Ok(()) }
    }
}

pub(crate) fn is_uid(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}
