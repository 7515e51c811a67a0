//! Builds a kernel's program, bindings and arguments from a group's nodes.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::{
    Access, ArgSpace, Binding, Body, DType, Destination, Expr, Indexed, Kernel, Level, Program,
    Run, Store, Value, ValueId, Width,
};

use super::{Context, Launch, Patch, Place};
use crate::error::{Error, Result};
use crate::graph::{Axis, Link, NodeId, Op, Sizes, Walk, Writing};

pub(super) struct Builder<'a> {
    cx: Context<'a>,
    program: Program,
    bindings: Vec<Binding>,
    places: SmallVec<[Place; 8]>,
    args: Vec<u32>,
    patches: Vec<Patch>,
    /// The members so far, and the operands loaded at their own index.
    values: FxHashMap<(NodeId, Level), ValueId>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(cx: Context<'a>, width: Width) -> Self {
        Self {
            cx,
            program: Program { width, ..Program::default() },
            bindings: Vec::new(),
            places: SmallVec::new(),
            args: Vec::new(),
            patches: Vec::new(),
            values: FxHashMap::default(),
        }
    }

    /// Adds every member of the group.
    pub(super) fn add_all(&mut self) {
        self.cx.group.members().for_each(|(id, level)| self.add(id, level));
    }

    pub(super) fn add(&mut self, id: NodeId, level: Level) {
        let node = self.cx.trace.node(id);
        let expr = match (node.op, self.cx.trace.geometry.extent(id).sizes) {
            (Op::Map(op), _) => Expr::Apply(
                op,
                (0..node.operands.len()).map(|at| self.operand(id, at, level)).collect(),
            ),
            (Op::Reduce { op, .. }, _) => Expr::Reduce(op, self.operand(id, 0, Level::Element)),
            (Op::Matmul, _) => Expr::Product,
            (Op::Gather, Sizes::Gather(axis)) => {
                Expr::Gather(self.bind_node(node.operands[0].node), self.indexed(id, axis, level))
            }
            (Op::Claim { .. }, _) => {
                let old = self.operand(id, 0, level);
                return self.define(id, old, level);
            }
            (Op::Write(writing), Sizes::Write { axis, .. }) => {
                let to = match writing {
                    Writing::Region => Destination::Own(self.access(id, 0, level)),
                    Writing::Scatter => Destination::Scatter(self.indexed(id, axis, level)),
                    Writing::ScatterAdd => Destination::ScatterAdd(self.indexed(id, axis, level)),
                };
                let (value, binding) = (self.operand(id, 1, level), self.bind_node(id));
                return self.program.stores.push(Store { binding, to, value, level });
            }
            (op, _) => unreachable!("{op:?} is no work for a kernel"),
        };
        let value = self.push(expr, node.dtype, level);
        self.define(id, value, level);
    }

    /// Makes `value` the result of the member `id`, and stores it if it has a slot.
    pub(super) fn define(&mut self, id: NodeId, value: ValueId, level: Level) {
        self.values.insert((id, level), value);
        if self.cx.schedule.slot_of[id as usize].is_some() {
            let binding = self.bind_node(id);
            self.store(binding, value, level);
        }
    }

    pub(super) fn store(&mut self, binding: u8, value: ValueId, level: Level) {
        self.program.stores.push(Store {
            binding,
            to: Destination::Own(Access::Flat),
            value,
            level,
        });
    }

    pub(super) fn push(&mut self, expr: Expr, dtype: DType, level: Level) -> ValueId {
        self.program.values.push(Value { expr, dtype, level });
        self.program.values.len() as ValueId - 1
    }

    /// The operand at `position` of the member `user`, as seen at `level`.
    pub(super) fn operand(&mut self, user: NodeId, position: usize, level: Level) -> ValueId {
        let edge = self.cx.trace.node(user).operands[position];
        let source = self.cx.trace.node(edge.node);
        let known = match edge.link {
            Link::Same => self.values.get(&(edge.node, level)),
            Link::Spread(_) if self.cx.group.contains(edge.node) => {
                self.values.get(&(edge.node, Level::Row))
            }
            _ => None,
        };
        if let Some(&value) = known {
            return value;
        }
        let expr = match source.op {
            Op::Const => Expr::Arg(self.patched_arg(edge.node, 0)),
            Op::Iota => Expr::Address(self.access(user, position, level)),
            _ => Expr::Load(self.bind_node(edge.node), self.access(user, position, level)),
        };
        let value = self.push(expr, source.dtype, level);
        if edge.link == Link::Same {
            self.values.insert((edge.node, level), value);
        }
        value
    }

    /// The addresses in the first operand of `user` that its last operand picks.
    fn indexed(&mut self, user: NodeId, axis: Axis, level: Level) -> Indexed {
        let base = self.access(user, 0, level);
        let index = self.operand(user, self.cx.trace.node(user).operands.len() - 1, level);
        let args = self.args.len() as u16;
        self.args.extend([axis.size, axis.stride]);
        Indexed { base, index, args }
    }

    /// The addresses of the operand at `position` of `user`.
    pub(super) fn access(&mut self, user: NodeId, position: usize, level: Level) -> Access {
        let Some(walk) = self.cx.trace.geometry.walk(user, position) else { return Access::Flat };
        let args = self.args.len() as u16;
        match position < self.cx.trace.node(user).operands.len() {
            true => drop(self.patched_arg(user, position)),
            // The inner axes of a matrix have no offset of their own.
            false => self.args.push(0),
        }
        self.args.extend(walk.axes().flat_map(|(size, stride)| [size, stride]).skip(1));
        let wide = self.program.width == Width::Quad && level == Level::Element;
        Access::Strided {
            args,
            rank: walk.axes().len() as u8,
            run: if wide { run(walk) } else { Run::Scattered },
        }
    }

    fn patched_arg(&mut self, node: NodeId, word: usize) -> u16 {
        let arg = self.args.len() as u16;
        self.args.push(0);
        self.patches.push(Patch { arg, node, word: word as u8 });
        arg
    }

    pub(super) fn bind_node(&mut self, id: NodeId) -> u8 {
        let slot =
            self.cx.schedule.slot_of[id as usize].expect("a value from another kernel has a slot");
        let node = self.cx.trace.node(id);
        self.bind(Place::Slot(slot), Binding { dtype: node.dtype, pages: node.pages })
    }

    /// Binds each place once: browsers refuse overlapping writable ranges.
    pub(super) fn bind(&mut self, place: Place, binding: Binding) -> u8 {
        let known = self.places.iter().position(|&known| known == place);
        known.unwrap_or_else(|| {
            self.places.push(place);
            self.bindings.push(binding);
            self.places.len() - 1
        }) as u8
    }

    pub(super) fn finish(self, body: Body, params: Vec<u32>, workgroups: u32) -> Result<Launch> {
        let Self {
            cx: Context { target, .. }, program, bindings, places, args, mut patches, ..
        } = self;
        patches.iter_mut().for_each(|patch| patch.arg += params.len() as u16);
        let args = [params, args].concat();
        let immediate = args.len() * 4 <= target.immediate_bytes as usize;
        let kernel = Kernel {
            body,
            program,
            bindings,
            arg_words: args.len() as u16,
            arg_space: if immediate { ArgSpace::Immediate } else { ArgSpace::Uniform },
            page_bytes: target.page_bytes,
            subgroups: target.subgroups,
        };
        if kernel.pages() > target.max_bindings {
            return Err(Error::TooManyBindings {
                needed: kernel.pages(),
                limit: target.max_bindings,
            });
        }
        Ok(Launch { kernel: super::Code::Generated(kernel), places, workgroups, args, patches })
    }
}

fn run(walk: &Walk) -> Run {
    let mut axes = walk.axes().rev();
    match axes.next() {
        _ if walk.is_uniform() => Run::Repeated,
        Some((size, 0)) if size % 4 == 0 => Run::Repeated,
        Some((size, 1))
            if size % 4 == 0 && walk.aligned && axes.all(|(_, stride)| stride % 4 == 0) =>
        {
            Run::Contiguous
        }
        _ => Run::Scattered,
    }
}
