//! All that an object owns, and whether it is running.

use std::{fmt, sync::Arc};

use kube::core::DynamicObject;

use super::{
    ChildWriter, Looks,
    ready::{Unready, UnreadyChild},
};
use crate::{
    Condition, Entry, Readiness, State,
    base::{random::HashSet, text::one_line},
    cluster::{ErasedHandle, ErasedSource, Store},
    object::{Record, Verdict},
    values::error::Result,
};

/// Deeper levels print at this depth, so that a long chain does not print in quadratic space.
const DEEPEST_INDENT: usize = 32;

/// One object in a tree of [`Children`].
#[derive(Clone, Debug)]
pub struct Child {
    entry: Entry<DynamicObject>,
    depth: usize,
    readiness: Readiness,
    /// It does not hold the root back: it is left out, or has finished or is being deleted under a parent that is
    /// ready.
    excused: bool,
    /// It lies below a CronJob, whose runs come and go.
    is_scheduled_run: bool,
    is_last: bool,
    looks: Arc<Looks>,
}

impl Child {
    /// The object.
    pub fn entry(&self) -> &Entry<DynamicObject> {
        self.looks.note_read(&self.entry.record);
        &self.entry
    }

    /// 1 for a direct child, 2 for a grandchild, and so on.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The object's own readiness, whatever its children's.
    pub fn readiness(&self) -> &Readiness {
        &self.readiness
    }
}

impl fmt::Display for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ({})", self.entry.kind(), one_line(self.entry.name()), self.readiness)
    }
}

/// All that an object owns, directly or not, in the kinds that its controller declares with `owns` and
/// `descendants`, and its children of kinds that passes have [named](crate::Context::owns). It comes from
/// [`Context::children`](crate::Context::children), and prints as a tree.
///
/// ```
/// # use dynwatch::{Context, Failure, Readiness, kube::core::DynamicObject};
/// # fn reconcile(cx: Context<DynamicObject>) -> Result<(), Failure> {
/// let children = cx.children()?;
/// let ready = children.iter().filter(|child| *child.readiness() == Readiness::Ready).count();
/// cx.set_status(serde_json::json!({"readyChildren": ready}));
/// cx.set_condition(children.ready_condition());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Children {
    root: String,
    /// Each parent before its children.
    tree: Vec<Child>,
    /// The watches that may hide children or show them out of date.
    doubts: Vec<String>,
    /// An apply of the pass has failed or is unfinished, so a child may be missing or outdated.
    lacks_an_apply: bool,
    looks: Arc<Looks>,
}

impl Children {
    /// `named` are the watches of kinds that passes have named.
    pub(crate) fn find(
        children: ChildWriter<'_>,
        named: &[Arc<ErasedHandle>],
        looks: &Arc<Looks>,
    ) -> Result<Self> {
        looks.0.lock().has_judged = true;
        let scope = children.scope;
        let sources = &children.declared.family;
        let root = scope.object()?;
        let mut stores = Vec::<(&ErasedHandle, Arc<Store>)>::new();
        let mut doubts = Vec::new();
        for unknown in sources.iter().filter_map(|source| source.check_enumerated().err()) {
            doubts.push(unknown.to_string());
            scope.wakeups.wait_for(unknown.wait);
        }
        doubts.extend(children.state.lock().named.unseen.values().map(ToString::to_string));
        let members: Vec<_> = sources.iter().flat_map(ErasedSource::members).collect();
        for handle in members.iter().chain(named) {
            let view = handle.view();
            let lanes = children.lanes_with_children(&view);
            let states: Vec<State> = lanes
                .as_ref()
                .map_or(vec![view.state()], |lanes| lanes.iter().map(|lane| lane.state()).collect());
            if let Some(state) =
                states.into_iter().find(|state| !matches!(state, State::Ready | State::Absent))
            {
                let cluster =
                    children.passport_of(handle).map(|passport| format!(" in the cluster {}", passport.name));
                doubts.push(format!("{} is {state}{}", handle.kind(), cluster.unwrap_or_default()));
                scope.wakeups.wait_for(view.wait);
            }
            let readable = lanes.into_iter().flatten().filter(|lane| lane.state().is_readable());
            stores.extend(readable.map(|lane| (&**handle, lane.store.clone())));
        }

        let mut seen = HashSet::from_iter([root.uid().to_owned()]);
        let mut below = |parent: &Record, depth: usize, parent_is_fine: bool, is_scheduled_run: bool| {
            // In a kind that the pass has named, only a direct child wakes the root.
            let stores =
                stores.iter().filter(|(handle, _)| depth == 1 || !handle.informer().identity.is_claimed);
            let found = stores.flat_map(|(handle, store)| {
                store.owned_by(parent).into_iter().map(move |child| (child, *handle))
            });
            let mut found: Vec<_> = found.filter(|(child, _)| seen.insert(child.uid().to_owned())).collect();
            // Backwards, because they are taken from a stack.
            found.sort_by(|(a, _), (b, _)| {
                (b.kind(), b.namespace(), b.name()).cmp(&(a.kind(), a.namespace(), a.name()))
            });
            let judge = |(position, (record, handle)): (usize, (Record, &ErasedHandle))| {
                let Verdict { readiness, is_history, lasts, .. } = handle.judge(&record);
                lasts.into_iter().for_each(|time| scope.wakeups.wake_after(time));
                let is_over = is_history || readiness == Readiness::Terminating;
                let excused = is_scheduled_run || (parent_is_fine && is_over);
                Child {
                    entry: Entry::retyped(record),
                    depth,
                    readiness,
                    excused,
                    is_scheduled_run,
                    is_last: position == 0,
                    looks: looks.clone(),
                }
            };
            found.into_iter().enumerate().map(judge).collect::<Vec<_>>()
        };
        let mut stack = below(root, 1, false, false);
        let mut tree = Vec::new();
        while let Some(child) = stack.pop() {
            stack.extend(below(
                &child.entry.record,
                child.depth + 1,
                child.excused || child.readiness == Readiness::Ready,
                child.is_scheduled_run
                    || (child.entry.record.group(), child.entry.kind()) == ("batch", "CronJob"),
            ));
            tree.push(child);
        }
        Ok(Self {
            root: format!("{root:?}"),
            tree,
            doubts,
            lacks_an_apply: children.has_unfinished_applies(),
            looks: looks.clone(),
        })
    }

    /// Each object once, parents before their children, siblings by kind and name.
    pub fn iter(&self) -> impl Iterator<Item = &Child> {
        self.looks.0.lock().has_listed = true;
        self.tree.iter()
    }

    /// Leaves the children that `is_optional` picks, and all below them, out of [`Self::ready_condition`].
    ///
    /// ```
    /// # use dynwatch::{Context, Failure, kube::core::DynamicObject};
    /// # fn reconcile(cx: Context<DynamicObject>) -> Result<(), Failure> {
    /// let children = cx.children()?.leave_out(|child| child.entry().name().ends_with("-backup"));
    /// cx.set_condition(children.ready_condition());
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn leave_out(mut self, mut is_optional: impl FnMut(&Child) -> bool) -> Self {
        self.looks.0.lock().has_listed = true;
        let mut left_out_at = None;
        for child in &mut self.tree {
            let above = left_out_at.filter(|depth| child.depth > *depth);
            left_out_at = above.or_else(|| is_optional(child).then_some(child.depth));
            child.excused |= left_out_at.is_some();
        }
        self
    }

    /// The `Ready` condition: True if every object in the tree is ready, and else False, naming those
    /// that are not. It is Unknown while a watch is neither `Ready` nor `Absent`.
    ///
    /// It is never True after an apply of this pass has failed, or while one is unfinished, but Unknown.
    ///
    /// Below a ready parent, a failed Pod or Job and anything being deleted do not count: a Job that
    /// succeeded on its second try is done. Nor does anything below a CronJob. The reason is
    /// `ChildrenReady`, `ChildrenNotReady`, `ChildrenFailed` or `ChildrenUnknown`.
    ///
    /// If you set it as it is, children that the pass goes on to prune are taken out of it.
    pub fn ready_condition(&self) -> Condition {
        let mut children = Vec::new();
        for branch in self.tree.chunk_by(|_, next| next.depth > 1) {
            let unready = branch.iter().filter(|child| !child.excused && child.readiness != Readiness::Ready);
            children.extend(unready.map(|child| UnreadyChild {
                readiness: child.readiness.clone(),
                text: child.to_string(),
                top: branch[0].entry.record.clone(),
            }));
        }
        let unready = Unready { children, doubts: self.doubts.clone(), lacks_an_apply: self.lacks_an_apply };
        let condition = self.looks.derive(unready.condition());
        self.looks.0.lock().ready = Some(unready);
        condition
    }

    fn lines(&self, describe: impl Fn(&Child) -> String) -> Vec<String> {
        let mut lines = vec![one_line(&self.root)];
        let mut rails = Vec::<&str>::new();
        for child in &self.tree {
            rails.truncate((child.depth - 1).min(DEEPEST_INDENT));
            lines.push(format!(
                "{}{} {}",
                rails.concat(),
                if child.is_last { "└─" } else { "├─" },
                describe(child)
            ));
            rails.push(if child.is_last { "   " } else { "│  " });
        }
        lines.extend(self.doubts.iter().map(|doubt| format!("(incomplete: {doubt})")));
        lines
    }

    /// The tree without the reasons why children are not ready, which quote their fields.
    pub(crate) fn outline(&self) -> Vec<String> {
        self.lines(|Child { entry, readiness, .. }| {
            format!("{} {} ({})", entry.kind(), one_line(entry.name()), readiness.word())
        })
    }
}

impl fmt::Display for Children {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.looks.0.lock().has_listed = true;
        f.write_str(&self.lines(Child::to_string).join("\n"))
    }
}
