//! All that an object owns, and whether it is running.

use std::{fmt, sync::Arc};

use kube::core::DynamicObject;

use crate::{
    Condition, Entry, Readiness, State,
    base::{
        random::HashSet,
        text::{one_line, some_of},
    },
    cache::Store,
    object::{Record, readiness},
    values::error::Result,
    watch::{ErasedHandle, ErasedSource},
    writes::Scope,
};

/// Keeps a condition's message readable when a Deployment has a thousand Pods.
const NAMED_IN_MESSAGE: usize = 10;
/// Deeper levels print at this depth, so that a long chain does not print in quadratic space.
const DEEPEST_INDENT: usize = 32;

/// One object in a tree of [`Children`].
#[derive(Clone, Debug)]
pub struct Child {
    entry: Entry<DynamicObject>,
    depth: usize,
    readiness: Readiness,
    /// It has finished or is being deleted, under a parent that is ready, so it does not hold the root back.
    excused: bool,
    /// It lies below a CronJob, whose runs come and go.
    is_scheduled_run: bool,
    is_last: bool,
}

impl Child {
    /// The object.
    pub fn entry(&self) -> &Entry<DynamicObject> {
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
/// `descendants`. It comes from [`Context::children`](crate::Context::children), and prints as a tree.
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
}

impl Children {
    pub(crate) fn find(scope: &Scope, sources: &[ErasedSource]) -> Result<Self> {
        let root = scope.object()?;
        let (mut stores, mut doubts) = (Vec::<(&ErasedHandle, Arc<Store>)>::new(), Vec::new());
        for unknown in sources.iter().filter_map(|source| source.check_enumerated().err()) {
            doubts.push(unknown.to_string());
            scope.wait_for(unknown.wait);
        }
        let members: Vec<_> = sources.iter().flat_map(ErasedSource::members).collect();
        for handle in &members {
            let view = handle.view();
            let lanes = scope.lanes_with_children(&view);
            let states: Vec<State> = lanes
                .as_ref()
                .map_or(vec![view.state()], |lanes| lanes.iter().map(|lane| lane.state()).collect());
            if let Some(state) =
                states.into_iter().find(|state| !matches!(state, State::Ready | State::Absent))
            {
                doubts.push(format!("{} is {state}", handle.kind()));
                scope.wait_for(view.wait);
            }
            let readable = lanes.into_iter().flatten().filter(|lane| lane.state().is_readable());
            stores.extend(readable.map(|lane| (&**handle, lane.store.clone())));
        }

        let mut seen = HashSet::from_iter([root.uid().to_owned()]);
        let mut below = |parent: &Record, depth: usize, parent_is_fine: bool, is_scheduled_run: bool| {
            let found = stores.iter().flat_map(|(handle, store)| {
                store.owned_by(parent).into_iter().map(move |child| (child, *handle))
            });
            let mut found: Vec<_> = found.filter(|(child, _)| seen.insert(child.uid().to_owned())).collect();
            // Backwards, because they are taken from a stack.
            found.sort_by(|(a, _), (b, _)| {
                (b.kind(), b.namespace(), b.name()).cmp(&(a.kind(), a.namespace(), a.name()))
            });
            let judge = |(position, (record, handle)): (usize, (Record, &ErasedHandle))| {
                let (readiness, is_history) = judge(&record, handle);
                let is_over = is_history || readiness == Readiness::Terminating;
                let excused = is_scheduled_run || (parent_is_fine && is_over);
                Child {
                    entry: Entry::new(record, false),
                    depth,
                    readiness,
                    excused,
                    is_scheduled_run,
                    is_last: position == 0,
                }
            };
            found.into_iter().enumerate().map(judge).collect::<Vec<_>>()
        };
        let (mut stack, mut tree) = (below(root, 1, false, false), Vec::new());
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
        Ok(Self { root: format!("{root:?}"), tree, doubts })
    }

    /// Each object once, parents before their children, siblings by kind and name.
    pub fn iter(&self) -> impl Iterator<Item = &Child> {
        self.tree.iter()
    }

    /// The `Ready` condition: True if every object in the tree is ready, and else False, naming those
    /// that are not. It is Unknown while a watch is neither `Ready` nor `Absent`.
    ///
    /// Below a ready parent, a failed Pod or Job and anything being deleted do not count: a Job that
    /// succeeded on its second try is done. Nor does anything below a CronJob. The reason is
    /// `ChildrenReady`, `ChildrenNotReady`, `ChildrenFailed` or `ChildrenUnknown`.
    pub fn ready_condition(&self) -> Condition {
        let unready: Vec<&Child> =
            self.iter().filter(|child| !child.excused && child.readiness != Readiness::Ready).collect();
        let any = |test: fn(&Readiness) -> bool| unready.iter().any(|child| test(&child.readiness));
        let (status, reason) = if !self.doubts.is_empty() {
            (None, "ChildrenUnknown")
        } else if any(|readiness| matches!(readiness, Readiness::Failed(_))) {
            (Some(false), "ChildrenFailed")
        } else if any(|readiness| !matches!(readiness, Readiness::Unknown(_))) {
            (Some(false), "ChildrenNotReady")
        } else if unready.is_empty() {
            (Some(true), "ChildrenReady")
        } else {
            (None, "ChildrenUnknown")
        };
        let causes: Vec<String> =
            self.doubts.iter().cloned().chain(unready.iter().map(ToString::to_string)).collect();
        Condition::new("Ready", status, reason, some_of(&causes, NAMED_IN_MESSAGE, "; "))
    }
}

/// Also tells whether the object has run to its end, as a failed Pod has.
fn judge(record: &Record, handle: &ErasedHandle) -> (Readiness, bool) {
    let readiness = match &handle.readiness {
        _ if record.is_deleting() => Readiness::Terminating,
        Some(rule) => (handle.informer().panics.contain("a readiness rule", record, || rule(record)))
            .unwrap_or_else(|| Readiness::Unknown("its readiness rule panicked".into())),
        None if readiness::is_inert(record.group(), record.kind()) => Readiness::Ready,
        None if handle.informer().identity.selection.metadata_only => {
            Readiness::Unknown("only its metadata is watched".into())
        }
        None => match record.parse() {
            Ok(object) => return (readiness::judge(&object), readiness::is_history(&object)),
            Err(error) => Readiness::Unknown(error.to_string()),
        },
    };
    (readiness, false)
}

impl fmt::Display for Children {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&one_line(&self.root))?;
        let mut rails: Vec<&str> = Vec::new();
        for child in &self.tree {
            rails.truncate((child.depth - 1).min(DEEPEST_INDENT));
            write!(f, "\n{}{} {child}", rails.concat(), if child.is_last { "└─" } else { "├─" })?;
            rails.push(if child.is_last { "   " } else { "│  " });
        }
        self.doubts.iter().try_for_each(|doubt| write!(f, "\n(incomplete: {doubt})"))
    }
}
