//! The page `/debug/history`.

use std::{
    fmt::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use http::StatusCode;
use serde::Serialize;

use super::{
    core::Core,
    serve::{HttpPage, JSON, TEXT},
    watch_status::Audience,
};
#[cfg(doc)]
use crate::Error;
use crate::{Causes, Key, Manager, base::text::one_line, values::error::Result};

const LISTED: usize = 100;

/// Who may see a page of [`Manager::serve`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Callers {
    /// Only 127.0.0.1 and ::1, which is how `kubectl port-forward` comes. The rest of 127.0.0.0/8 is refused, since a
    /// service mesh passes on others' requests from there.
    Loopback,
    /// Whoever can reach the port.
    Anyone,
}

impl Callers {
    pub(super) fn include(&self, caller: IpAddr) -> bool {
        let local: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        *self == Self::Anyone || local.contains(&caller.to_canonical())
    }
}

impl Manager {
    /// Has [`Self::serve`] answer `/debug/history`, which is off by default. It needs the `server` feature.
    ///
    /// The page lists the 100 objects that ran last. With `?object=NAMESPACE/NAME` it is [`Self::history`], and with
    /// `format=json` either is JSON. The same callers see the names of objects in `/debug/watches` and `/readyz`.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the manager was built with [`history`](crate::ManagerBuilder::history).
    pub fn serve_history(&self, callers: Callers) -> Result<()> {
        self.core().chronicle()?;
        *self.core().history_callers.lock() = Some(callers);
        Ok(())
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    controller: String,
    #[serde(serialize_with = "Key::as_text")]
    key: Key,
    passes: usize,
    last_causes: Causes,
}

fn latest(core: &Core) -> Vec<Listed> {
    let controllers = core.all_controllers();
    let Some(chronicle) = &core.chronicle else { return Vec::new() };
    let archive = chronicle.0.lock();
    let listed = archive.latest().filter_map(|subject| {
        let controller = controllers.iter().find(|controller| controller.id == subject.controller)?;
        Some(Listed {
            controller: controller.settings.name.clone(),
            key: subject.key.clone(),
            passes: archive.of(subject).count(),
            last_causes: archive.of(subject).last()?.causes.clone(),
        })
    });
    listed.take(LISTED).collect()
}

pub(super) fn page(core: &Core, query: &str, audience: Audience) -> HttpPage {
    let refuse = |status, why: &str| (status, TEXT, format!("{}\n", one_line(why)));
    match &*core.history_callers.lock() {
        None => {
            return refuse(StatusCode::NOT_FOUND, "this page is off; `Manager::serve_history` turns it on");
        }
        Some(_) if matches!(audience, Audience::Trusted) => {}
        Some(_) => {
            return refuse(
                StatusCode::FORBIDDEN,
                "this page answers on loopback only; use kubectl port-forward",
            );
        }
    }
    let (mut key, mut is_json) = (None, false);
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match (&*name.trim().to_lowercase(), &*value.trim().to_lowercase()) {
            ("format", format @ ("json" | "text")) => is_json = format == "json",
            ("object", _) => {
                let (namespace, name) = value.split_once('/').unwrap_or(("", &value));
                key = Some(Key::new(&namespace.trim().to_lowercase(), name.trim()));
            }
            _ => {
                return refuse(StatusCode::BAD_REQUEST, "use object=NAMESPACE/NAME, and format=json or text");
            }
        }
    }
    let (mut text, json);
    if let Some(key) = key {
        // Few kinds allow capitals in a name.
        let spellings = [key.clone(), Key::new(key.namespace(), &key.name().to_lowercase())];
        let Some(histories) =
            spellings.iter().flat_map(|key| core.histories(key)).find(|found| !found.is_empty())
        else {
            return refuse(
                StatusCode::NOT_FOUND,
                &format!("no controller knows of {key}; write NAMESPACE/NAME"),
            );
        };
        text = Vec::from_iter(histories.iter().map(|history| format!("{history}\n"))).join("\n");
        json = serde_json::json!(histories);
    } else {
        let latest = latest(core);
        text = "The objects that ran last. Add ?object=NAMESPACE/NAME for the history of one.\n".to_owned();
        for Listed { controller, key, passes, last_causes } in &latest {
            let key = one_line(&key.to_string());
            let _ = writeln!(
                text,
                "{key} under {controller}: {passes} on record, the last because {last_causes}"
            );
        }
        json = serde_json::json!(latest);
    }
    if is_json { (StatusCode::OK, JSON, format!("{json:#}\n")) } else { (StatusCode::OK, TEXT, text) }
}
