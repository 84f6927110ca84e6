//! The client of the bucket service. It stands in for a cloud's SDK.
//!
//! | Request | Answer |
//! |---|---|
//! | `POST /buckets?tag=TAG` | the ID of a new bucket, each time |
//! | `GET /buckets?tag=TAG` | the ID of the bucket with that tag, or 404 |
//! | `DELETE /buckets?id=ID` | 200, or 404 |

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http::{Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ID_BYTES: usize = 256;

#[derive(Clone)]
pub struct Buckets {
    client: Client<HttpConnector, String>,
    url: String,
}

impl Buckets {
    /// `url` is as in `http://buckets.example.com:8080`.
    pub fn new(url: &str) -> Result<Self> {
        let url = url.trim().trim_end_matches('/');
        let is_http =
            url.parse::<Uri>().is_ok_and(|uri| uri.scheme_str() == Some("http") && uri.query().is_none());
        ensure!(is_http, "the bucket service {url:?} is not an address like http://HOST:PORT");
        Ok(Self { client: Client::builder(TokioExecutor::new()).build_http(), url: url.into() })
    }

    pub async fn create(&self, tag: &str) -> Result<String> {
        self.ask(Method::POST, "tag", tag).await?.context("the bucket service answered 404")
    }

    pub async fn find(&self, tag: &str) -> Result<Option<String>> {
        self.ask(Method::GET, "tag", tag).await
    }

    /// One that is gone is no error.
    pub async fn delete(&self, id: &str) -> Result<()> {
        self.ask(Method::DELETE, "id", id).await.map(drop)
    }

    async fn ask(&self, method: Method, parameter: &str, value: &str) -> Result<Option<String>> {
        let value = String::from_iter(form_urlencoded::byte_serialize(value.as_bytes()));
        let request =
            Request::builder().method(method).uri(format!("{}/buckets?{parameter}={value}", self.url));
        let asking = async {
            let answer = self
                .client
                .request(request.body(String::new())?)
                .await
                .context("cannot reach the bucket service")?;
            if answer.status() == StatusCode::NOT_FOUND {
                return Ok(None);
            }
            ensure!(answer.status().is_success(), "the bucket service answered {}", answer.status());
            let body = Limited::new(answer.into_body(), MAX_ID_BYTES)
                .collect()
                .await
                .map_err(|error| anyhow!(error))?;
            Ok(Some(String::from_utf8(body.to_bytes().into())?))
        };
        tokio::time::timeout(TIMEOUT, asking).await.context("the bucket service does not answer")?
    }
}
