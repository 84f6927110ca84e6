//! The examples on the CRDs of the real projects.

use dynwatch_examples::gateway_policy::{self, TlsPolicy, TlsPolicySpec};
use kube::CustomResourceExt;

use crate::support::*;

#[tokio::test]
#[ignore = "needs the upstream CRDs"]
async fn the_demo_runs_on_the_real_route_and_certificate_crds() -> Result<()> {
    if !takes_upstream_crds(Scene::new().await?.cluster).await? {
        return Ok(());
    }
    let mut demo =
        Process::start(env!("CARGO_BIN_EXE_demo"), None, &["--crds", &upstream_crds().to_string_lossy()])?;
    assert!(demo.exit().await?.success(), "{}", demo.err());
    assert!(demo.out().last().unwrap().contains("no restart"));
    Ok(())
}

#[tokio::test]
#[ignore = "needs the upstream CRDs"]
async fn an_optional_kind_may_share_its_group_and_version_with_the_primary() -> Result<()> {
    let scene = Scene::new().await?;
    let (primary, optional) = (upstream_crd("ibm-authentication"), upstream_crd("ibm-operandrequest"));
    scene.cluster.install(&primary).await?;
    let manager = scene.manager();
    let watch = |kind| {
        manager.watch(Watch::dynamic(format!("operator.ibm.com/v1alpha1/{kind}").parse().unwrap())).unwrap()
    };
    let (authentications, requests) = (watch("Authentication"), watch("OperandRequest"));
    let journal = Journal::of(&manager, Controller::new("requests", &requests));
    let _running = run(&manager);
    reach(&authentications, State::Ready).await?;
    let seen = states(&authentications);
    for _ in 0..2 {
        reach(&requests, State::Absent).await?;
        scene.cluster.install(&optional).await?;
        let metadata = json!({"namespace": scene.ns, "name": "r"});
        let request = json!({"apiVersion": "operator.ibm.com/v1alpha1", "kind": "OperandRequest", "metadata": metadata, "spec": {"requests": []}});
        journal.again("r", scene.cluster.apply(&request)).await?;
        scene.cluster.uninstall(&optional).await?;
    }
    until("both deletions", || journal.deletions().len() == 2).await?;
    assert_eq!(seen.so_far(), [State::Ready]);
    Ok(())
}

#[tokio::test]
#[ignore = "needs the upstream CRDs"]
async fn gateway_policy_follows_both_apis_in_both_orders() -> Result<()> {
    let ((cluster, operator), folder) = (cluster_with_operator().await?, tempfile::tempdir()?);
    if !takes_upstream_crds(&cluster).await? {
        return Ok(());
    }
    let dot = folder.path().join("topology.dot");
    let elect = |config, name| builder(config).leader_election(LeaderElection::new().identity(name)).build();
    let leader = elect(operator.clone(), "leader")?;
    gateway_policy::add(&leader, None)?;
    let leading = run(&leader);
    until("a leader", || leader.is_leader()).await?;
    // The picture is the standby's.
    let proxy = Proxy::start_http2(operator).await?;
    let standby = elect(proxy.config(), "standby")?;
    gateway_policy::add(&standby, Some(dot.clone()))?;
    let _running = run(&standby);
    cluster.install(&TlsPolicy::crd()).await?;
    let policy = cluster
        .apply(&TlsPolicy::new("tls", TlsPolicySpec { gateway: "web".into(), issuer: "acme".into() }))
        .await?;

    let gateway_api = [upstream_crd("gateway-api-gateway"), upstream_crd("gateway-api-httproute")];
    let cert_manager = [upstream_crd("cert-manager-certificate")];
    let object = |kind, name, spec| json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let listener = |name: &str| {
        let tls = json!({"certificateRefs": [{"name": format!("{name}-tls")}]});
        json!({"name": name, "port": 443, "protocol": "HTTPS", "hostname": format!("{name}.example.com"), "tls": tls})
    };
    let gateway = |names: &[&str]| {
        object(
            "Gateway",
            "web",
            json!({"gatewayClassName": "c", "listeners": Vec::from_iter(names.iter().map(|name| listener(name)))}),
        )
    };
    let certificate =
        |name| json!({"apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": {"name": name}});
    let missing_are = async |kinds: &[&str]| {
        cluster
            .wait_for(&policy, |policy| {
                let condition = condition(policy, "DependenciesReady");
                let names = |kind: &&str| {
                    condition["message"]
                        .as_str()
                        .is_some_and(|message| message.contains(&format!("{kind} is Absent")))
                };
                ["Gateway", "Certificate"].iter().filter(|kind| names(kind)).eq(kinds)
                    && condition["status"] == if kinds.is_empty() { "True" } else { "False" }
            })
            .await
    };
    let set = async |crds: &[Value], installed: bool| {
        for crd in crds {
            if installed { cluster.install(crd).await? } else { cluster.uninstall(crd).await? }
        }
        if installed && crds.len() == 2 {
            cluster.apply(&gateway(&["shop", "blog"])).await?;
            cluster.apply(&object("HTTPRoute", "shop", json!({"parentRefs": [{"name": "web"}]}))).await?;
        }
        anyhow::Ok(())
    };

    for [(first, _), (second, second_kind)] in [
        [(&gateway_api[..], "Gateway"), (&cert_manager, "Certificate")],
        [(&cert_manager, "Certificate"), (&gateway_api, "Gateway")],
    ] {
        missing_are(&["Gateway", "Certificate"]).await?;
        set(first, true).await?;
        missing_are(&[second_kind]).await?;
        set(second, true).await?;
        missing_are(&[]).await?;
        for name in ["shop-tls", "blog-tls"] {
            let issued = cluster.wait_for(&certificate(name), exists).await?;
            assert_eq!(issued["spec"]["dnsNames"], json!([name.replace("-tls", ".example.com")]));
            cluster
                .patch_status(&issued, json!({"conditions": [{"type": "Ready", "status": "True"}]}))
                .await?;
        }
        cluster
            .wait_for(&policy, |policy| {
                condition(policy, "Ready")["status"] == "True"
                    && policy["status"]["routes"] == json!(["default/shop"])
            })
            .await?;
        until("the picture", || {
            std::fs::read_to_string(&dot).is_ok_and(|dot| dot.matches(" -> ").count() == 4)
        })
        .await?;
        cluster.apply(&gateway(&["shop"])).await?;
        cluster.wait_for(&certificate("blog-tls"), Value::is_null).await?;

        set(first, false).await?;
        missing_are(&[if second_kind == "Gateway" { "Certificate" } else { "Gateway" }]).await?;
        set(second, false).await?;
    }
    missing_are(&["Gateway", "Certificate"]).await?;

    assert_eq!(proxy.count(Request::is_write), 0);
    set(&cert_manager, true).await?;
    leading.stop().await?;
    set(&gateway_api, true).await?;
    cluster.wait_for(&certificate("shop-tls"), exists).await?;
    Ok(())
}
