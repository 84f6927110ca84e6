//! Tells users at `kubectl apply` what would go wrong with a WebApp.

use dynwatch::{Error, Failure, Handle};
use dynwatch_examples::webapp::{WebApp, WebApps};
use dynwatch_webhook::{Admission, Hook, Webhooks};
use kube::core::DynamicObject;

pub fn add(webhooks: &mut Webhooks, operator: &WebApps) -> Result<(), Error> {
    webhooks.validate(Hook::typed(), operator.certificates.clone(), validate)
}

async fn validate(
    app: WebApp,
    admission: Admission<WebApp>,
    certificates: Handle<DynamicObject>,
) -> Result<(), Failure> {
    // Only a warning, and none while the answer is not known: cert-manager may come later.
    if app.spec.tls && matches!(certificates.installed(), Ok(None)) {
        admission.warn("cert-manager is not installed, so `tls` will wait");
    }
    // A host from before this rule must not block other edits.
    let is_new = !matches!(admission.old(), Ok(Some(old)) if old.spec.host == app.spec.host);
    match app.spec.host {
        Some(host) if is_new && !is_dns_name(&host) => {
            Err("spec.host must be a DNS name in lower case, such as shop.example.com".into())
        }
        _ => Ok(()),
    }
}

fn is_dns_name(host: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        (1..=63).contains(&label.len()) && label.chars().all(is_allowed) && label.trim_matches('-') == label
    };
    host.len() <= 253 && host.split('.').all(is_label) && host.parse::<std::net::IpAddr>().is_err()
}
