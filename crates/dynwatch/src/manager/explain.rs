//! Histories and plans, over all of a manager's controllers.

use super::{Core, Manager};
use crate::{Error, History, Key, explain::Chronicle, values::error::Result};

impl Manager {
    /// The last passes of the objects with this key, what they wait for now, and their children. There is one history
    /// for each controller that has such an object, or has a pass of one on record. A world controller's is under its
    /// name, with the namespace `""`.
    ///
    /// ```
    /// # use dynwatch::{Key, Manager};
    /// # fn show(manager: Manager) -> Result<(), dynwatch::Error> {
    /// for history in manager.history(&Key::new("default", "shop"))? {
    ///     println!("{history}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the manager was built with [`history`](crate::ManagerBuilder::history).
    pub fn history(&self, key: &Key) -> Result<Vec<History>> {
        self.core().histories(key)
    }

    /// Reconciles each object once, changes nothing, and tells what would have changed. The manager must be built with
    /// [`planning`](crate::ManagerBuilder::planning), and is stopped afterwards. It needs the feature `plan`.
    ///
    /// ```no_run
    /// # use dynwatch::Manager;
    /// # fn add_controllers(_: &Manager) {}
    /// # async fn main_() -> Result<std::process::ExitCode, Box<dyn std::error::Error>> {
    /// let manager = Manager::builder(kube::Config::infer().await?, "my-operator").planning().build()?;
    /// add_controllers(&manager);
    /// let plan = manager.plan().await?;
    /// println!("{plan}");
    /// Ok(plan.exit_code())
    /// # }
    /// ```
    ///
    /// Controllers take their turns in the order in which they were added. Requeues and the events of planned writes
    /// cause no pass. Only one that has pruned, or has met a conflict or a watch that is still starting, runs again, up
    /// to five times in all.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless the manager was built for planning, and as [`Self::run`]. Failed passes and watches
    /// that cannot be read are in the plan.
    #[cfg(feature = "plan")]
    pub async fn plan(self) -> Result<crate::Plan> {
        let core = self.core();
        let Some(rehearsal) = &core.rehearsal else {
            return Err(Error::invalid("call", "plan", "the manager must be built with `planning`"));
        };
        let mut plan = crate::Plan {
            changes: Vec::new(),
            failures: Vec::new(),
            held: Vec::new(),
            unanswered_finalizers: Vec::new(),
            reconciled: 0,
        };
        let planning = async {
            #[cfg(feature = "crds")]
            for installation in core.installations.all() {
                if let Err(error) = installation.try_once().await {
                    let reason = crate::base::text::one_line(&error.to_string());
                    plan.failures.push(crate::PlanFailure {
                        controller: None,
                        key: Some(installation.key.clone()),
                        reason,
                    });
                }
            }
            let fleet = &core.runtime.fleet;
            fleet.first_verdicts().await;
            let unplanned =
                fleet.statuses().into_iter().filter(|status| status.uid.is_none() && fleet.has_greeters());
            plan.failures.extend(unplanned.map(|status| crate::PlanFailure {
                controller: None,
                key: None,
                reason: status.to_string(),
            }));
            for (controller, passes) in core.passes() {
                crate::explain::plan_controller(&core.runtime, &controller, &*passes, &mut plan).await;
            }
            plan.unanswered_finalizers = crate::explain::unanswered_finalizers(&core.all_controllers());
            plan.changes = rehearsal.changes().await;
        };
        core.run(planning).await?;
        plan.changes.sort_by_cached_key(|change| {
            (
                change.cluster.clone(),
                [change.key.namespace(), change.key.name(), &change.kind].map(String::from),
                change.effect as u8,
            )
        });
        Ok(plan)
    }
}

impl Core {
    pub fn chronicle(&self) -> Result<&Chronicle> {
        let refusal = || Error::invalid("call", "history", "the manager must be built with `history`");
        self.chronicle.as_ref().ok_or_else(refusal)
    }

    pub fn histories(&self, key: &Key) -> Result<Vec<History>> {
        let chronicle = self.chronicle()?;
        Ok(self
            .all_controllers()
            .iter()
            .flat_map(|controller| chronicle.histories(&self.runtime, controller, key))
            .collect())
    }
}
