//! Reads a kubeconfig that a tenant has written. No I/O.
//!
//! It must not reach the operator's files, programs or own credentials. No refusal quotes it.

use kube::{
    Config,
    config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError},
};

pub(super) const MAX_BYTES: usize = 256 << 10;
const MAX_SERVER_BYTES: usize = 2 << 10;

pub(super) fn read(bytes: &[u8]) -> Result<Config, String> {
    if bytes.len() > MAX_BYTES {
        return Err(format!("its kubeconfig is larger than {} KiB", MAX_BYTES >> 10));
    }
    let text = str::from_utf8(bytes).map_err(|_| "its kubeconfig is not UTF-8")?;
    let mut file = Kubeconfig::from_yaml(text.trim_start_matches('\u{feff}'))
        .map_err(|_| "its kubeconfig is not one in YAML or JSON; it may be in base64 twice")?;

    let clusters = file.clusters.iter().filter_map(|named| named.cluster.as_ref());
    let users = file.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
    if let Some(field) = clusters.filter_map(barred_in_cluster).chain(users.filter_map(barred_in_user)).next()
    {
        return Err(format!("its kubeconfig has `{field}`, which is not allowed in a Secret"));
    }
    if let ([only], None | Some("")) = (&file.contexts[..], file.current_context.as_deref()) {
        file.current_context = Some(only.name.clone());
    }
    let mut config = Config::try_from(file).map_err(|error| format!("its kubeconfig {}", explain(&error)))?;
    check_address(&config.cluster_url)?;
    check_credentials(&mut config.auth_info)?;
    Ok(config)
}

fn first_set<const N: usize>(fields: [(&'static str, bool); N]) -> Option<&'static str> {
    fields.into_iter().find(|(_, is_set)| *is_set).map(|(name, _)| name)
}

fn barred_in_cluster(cluster: &Cluster) -> Option<&'static str> {
    first_set([
        ("certificate-authority", cluster.certificate_authority.is_some()),
        ("proxy-url", cluster.proxy_url.is_some()),
    ])
}

fn barred_in_user(user: &AuthInfo) -> Option<&'static str> {
    first_set([
        ("exec", user.exec.is_some()),
        ("auth-provider", user.auth_provider.is_some()),
        ("tokenFile", user.token_file.is_some()),
        ("client-certificate", user.client_certificate.is_some()),
        ("client-key", user.client_key.is_some()),
    ])
}

fn explain(error: &KubeconfigError) -> &'static str {
    match error {
        KubeconfigError::CurrentContextNotSet => "has no `current-context`",
        KubeconfigError::LoadContext(_) => "lacks the context that `current-context` names",
        KubeconfigError::LoadClusterOfContext(_) => "lacks the cluster that its context names",
        KubeconfigError::MissingClusterUrl | KubeconfigError::ParseClusterUrl(_) => "has no URL in `server`",
        KubeconfigError::LoadCertificateAuthority(_) | KubeconfigError::ParseCertificates(_) => {
            "has no PEM in base64 in `certificate-authority-data`"
        }
        _ => "cannot be used",
    }
}

fn check_address(url: &http::Uri) -> Result<(), String> {
    if url.to_string().len() > MAX_SERVER_BYTES {
        return Err(format!("its `server` is longer than {} KiB", MAX_SERVER_BYTES >> 10));
    }
    let has_user = url.authority().is_some_and(|authority| authority.as_str().contains('@'));
    match url.scheme_str() == Some("https") && url.query().is_none() && !has_user {
        true => Ok(()),
        false => Err("its `server` must begin with https://, and have no user or query".into()),
    }
}

/// Without any, a server might go by where the request comes from.
fn check_credentials(user: &mut AuthInfo) -> Result<(), String> {
    let fields = serde_json::json!(user);
    let token = fields["token"].as_str().map(str::trim).filter(|token| !token.is_empty());
    // kube panics on one that cannot be a header.
    if token.is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err("its `token` has a space, a line break or a character that is not ASCII".into());
    }
    user.token = token.map(Into::into);
    let has_certificate = user.client_certificate_data.is_some() && user.client_key_data.is_some();
    match token.is_some() || has_certificate || (user.username.is_some() && user.password.is_some()) {
        true => Ok(()),
        false => {
            Err("its user has no `token`, and no `client-certificate-data` with `client-key-data`".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::seeded;

    const TOKEN: &str = "hunter2-hunter2";

    fn file(cluster: Value, user: Value) -> Vec<u8> {
        let mut file = json!({"server": "https://127.0.0.1:1"});
        json_patch::merge(&mut file, &cluster);
        let context = json!({"name": "a", "context": {"cluster": "a", "user": "a"}});
        json!({"clusters": [{"name": "a", "cluster": file}], "users": [{"name": "a", "user": user}], "contexts": [context]})
            .to_string()
            .into()
    }

    #[track_caller]
    fn assert_refused(file: &[u8], words: &str) {
        let refusal = read(file).unwrap_err();
        assert!(refusal.contains(words) && !refusal.contains(TOKEN), "{refusal}");
    }

    #[test]
    fn what_would_reach_the_operators_side_is_refused_by_name() {
        let user = json!({"token": TOKEN});
        for field in ["certificate-authority", "proxy-url"] {
            assert_refused(&file(json!({field: TOKEN}), user.clone()), &format!("`{field}`"));
        }
        for (field, value) in [
            ("exec", json!({"command": TOKEN})),
            ("auth-provider", json!({"name": "gcp"})),
            ("tokenFile", json!("/token")),
            ("client-certificate", json!("/tls.crt")),
            ("client-key", json!("/tls.key")),
        ] {
            assert_refused(&file(json!({}), json!({"token": TOKEN, field: value})), &format!("`{field}`"));
        }
        for server in
            ["http://127.0.0.1:1", "127.0.0.1:1", "https://me:pw@127.0.0.1:1", "https://127.0.0.1:1/a?b="]
        {
            assert_refused(&file(json!({"server": server}), user.clone()), "https://");
        }
        for user in [json!({}), Value::Null, json!({"token": " "}), json!({"as": "admin"})] {
            assert_refused(&file(json!({}), user), "no `token`");
        }
    }

    #[test]
    fn bad_input_is_refused_without_being_quoted() {
        assert_refused(format!("users: [{TOKEN}").as_bytes(), "YAML");
        assert_refused(&b"[".repeat(100_000), "YAML");
        assert_refused(&b"#".repeat(MAX_BYTES + 1), "256 KiB");
        assert_refused(b"", "current-context");
        assert_refused(format!("current-context: {TOKEN}").as_bytes(), "lacks the context");
        assert_refused(&file(json!({}), json!({"token": format!("{TOKEN}\nx")})), "line break");
        assert_refused(&file(json!({"certificate-authority-data": TOKEN}), json!({})), "base64");
    }

    #[test]
    fn a_token_with_a_line_break_after_it_works() {
        let config = read(&file(json!({}), json!({"token": format!("{TOKEN}\n")}))).unwrap();
        assert_eq!(json!(config.auth_info), json!({"token": TOKEN}));
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn no_damage_lets_a_program_through_or_shows_the_token(at in any::<prop::sample::Index>(), byte: u8) {
            let mut file = file(json!({}), json!({"token": TOKEN, "exec": {"command": "sh"}}));
            *at.get_mut(&mut file) = byte;
            match read(&file) {
                Ok(config) => prop_assert!(config.auth_info.exec.is_none()),
                Err(refusal) => prop_assert!(!refusal.contains("hunter")),
            }
        }
    }
}
