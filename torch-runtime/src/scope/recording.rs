//! What a scope, and the scopes that join it, have recorded and not yet run.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;
use torch_plan::prims::Constant;
use torch_plan::{Invocations, Layout, Prim};
use torch_shaders::DType;

use super::ScopeId;
use super::extract::Extraction;
use super::notes::Notes;
use super::stack::{Later, later};
use super::tape::{Flow, Junction};
use super::undo::Undo;
use super::value::{Ticket, Value};
use crate::device::Device;
use crate::diagnostics::{ScopeInfo, Site, label};
use crate::error::Error;
use crate::execute::Delivery;
use crate::memory::Block;
use crate::replay::{Budget, Sink};
use crate::shape::Shape;

/// A position in [`Recording::views`].
pub(crate) type ViewId = u32;

pub(super) struct Recorded {
    pub(super) prim: Prim,
    pub(super) dtype: DType,
    pub(super) numel: u32,
    pub(super) operands: SmallVec<[ViewId; 4]>,
    /// The view that it was made with.
    pub(super) view: ViewId,
    pub(super) site: Site,
    /// The outermost scope whose `Temp`s can reach it.
    pub(super) holder: ScopeId,
    /// Its data, if it is an input or was kept by an earlier run.
    pub(super) stored: Option<Arc<Block>>,
    /// Whether an earlier run computed it.
    pub(super) ran: bool,
}

impl Recorded {
    /// The views that its kernel would read.
    #[inline]
    pub(super) fn reads(&self) -> &[ViewId] {
        if self.prim.is_virtual() { &[] } else { &self.operands }
    }
}

/// What a `Temp` stands for.
#[derive(Clone, Copy)]
pub(crate) struct View {
    pub(crate) node: u32,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
    pub(crate) flow: Flow,
    pub(super) holder: ScopeId,
}

/// An owned value that waits for a node.
pub(super) struct Escaped {
    pub(super) value: Weak<Value>,
    pub(super) source: Source,
}

#[derive(Clone, Copy)]
pub(super) struct Source {
    /// The node whose result it will own.
    pub(super) node: u32,
    /// What was escaped. Lifting the value again uses this, which saves a copy of a strided view.
    pub(super) view: ViewId,
    /// For a write in place, what the tensor goes back to if the scope fails.
    pub(super) before: Option<Before>,
}

#[derive(Clone, Copy)]
pub(super) enum Before {
    /// The data of this input node.
    Stored(u32),
    /// The escape with this ticket number.
    Pending(u64),
}

pub(super) struct Recording {
    /// Unique in the process.
    pub(super) id: u64,
    pub(super) device: Device,
    pub(super) root: Option<&'static ScopeInfo>,
    /// The label that its outermost scope was opened under.
    pub(super) label: Option<Arc<str>>,
    pub(super) budget: Budget,
    pub(super) sink: Sink,
    /// After a failure nothing more runs, though ops go on checking shapes.
    pub(super) failure: Option<Error>,
    /// The ticket number of the first of `escapes`.
    pub(super) first_ticket: u64,
    /// Below this node, finished scopes hold no memory.
    pub(super) swept: usize,
    /// How many nodes finished inner scopes have recorded since the last run.
    pub(super) backlog: usize,
    /// How many such scopes there were.
    pub(super) finished: usize,
    pub(super) lists: Box<Lists>,
    /// Set while a shader's function is traced in it.
    pub(super) notes: Option<Box<Notes>>,
}

/// The vectors of a recording. They are reused, so a warm scope allocates nothing for its ops.
#[derive(Default)]
pub(super) struct Lists {
    pub(super) nodes: Vec<Recorded>,
    pub(super) views: Vec<View>,
    pub(super) junctions: Vec<Junction>,
    /// In the order of their nodes.
    pub(super) invocations: Invocations,
    pub(super) escapes: Vec<Escaped>,
    /// For some inputs that are written over, in order: the blocks that their tensors had before.
    pub(super) earlier: Vec<(u32, Vec<Arc<Block>>)>,
    pub(super) undos: Vec<Undo>,
    /// The escapes that are watched or printed.
    pub(super) deliveries: Vec<(Arc<Value>, Delivery)>,
    /// Nodes that an outer scope has reached by lifting a pending value.
    pub(super) borrowed: Vec<u32>,
    /// The nodes that the next run computes although no escape needs them.
    pub(super) effects: Vec<u32>,
    /// The inputs that are textures, which later work may still use.
    pub(super) textures: Vec<u32>,
    /// The range of the engine's buffer that the next run is to write in place.
    pub(super) overwritten: Option<Arc<Block>>,
    /// The nodes of each call of [`recompute`](crate::autograd::recompute), in order.
    pub(super) stretches: Vec<std::ops::Range<u32>>,
    pub(super) extraction: Extraction,
    /// A run's outputs, each with its node, on their way there.
    pub(super) stored: Vec<(u32, Option<Arc<Block>>)>,
}

impl Lists {
    /// A gradient rule is the user's closure, and may own anything.
    pub(super) fn drop_junctions_from(&mut self, first: usize) {
        let last_owned =
            self.junctions.drain(first..).filter(|it| Arc::strong_count(&it.purpose) == 1);
        last_owned.for_each(|junction| later(Later::Drop(junction.purpose)));
    }
}

impl Recording {
    pub(super) fn new(
        device: Device,
        root: Option<&'static ScopeInfo>,
        budget: Option<crate::replay::Limit>,
        sink: Sink,
        lists: Box<Lists>,
    ) -> Self {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        let id = STARTED.fetch_add(1, Relaxed);
        Self {
            id,
            device,
            root,
            label: label::current(),
            budget: Budget::new(budget),
            sink,
            failure: None,
            first_ticket: 0,
            swept: 0,
            backlog: 0,
            finished: 0,
            lists,
            notes: None,
        }
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub(super) fn node(&self, id: u32) -> &Recorded {
        &self.lists.nodes[id as usize]
    }

    pub(super) fn view(&self, id: ViewId) -> &View {
        &self.lists.views[id as usize]
    }

    #[inline]
    pub(super) fn push_view(&mut self, view: View) -> ViewId {
        self.lists.views.push(view);
        self.lists.views.len() as ViewId - 1
    }

    /// Appends a node with a result of `shape`, and gives a view of all of it.
    #[inline]
    pub(super) fn push(
        &mut self,
        holder: ScopeId,
        site: Site,
        mut prim: Prim,
        dtype: DType,
        shape: &Shape,
        operands: &[ViewId],
    ) -> ViewId {
        let mut numel = shape.numel();
        if let Err(error) = self.device.executor().check_size(numel, dtype.size()) {
            self.fail(error);
            numel = 0;
        }
        // No kernel ever sees a size of zero. The operands stay, to be given their gradients.
        if numel == 0 && !matches!(prim, Prim::Input(_)) {
            prim = Constant::ZERO.into();
        }
        let (numel, layout) = match prim {
            Prim::Constant(_) => (1, Layout::repeated(*shape)),
            _ => (numel as u32, Layout::contiguous(*shape)),
        };
        let view = self.push_view(View {
            node: self.lists.nodes.len() as u32,
            dtype,
            layout,
            flow: Flow::None,
            holder,
        });
        // Filling it in place saves a call of `memcpy`.
        let operands = match *operands {
            [] => SmallVec::new(),
            [a] => SmallVec::from_buf_and_len([a, 0, 0, 0], 1),
            [a, b] => SmallVec::from_buf_and_len([a, b, 0, 0], 2),
            _ => SmallVec::from_slice(operands),
        };
        self.lists.nodes.push(Recorded {
            prim,
            dtype,
            numel,
            operands,
            view,
            site,
            holder,
            stored: None,
            ran: false,
        });
        view
    }

    /// Whether a view shows exactly the memory of its node.
    pub(super) fn is_whole(&self, view: ViewId) -> bool {
        let View { node, layout, .. } = self.view(view);
        let node = self.node(*node);
        let is_texture = || node.stored.as_ref().is_some_and(|it| it.texels().is_some());
        !node.prim.is_virtual() && (view == node.view || layout.covers(node.numel)) && !is_texture()
    }

    pub(super) fn next_ticket(&self) -> Ticket {
        Ticket { recording: self.id, number: self.first_ticket + self.lists.escapes.len() as u64 }
    }

    pub(super) fn source(&self, ticket: u64) -> Source {
        self.lists.escapes[(ticket - self.first_ticket) as usize].source
    }

    /// What is under the escape `at`, once the writes from the ticket `first` on are taken away.
    pub(super) fn before(&self, at: usize, first: u64) -> Option<Before> {
        let mut before = self.lists.escapes[at].source.before;
        while let Some(Before::Pending(ticket)) = before
            && ticket >= first
        {
            before = self.source(ticket).before;
        }
        before
    }

    /// The blocks that the tensor which was lifted as `input` has had, the latest last.
    pub(super) fn versions(&self, input: u32) -> Vec<Arc<Block>> {
        let at = self.lists.earlier.binary_search_by_key(&input, |&(node, _)| node);
        let earlier = at.map_or(&[][..], |at| &self.lists.earlier[at].1);
        earlier.iter().chain(&self.node(input).stored).cloned().collect()
    }

    /// Gives up the escapes from the ticket `first` on. A write goes back to the value before it,
    /// and any other escape fails with `error`, or as abandoned.
    pub(super) fn abort_from(&mut self, first: u64, error: Option<&Error>) {
        for at in first.saturating_sub(self.first_ticket) as usize..self.lists.escapes.len() {
            let Some(value) = self.lists.escapes[at].value.upgrade().filter(|it| it.is_pending())
            else {
                continue;
            };
            match self.before(at, first) {
                Some(Before::Pending(ticket)) => {
                    self.lists.escapes[at].source = self.source(ticket);
                    continue;
                }
                Some(Before::Stored(input)) if self.node(input).stored.is_some() => {
                    value.resolve_over(self.versions(input));
                }
                _ => {
                    let abandoned = Error::Abandoned { escaped_at: value.origin };
                    value.resolve(Err(error.cloned().unwrap_or(abandoned)));
                }
            }
            self.lists.escapes[at].value = Weak::new();
        }
    }

    /// Empties the lists, for another recording to use.
    pub(super) fn into_lists(self) -> Box<Lists> {
        /// Lists that one huge scope has grown are not worth keeping.
        const KEPT_NODES: usize = 1 << 16;
        let mut lists = self.lists;
        lists.drop_junctions_from(0);
        if lists.nodes.capacity() > KEPT_NODES {
            return Box::default();
        }
        lists.nodes.clear();
        lists.views.clear();
        lists.invocations.clear();
        lists.escapes.clear();
        lists.earlier.clear();
        lists.undos.clear();
        lists.deliveries.clear();
        lists.borrowed.clear();
        lists.stretches.clear();
        lists.effects.clear();
        lists.textures.clear();
        lists
    }
}
