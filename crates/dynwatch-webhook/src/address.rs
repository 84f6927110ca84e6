use dynwatch::{
    __private::{check_label, invalid},
    Error,
};
use http::Uri;
use serde_json::{Value, json};

/// Where API servers reach the webhooks. Generated certificates are made for this name.
#[derive(Clone, Debug)]
pub struct Address(Place);

#[derive(Clone, Debug)]
enum Place {
    Service { name: String, port: u16 },
    Url { origin: String, host: String },
}

impl Address {
    /// A port of a Service that selects the operator's Pods. It is in the manager's default namespace, which in a Pod is
    /// the Pod's own.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a malformed name, or port 0.
    pub fn service(name: &str, port: u16) -> Result<Self, Error> {
        let clean = name.trim().to_ascii_lowercase();
        check_label(&clean).map_err(|why| invalid("name of a Service", name, format!("it {why}")))?;
        if port == 0 {
            return Err(invalid("port of a Service", "0", "it must be from 1 to 65535"));
        }
        Ok(Self(Place::Service { name: clean, port }))
    }

    /// A URL such as `https://192.0.2.7:9443`, for an operator that runs outside the cluster.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless it has `https`, a host, and at most a port besides.
    pub fn url(url: &str) -> Result<Self, Error> {
        const FORM: &str = "write it like https://HOST:PORT, with no user, path or query";
        // It may hold a password, so the error must not quote it.
        if url.contains('@') {
            return Err(invalid("webhook URL", "(hidden)", FORM));
        }
        let origin = url.trim().trim_end_matches('/').to_ascii_lowercase();
        let uri: Uri = origin.parse().map_err(|_| invalid("webhook URL", url, FORM))?;
        let host = uri.host().unwrap_or_default();
        let port = uri.port_u16().filter(|port| *port > 0).map(|port| format!(":{port}")).unwrap_or_default();
        if host.is_empty() || origin != format!("https://{host}{port}") {
            return Err(invalid("webhook URL", url, FORM));
        }
        Ok(Self(Place::Url { host: host.trim_matches(['[', ']']).into(), origin }))
    }

    pub(crate) fn in_namespace(self, namespace: &str) -> Endpoint {
        Endpoint { place: self.0, namespace: namespace.into() }
    }
}

/// An address, with the operator's namespace.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    place: Place,
    pub namespace: String,
}

impl Endpoint {
    /// The name that API servers expect in the certificate.
    pub fn host(&self) -> String {
        match &self.place {
            Place::Service { name, .. } => format!("{name}.{}.svc", self.namespace),
            Place::Url { host, .. } => host.clone(),
        }
    }

    pub fn is_service(&self) -> bool {
        matches!(self.place, Place::Service { .. })
    }

    pub fn client_config(&self, path: &str) -> Value {
        match &self.place {
            Place::Service { name, port } => {
                json!({"service": {"namespace": self.namespace, "name": name, "port": port, "path": path}})
            }
            Place::Url { origin, .. } => json!({"url": format!("{origin}{path}")}),
        }
    }

    /// Whether a stored `clientConfig` leads here, and so needs our CA.
    pub fn is_named_by(&self, client_config: &Value) -> bool {
        let (service, url) = (&client_config["service"], client_config["url"].as_str().unwrap_or_default());
        match &self.place {
            Place::Service { name, .. } => service["name"] == *name && service["namespace"] == self.namespace,
            Place::Url { origin, .. } => url.strip_prefix(origin).is_some_and(|path| path.starts_with('/')),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_cleaned_or_refused() {
        for (typed, host, url) in [
            (" HTTPS://Hooks.Example.com:9443/ ", "hooks.example.com", "https://hooks.example.com:9443/x"),
            ("https://[::1]:9443", "::1", "https://[::1]:9443/x"),
            ("https://hooks", "hooks", "https://hooks/x"),
        ] {
            let endpoint = Address::url(typed).unwrap().in_namespace("a");
            assert_eq!((endpoint.host(), endpoint.client_config("/x")), (host.into(), json!({"url": url})));
            assert!(endpoint.is_named_by(&json!({"url": url})));
            assert!(!endpoint.is_named_by(&json!({"url": url.replace("/x", "0/x")})));
        }
        for typed in [
            "",
            "hooks:9443",
            "http://a",
            "https://a/b",
            "https://a?b",
            "https://a#b",
            "https://a:0",
            "https://a:70000",
            "https://u:secret@a",
        ] {
            let refusal = Address::url(typed).unwrap_err().to_string();
            assert!(
                refusal.contains("https://HOST:PORT") && !refusal.contains("secret"),
                "{typed}: {refusal}"
            );
        }
    }
}
