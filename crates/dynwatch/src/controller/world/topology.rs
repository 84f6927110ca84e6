//! A graph over a snapshot.

use std::{
    fmt::{self, Write},
    sync::Arc,
};

use kube::core::DynamicObject;

use super::snapshot::World;
use crate::{
    Decodable, Entry, Handle, Key,
    base::random::{HashMap, HashSet},
    cluster::ErasedHandle,
    object::Record,
    values::error::Result,
};

/// Paths can multiply at every level of a graph.
const MAX_PATH_STEPS: usize = 1_000_000;

type Node = Entry<DynamicObject>;
type ParentsOf = Box<dyn Fn(&Record) -> Vec<Key> + Send + Sync>;

struct LinkRule {
    child: Arc<ErasedHandle>,
    parent: Arc<ErasedHandle>,
    parents_of: ParentsOf,
}

/// Describes a [`Topology`]: its kinds, and how their objects point at each other. Owners are always
/// linked to their children.
#[derive(Default)]
#[must_use]
pub struct Links {
    kinds: Vec<Arc<ErasedHandle>>,
    links: Vec<LinkRule>,
}

impl Links {
    /// No kinds and no links.
    pub fn new() -> Self {
        Self::default()
    }

    /// Includes the objects of a watch.
    pub fn include<K>(mut self, watch: &Handle<K>) -> Self {
        if self.kinds.iter().all(|known| known.id() != watch.erased.id()) {
            self.kinds.push(watch.erased.clone());
        }
        self
    }

    /// Includes both watches, and links each object of `child` to the objects of `parent` that
    /// `parents_of` names. Keys that match nothing are ignored; an object that does not decode has no links.
    pub fn link<C: Decodable, P, Keys>(
        mut self,
        child: &Handle<C>,
        parent: &Handle<P>,
        parents_of: impl Fn(&C) -> Keys + Send + Sync + 'static,
    ) -> Self
    where
        Keys: IntoIterator<Item = Key>,
    {
        let keep = child.erased.reading.keep_decoded;
        let parents_of = Box::new(move |record: &Record| {
            record.decode(keep).map(|object| Vec::from_iter(parents_of(&object))).unwrap_or_default()
        });
        self.links.push(LinkRule { child: child.erased.clone(), parent: parent.erased.clone(), parents_of });
        self.include(parent).include(child)
    }
}

impl fmt::Debug for Links {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.links.iter().map(|link| (link.child.kind(), link.parent.kind()))).finish()
    }
}

/// The objects of a snapshot as a directed graph, from parents to children. It may have cycles.
///
/// Objects are looked up by UID, so any entry will do to ask about one. Answers are sorted by kind,
/// namespace and name. [`Entry::parse`] turns a node into your type.
///
/// ```
/// # use dynwatch::{Failure, Handle, Key, Links, World};
/// # use k8s_openapi::api::core::v1::{Node, Pod};
/// # fn reconcile(world: World, pods: Handle<Pod>, nodes: Handle<Node>) -> Result<(), Failure> {
/// let links = Links::new().link(&pods, &nodes, |pod| Some(Key::new("", pod.spec.as_ref()?.node_name.as_ref()?)));
/// let topology = world.topology(&links)?;
/// for node in world.entries(&nodes)? {
///     println!("{} runs {} Pods", node.name(), topology.children(&node).len());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Topology {
    nodes: Vec<Node>,
    by_uid: HashMap<String, usize>,
    parents: Vec<Vec<usize>>,
    children: Vec<Vec<usize>>,
}

impl World {
    /// Builds a graph over the snapshot, in time linear in its objects and links. A kind that is not
    /// installed adds nothing.
    ///
    /// # Errors
    /// As [`Self::installed`], for any of the graph's kinds.
    pub fn topology(&self, links: &Links) -> Result<Topology> {
        let mut graph = Topology {
            nodes: Vec::new(),
            by_uid: HashMap::default(),
            parents: Vec::new(),
            children: Vec::new(),
        };
        for handle in &links.kinds {
            let view = self.view(handle)?;
            view.installed(&view.availability)?;
            view.readable().for_each(|record| graph.add_node(record));
        }
        let mut edges = HashSet::default();
        for (child, node) in graph.nodes.iter().enumerate() {
            edges.extend(
                node.record.owners().filter_map(|owner| Some((*graph.by_uid.get(owner.uid)?, child))),
            );
        }
        for link in &links.links {
            let parents = self.view(&link.parent)?;
            for child in self.view(&link.child)?.readable() {
                let found = (link.parents_of)(&child)
                    .into_iter()
                    .filter_map(|key| parents.find(key.namespace(), key.name()));
                edges.extend(found.filter_map(|parent| graph.position(&parent).zip(graph.position(&child))));
            }
        }
        for (parent, child) in edges {
            graph.parents[child].push(parent);
            graph.children[parent].push(child);
        }
        Ok(graph)
    }
}

impl Topology {
    fn add_node(&mut self, record: Record) {
        if self.position(&record).is_none() {
            self.by_uid.insert(record.uid().into(), self.nodes.len());
            self.nodes.push(Entry::retyped(record));
            self.parents.push(Vec::new());
            self.children.push(Vec::new());
        }
    }

    fn position(&self, record: &Record) -> Option<usize> {
        self.by_uid.get(record.uid()).copied()
    }

    fn sorted(&self, positions: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut positions = Vec::from_iter(positions);
        positions.sort_by_key(|&position| {
            let node = &self.nodes[position];
            (node.kind(), node.namespace(), node.name())
        });
        positions
    }

    fn entries(&self, positions: &[usize]) -> Vec<&Node> {
        positions.iter().map(|&position| &self.nodes[position]).collect()
    }

    fn neighbours(&self, edges: &[Vec<usize>], of: &Record) -> Vec<&Node> {
        self.entries(
            &self.sorted(self.position(of).into_iter().flat_map(|position| edges[position].iter().copied())),
        )
    }

    /// The objects without a parent.
    pub fn roots(&self) -> Vec<&Node> {
        self.entries(
            &self.sorted((0..self.nodes.len()).filter(|&position| self.parents[position].is_empty())),
        )
    }

    /// An object's owners, and the objects that it links to.
    pub fn parents<K>(&self, of: &Entry<K>) -> Vec<&Node> {
        self.neighbours(&self.parents, &of.record)
    }

    /// The objects that an object owns, and those that link to it.
    pub fn children<K>(&self, of: &Entry<K>) -> Vec<&Node> {
        self.neighbours(&self.children, &of.record)
    }

    /// Every path from `from` down to `to`, both included, that visits no object twice.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if finding them takes more than a million steps.
    pub fn paths<A, B>(&self, from: &Entry<A>, to: &Entry<B>) -> Result<Vec<Vec<&Node>>> {
        let Some((start, end)) = self.position(&from.record).zip(self.position(&to.record)) else {
            return Ok(Vec::new());
        };
        // Upwards, since objects have far fewer parents than children.
        let mut stack = vec![(end, 0)];
        let mut path = Vec::new();
        let mut on_path = HashSet::default();
        let mut paths = Vec::new();
        let mut steps = 0;
        while let Some((node, depth)) = stack.pop() {
            path.drain(depth..).for_each(|left| _ = on_path.remove(&left));
            path.push(node);
            on_path.insert(node);
            if node == start {
                steps += path.len();
                paths.push(path.iter().rev().map(|&position| &self.nodes[position]).collect());
            } else {
                steps += self.parents[node].len();
                let parents = self
                    .sorted(self.parents[node].iter().copied().filter(|parent| !on_path.contains(parent)));
                stack.extend(parents.into_iter().rev().map(|parent| (parent, depth + 1)));
            }
            if steps > MAX_PATH_STEPS {
                return Err(crate::Error::invalid(
                    "search for paths",
                    &format!("{from:?} to {to:?}"),
                    "there are too many",
                ));
            }
        }
        Ok(paths)
    }

    /// The graph in Graphviz's DOT language.
    pub fn to_dot(&self) -> String {
        let order = self.sorted(0..self.nodes.len());
        let numbers: HashMap<usize, usize> = order.iter().copied().zip(0..).collect();
        let mut dot = String::from("digraph {\n  node [shape=box];\n");
        for (number, node) in self.entries(&order).into_iter().enumerate() {
            let _ = writeln!(
                dot,
                "  n{number} [label=\"{}\\n{}\"];",
                escape(node.kind()),
                escape(&node.key().to_string())
            );
        }
        for (number, &parent) in order.iter().enumerate() {
            for child in self.sorted(self.children[parent].iter().copied()) {
                let _ = writeln!(dot, "  n{number} -> n{};", numbers[&child]);
            }
        }
        dot + "}\n"
    }
}

/// Graphviz reads backslash escapes and HTML entities in a label.
fn escape(text: &str) -> String {
    crate::base::text::one_line(text).replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;")
}
