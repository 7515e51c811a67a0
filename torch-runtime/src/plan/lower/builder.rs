//! Builds a kernel's program, bindings and arguments from a group's nodes.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::{
    Access, ArgSpace, Binding, Body, DType, Destination, Expr, Features, Indexed, Kernel,
    LAST_ARGS, Level, Program, Run, Space, Store, Value, ValueId, Width,
};

use super::{Context, Launch, Patch, Place};
use crate::error::{Error, Result};
use crate::graph::{Axis, Link, NodeId, Op, Sizes, Writing};
use crate::plan::FastPath;
use crate::plan::group::Group;

pub(super) struct Builder<'a> {
    cx: Context<'a>,
    /// The nodes of the last program, which is the one being built.
    part: &'a Group,
    programs: Vec<Program>,
    /// Each with its memory, unless that is the workgroup's.
    bindings: Vec<(Binding, Option<Place>)>,
    /// The node that lies in workgroup memory, and its binding.
    in_workgroup: Option<(NodeId, u8)>,
    /// The length of a row, if the body knows each element's column.
    pub(super) cols: Option<u32>,
    args: Vec<u32>,
    patches: Vec<Patch>,
    /// The program's members so far, and the operands that it has loaded at their own index.
    values: FxHashMap<(NodeId, Level), ValueId>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(cx: Context<'a>) -> Self {
        Self {
            cx,
            part: cx.group,
            programs: Vec::new(),
            bindings: Vec::new(),
            in_workgroup: None,
            cols: None,
            args: Vec::new(),
            patches: Vec::new(),
            values: FxHashMap::default(),
        }
    }

    /// Starts a program for some or all of the members of `part`.
    pub(super) fn start_program(&mut self, part: &'a Group, width: Width) {
        self.programs.push(Program { width, ..Program::default() });
        self.part = part;
        self.values.clear();
    }

    /// Adds a program with every member of `part`.
    pub(super) fn add_program(&mut self, part: &'a Group, width: Width) {
        self.start_program(part, width);
        part.members().for_each(|(id, level)| self.add(id, level));
    }

    fn program(&mut self) -> &mut Program {
        self.programs.last_mut().expect("a program was started")
    }

    /// The number of values in all programs.
    pub(super) fn len(&self) -> u32 {
        self.programs.iter().map(|program| program.values.len() as u32).sum()
    }

    /// Has the program that computes `id` store it in this many quads of workgroup memory.
    pub(super) fn keep_in_workgroup(&mut self, id: NodeId, quads: u32) {
        let binding =
            Binding { dtype: self.cx.trace.node(id).dtype, space: Space::Workgroup(quads) };
        self.in_workgroup = Some((id, self.bindings.len() as u8));
        self.bindings.push((binding, None));
    }

    pub(super) fn add(&mut self, id: NodeId, level: Level) {
        let node = self.cx.trace.node(id);
        let expr = match (node.op, self.cx.trace.geometry.extent(id).sizes) {
            (Op::Map(op), _) => Expr::Apply(
                op,
                (0..node.operands.len()).map(|at| self.operand(id, at, level)).collect(),
            ),
            (Op::Reduce { op, .. }, _) => Expr::Reduce(op, self.operand(id, 0, Level::Element)),
            (Op::Standardise { centred, .. }, Sizes::Reduce(frame)) => {
                super::rows::standardise(self, id, frame, centred)
            }
            (op, _) if op.has_epilogue() => Expr::Product,
            (Op::Gather, Sizes::Gather(axis)) => {
                Expr::Gather(self.bind_node(node.operands[0].node), self.indexed(id, axis, level))
            }
            (Op::Claim { .. }, _) => {
                let old = self.operand(id, 0, level);
                return self.define(id, old, level);
            }
            (Op::Write(_), Sizes::Write { count, .. })
                if node.operands[1].link == Link::Range
                    && self.part.contains(node.operands[1].node) =>
            {
                let (access, args) = (self.addresses(id, 0), self.patched_arg(id, 1));
                self.push_args(&[count]);
                let (value, binding) =
                    (self.values[&(node.operands[1].node, level)], self.bind_node(id));
                let to = Destination::Range { access, args };
                return self.program().stores.push(Store { binding, to, value, level });
            }
            (Op::Write(writing), Sizes::Write { axis, .. }) => {
                let to = match writing {
                    Writing::Region => Destination::Own(self.access(id, 0, level)),
                    Writing::Scatter => Destination::Scatter(self.indexed(id, axis, level)),
                    Writing::ScatterAdd => Destination::ScatterAdd(self.indexed(id, axis, level)),
                };
                let (value, binding) = (self.operand(id, 1, level), self.bind_node(id));
                return self.program().stores.push(Store { binding, to, value, level });
            }
            (op, _) => unreachable!("{op:?} is no work for a kernel"),
        };
        let value = self.push(expr, node.dtype, level);
        self.define(id, value, level);
    }

    /// Makes `value` the result of the member `id`, and stores it if it has a slot.
    pub(super) fn define(&mut self, id: NodeId, value: ValueId, level: Level) {
        self.values.insert((id, level), value);
        let is_kept = self.in_workgroup.is_some_and(|(kept, _)| kept == id);
        if is_kept || self.cx.schedule.slot_of[id as usize].is_some() {
            let binding = self.bind_node(id);
            self.store(binding, value, level);
        }
    }

    pub(super) fn store(&mut self, binding: u8, value: ValueId, level: Level) {
        self.program().stores.push(Store {
            binding,
            to: Destination::Own(Access::Flat),
            value,
            level,
        });
    }

    pub(super) fn push(&mut self, expr: Expr, dtype: DType, level: Level) -> ValueId {
        self.program().values.push(Value { expr, dtype, level });
        self.program().values.len() as ValueId - 1
    }

    /// The operand at `position` of the member `user`, as seen at `level`.
    pub(super) fn operand(&mut self, user: NodeId, position: usize, level: Level) -> ValueId {
        let edge = self.cx.trace.node(user).operands[position];
        let source = self.cx.trace.node(edge.node);
        let known = match edge.link {
            Link::Same => self.values.get(&(edge.node, level)),
            Link::Spread(_) if self.part.contains(edge.node) => {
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
            _ => self.load(user, position, level),
        };
        let value = self.push(expr, source.dtype, level);
        if edge.link == Link::Same {
            self.values.insert((edge.node, level), value);
        }
        value
    }

    fn load(&mut self, user: NodeId, position: usize, level: Level) -> Expr {
        let binding = self.bind_node(self.cx.trace.node(user).operands[position].node);
        let walk = self.cx.trace.geometry.walk(user, position);
        let cols = self.cols.filter(|_| level == Level::Element);
        let Some(walk) = walk.filter(|walk| cols.is_some_and(|cols| walk.repeats_row(cols))) else {
            return Expr::Load(binding, self.access(user, position, level));
        };
        let args = self.patched_arg(user, position);
        self.push_args(&[walk.innermost_stride()]);
        Expr::LoadByColumn(
            binding,
            Access::Strided { args, rank: 1, run: self.run(user, position, level) },
        )
    }

    /// The addresses in the first operand of `user` that its last operand picks.
    fn indexed(&mut self, user: NodeId, axis: Axis, level: Level) -> Indexed {
        let base = self.access(user, 0, level);
        let index = self.operand(user, self.cx.trace.node(user).operands.len() - 1, level);
        Indexed { base, index, args: self.push_args(&[axis.size, axis.stride]) }
    }

    /// The addresses of the operand at `position` of `user`, for the program's own loads and stores.
    fn access(&mut self, user: NodeId, position: usize, level: Level) -> Access {
        let mut access = self.addresses(user, position);
        if let Access::Strided { run, .. } = &mut access {
            *run = self.run(user, position, level);
        }
        access
    }

    /// Where that operand's quads lie. A kernel that takes no quads must not vary with it.
    fn run(&mut self, user: NodeId, position: usize, level: Level) -> Run {
        let wide = self.program().width == Width::Quad && level == Level::Element;
        match self.cx.trace.geometry.walk(user, position) {
            Some(walk) if wide => walk.run(),
            _ => Run::Scattered,
        }
    }

    /// The addresses of the walk at `position` of `user`, one at a time.
    pub(super) fn addresses(&mut self, user: NodeId, position: usize) -> Access {
        let Some(walk) = self.cx.trace.geometry.walk(user, position) else { return Access::Flat };
        let args = match position < self.cx.trace.node(user).operands.len() {
            true => self.patched_arg(user, position),
            // The inner axes of a matrix have no offset of their own.
            false => self.push_args(&[0]),
        };
        self.args.extend(walk.axes().flat_map(|(size, stride)| [size, stride]).skip(1));
        Access::Strided { args, rank: walk.axes().len() as u8, run: Run::Scattered }
    }

    /// Gives the position of the first.
    pub(super) fn push_args(&mut self, words: &[u32]) -> u16 {
        self.args.extend_from_slice(words);
        (self.args.len() - words.len()) as u16
    }

    /// Adds an argument that each run takes from a node's words.
    pub(super) fn patched_arg(&mut self, node: NodeId, word: usize) -> u16 {
        let arg = self.push_args(&[0]);
        self.patches.push(Patch { arg, node, word: word as u8 });
        arg
    }

    pub(super) fn bind_node(&mut self, id: NodeId) -> u8 {
        if let Some((_, binding)) = self.in_workgroup.filter(|&(kept, _)| kept == id) {
            return binding;
        }
        let slot =
            self.cx.schedule.slot_of[id as usize].expect("a value from another kernel has a slot");
        let node = self.cx.trace.node(id);
        self.bind(Place::Slot(slot), Binding { dtype: node.dtype, space: Space::Pages(node.pages) })
    }

    /// Binds each place once: browsers refuse overlapping writable ranges.
    pub(super) fn bind(&mut self, place: Place, binding: Binding) -> u8 {
        let known = self.bindings.iter().position(|&(_, known)| known == Some(place));
        known.unwrap_or_else(|| {
            self.bindings.push((binding, Some(place)));
            self.bindings.len() - 1
        }) as u8
    }

    pub(super) fn finish(self, body: Body, params: Vec<u32>, workgroups: u32) -> Result<Launch> {
        let Self { cx: Context { target, .. }, programs, bindings, args, mut patches, .. } = self;
        patches.iter_mut().for_each(|patch| patch.arg += params.len() as u16);
        let args = [params, args, vec![0; LAST_ARGS.len()]].concat();
        let immediate = target.has(FastPath::Immediates)
            && args.len() * 4 <= target.max_immediate_bytes as usize;
        let places: SmallVec<_> = bindings.iter().filter_map(|&(_, place)| place).collect();
        let kernel = Kernel {
            body,
            programs,
            bindings: bindings.into_iter().map(|(binding, _)| binding).collect(),
            arg_words: args.len() as u16,
            arg_space: if immediate { ArgSpace::Immediate } else { ArgSpace::Uniform },
            features: Features {
                page_bytes: target.page_bytes,
                subgroups: target.has(FastPath::Subgroups),
                f16: target.has(FastPath::NativeHalves),
                cooperative: target.has(FastPath::MatrixUnits),
                rolled_loops: !target.has(FastPath::UnrolledLoops),
                lean: !target.has(FastPath::ManyRegisters),
            },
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
