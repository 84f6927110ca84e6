//! Requests that are expected to fail, as in polling. kube would log an error for each.

use std::sync::LazyLock;

use futures::future::Either;
use kube::Client;
use tracing::{Dispatch, instrument::WithSubscriber, subscriber::NoSubscriber};

use crate::{Result, error::Doing};

pub(crate) fn quietly<F: Future>(request: F) -> impl Future<Output = F::Output> {
    // Not `Dispatch::none()`: a log line that is first reached under that one stays muted for the whole process.
    static MUTED: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));
    // Setting any subscriber would end tracing's fallback to `log` for good.
    if tracing::dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
        Either::Left(request)
    } else {
        Either::Right(request.with_subscriber(MUTED.clone()))
    }
}

pub(crate) async fn get_text(client: &Client, path: &str) -> Result<String> {
    let request = http::Request::get(path).body(vec![]).doing("form a request")?;
    Ok(quietly(client.request_text(request)).await?)
}
