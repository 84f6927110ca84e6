//! List and watch requests for one collection.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Request, header};
use kube::{api::GetParams, core::Selector};

use super::{
    Fault, Traffic, Transport, Witness,
    cursor::PAGE_SIZE,
    wire::{Body, Line},
};
use crate::{
    Error, Key,
    base::{backoff::Backoff, skips::Skipped},
    object::{Page, Record, Scanner, Trim},
    values::{selector::Fields, served::Served, standing::Standing},
};

/// Aggregated servers need not know the metadata forms, hence the plain fallback.
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
/// About two and a half seconds in all. A cache that stays cold longer has a dead conversion webhook.
const COLD_CACHE_RETRIES: usize = 18;

/// Which objects of a kind, and how much of each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Selection {
    pub labels: Selector,
    pub fields: Fields,
    pub metadata_only: bool,
    pub trim: Option<Arc<Trim>>,
    pub compress: bool,
    /// No object is listed or stored. Only what changes from now on is told.
    pub changes_only: bool,
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.labels.selects_all() && self.fields.is_empty()
    }

    pub fn scanner(&self, served: &Served) -> Scanner {
        Scanner::new(served, self.metadata_only).trimming(self.trim.clone())
    }

    pub fn has_whole_objects(&self) -> bool {
        !self.metadata_only && self.trim.is_none()
    }

    pub fn has_whole_status(&self) -> bool {
        !self.metadata_only && self.trim.as_ref().is_none_or(|trim| trim.keeps_status())
    }
}

impl std::hash::Hash for Selection {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.labels.to_string(), &self.fields, self.metadata_only, &self.trim, self.changes_only)
            .hash(state);
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Query {
    pub served: Arc<Served>,
    /// `""` for all.
    pub namespace: String,
    pub selection: Selection,
}

impl Query {
    pub fn scanner(&self) -> Scanner {
        self.selection.scanner(&self.served)
    }

    /// One page of a consistent list. A list at resourceVersion 0 can be empty when a webhook is dead.
    pub async fn page(&self, transport: &Transport, size: u32, token: &str) -> Result<Page, Fault> {
        let size = size.to_string();
        let parameters = [("limit", size.as_str()), ("continue", token)];
        let limit = transport.limits.request_timeout;
        let list = || async {
            transport.fetch_as(Traffic::List, limit, self.request(&parameters, METADATA_LIST)?).await
        };
        let response = when_warm(list).await;
        if response.as_ref().err().is_none_or(Fault::is_not_found) {
            transport.confirm_identity().await?;
        }
        let response = response?;
        let page = self.scanner().page(response.body()).map_err(Fault::Malformed)?;
        if page.skipped > 0 && page.records.is_empty() && token.is_empty() && page.next.is_empty() {
            return Err(Fault::Malformed("no item of the list has a name".into()));
        }
        if !token.is_empty() && page.next == token {
            return Err(Fault::Malformed("the list repeats a page".into()));
        }
        let line = || format!("leaving out items of {} that have no name", self.served.resource());
        transport.skips.note(Skipped::ListItem, page.skipped, line);
        Ok(page)
    }

    /// Every page of a consistent list.
    pub async fn all(&self, transport: &Transport) -> Result<Vec<Record>, Error> {
        let failed = |fault: Fault| fault.during(format!("list {}", self.served.resource()));
        let (mut records, mut token) = (Vec::new(), String::new());
        loop {
            let page = self.page(transport, PAGE_SIZE, &token).await.map_err(failed)?;
            records.extend(page.records);
            if page.next.is_empty() {
                return Ok(records);
            }
            token = page.next;
        }
    }

    /// One object, whatever the selectors.
    pub async fn object(&self, transport: &Transport, name: &str) -> Result<Option<Record>, Error> {
        let failed = |fault: Fault| {
            fault.during(format!("get {} {}", self.served.kind, Key::new(&self.namespace, name)))
        };
        let request =
            kube::core::Request::new(self.served.path(&self.namespace)).get(name, &GetParams::default());
        match transport
            .fetch(request.map_err(|why| Error::invalid("object name", name, why))?)
            .await
            .map_err(failed)
        {
            Err(error) if error.is_object_gone() => Ok(None),
            answer => {
                self.scanner().object(answer?.body()).map(Some).map_err(|why| failed(Fault::Malformed(why)))
            }
        }
    }

    /// The cheapest list that shows whether the resource is there, and its current resourceVersion.
    pub async fn sample(&self, transport: &Transport) -> Result<Page, Fault> {
        // The field selector stays, since a role may allow one name only.
        let selection =
            Selection { labels: Selector::default(), metadata_only: true, ..self.selection.clone() };
        Self { selection, ..self.clone() }.page(transport, 1, "").await
    }

    /// After a 403 for `verb`, asks again. Gives the standing of the server that has refused it too, if one has.
    pub async fn confirm_refusal(&self, witness: &Witness, verb: &str) -> Option<Standing> {
        let request = match verb {
            "watch" => self
                .request(&[("watch", "true"), ("resourceVersion", "1"), ("timeoutSeconds", "1")], METADATA),
            _ => self.request(&[("limit", "1")], METADATA_LIST),
        };
        match witness.fetch(request.ok()?).await {
            (standing @ Standing::Unwell(_), _) => Some(standing),
            (standing, answer) => answer.is_err_and(|fault| fault.code() == Some(403)).then_some(standing),
        }
    }

    pub(super) async fn watch(
        &self,
        transport: &Transport,
        from: &str,
        seconds: u64,
    ) -> Result<(Body, Line), Fault> {
        let seconds = seconds.to_string();
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", from),
            ("timeoutSeconds", &seconds),
        ];
        when_warm(|| async {
            let mut request = self.request(&parameters, METADATA)?;
            // kube cannot read the gzip framing that servers use for watches from 1.37 on.
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            transport.open(request).await
        })
        .await
    }

    fn request(&self, parameters: &[(&str, &str)], metadata: &str) -> Result<Request<Vec<u8>>, Fault> {
        let (labels, fields) = (self.selection.labels.to_string(), self.selection.fields.to_string());
        let selectors = [("labelSelector", labels.as_str()), ("fieldSelector", &fields)];
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(parameters.iter().chain(&selectors).filter(|(_, value)| !value.is_empty()))
            .finish();
        let accept = if self.selection.metadata_only { metadata } else { "application/json" };
        Transport::get(&format!("{}?{query}", self.served.path(&self.namespace)), accept)
    }
}

async fn when_warm<T, F: Future<Output = Result<T, Fault>>>(request: impl Fn() -> F) -> Result<T, Fault> {
    let mut backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(200));
    for _ in 0..COLD_CACHE_RETRIES {
        match request().await {
            Err(fault) if fault.is_cold_cache() => tokio::time::sleep(backoff.next()).await,
            answer => return answer,
        }
    }
    request().await
}
