//! What an operator must get right with no option set: it repairs, keeps secrets, and deletes only its own.

mod authority;
mod blank_values;
mod deletions;
mod public_pages;
mod secrets;

use dynwatch_testkit::WebhookService;
use dynwatch_webhook::{Address, Webhooks};

use crate::{children::apply::Rig, support::*};

/// Serves someone else's webhooks until the result is dropped.
async fn third_party_hooks(
    scene: &Scene,
    add: impl FnOnce(&mut Webhooks) -> Result<(), Error>,
) -> Result<(WebhookService, Running)> {
    let namespace = scene.other_namespace("hooks").await?;
    let service = scene.cluster.webhook_service(&namespace, "hooks").await?;
    let mut config = scene.config();
    config.default_namespace = namespace;
    let manager = manager(config);
    let mut webhooks = Webhooks::new(&manager, Address::service("hooks", service.port())?);
    add(&mut webhooks)?;
    service.route([webhooks.serve("127.0.0.1:0".parse()?)?])?;
    Ok((service, run(&manager)))
}

/// Runs the rig with a controller that applies the App's `spec.children` to a watch of `kind`.
fn mirror(rig: &Rig, kind: &str) -> Result<(Journal, Running)> {
    Ok((rig.add_mirror(rig.built_in(kind), |controller| controller)?, run(&rig.manager)))
}

/// Fails if a pass writes though nothing of substance has changed.
async fn assert_settled(rig: &Rig, journal: &Journal) -> Result<()> {
    rig.poke(journal).await?;
    let writes = rig.writes();
    rig.poke(journal).await?;
    assert_eq!(rig.writes(), writes, "a settled operator has written");
    Ok(())
}

fn deletes(rig: &Rig) -> usize {
    rig.proxy.count(|request| request.method() == "DELETE")
}
