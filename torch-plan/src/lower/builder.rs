//! Builds a kernel's program, bindings and arguments from a group's nodes.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_shaders::{
    Addressing, ArgSpace, Binding, Body, DType, Destination, Expr, Features, Indexed, Instruction,
    KernelSpec, LAST_ARGS, Level, MapOp, Program, QuadLayout, Space, Store, Template, ValueId,
    Width,
};

use super::{Code, Context, Launch, Place, RunTimeArgs, Source};
use crate::error::{PlanError, Result};
use crate::ir::{Axis, Link, NodeId, Strides};
use crate::passes::Group;
use crate::prims::Op;
use crate::{FastPath, FastPaths, PORTABLE_WORKGROUP_BYTES};

pub(crate) struct Builder<'a> {
    pub(crate) cx: Context<'a>,
    /// The nodes of the last program, which is the one being built.
    part: &'a Group,
    programs: Vec<Program>,
    /// Each binding, with its place unless it lies in workgroup memory.
    bindings: Vec<(Binding, Option<Place>)>,
    /// The node that lies in workgroup memory, and its binding.
    in_workgroup: Option<(NodeId, u8)>,
    /// The length of a row, if the body knows each element's column.
    pub(crate) cols: Option<u32>,
    /// Whether the program also has a value for each row of `cols` elements.
    pub(crate) has_rows: bool,
    /// For a body that knows each element's channel in place of its column: the channels, and the elements of each.
    pub(crate) channels: Option<[u32; 2]>,
    args: Vec<u32>,
    run_time_args: Vec<RunTimeArgs>,
    fast_paths: FastPaths,
    /// The program's members so far, and the operands that it has loaded at their own index.
    values: FxHashMap<(NodeId, Level), ValueId>,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(cx: Context<'a>) -> Self {
        Self {
            cx,
            part: cx.group,
            programs: Vec::new(),
            bindings: Vec::new(),
            in_workgroup: None,
            cols: None,
            has_rows: false,
            channels: None,
            args: Vec::with_capacity(32),
            run_time_args: Vec::new(),
            fast_paths: FastPaths::NONE,
            values: FxHashMap::default(),
        }
    }

    /// Starts a program for some or all of the members of `part`.
    pub(crate) fn start_program(&mut self, part: &'a Group, width: Width) {
        self.programs.push(Program { width, ..Program::default() });
        self.part = part;
        self.values.clear();
    }

    /// Adds a program with every member of `part`.
    pub(crate) fn add_program(&mut self, part: &'a Group, width: Width) {
        self.start_program(part, width);
        self.program().halved = part.is_halved(&self.cx.trace.nodes);
        part.members().for_each(|(id, level)| self.add(id, level));
    }

    fn program(&mut self) -> &mut Program {
        self.programs.last_mut().expect("a program was started")
    }

    /// The number of values in all programs.
    pub(crate) fn len(&self) -> u32 {
        self.programs.iter().map(|program| program.values.len() as u32).sum()
    }

    /// Has the program that computes `id` store it in this many quads of workgroup memory.
    pub(crate) fn keep_in_workgroup(&mut self, id: NodeId, quads: u32) {
        let binding =
            Binding { dtype: self.cx.trace.node(id).dtype, space: Space::Workgroup(quads) };
        self.in_workgroup = Some((id, self.bindings.len() as u8));
        self.bindings.push((binding, None));
    }

    pub(crate) fn reductions_of_last_program(&self) -> u32 {
        let values = self.programs.last().into_iter().flat_map(|program| &program.values);
        values.filter(|value| matches!(value.expr, Expr::Reduce(..))).count() as u32
    }

    /// Adds a member to the program.
    pub(crate) fn add(&mut self, id: NodeId, level: Level) {
        self.cx.trace.emit(id, self, level);
    }

    /// Makes `expr` the result of the member `id`.
    pub(crate) fn compute(&mut self, id: NodeId, expr: Expr, level: Level) {
        let value = self.push(expr, self.cx.trace.node(id).dtype, level);
        self.define(id, value, level);
    }

    /// The value of `id`, if it is a member of this program.
    pub(crate) fn member(&self, id: NodeId, level: Level) -> Option<ValueId> {
        self.part.contains(id).then(|| self.values[&(id, level)])
    }

    /// Stores `value` somewhere in the memory of `id`.
    pub(crate) fn store_to(&mut self, id: NodeId, to: Destination, value: ValueId, level: Level) {
        let binding = self.bind_node(id);
        self.program().stores.push(Store { binding, to, value, level });
    }

    /// Makes `value` the result of the member `id`, and stores it if it has a slot.
    pub(crate) fn define(&mut self, id: NodeId, value: ValueId, level: Level) {
        self.values.insert((id, level), value);
        let is_kept = self.in_workgroup.is_some_and(|(kept, _)| kept == id);
        if is_kept || self.cx.schedule.slot_of[id as usize].is_some() {
            let binding = self.bind_node(id);
            let stored = if is_kept { value } else { self.before_rounding(value) };
            self.store(binding, stored, level);
        }
    }

    /// What a value was before a cast to halves, if a store rounds it in the same way.
    fn before_rounding(&mut self, value: ValueId) -> ValueId {
        let rounds = Features::rounds_natively(self.cx.target.matrix_units());
        let values = &self.program().values;
        match &values[usize::from(value)] {
            Instruction { expr: Expr::Apply(MapOp::Cast, from), dtype: DType::F16, .. }
                if rounds && values[usize::from(from[0])].dtype == DType::F32 =>
            {
                from[0]
            }
            _ => value,
        }
    }

    pub(crate) fn store(&mut self, binding: u8, value: ValueId, level: Level) {
        self.program().stores.push(Store {
            binding,
            to: Destination::Own(Addressing::Flat),
            value,
            level,
        });
    }

    pub(crate) fn push(&mut self, expr: Expr, dtype: DType, level: Level) -> ValueId {
        self.program().values.push(Instruction { expr, dtype, level });
        self.program().values.len() as ValueId - 1
    }

    /// The operand at `position` of the member `user`, as seen at `level`.
    pub(crate) fn operand(&mut self, user: NodeId, position: usize, level: Level) -> ValueId {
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
        let (expr, level) = match source.op {
            Op::Matmul(_) if self.part.contains(edge.node) => {
                let is_first = edge.link == Link::Half { second: false };
                (if is_first { Expr::Product } else { Expr::Partner }, level)
            }
            Op::Constant(()) => (Expr::Arg(self.value_args(edge.node, 1)), level),
            Op::Iota(()) => (Expr::Address(self.access(user, position, level)), level),
            _ => match self.load_for_row(user, position, level) {
                Some(load) => (load, Level::Row),
                None => (self.load(user, position, level), level),
            },
        };
        let value = self.push(expr, source.dtype, level);
        if edge.link == Link::Same {
            self.values.insert((edge.node, level), value);
        }
        value
    }

    /// An operand that is the same all along each row is loaded once for the row.
    fn load_for_row(&mut self, user: NodeId, position: usize, level: Level) -> Option<Expr> {
        let cols = self.cols.filter(|_| self.has_rows && level == Level::Element)?;
        let rows = self.cx.trace.strides(user, position).first()?.without_repeats(cols)?;
        let binding = self.bind_node(self.cx.trace.node(user).operands[position].node);
        Some(Expr::Load(binding, self.strided(&rows, Some((user, position)))))
    }

    fn load(&mut self, user: NodeId, position: usize, level: Level) -> Expr {
        let binding = self.bind_node(self.cx.trace.node(user).operands[position].node);
        let view = self.cx.trace.strides(user, position).first();
        let cols = self.cols.filter(|_| level == Level::Element);
        let stride = view.and_then(|view| match self.channels {
            Some(channels) => view.stride_of_channels(channels),
            None => cols.filter(|&cols| view.repeats_row(cols)).map(|_| view.innermost_stride()),
        });
        let Some(stride) = stride else {
            return Expr::Load(binding, self.access(user, position, level));
        };
        let args = self.offset_arg(user, position);
        self.push_args(&[stride]);
        Expr::LoadByColumn(
            binding,
            Addressing::Strided {
                args,
                has_reciprocals: false,
                rank: 1,
                run: self.run(user, position, level),
            },
        )
    }

    /// The addresses in the first operand of `user` that its last operand picks.
    pub(crate) fn indexed(&mut self, user: NodeId, axis: Axis, level: Level) -> Indexed {
        let base = self.access(user, 0, level);
        let index = self.operand(user, self.cx.trace.node(user).operands.len() - 1, level);
        let args = self.push_args(&[axis.size, axis.stride]);
        if self.cx.trace.node(user).op.raises() {
            // A negative index is a large one without its sign.
            let unsigned = self.push(Expr::Apply(MapOp::Cast, vec![index]), DType::U32, level);
            let size = self.push(Expr::Arg(args), DType::U32, level);
            let is_past =
                self.push(Expr::Apply(MapOp::Le, vec![size, unsigned]), DType::Bool, level);
            self.raise(user, is_past, index, level);
        }
        Indexed { base, index, args }
    }

    /// Has the check `id` raise a fault that reports `value`, wherever `condition` holds.
    pub(crate) fn raise(&mut self, id: NodeId, condition: ValueId, value: ValueId, level: Level) {
        let (binding, args) = self.fault_entry(id);
        let to = Destination::Fault { condition, args };
        self.program().stores.push(Store { binding, to, value, level });
    }

    /// The WGSL with which a body raises the fault of its own node `id`, and reports the `u32` named `value`.
    pub(crate) fn raising(&mut self, id: NodeId, value: &str) -> String {
        let (binding, args) = self.fault_entry(id);
        let [entry, stamp] = [1, 2].map(|at| format!("args.a{}", args + at));
        format!(
            "store_{binding}(2u * {entry}, {stamp}); store_{binding}(2u * {entry} + 1u, {value});"
        )
    }

    /// Binds the table of faults. The arguments are the count of the check's elements, its entry and the run's stamp.
    fn fault_entry(&mut self, id: NodeId) -> (u8, u16) {
        let number = self.cx.schedule.checks.binary_search(&id).expect("it is a check") as u32;
        let args = self.push_args(&[self.cx.trace.count(id), number, 0]);
        self.run_time_args.push(RunTimeArgs { arg: args + 1, source: Source::Faults });
        let table = Binding { dtype: DType::U32, space: Space::Pages(1) };
        (self.bind(Place::Faults, table), args)
    }

    /// The addresses of the operand at `position` of `user`, for the program's own loads and stores.
    pub(crate) fn access(&mut self, user: NodeId, position: usize, level: Level) -> Addressing {
        let mut access = self.addresses(user, position, 0);
        if let Addressing::Strided { run, .. } = &mut access {
            *run = self.run(user, position, level);
        }
        access
    }

    /// Where the quads of an operand of `user` lie. The source of a kernel that takes no quads must not depend on that.
    fn run(&mut self, user: NodeId, position: usize, level: Level) -> QuadLayout {
        let wide = self.program().width == Width::Quad && level == Level::Element;
        match self.cx.trace.strides(user, position).first() {
            Some(view) if wide => view.run(),
            _ => QuadLayout::Scattered,
        }
    }

    /// The addresses in one part of the operand at `position` of `user`, one at a time.
    pub(crate) fn addresses(&mut self, user: NodeId, position: usize, part: usize) -> Addressing {
        match self.cx.trace.strides(user, position).get(part) {
            // Only the first part starts at the view's offset.
            Some(view) => self.strided(view, (part == 0).then_some((user, position))),
            None => Addressing::Flat,
        }
    }

    /// The addresses of `view`, from 0 or from the offset of some node's operand.
    pub(crate) fn strided(
        &mut self,
        view: &Strides,
        offset_of: Option<(NodeId, usize)>,
    ) -> Addressing {
        let args = match offset_of {
            Some((user, position)) => self.offset_arg(user, position),
            None => self.push_args(&[0]),
        };
        self.args.extend(view.axes().flat_map(|(size, stride)| [size, stride]).skip(1));
        // With more axes, the reciprocals could take a kernel past its most arguments.
        let has_reciprocals =
            (2..=5).contains(&view.axes().len()) && self.cx.target.has(FastPath::LongProducts);
        if has_reciprocals {
            self.args.extend(view.axes().skip(1).map(|(size, _)| torch_shaders::reciprocal(size)));
            self.takes(FastPath::LongProducts.into());
        }
        Addressing::Strided {
            args,
            has_reciprocals,
            rank: view.axes().len() as u8,
            run: QuadLayout::Scattered,
        }
    }

    /// The WGSL for the quotient and the remainder of an `x` under 2³¹.
    pub(crate) fn division(&mut self, divisor: u32) -> String {
        let at = self.push_args(&[divisor, torch_shaders::reciprocal(divisor)]);
        if !self.cx.target.has(FastPath::LongProducts) {
            return format!("vec2(x / args.a{at}, x % args.a{at})");
        }
        self.takes(FastPath::LongProducts.into());
        let operands = format!("x, args.a{at}, args.a{}", at + 1);
        format!("vec2(quotient_by({operands}), rest_by({operands}))")
    }

    /// Adds arguments that are the same in every run, and gives the position of the first.
    pub(crate) fn push_args(&mut self, words: &[u32]) -> u16 {
        self.args.extend_from_slice(words);
        (self.args.len() - words.len()) as u16
    }

    /// Adds an argument for the offset of a node's operand.
    pub(crate) fn offset_arg(&mut self, node: NodeId, position: usize) -> u16 {
        self.run_time_args(self.cx.trace.offset_at(node, position), 1)
    }

    /// Adds an argument for each of a node's own run-time values, and gives the position of the first.
    pub(crate) fn value_args(&mut self, node: NodeId, count: usize) -> u16 {
        self.run_time_args(self.cx.trace.values_at(node), count)
    }

    fn run_time_args(&mut self, value: usize, len: usize) -> u16 {
        let arg = self.args.len() as u16;
        self.args.resize(self.args.len() + len, 0);
        self.run_time_args.push(RunTimeArgs {
            arg,
            source: Source::Values { at: value as u32, len: len as u16 },
        });
        arg
    }

    /// Notes fast paths that the kernel takes, for when a driver refuses it.
    pub(crate) fn takes(&mut self, paths: FastPaths) {
        self.fast_paths = self.fast_paths.with(paths);
    }

    /// Like [`Self::takes`], for a kernel that also has lean and rolled forms.
    pub(crate) fn takes_tiles(&mut self, paths: FastPaths) {
        let forms = [FastPath::ManyRegisters, FastPath::UnrolledLoops];
        self.takes(paths.with(FastPaths::of(forms.map(|it| (it, self.cx.target.has(it))))));
    }

    pub(crate) fn bind_node(&mut self, id: NodeId) -> u8 {
        if let Some((_, binding)) = self.in_workgroup.filter(|&(kept, _)| kept == id) {
            return binding;
        }
        let node = self.cx.trace.node(id);
        let space = node.texels().map_or(Space::Pages(node.pages), Space::Texture);
        self.bind(self.cx.place_of(id), Binding { dtype: node.dtype, space })
    }

    /// Binds each place once: browsers refuse overlapping writable ranges.
    pub(crate) fn bind(&mut self, place: Place, binding: Binding) -> u8 {
        let known = self.bindings.iter().position(|&(_, known)| known == Some(place));
        known.unwrap_or_else(|| {
            self.bindings.push((binding, Some(place)));
            self.bindings.len() - 1
        }) as u8
    }

    /// Ends a kernel whose body is a template, which finds each of `params` in `args`.
    pub(crate) fn finish_template(
        self,
        template: Template,
        params: &[(&'static str, u32)],
        workgroups: u32,
    ) -> Result<Launch> {
        let (names, words) = params.iter().copied().unzip();
        self.finish(Body::Template(template.with_params(names)), words, workgroups)
    }

    pub(crate) fn finish(self, body: Body, params: Vec<u32>, workgroups: u32) -> Result<Launch> {
        let Self {
            cx: Context { target, .. }, programs, bindings, args, mut run_time_args, ..
        } = self;
        run_time_args.iter_mut().for_each(|it| it.arg += params.len() as u16);
        let args = [params, args, vec![0; LAST_ARGS.len()]].concat();
        let immediate = target.has(FastPath::Immediates)
            && args.len() * 4 <= target.max_immediate_bytes as usize;
        let places: SmallVec<_> = bindings.iter().filter_map(|&(_, place)| place).collect();
        let kernel = KernelSpec {
            body,
            programs,
            bindings: bindings.into_iter().map(|(binding, _)| binding).collect(),
            arg_words: args.len() as u16,
            arg_space: if immediate { ArgSpace::Immediate } else { ArgSpace::Uniform },
            features: Features {
                page_bytes: target.page_bytes,
                subgroups: target.has(FastPath::Subgroups),
                f16: target.has(FastPath::NativeHalves),
                matrix_units: target.matrix_units(),
                float_atomics: target.has(FastPath::FloatAtomics),
                reciprocals: self.fast_paths.has(FastPath::LongProducts),
                rolled_loops: !target.has(FastPath::UnrolledLoops),
                lean: !target.has(FastPath::ManyRegisters),
                bounds_checks: target.bounds_checks,
            },
        };
        if kernel.buffer_pages() > target.max_bindings {
            return Err(PlanError::TooManyBindings {
                needed: kernel.buffer_pages(),
                limit: target.max_bindings,
            });
        }
        let has_teams = matches!(
            kernel.body,
            Body::Rows(_) | Body::Matvec(_) | Body::Linear(_) | Body::HeldRow(_)
        );
        let fast_paths = self.fast_paths.with(FastPaths::of([
            (FastPath::MatrixUnits, kernel.body.is_cooperative()),
            (FastPath::LargeTiles, kernel.body.tile_bytes() > PORTABLE_WORKGROUP_BYTES),
            (FastPath::Subgroups, kernel.features.subgroups && has_teams),
            (FastPath::NativeHalves, kernel.has_native_halves()),
            (FastPath::Immediates, immediate),
            (FastPath::FloatAtomics, kernel.has_float_atomics()),
        ]));
        Ok(Launch {
            kernel: Code::Generated(kernel.into()),
            places,
            workgroups,
            fast_paths,
            is_packing: false,
            live_grid: None,
            bands: None,
            args,
            run_time_args,
        })
    }
}
