//! What every controller declares, whether it reconciles objects or the world.

use std::time::Duration;

use crate::{
    Error,
    base::names::check_qualified,
    cluster::{ErasedSource, Registry},
    guards::{GuardOptions, Rollout},
    reads::Permits,
    values::error::Result,
};

pub(crate) const CLUSTERS_FINALIZERS: [&str; 3] = ["orphan", "foregroundDeletion", "kubernetes"];

/// What a controller does with a watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Primary,
    Owned,
    /// Beside `Owned`.
    Undeletable,
    Descendant,
    Required,
    Read,
    Edited,
    Scaled,
    /// A world controller writes its status.
    Reported,
}

/// What one pass is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Granularity {
    Object,
    World { writes_at_once: usize },
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub name: String,
    pub uses: Vec<(Role, ErasedSource)>,
    pub permits: Permits,
    pub guards: GuardOptions,
    pub finalizer: Option<String>,
    pub former_finalizers: Vec<String>,
    pub field_manager: Option<String>,
    pub former_managers: Vec<String>,
    pub concurrency: usize,
    pub granularity: Granularity,
    pub is_on_every_replica: bool,
    /// The first delay after a failure, and the longest.
    pub backoff: (Duration, Duration),
    pub timeout: Duration,
    pub resync: Duration,
}

impl Settings {
    pub fn new(name: &str, concurrency: usize) -> Self {
        Self {
            name: name.trim().into(),
            uses: Vec::new(),
            permits: Permits::default(),
            guards: GuardOptions::default(),
            finalizer: None,
            former_finalizers: Vec::new(),
            field_manager: None,
            former_managers: Vec::new(),
            concurrency,
            granularity: Granularity::Object,
            is_on_every_replica: false,
            backoff: (Duration::from_millis(50), Duration::from_secs(300)),
            timeout: Duration::from_secs(300),
            resync: Duration::from_secs(10 * 3600),
        }
    }

    pub fn declare(&mut self, role: Role, source: ErasedSource) {
        if !self.with(&[role]).any(|known| known.is_same(&source)) {
            self.uses.push((role, source));
        }
    }

    pub fn with<'a>(&'a self, roles: &'a [Role]) -> impl Iterator<Item = &'a ErasedSource> {
        self.uses.iter().filter(|(role, _)| roles.contains(role)).map(|(_, source)| source)
    }

    pub fn sources(&self) -> Vec<ErasedSource> {
        ErasedSource::distinct(self.uses.iter().map(|(_, source)| source))
    }

    pub fn check_declared(&self, source: &ErasedSource) -> Result<()> {
        let is_declared = self.uses.iter().any(|(_, used)| used.is_same(source));
        is_declared.then_some(()).ok_or_else(|| undeclared(&source.name()))
    }

    /// Those for which `cleanup` is called.
    pub fn finalizers(&self) -> impl Iterator<Item = &String> {
        self.finalizer.iter().chain(&self.former_finalizers)
    }

    pub fn has_cleanup(&self) -> bool {
        self.finalizers().next().is_some()
    }

    /// The name as it can stand in a finalizer.
    pub fn slug(&self) -> String {
        let legal = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '-' };
        self.name.chars().map(legal).collect::<String>().trim_matches(['-', '_', '.']).into()
    }

    /// One that runs in another cluster may also read the watches of `home`.
    pub fn check(&self, registry: &Registry, home: &Registry) -> Result<()> {
        let bad_name = |reason| Err(Error::invalid("controller name", &self.name, reason));
        if self.name.len() > 63
            || !self.name.chars().all(|c| c.is_ascii_graphic() || c == ' ')
            || self.slug().is_empty()
        {
            return bad_name("write up to 63 ASCII characters, with a letter or digit among them");
        }
        for finalizer in self.finalizers() {
            check_qualified(finalizer)
                .map_err(|why| Error::invalid("finalizer", finalizer, format!("it {why}")))?;
            if CLUSTERS_FINALIZERS.contains(&finalizer.as_str()) {
                return Err(Error::invalid("finalizer", finalizer, "it is the cluster's own"));
            }
        }
        if let Some(finalizer) = self.finalizer.as_ref().filter(|name| self.former_finalizers.contains(name))
        {
            return Err(Error::invalid("finalizer", finalizer, "it is also given as a former one"));
        }
        let is_malformed =
            |name: &&String| name.is_empty() || name.len() > 128 || name.contains(char::is_control);
        if let Some(manager) = self.field_manager.iter().chain(&self.former_managers).find(is_malformed) {
            return Err(Error::invalid("field manager", manager, "write 1 to 128 printable characters"));
        }
        let (first, last) = self.backoff;
        for (what, is_zero) in [
            (
                "concurrency",
                self.concurrency == 0 || self.granularity == Granularity::World { writes_at_once: 0 },
            ),
            ("time-out", self.timeout.is_zero()),
            ("resync period", self.resync.is_zero()),
            ("backoff", first.is_zero() || last.is_zero()),
        ] {
            if is_zero {
                return Err(Error::invalid(what, "0", "it must be more than zero"));
            }
        }
        if first > last {
            return Err(Error::invalid(
                "backoff",
                &format!("{first:?}, {last:?}"),
                "the first delay is longer than the longest",
            ));
        }
        self.guards.rollout.map_or(Ok(()), Rollout::check)?;
        self.permits.check()?;
        self.uses.iter().try_for_each(|(role, source)| {
            let is_input =
                matches!(role, Role::Read | Role::Required) && self.granularity == Granularity::Object;
            source
                .check_belongs_to(registry)
                .or_else(|error| if is_input { source.check_belongs_to(home) } else { Err(error) })
        })
    }
}

pub(crate) fn undeclared(watch: &str) -> Error {
    Error::invalid("watch", watch, "this controller has not declared it")
}

/// The builder methods that `Controller` and `WorldController` share. The builder has a field `settings`.
macro_rules! shared_setters {
    () => {
        fn declare<C>(mut self, role: Role, watch: &impl Source<C>) -> Self {
            self.settings.declare(role, crate::cluster::ErasedSource::of(watch));
            self
        }

        /// Like [`Self::owns`], for a kind that the controller must never delete. The derived role lacks `delete`.
        ///
        /// Pruning and the owner's finalizer leave such children, which is logged and counted, and `delete` and `replace`
        /// are refused. The garbage collector still deletes those that have a reference with their owner.
        pub fn owns_without_deleting<C>(self, watch: &impl Source<C>) -> Self {
            self.declare(Role::Owned, watch).declare(Role::Undeletable, watch)
        }

        /// Lets the controller [edit](crate::Context::edit) objects of this watch, which stay someone else's.
        ///
        /// When an edited object changes, the one that has edited it is reconciled, and so repairs its fields. To hear of
        /// the others too, also name the watch in `descendants`, `references` or `watches`.
        pub fn edits<C>(self, watch: &impl Source<C>) -> Self {
            self.declare(Role::Edited, watch)
        }

        /// Like [`Self::edits`], for [`Context::scale`](crate::Context::scale). It needs no right to change anything
        /// else.
        pub fn scales<C>(self, watch: &impl Source<C>) -> Self {
            self.declare(Role::Scaled, watch)
        }

        /// Says that passes may [get](crate::Context::get) and [list](crate::Context::list) this kind, in the watch's
        /// versions and namespaces. The field selector `metadata.name=` limits that to one name. Nothing is watched
        /// yet.
        ///
        /// [`Manager::rbac`](crate::Manager::rbac) then asks for the rights. By default passes may read any kind. After
        /// one call of this or of [`Self::may_own`], they can read only such kinds, and what declared watches hold.
        pub fn may_read<C>(mut self, watch: crate::Watch<C>) -> Self {
            self.settings.permits.kinds.push(crate::reads::Permit::new(watch.into_description(), false));
            self
        }

        /// Like [`Self::may_read`], and passes may also [own](crate::Context::owns) the kind. Its children are then
        /// watched in the watch's namespaces.
        pub fn may_own<C>(mut self, watch: crate::Watch<C>) -> Self {
            self.settings.permits.kinds.push(crate::reads::Permit::new(watch.into_description(), true));
            self
        }

        /// Lets passes [own](crate::Context::owns) any kind, in the namespaces where the owner's kind is watched. If
        /// users name the kinds, they can use all the operator's rights, so apply their manifests
        /// [`in_owners_namespace`](crate::Apply::in_owners_namespace). No derived role covers such children.
        pub fn may_own_any(mut self) -> Self {
            self.settings.permits.owns_any_kind = true;
            self
        }

        /// Lets pruning and [`replace`](crate::Apply::replace) delete children of the kind `C`, though they hold data.
        ///
        /// By default these stay until someone confirms, or the pass [deletes](crate::Context::delete) them: a
        /// PersistentVolumeClaim, a PersistentVolume, a Namespace, a CRD, a Secret that was made
        /// [`once`](crate::Apply::once) or has [`initial`](crate::Apply::initial) keys, and an adopted Secret or ConfigMap that has keys which you did not apply.
        pub fn disposable<C: kube::Resource<DynamicType = ()>>(mut self) -> Self {
            self.settings.guards.disposable.push(crate::object::group_kind(&C::group(&()), &C::kind(&())));
            self
        }

        /// Gives a new Pod template to a share of the owners at a time, unless an edit of the owner has asked for it. Off by
        /// default.
        ///
        /// The next owners wait while those children are not [ready](crate::Watch::readiness). Meanwhile an apply gives the
        /// child as it is, the owner's children are not pruned, and its condition `Held` says so. A template is a
        /// `spec.template` that has containers, or the `spec` of a Pod.
        pub fn rollout(mut self, share: crate::Rollout) -> Self {
            self.settings.guards.rollout = Some(share);
            self
        }

        /// Runs passes on standbys too, as to keep an index that each replica answers from. All runs again when the replica
        /// becomes the leader.
        ///
        /// On a standby a write fails with [`Error::NotLeader`](crate::Error::NotLeader), which is no failure of the pass.
        /// Statuses, Events, pruning, finalizers and `cleanup` are left to the leader. Ask
        /// [`is_leader`](crate::Context::is_leader) before you change anything outside the cluster, also in `deleted`.
        pub fn on_every_replica(mut self) -> Self {
            self.settings.is_on_every_replica = true;
            self
        }

        /// How long one call of the reconciler may take. The default is 5 minutes.
        pub fn timeout(mut self, limit: Duration) -> Self {
            self.settings.timeout = limit;
            self
        }

        /// How often everything is reconciled from the cache, changed or not. The default is 10 hours.
        pub fn resync(mut self, period: Duration) -> Self {
            self.settings.resync = period;
            self
        }

        /// The delay after a first failure, and the limit that it doubles up to. The defaults are 50 ms and
        /// 5 minutes.
        pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
            self.settings.backoff = (first, longest);
            self
        }

        /// The field manager of the controller's writes, other than edits. The default is `<manager name>/<controller
        /// name>`.
        pub fn field_manager(mut self, name: &str) -> Self {
            self.settings.field_manager = Some(name.trim().into());
            self
        }

        /// Names a field manager of the operator that this one replaces. It can be called for several.
        ///
        /// What only they have set in a child or in a status goes, unless you set it too. That includes the keys of a
        /// Secret. The manager that has given a child its owner is found without this. With it, each process reads each child
        /// once, so drop the call when all have been taken over.
        pub fn former_field_manager(mut self, name: &str) -> Self {
            self.settings.former_managers.push(name.trim().into());
            self
        }
    };
}

pub(crate) use shared_setters;
