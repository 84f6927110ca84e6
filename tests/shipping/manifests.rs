//! The plain manifests.

use super::*;

#[tokio::test]
async fn the_manifests_to_copy_are_current() -> Result<()> {
    let printed = output(&mut Process::command(OPERATOR, None, &["manifests"])).await?;
    let stored = include_str!("../../examples/webapp-operator/deploy/manifests.yaml");
    assert!(
        printed == stored,
        "cargo run --bin webapp-operator manifests >examples/webapp-operator/deploy/manifests.yaml"
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn each_example_becomes_ready_and_leads_from_its_manifests_at_the_restricted_level() -> Result<()> {
    let cluster = Cluster::start().await?;
    if !takes_installs(&cluster).await? {
        return Ok(());
    }
    let try_out = async |(binary, flags): (&str, &[&str])| {
        let manifests = Process::yaml(binary, &[&["manifests", "--image", IMAGE], flags].concat()).await?;
        assert!(manifests.iter().all(|manifest| manifest["kind"] != "CustomResourceDefinition"));
        assert_eq!(manifests[0]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"], "restricted");
        assert!(!json!(manifests).to_string().contains("runAsUser"));
        for manifest in &manifests {
            cluster.apply(manifest).await?;
        }
        let name = manifests[0]["metadata"]["name"].as_str().unwrap();
        let operator = cluster.run_deployment(name, name, [(IMAGE, Image::binary(binary))]);
        let replicas = operator.rolled_out().await?;
        let lease = child("coordination.k8s.io/v1", "Lease", name, name);
        let lease = cluster.wait_for(&lease, |lease| exists(&lease["spec"]["holderIdentity"])).await?;
        assert_eq!(
            (replicas.len(), &lease["metadata"]["labels"]["app.kubernetes.io/name"]),
            (2, &json!(name))
        );
        assert!(replicas.iter().all(|replica| !replica.log().contains("orbidden")), "{}", replicas[0].log());
        for crd in Process::yaml(binary, &[&["crd"], flags].concat()).await? {
            let stored = cluster.get(&crd).await?.unwrap();
            assert!(stored["metadata"]["annotations"].to_string().contains("Prune=false"));
        }
        anyhow::Ok(())
    };
    futures::future::try_join_all(EXAMPLES.map(try_out)).await?;
    Ok(())
}

#[tokio::test]
async fn a_namespace_that_is_given_is_not_among_the_manifests_and_flags_stay_text() -> Result<()> {
    let flags =
        ["manifests", "--operator-namespace", " Ops", "--watch-namespaces", "a, B", "--dot=-$(HOME): {{x}}"];
    let manifests = Process::yaml(EXAMPLES[3].0, &flags).await?;
    assert!(manifests.iter().all(|manifest| manifest["kind"] != "Namespace"));
    let roles = manifests.iter().filter(|manifest| manifest["kind"] == "Role");
    assert_eq!(Vec::from_iter(roles.map(|role| &role["metadata"]["namespace"])), ["a", "b", "ops"]);
    let container = &manifests.last().unwrap()["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["env"][0]["value"], "a,b");
    assert_eq!(container["args"].as_array().unwrap().last().unwrap(), "--dot=-$$(HOME): {{x}}");
    assert!(!container["args"].to_string().contains("webhook"));
    Ok(())
}
