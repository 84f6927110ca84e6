//! The delay of a shutdown.

use std::time::Duration;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_is_leaving_still_answers_and_sends_its_callers_elsewhere() -> Result<()> {
    let stage = Stage::new().await?;
    let declare = |manager: &Manager| stage.with_witness(stage.webhooks(manager));
    let config = stage.role(declare).await?;
    let manager = builder(config.clone()).shutdown_delay(Duration::from_secs(3600)).build()?;
    let address = declare(&manager)?.serve(LOOPBACK.into())?;
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let leaving = tokio::spawn(manager.run(stopped));
    stage.service.route([address])?;
    stage.until_witnessed().await?;

    let next = Replica::start(super::manager(config), declare)?;
    until("its certificate", || next.manager.check_ready().is_ok()).await?;
    drop(stop);
    assert!(stage.is_witnessed().await);
    // The API server has a connection open, which the Service does not move.
    stage.service.route([next.address])?;
    eventually("a call of the next replica", || async {
        assert!(stage.is_witnessed().await);
        next.answered() > 0.0
    })
    .await?;
    assert!(!leaving.is_finished());
    leaving.abort();
    Ok(())
}
