//! A Pod's volumes, as folders.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use k8s_openapi::{
    ByteString,
    api::core::v1::{ConfigMap, Secret},
};
use kube::Api;
use serde_json::Value;

use super::{environment::downward, items, replica::Pod, unsupported};
use crate::{Error, Result, error::Doing, manifest::text};

pub(super) const ACCOUNT_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// By key, or by path.
type Files = BTreeMap<String, Vec<u8>>;

pub(super) struct Mount {
    /// In the container.
    pub path: String,
    /// On this machine.
    pub source: PathBuf,
    pub is_read_only: bool,
}

/// Writes the files as they should be now. Gives the container's mounts, in the order of their paths.
pub(super) async fn project(pod: &Pod, stored: &Value) -> Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    if pod.token.is_mounted(&stored["spec"]).await? {
        mounts.push(Mount {
            path: ACCOUNT_PATH.into(),
            source: pod.token.folder().into(),
            is_read_only: true,
        });
    }
    for mount in items(&pod.container()["volumeMounts"]) {
        if mount.get("subPathExpr").is_some() {
            return Err(unsupported("a mount with subPathExpr"));
        }
        let volume = items(&stored["spec"]["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
        let volume = volume.unwrap_or(&Value::Null);
        let mut source = pod.folder.join("volumes").join(text(&mount["name"]));
        source.extend(mount["subPath"].as_str());
        let is_scratch = volume.get("emptyDir").is_some();
        if is_scratch {
            fs::create_dir_all(&source).doing("make a volume")?;
        } else {
            let mut files = Files::new();
            for part in volume["projected"].get("sources").map_or(std::slice::from_ref(volume), items) {
                files.extend(files_of(pod, stored, part).await?);
            }
            write_all(&pod.folder.join("volumes").join(text(&mount["name"])), &files)?;
        }
        let path = text(&mount["mountPath"]).trim_end_matches('/').into();
        mounts.push(Mount { path, source, is_read_only: !is_scratch || mount["readOnly"] == true });
    }
    mounts.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(mounts)
}

/// Of a volume, or of one source of a projected one.
async fn files_of(pod: &Pod, stored: &Value, part: &Value) -> Result<Files> {
    if let Some(downward_api) = part.get("downwardAPI") {
        let file = |item: &Value| Ok((text(&item["path"]).into(), downward(stored, item)?.into()));
        return items(&downward_api["items"]).iter().map(file).collect();
    }
    if let Some(token) = part.get("serviceAccountToken").filter(|token| token["audience"].is_null()) {
        return Ok([(text(&token["path"]).into(), pod.token.read()?)].into());
    }
    let (kind, reference) = match (part.get("secret"), part.get("configMap")) {
        (Some(reference), _) => ("Secret", reference),
        (_, Some(reference)) => ("ConfigMap", reference),
        _ => return Err(unsupported(format_args!("the volume {part}"))),
    };
    let data =
        data_of(pod, kind, reference.get("secretName").unwrap_or(&reference["name"]), reference).await?;
    let Some(chosen) = reference.get("items") else { return Ok(data) };
    let file = |item: &Value| match data.get(text(&item["key"])) {
        Some(bytes) => Some(Ok((text(&item["path"]).into(), bytes.clone()))),
        None if reference["optional"] == true => None,
        None => Some(Err(Error::Setup(format!("a mounted {kind} has no key {}", item["key"])))),
    };
    items(chosen).iter().filter_map(file).collect()
}

/// The keys of a Secret or ConfigMap. It may be missing if `reference` says that it is optional.
pub(super) async fn data_of(pod: &Pod, kind: &str, name: &Value, reference: &Value) -> Result<Files> {
    let (client, name) = (pod.client.clone(), text(name));
    let bytes = |data: Option<BTreeMap<String, ByteString>>| {
        data.into_iter().flatten().map(|(key, value)| (key, value.0))
    };
    let found = match kind {
        "Secret" => Api::<Secret>::namespaced(client, &pod.namespace)
            .get_opt(name)
            .await?
            .map(|secret| bytes(secret.data).collect()),
        // A controller would have put it into each namespace.
        _ if name == "kube-root-ca.crt" => {
            Some([("ca.crt".into(), fs::read(pod.cluster.certificate()).doing("read the CA")?)].into())
        }
        _ => Api::<ConfigMap>::namespaced(client, &pod.namespace).get_opt(name).await?.map(|map| {
            map.data
                .into_iter()
                .flatten()
                .map(|(key, value)| (key, value.into()))
                .chain(bytes(map.binary_data))
                .collect()
        }),
    };
    found
        .or((reference["optional"] == true).then(Files::new))
        .ok_or_else(|| Error::Setup(format!("there is no {kind} {name}")))
}

fn write_all(folder: &Path, files: &Files) -> Result<()> {
    fs::create_dir_all(folder).doing("make a volume")?;
    for entry in fs::read_dir(folder).doing("read a volume")?.flatten() {
        if entry.path().is_file() && !files.contains_key(&*entry.file_name().to_string_lossy()) {
            fs::remove_file(entry.path()).doing("update a volume")?;
        }
    }
    files.iter().try_for_each(|(path, bytes)| write(&folder.join(path), bytes))
}

/// No reader sees half of it.
pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    let next = path.with_file_name("..next");
    let written = fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| fs::write(&next, bytes));
    written.and_then(|()| fs::rename(next, path)).doing(format_args!("write {}", path.display()))
}
