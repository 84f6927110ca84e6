//! No operator, but the least that one costs with kube's client: it sends the same writes and reads the same events. It
//! knows what the case will do, caches no child, and parses no answer.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use anyhow::Result;
use futures::{AsyncBufReadExt, SinkExt, StreamExt, TryStreamExt, channel::mpsc};
use kube::{
    Client, ResourceExt,
    api::{Patch, PatchParams},
    core::Request,
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    WEBAPP_WORKERS, advance,
    webapp::{NAME, WebApp},
    webapp_bodies::{self as bodies, NOT_ADMITTED, progressing},
};

const APPS: [&str; 2] = ["apis/demo.example.com/v1", "webapps"];
const DEPLOYMENTS: [&str; 2] = ["apis/apps/v1", "deployments"];
const SERVICES: [&str; 2] = ["api/v1", "services"];
const INGRESSES: [&str; 2] = ["apis/networking.k8s.io/v1", "ingresses"];
const ROUTES: [&str; 2] = ["apis/route.openshift.io/v1", "routes"];

enum News {
    App(Box<WebApp>),
    RolledOut(String),
    Routes,
}

enum Job {
    Create,
    ReportReady,
    Expose,
}

fn object_of<T: DeserializeOwned>(line: &str) -> Option<T> {
    #[derive(Deserialize)]
    struct Event<T> {
        object: T,
    }
    serde_json::from_str(line).ok().map(|event: Event<T>| event.object)
}

fn new_app(line: &str) -> Option<News> {
    line.starts_with(r#"{"type":"ADDED""#).then(|| object_of(line).map(News::App))?
}

fn rolled_out(line: &str) -> Option<News> {
    let name = line.split_once(r#""name":""#)?.1.split_once('"')?.0;
    line.starts_with(r#"{"type":"MODIFIED""#).then(|| News::RolledOut(name.into()))
}

async fn watch(
    client: Client,
    kind: [&str; 2],
    mut news: mpsc::UnboundedSender<News>,
    read: fn(&str) -> Option<News>,
) -> Result<()> {
    let open = || async {
        anyhow::Ok(
            client
                .request_stream(
                    http::Request::get(format!("/{}?watch=true&resourceVersion=0", kind.join("/")))
                        .body(Vec::new())?,
                )
                .await?,
        )
    };
    let mut lines = pin!(loop {
        match open().await {
            Ok(stream) => break stream.lines(),
            Err(_) => tokio::time::sleep(Duration::from_secs(2)).await,
        }
    });
    if kind == ROUTES {
        news.send(News::Routes).await?;
    }
    while let Some(line) = lines.try_next().await? {
        read(&line).map_or(Ok(()), |found| news.unbounded_send(found))?;
    }
    Ok(())
}

async fn carry_out(client: &Client, job: Job, app: WebApp) -> Result<()> {
    let name = app.name_any();
    let at = |[api, plural]: [&str; 2]| {
        Request::new(format!("/{api}/namespaces/{}/{plural}", app.namespace().unwrap_or_default()))
    };
    let apply = |kind, body| at(kind).patch(&name, &PatchParams::apply(NAME).force(), &Patch::Apply(body));
    let (mut requests, unready) = match job {
        Job::Create => {
            let children = [
                (DEPLOYMENTS, bodies::deployment(&app)),
                (SERVICES, bodies::service(&app)),
                (INGRESSES, bodies::ingress(&app)),
            ];
            (
                children.map(|(kind, body)| apply(kind, body)).into(),
                progressing("Deployment", &name, "replicas is 0 of 2"),
            )
        }
        Job::ReportReady => (Vec::new(), String::new()),
        Job::Expose => (
            vec![apply(ROUTES, bodies::route(&app)), at(INGRESSES).delete(&name, &Default::default())],
            progressing("Route", &name, NOT_ADMITTED),
        ),
    };
    let status = Patch::Merge(bodies::status(app.metadata.generation, &unready));
    requests.push(at(APPS).patch_subresource("status", &name, &PatchParams::default(), &status));
    for request in requests {
        client.request_text(request?).await?;
    }
    Ok(())
}

pub fn start(client: Client) {
    let (sender, news) = mpsc::unbounded();
    for (kind, read) in [
        (APPS, new_app as fn(&str) -> _),
        (DEPLOYMENTS, rolled_out),
        (SERVICES, |_| None),
        (INGRESSES, |_| None),
        (ROUTES, |_| None),
    ] {
        tokio::spawn(watch(client.clone(), kind, sender.clone(), read));
    }
    // By name, each with whether it has been reported ready.
    let mut apps = BTreeMap::<String, (WebApp, bool)>::new();
    let jobs = news.flat_map(move |news| {
        futures::stream::iter(match news {
            News::App(app) => {
                advance();
                apps.insert(app.name_any(), (*app.clone(), false));
                Vec::from_iter(app.status.is_none().then_some((Job::Create, *app)))
            }
            News::RolledOut(name) => {
                let first_time = apps.get_mut(&name).filter(|(_, is_ready)| !is_ready);
                Vec::from_iter(first_time.map(|(app, is_ready)| {
                    *is_ready = true;
                    (Job::ReportReady, app.clone())
                }))
            }
            News::Routes => apps.values().map(|(app, _)| (Job::Expose, app.clone())).collect(),
        })
    });
    // A failure shows when the case checks the cluster.
    tokio::spawn(jobs.for_each_concurrent(usize::from(WEBAPP_WORKERS), move |(job, app)| {
        let client = client.clone();
        async move { drop(carry_out(&client, job, app).await) }
    }));
}
