//! Which replica to start or stop next. No I/O.

use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub(super) struct Standing {
    /// It is of the Deployment's present template.
    pub is_current: bool,
    pub is_ready: bool,
    pub is_stopping: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Goal {
    pub replicas: usize,
    surge: usize,
    unavailable: usize,
    /// All old replicas end before a new one starts.
    recreates: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Start,
    /// With its position.
    Stop(usize),
    Wait,
    Complete,
}

impl Goal {
    /// From a spec with the server's defaults.
    pub fn of(spec: &Value) -> Self {
        let replicas = spec["replicas"].as_u64().unwrap_or_default() as usize;
        let count = |field: &str, round: fn(f64) -> f64| {
            let value = &spec["strategy"]["rollingUpdate"][field];
            let share = value.as_str().and_then(|text| text.strip_suffix('%')?.parse::<f64>().ok());
            share.map_or(value.as_f64().unwrap_or_default(), |share| round(share * replicas as f64 / 100.0))
                as usize
        };
        let surge = count("maxSurge", f64::ceil);
        // With neither, nothing could ever move.
        let unavailable = count("maxUnavailable", f64::floor).max(usize::from(surge == 0));
        Self { replicas, surge, unavailable, recreates: spec["strategy"]["type"] == "Recreate" }
    }

    pub fn next(&self, pods: &[Standing]) -> Step {
        let live = || pods.iter().enumerate().filter(|(_, pod)| !pod.is_stopping);
        let current = live().filter(|(_, pod)| pod.is_current).count();
        let ready = live().filter(|(_, pod)| pod.is_ready).count();
        let may_go = |pod: &Standing| match pod.is_current {
            true => current > self.replicas,
            false => self.recreates || !pod.is_ready || ready + self.unavailable > self.replicas,
        };
        if let Some((position, _)) = live().filter(|(_, pod)| may_go(pod)).min_by_key(|(_, pod)| pod.is_ready)
        {
            return Step::Stop(position);
        }
        let has_room = match self.recreates {
            true => pods.iter().all(|pod| pod.is_current),
            false => live().count() < self.replicas + self.surge,
        };
        if current < self.replicas && has_room {
            return Step::Start;
        }
        let is_complete = [pods.len(), current, ready] == [self.replicas; 3];
        if is_complete { Step::Complete } else { Step::Wait }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_rollout_completes_within_its_bounds() {
        let mut random = fastrand::Rng::with_seed(1);
        let rolling = |surge: Value, unavailable: Value| json!({"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}});
        // Each with the fewest that must be ready, and the most that may be live.
        for (replicas, strategy, fewest, most) in [
            (2, rolling(json!(1), json!(0)), 2, 3),
            (2, rolling(json!("25%"), json!("25%")), 2, 3),
            (5, rolling(json!("25%"), json!("25%")), 4, 7),
            (3, rolling(json!(0), json!("10%")), 2, 3),
            (3, json!({"type": "Recreate"}), 0, 3),
        ] {
            let goal = Goal::of(&json!({"replicas": replicas, "strategy": strategy}));
            for _ in 0..50 {
                let mut pods =
                    vec![Standing { is_current: false, is_ready: true, is_stopping: false }; replicas];
                let completes = (0..1000).any(|_| {
                    let position = random.usize(..pods.len().max(1));
                    match goal.next(&pods) {
                        Step::Complete => return true,
                        Step::Start => {
                            assert!(!goal.recreates || pods.iter().all(|pod| pod.is_current));
                            pods.push(Standing { is_current: true, is_ready: false, is_stopping: false });
                        }
                        Step::Stop(position) => pods[position].is_stopping = true,
                        Step::Wait if pods[position].is_stopping => _ = pods.remove(position),
                        Step::Wait => pods[position].is_ready = true,
                    }
                    let live = Vec::from_iter(pods.iter().filter(|pod| !pod.is_stopping));
                    assert!(
                        live.len() <= most && live.iter().filter(|pod| pod.is_ready).count() >= fewest,
                        "{goal:?}"
                    );
                    false
                });
                assert!(
                    completes && pods.len() == replicas && pods.iter().all(|pod| pod.is_current),
                    "{goal:?}"
                );
            }
        }
    }
}
