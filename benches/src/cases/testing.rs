//! The test kit's speed, which `debug/testing.rs` measures.

use std::process::Stdio;

use anyhow::{Result, ensure};

use super::Bench;
use crate::process::cargo;

impl Bench {
    pub(super) async fn testing(&mut self) -> Result<()> {
        let mut cargo = cargo("bench --quiet --workspace --profile dev --bench testing --");
        let running = cargo.arg(self.size(1000, 100).to_string()).stdout(Stdio::piped()).spawn()?;
        let output = running.wait_with_output().await?;
        ensure!(output.status.success(), "the debug build of the case has failed");
        for line in str::from_utf8(&output.stdout)?.lines() {
            let (figure, server, sample): (String, String, f64) = serde_json::from_str(line)?;
            self.report.add(&figure, &server, sample);
        }
        Ok(())
    }
}
