//! The same seeded requests go to both servers. `MODEL_SEEDS` makes the run longer.

use std::collections::BTreeSet;

use anyhow::ensure;
use fastrand::Rng;
use http::Method;
use http_body_util::BodyExt;

use super::{answers::Sent, *};

const REQUESTS: usize = 60;
const JSON: &str = "application/json";
const MERGE: &str = "application/merge-patch+json";
const APPLY: &str = "application/apply-patch+yaml";
const JSON_PATCH: &str = "application/json-patch+json";

#[derive(Clone, Debug)]
struct Ask {
    method: Method,
    uri: String,
    media_type: &'static str,
    body: Value,
}

fn ask(method: Method, uri: String, media_type: &'static str, body: Value) -> Ask {
    Ask { method, uri, media_type, body }
}

async fn send(client: &kube::Client, ask: &Ask) -> Result<(u16, Value)> {
    let request =
        http::Request::builder().method(&ask.method).uri(&ask.uri).header("content-type", ask.media_type);
    let body = if ask.body.is_null() { Vec::new() } else { ask.body.to_string().into_bytes() };
    let (head, body) = client.send(request.body(body.into())?).await?.into_parts();
    Ok((head.status.as_u16(), serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default()))
}

/// Unlike a merge patch, it puts lists together: by the names of their items, or else one after the other.
fn combine(base: &mut Value, part: &Value) {
    match (base, part) {
        (base @ Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(name, field)| combine(&mut base[name], field))
        }
        (Value::Array(all), Value::Array(more)) => {
            for item in more {
                match all.iter_mut().find(|known| {
                    *known == item || (item["name"].is_string() && known["name"] == item["name"])
                }) {
                    Some(known) => combine(known, item),
                    None => all.push(item.clone()),
                }
            }
        }
        (base, _) => *base = part.clone(),
    }
}

fn metadata_parts() -> Vec<Value> {
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "1"});
    let parts = [
        json!({"labels": {"team": "a"}}),
        json!({"labels": {"team": "b", "tier": "web"}}),
        json!({"annotations": {"note": "1"}}),
        json!({"finalizers": ["a.test/hold"]}),
        json!({"ownerReferences": [owner]}),
    ];
    parts.map(|metadata| json!({"metadata": metadata})).into()
}

/// One request to one side, with the object before and after it.
struct Exchange {
    code: u16,
    answer: Value,
    before: Value,
    after: Value,
}

impl Exchange {
    fn gist(&self) -> Value {
        let reason = Some(text(&self.answer["reason"])).filter(|_| self.code >= 400);
        json!([
            self.code,
            reason,
            self.answer["kind"],
            items(&self.answer["items"]).len(),
            self.after["kind"]
        ])
    }

    fn has_written(&self) -> bool {
        self.before["metadata"]["resourceVersion"] != self.after["metadata"]["resourceVersion"]
    }
}

/// One object, on both sides.
struct Pair<'a> {
    clients: &'a [kube::Client; 2],
    sample: &'a Sample,
    parts: Vec<Value>,
    sent: Sent,
    collection: String,
    name: String,
    can_scale: bool,
}

impl Pair<'_> {
    fn uri(&self, rest: &str) -> String {
        format!("{}/{}{rest}", self.collection, self.name)
    }

    fn head(&self) -> Value {
        let base = &self.sample.base;
        json!({"apiVersion": base["apiVersion"], "kind": base["kind"], "metadata": {"name": self.name}})
    }

    fn body(&self, rng: &mut Rng) -> Value {
        let mut body = merged(self.sample.base.clone(), self.head());
        for _ in 0..rng.usize(..5) {
            combine(&mut body, rng.choice(&self.parts).unwrap());
        }
        body
    }

    /// A PUT has only what is to be merged into each side's own object.
    fn random(&self, rng: &mut Rng) -> Ask {
        let manager = format!("?fieldManager={}", rng.choice(["x", "y"]).unwrap());
        let force = if rng.u8(..3) > 0 { "&force=true" } else { "" };
        let patch = |rest: String, media_type, body| ask(Method::PATCH, self.uri(&rest), media_type, body);
        let selector =
            ["team%3Da", "team!%3Da", "team+in+(a,+b),!tier", "team+notin+(b)", "tier"][rng.usize(..5)];
        match (rng.u8(..22), rng.choice(&self.sample.statuses)) {
            (0, _) => {
                let query = format!("labelSelector={selector}&fieldSelector=metadata.name%3D{}", self.name);
                ask(Method::GET, format!("{}?{query}", self.collection), JSON, Value::Null)
            }
            (1 | 2, _) => ask(Method::POST, format!("{}{manager}", self.collection), JSON, self.body(rng)),
            (3, _) => ask(Method::PUT, self.uri(&manager), JSON, rng.choice(metadata_parts()).unwrap()),
            (4 | 5, _) => patch(manager, MERGE, self.body(rng)),
            (6, _) => {
                patch(manager, MERGE, json!({"metadata": {"finalizers": null, "labels": {"tier": null}}}))
            }
            (7, _) => {
                let steps = json!([
                    {"op": "test", "path": "/metadata/labels/team", "value": "a"},
                    {"op": "replace", "path": "/metadata/labels/team", "value": "b"},
                ]);
                patch(manager, JSON_PATCH, steps)
            }
            (8, _) if !self.sample.lingers => {
                ask(Method::DELETE, self.uri(""), JSON, json!({"propagationPolicy": "Background"}))
            }
            (9 | 10, Some(status)) => patch(
                format!("/status{manager}{force}"),
                APPLY,
                merged(self.head(), json!({"status": status})),
            ),
            (11, Some(status)) => patch(format!("/status{manager}"), MERGE, json!({"status": status})),
            (12, _) if self.can_scale => {
                patch(format!("/scale{manager}"), MERGE, json!({"spec": {"replicas": rng.u8(1..4)}}))
            }
            (14, _) if self.can_scale && self.sample.base["apiVersion"] == "apps/v1" => {
                let scale = json!({"apiVersion": "autoscaling/v1", "kind": "Scale", "spec": {"replicas": rng.u8(1..4)}});
                patch(format!("/scale{manager}{force}"), APPLY, merged(self.head(), scale))
            }
            (15, _) => {
                ask(Method::PUT, self.uri(&manager), JSON, json!({"metadata": {"resourceVersion": null}}))
            }
            (16, _) => {
                let mut nameless = merged(self.sample.base.clone(), self.head());
                nameless["metadata"].as_object_mut().unwrap().remove("name");
                patch(format!("{manager}{force}"), APPLY, nameless)
            }
            (13, _) => patch(format!("{manager}{force}&dryRun=All"), APPLY, self.body(rng)),
            _ => patch(format!("{manager}{force}"), APPLY, self.body(rng)),
        }
    }

    async fn stored(&self, client: &kube::Client) -> Result<Value> {
        let read =
            async || anyhow::Ok(send(client, &ask(Method::GET, self.uri(""), JSON, Value::Null)).await?.1);
        if self.sample.base["kind"] == "CustomResourceDefinition" {
            let is_at_rest =
                |crd: Value| crd["code"] == 404 || crd["status"]["conditions"][1]["status"] == "True";
            eventually("the CRD's status", || async { read().await.is_ok_and(is_at_rest) }).await?;
        }
        read().await
    }

    async fn exchange(&self, client: &kube::Client, mut ask: Ask) -> Result<Exchange> {
        let before = self.stored(client).await?;
        if ask.method == Method::PUT {
            let whole = if before["code"] == 404 {
                merged(self.sample.base.clone(), self.head())
            } else {
                before.clone()
            };
            ask.body = merged(whole, ask.body);
        }
        let (code, answer) = send(client, &ask).await?;
        Ok(Exchange { code, answer, before, after: self.stored(client).await? })
    }

    async fn compare(&self, ask: &Ask) -> Result<u16> {
        let real = self.exchange(&self.clients[0], ask.clone()).await?;
        let in_memory = self.exchange(&self.clients[1], ask.clone()).await?;
        let mut differences = Vec::new();
        if real.gist() != in_memory.gist() {
            let [real, in_memory] =
                [&real, &in_memory].map(|one| format!("{} {}", one.gist(), one.answer["message"]));
            differences.push(format!("{real}, and in memory {in_memory}"));
        } else if real.after["kind"] != "Status" {
            let [real, in_memory] = [&real.after, &in_memory.after].map(without_conditions_of_crd);
            differences = self.sent.differences(&real, &in_memory);
        }
        // A real server may also write what is alike, where its encoding differs.
        if in_memory.has_written() && !real.has_written() {
            differences.push("only the server in memory has written".into());
        }
        if real.answer["kind"] == "Scale" {
            differences
                .extend(Sent::everything().differences(&without_entries(&real.answer), &in_memory.answer));
        }
        let Ask { method, uri, media_type, body } = ask;
        ensure!(
            differences.is_empty(),
            "{method} {uri} {media_type} {body}\n  {}\n  before: {}",
            differences.join("\n  "),
            real.before
        );
        Ok(real.code)
    }
}

fn without_entries(object: &Value) -> Value {
    let mut object = object.clone();
    object["metadata"].as_object_mut().unwrap().remove("managedFields");
    object
}

/// They have times, and their order depends on which controller is first.
fn without_conditions_of_crd(object: &Value) -> Value {
    let mut object = object.clone();
    if object["kind"] == "CustomResourceDefinition" {
        object["status"]["conditions"] = items(&object["status"]["conditions"]).len().into();
    }
    object
}

/// Fails with the first difference of each kind.
async fn compare_kinds(file: &str) -> Result<()> {
    let scene = Scene::new().await?;
    if !is_modelled_version(scene.cluster).await? {
        return Ok(());
    }
    let memory = Cluster::in_memory();
    memory.create_namespace(&scene.ns).await?;
    let clients = [scene.cluster.client()?, memory.client()?];
    let seeds = std::env::var("MODEL_SEEDS").map_or(Ok(1), |seeds| seeds.trim().parse())?;
    let mut failures = Vec::new();
    let mut codes = BTreeSet::new();
    for mut sample in samples(file)? {
        let definition = sample.base.as_object_mut().unwrap().remove("definition");
        if let Some(crd) = &definition {
            tokio::try_join!(scene.cluster.install(crd), memory.install(crd))?;
        }
        let root = root_of(text(&sample.base["apiVersion"]));
        let listed = get(&clients[1], &root).await?;
        let resource = items(&listed["resources"])
            .iter()
            .find(|resource| resource["kind"] == sample.base["kind"])
            .unwrap();
        let plural = text(&resource["name"]);
        let scope =
            if resource["namespaced"] == true { format!("/namespaces/{}", scene.ns) } else { String::new() };
        if plural == "events" {
            sample.base["regarding"] = json!({"namespace": scene.ns});
        }
        for seed in 1..=seeds {
            let parts = [sample.parts.clone(), metadata_parts()].concat();
            let statuses = Vec::from_iter(sample.statuses.iter().map(|status| json!({"status": status})));
            let mut name = format!("{}-{seed}", scene.ns);
            if plural == "customresourcedefinitions" {
                sample.base["spec"]["group"] = format!("{name}.test").into();
                name = format!("gizmos.{name}.test");
            }
            let pair = Pair {
                clients: &clients,
                sample: &sample,
                sent: match definition {
                    Some(_) => Sent::everything(),
                    None => Sent::of([&sample.base].into_iter().chain(&parts).chain(&statuses)),
                },
                parts,
                collection: format!("{root}{scope}/{plural}"),
                name,
                can_scale: items(&listed["resources"])
                    .iter()
                    .any(|other| other["name"] == format!("{plural}/scale")),
            };
            let mut rng = Rng::with_seed(seed * 1000 + plural.bytes().map(u64::from).sum::<u64>());
            for number in 0..REQUESTS {
                match pair.compare(&pair.random(&mut rng)).await {
                    Ok(code) => drop(codes.insert(code)),
                    Err(error) => {
                        failures.push(format!("{plural}, seed {seed}, request {number}: {error}"));
                        break;
                    }
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    assert!([200, 201, 404, 409, 422].iter().all(|code| codes.contains(code)), "{codes:?}");
    Ok(())
}

#[tokio::test]
async fn each_built_in_kind_answers_alike() -> Result<()> {
    compare_kinds("built_in.yaml").await
}

#[tokio::test]
async fn custom_kinds_answer_alike_by_their_schemas() -> Result<()> {
    compare_kinds("custom.yaml").await
}

#[tokio::test]
async fn roles_allow_the_same_requests() -> Result<()> {
    let scene = Scene::new().await?;
    let memory = Cluster::in_memory();
    memory.create_namespace(&scene.ns).await?;
    let ns = &scene.ns;
    let mut rng = Rng::with_seed(1);
    let mut codes = BTreeSet::new();
    for number in 0..12 {
        let name = format!("{ns}-{number}");
        let mut some = |all: &[&str], most| {
            json!(Vec::from_iter((0..rng.usize(1..=most)).map(|_| all[rng.usize(..all.len())])))
        };
        let rules = Vec::from_iter((0..4).map(|position| {
            json!({
                "apiGroups": some(&["", "apps", "rbac.authorization.k8s.io", "*"], 3),
                "resources": some(&["configmaps", "deployments", "deployments/status", "*/scale", "roles", "*"], 3),
                "verbs": some(&["get", "list", "create", "patch", "delete", "deletecollection", "escalate", "*"], 4),
                "resourceNames": if position == 0 { some(&["a", "b"], 1) } else { json!([]) },
            })
        }));
        let kind = ["Role", "ClusterRole"][number % 2];
        let head = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"namespace": ns, "name": name}});
        let role = merged(head.clone(), json!({"kind": kind, "rules": rules}));
        let binding = json!({
            "kind": if number % 4 == 3 { "ClusterRoleBinding" } else { "RoleBinding" },
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "namespace": ns, "name": name}],
        });
        let mut clients = Vec::new();
        for cluster in [scene.cluster, &memory] {
            cluster.apply(&role).await?;
            cluster.apply(&merged(head.clone(), binding.clone())).await?;
            let user = cluster.user(ns, &name).await?;
            // Roles take effect in order, so these harmless ones show when the others have.
            user.grant(None, "nothings.a.test", &["unheard-of"]).await?;
            user.grant(Some(ns), "nothings.b.test", &["unheard-of"]).await?;
            clients.push(user.client()?);
        }
        let maps = format!("/api/v1/namespaces/{ns}/configmaps");
        let deployment = format!("/apis/apps/v1/namespaces/{ns}/deployments/a");
        let reader = json!({"metadata": {"name": "a"}, "rules": [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}]});
        let reads = [
            &maps,
            "/api/v1/configmaps",
            &format!("{maps}/a"),
            &format!("{maps}?fieldSelector=metadata.name%3Da"),
            &format!("{deployment}/scale"),
        ];
        let writes = [
            ask(Method::PATCH, format!("{maps}/a?fieldManager=x&dryRun=All"), APPLY, config_map(ns, "a")),
            ask(Method::POST, format!("{maps}?dryRun=All"), JSON, config_map(ns, "a")),
            ask(Method::PATCH, format!("{deployment}/status"), MERGE, json!({})),
            ask(Method::DELETE, deployment.clone(), JSON, Value::Null),
            ask(Method::DELETE, format!("{maps}?labelSelector=none"), JSON, Value::Null),
            ask(
                Method::POST,
                format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{ns}/roles?dryRun=All"),
                JSON,
                reader,
            ),
        ];
        for ask in reads.map(|uri| ask(Method::GET, uri.into(), JSON, Value::Null)).into_iter().chain(writes)
        {
            let (real, in_memory) = (send(&clients[0], &ask).await?, send(&clients[1], &ask).await?);
            assert_eq!(real.0, in_memory.0, "{ask:?} under {role}: {} and {}", real.1, in_memory.1);
            codes.insert(real.0);
        }
    }
    assert_eq!(codes, [200, 201, 403, 404].into());
    Ok(())
}
