//! Each example operator, one pass at a time.

use dynwatch_examples::{bundle, database, gateway_policy, webapp};
use dynwatch_testkit::{OnePass, PassReport};
use kube::CustomResourceExt;

use super::webapp::{app, certificates, child, routes};
use crate::support::*;

type Row = OnePass<'static>;
type Arrange = fn(Row) -> Row;

const KEY: &str = "default/shop";

fn object(api_version: &str, kind: &str, fields: Value) -> Value {
    merged(child(api_version, kind, "default", "shop"), fields)
}

/// Without the groups, and the name that most objects have.
fn writes(report: &PassReport) -> String {
    let short = |write: &str| {
        let words =
            write.split(' ').map(|word| word.strip_prefix(KEY).unwrap_or(word.split('.').next().unwrap()));
        Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ")
    };
    Vec::from_iter(report.writes().into_iter().map(short)).join(", ")
}

fn reason(report: &PassReport, type_: &str) -> Value {
    condition(&json!({"status": report.status()}), type_)["reason"].clone()
}

fn webapp(cluster: &Cluster) -> Row {
    cluster.one_pass(webapp::NAME, |manager| webapp::WebApps::add(manager, None))
}

#[tokio::test(start_paused = true)]
async fn a_new_webapp_gets_the_children_whose_kinds_are_there() -> Result<()> {
    let rows: [(Arrange, &str, &str, &str); 5] = [
        (|row| row, "create ingresses", "KindsMissing", "on a change"),
        (|row| row.given(&routes()), "create routes", "KindsMissing", "on a change"),
        (
            |row| row.given(&certificates()),
            "create ingresses, create certificates",
            "KindsInstalled",
            "on a change",
        ),
        (|row| row.fail("PATCH ingresses", 500), "fail PATCH ingresses with 500", "KindsMissing", "a retry"),
        (
            |row| row.given(&certificates()).stale("Certificate"),
            "create ingresses, create certificates",
            "KindsInstalled",
            "when Certificate is known",
        ),
    ];
    for (arrange, further, dependencies, next) in rows {
        let row = webapp(&Cluster::in_memory()).given(&webapp::WebApp::crd()).given(&app("default", "shop"));
        let report = arrange(row).run("webapp", KEY).await?;
        let expected = format!("create deployments, create services, {further}, update webapps /status");
        assert_eq!(
            (writes(&report), reason(&report, "DependenciesReady"), &*report.next()),
            (expected, dependencies.into(), next),
            "{report}"
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_running_webapp_follows_its_spec_and_its_kinds() -> Result<()> {
    fn edited(spec: Value) -> Value {
        merged(app("default", "shop"), json!({"spec": spec}))
    }
    let rows: [(Arrange, &str); 5] = [
        (|row| row, "update webapps /status"),
        (|row| row.given(&edited(json!({"image": "shop:2"}))), "update deployments, update webapps /status"),
        (|row| row.given(&routes()), "create routes, update webapps /status, delete ingresses"),
        (|row| row.given(&routes()).stale("Ingress"), "create routes, update webapps /status"),
        (
            |row| row.given(&routes()).fail("PATCH routes", 403),
            "fail PATCH routes with 403, update webapps /status",
        ),
    ];
    for (arrange, expected) in rows {
        let cluster = Cluster::in_memory();
        webapp(&cluster)
            .given(&webapp::WebApp::crd())
            .given(&app("default", "shop"))
            .run("webapp", KEY)
            .await?;
        cluster.roll_out(&object("apps/v1", "Deployment", json!({}))).await?;
        let report = arrange(webapp(&cluster)).run("webapp", KEY).await?;
        assert_eq!(writes(&report), expected, "{report}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_database_is_initialized_once_its_servers_are_ready() -> Result<()> {
    // It has its bucket, so the service is never asked.
    let set_up = |manager: &Manager| {
        anyhow::Ok(database::Databases::add(manager, database::Buckets::new("http://127.0.0.1:0")?)?)
    };
    let fields =
        json!({"spec": {"image": "db:1", "replicas": 1, "storageGiB": 1}, "status": {"bucketId": "1"}});
    let job = child("batch/v1", "Job", "default", "shop-init");
    for succeeds in [true, false] {
        let cluster = Cluster::in_memory();
        let row = || cluster.one_pass(database::NAME, set_up);
        let shop = object("demo.example.com/v1", "Database", fields.clone());
        let first = row().given(&database::Database::crd()).given(&shop).run("database", KEY).await?;
        let expected = "update databases, create secrets, create configmaps, create services -peers, create services, \
            create statefulsets, update databases /status";
        assert_eq!(writes(&first), expected, "{first}");

        cluster.roll_out(&object("apps/v1", "StatefulSet", json!({}))).await?;
        let second = row().run("database", KEY).await?;
        assert_eq!(writes(&second), "create jobs -init, update databases /status", "{second}");

        if succeeds {
            cluster.finish_job(&job).await?
        } else {
            cluster.fail_job(&job).await?
        };
        let third = row().run("database", KEY).await?;
        let is_ready = condition(&json!({"status": third.status()}), "Ready")["status"] == "True";
        assert_eq!((&third.status()["initialized"], is_ready), (&json!(succeeds), succeeds), "{third}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_bundle_applies_what_it_can_and_says_what_it_cannot() -> Result<()> {
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shop"}});
    let unknown = json!({"apiVersion": "a.test/v1", "kind": "Gizmo", "metadata": {"name": "shop"}});
    let elsewhere = merged(map.clone(), json!({"metadata": {"namespace": "kube-system"}}));
    for (resources, expected, ready) in [
        (json!([map]), "update bundles, create configmaps, update bundles /status", "True"),
        (json!([map, unknown]), "update bundles, create configmaps, update bundles /status", "False"),
        (json!([elsewhere]), "update bundles /status", "False"),
    ] {
        let shop = object("demo.example.com/v1", "Bundle", json!({"spec": {"resources": resources}}));
        let rule =
            serde_json::from_value(json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]}))?;
        let row = Cluster::in_memory().one_pass(bundle::NAME, bundle::add).role(|role| role.rule(None, rule));
        let report = row.given(&bundle::Bundle::crd()).given(&shop).run("bundle", KEY).await?;
        let status = json!({"status": report.status()});
        assert_eq!(
            (&*writes(&report), &condition(&status, "Ready")["status"]),
            (expected, &json!(ready)),
            "{report}"
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_tls_policy_gets_certificates_where_both_apis_are_there() -> Result<()> {
    fn with_gateway(row: Row) -> Row {
        let listener =
            json!({"hostname": "shop.example.com", "tls": {"certificateRefs": [{"name": "shop"}]}});
        let gateway =
            object("gateway.networking.k8s.io/v1", "Gateway", json!({"spec": {"listeners": [listener]}}));
        row.given(&crd("gateway.networking.k8s.io", "Gateway")).given(&gateway)
    }
    let rows: [(Arrange, &str, &str); 4] = [
        (|row| row, "", "NoGatewayApi"),
        (|row| row.given(&crd("gateway.networking.k8s.io", "Gateway")), "", "TargetNotFound"),
        (with_gateway, "", "Accepted"),
        (|row| with_gateway(row).given(&certificates()), "create certificates, ", "Accepted"),
    ];
    for (arrange, created, accepted) in rows {
        let policy =
            object("demo.example.com/v1", "TlsPolicy", json!({"spec": {"gateway": "shop", "issuer": "a"}}));
        let row =
            Cluster::in_memory().one_pass(gateway_policy::NAME, |manager| gateway_policy::add(manager, None));
        let report =
            arrange(row.given(&gateway_policy::TlsPolicy::crd()).given(&policy)).run("policies", "").await?;
        let expected = format!("{created}update tlspolicies /status");
        assert_eq!((writes(&report), reason(&report, "Accepted")), (expected, accepted.into()), "{report}");
    }
    Ok(())
}
