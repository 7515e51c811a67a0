//! Finds the op that first makes a NaN or an infinity, on a device that [checks for those](crate::DeviceOptions::check_finite).
//!
//! Just before a run, each op's results get a `Check`, which later ops read in their place. The steps inside an op are not
//! judged, since many pass through an infinity on purpose. For `y = log(x)`, the run gains:
//!
//! ```text
//! worst = max(grade(x))                        0 if all of x is finite, 1 if it has an infinity, 2 if it has a NaN
//! y'    = check(y,  !isfinite(y) & worst == 0)
//! y''   = check(y', isnan(y)     & worst == 1)
//! ```
//!
//! The new nodes leave the recording after the run, so gradients and later runs never see them.

use rustc_hash::{FxHashMap, FxHashSet};
use torch_plan::prims::{Check, Constant, Map, Reason, Reduce, Supply, Write, Writing};
use torch_plan::{Layout, Prim, ReduceShape};
use torch_shaders::{DType, MapOp, ReduceOp};

use super::recording::{Recorded, Recording, View, ViewId};
use crate::diagnostics::Site;
use crate::memory::{FROM_FINITE, FROM_INFINITY};
use crate::shape::Shape;

/// How far from finite some values are.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Finite,
    Infinite,
    NotANumber,
}

/// The nodes that a run has been given, at the end of its recording.
pub(super) struct FiniteChecks {
    first_node: u32,
    first_view: usize,
    /// The run's nodes and the new ones, each after its operands.
    pub(super) order: Vec<u32>,
    /// For each new node, the last node of the op that it checks.
    places: Vec<u32>,
    /// The result that each final check stands for.
    pub(super) results: FxHashMap<u32, u32>,
}

impl FiniteChecks {
    /// Where a node of the run lies in the program's order.
    pub(super) fn place_of(&self, node: u32) -> u32 {
        node.checked_sub(self.first_node).map_or(node, |new| self.places[new as usize])
    }
}

impl Recording {
    /// Adds checks to the run of the nodes `reached`, which are in order. `wanted` are those that leave the scope.
    pub(super) fn add_finite_checks(&mut self, reached: &[u32], wanted: &[u32]) -> FiniteChecks {
        let mut checks = FiniteChecks {
            first_node: self.lists.nodes.len() as u32,
            first_view: self.lists.views.len(),
            order: Vec::new(),
            places: Vec::new(),
            results: FxHashMap::default(),
        };
        let mut results = self.results_of_ops(reached.first().copied().unwrap_or(0));
        results.extend(wanted);
        let call = |at: &u32| (self.node(*at).site.call, self.node(*at).site.backward);
        let ops: Vec<_> = reached.chunk_by(|a, b| call(a) == call(b)).collect();
        let mut grades = FxHashMap::default();
        for op in ops {
            let (first_new, last) = (self.lists.nodes.len() as u32, op[op.len() - 1]);
            let Recorded { holder, site, .. } = self.node(last);
            let (holder, site) = (*holder, site.clone());
            let mut builder = Builder { recording: self, holder, site, grades: &mut grades };
            checks.results.extend(builder.check_op(op, &results));
            let new = first_new..self.lists.nodes.len() as u32;
            checks.order.extend(op.iter().copied().chain(new.clone()));
            checks.places.extend(new.map(|_| last));
        }
        checks
    }

    /// Takes the checks out again. A result gets the memory that its check was stored in.
    pub(super) fn remove_finite_checks(&mut self, checks: FiniteChecks) {
        for (check, result) in checks.results {
            self.lists.nodes[result as usize].stored =
                self.lists.nodes[check as usize].stored.take();
        }
        self.lists.nodes.truncate(checks.first_node as usize);
        self.lists.views.truncate(checks.first_view);
    }

    /// The nodes from `first` on that another op uses. An op's own gradient may use any step of it, so that does not count.
    fn results_of_ops(&self, first: u32) -> FxHashSet<u32> {
        let users = self.lists.nodes[first as usize..].iter();
        let uses = users.flat_map(|user| self.sources(user).map(move |source| (user, source)));
        let leaves_its_op = |&(user, source): &(&Recorded, u32)| {
            let made = &self.node(source).site;
            made.call != user.site.call || (made.backward && !user.site.backward)
        };
        uses.filter(leaves_its_op).map(|(_, source)| source).collect()
    }

    fn sources(&self, node: &Recorded) -> impl Iterator<Item = u32> {
        node.reads().iter().map(|&view| self.view(view).node)
    }

    /// Whether a node holds floats that a kernel can read.
    fn has_floats(&self, at: u32) -> bool {
        let node = self.node(at);
        let is_opaque =
            |block: &crate::memory::Block| block.resource().is_some() && block.texels().is_none();
        node.dtype.is_floating_point()
            && !matches!(node.prim, Prim::Empty(_) | Prim::Iota(_))
            && !node.stored.as_deref().is_some_and(is_opaque)
    }

    /// Whether a node's result may be less finite than its operands. One that moves or picks values cannot be.
    fn computes(&self, node: &Recorded) -> bool {
        use MapOp::{Abs, Cast, ClampMax, ClampMin, Maximum, Minimum, Neg, Relu, Where};
        let is_narrowed =
            || node.dtype == DType::F16 && self.view(node.operands[0]).dtype != DType::F16;
        let moves = || match node.prim {
            Prim::Map(Map(Cast)) => !is_narrowed(),
            Prim::Map(Map(op)) => {
                matches!(op, Abs | ClampMax | ClampMin | Maximum | Minimum | Neg | Relu | Where)
            }
            Prim::Write(Write { writing, .. }) => writing != Writing::ScatterAdd,
            Prim::Input(_) | Prim::Constant(_) | Prim::Iota(_) => true,
            Prim::Empty(_)
            | Prim::Claim(_)
            | Prim::ResultOf(_)
            | Prim::Check(_)
            | Prim::WhereRows(_)
            | Prim::Draw(_) => true,
            Prim::Gather(_) | Prim::Cat(_) | Prim::Pad(_) | Prim::Stack(_) | Prim::Sort(_) => true,
            _ => false,
        };
        node.stored.is_none() && node.dtype.is_floating_point() && !moves()
    }
}

/// Appends the checks of one op.
struct Builder<'a> {
    recording: &'a mut Recording,
    holder: super::ScopeId,
    site: Site,
    /// For each node that has been graded in this run, its worst grade.
    grades: &'a mut FxHashMap<u32, ViewId>,
}

impl Builder<'_> {
    /// Checks those nodes of `op` that are `results`. It gives each final check, with its result.
    fn check_op(&mut self, op: &[u32], results: &FxHashSet<u32>) -> Vec<(u32, u32)> {
        let recording = &*self.recording;
        let steps = op.iter().filter(|&&at| recording.computes(recording.node(at))).count();
        let is_checked = |at: &u32| {
            let node = recording.node(*at);
            results.contains(at)
                && recording.has_floats(*at)
                && node.stored.is_none()
                && !node.prim.is_virtual()
        };
        let own_results: Vec<u32> = op.iter().copied().filter(is_checked).collect();
        if steps == 0 || own_results.is_empty() || self.site.allows_non_finite {
            return Vec::new();
        }
        let (inputs, numbers) = self.inputs(op, results, steps == 1);
        let mut worst = self.constant(numbers, Shape::default());
        for input in inputs {
            let grade = self.worst_grade(input);
            worst = self.map(MapOp::Maximum, DType::U32, &[worst, grade]);
        }
        own_results.into_iter().map(|result| (self.check(result, worst), result)).collect()
    }

    /// The nodes that an op takes from outside itself, and the worst grade of the plain numbers among those. Its
    /// own numbers count if it `is_one_step`, as `x + f32::INFINITY` is. A gradient's inputs include those of its op.
    fn inputs(&self, op: &[u32], results: &FxHashSet<u32>, is_one_step: bool) -> (Vec<u32>, Grade) {
        let (mut inputs, mut numbers) = (Vec::new(), Grade::Finite);
        let (mut waiting, mut seen) = (op.to_vec(), op.iter().copied().collect::<FxHashSet<_>>());
        while let Some(at) = waiting.pop() {
            let node = self.recording.node(at);
            let is_own = op.binary_search(&at).is_ok()
                || (node.site.call == self.site.call
                    && !node.site.backward
                    && !results.contains(&at));
            match node.prim {
                Prim::Constant(Constant { bits, supply: Supply::Fixed })
                    if node.dtype.is_floating_point() && (is_one_step || !is_own) =>
                {
                    numbers = numbers.max(Grade::of(f32::from_bits(bits)));
                }
                Prim::Constant(_) => {}
                // What is written over whole is never read.
                Prim::Claim(claim) if is_own && !claim.keep => {}
                _ if is_own && node.stored.is_none() => {
                    waiting.extend(self.recording.sources(node).filter(|&it| seen.insert(it)));
                }
                _ => inputs.extend(self.recording.has_floats(at).then_some(at)),
            }
        }
        (inputs, numbers)
    }

    fn worst_grade(&mut self, node: u32) -> ViewId {
        if let Some(&known) = self.grades.get(&node) {
            return known;
        }
        let Recorded { view, numel, .. } = *self.recording.node(node);
        let [finite, infinite, not_a_number] = [Grade::Finite, Grade::Infinite, Grade::NotANumber]
            .map(|grade| self.constant(grade, self.shape(view)));
        let [is_finite, is_nan] =
            [MapOp::IsFinite, MapOp::IsNan].map(|op| self.map(op, DType::Bool, &[view]));
        let otherwise = self.map(MapOp::Where, DType::U32, &[is_nan, not_a_number, infinite]);
        let grades = self.map(MapOp::Where, DType::U32, &[is_finite, finite, otherwise]);
        let all =
            Reduce { op: ReduceOp::Max, shape: ReduceShape { outer: 1, cols: numel, inner: 1 } };
        let worst = self.push(all, DType::U32, Shape::default(), &[grades]);
        self.grades.insert(node, worst);
        worst
    }

    /// Passes a result on, with a fault where it is worse than the `worst` of its op's inputs. It gives that node.
    fn check(&mut self, result: u32, worst: ViewId) -> u32 {
        let Recorded { view: values, dtype, .. } = *self.recording.node(result);
        let shape = self.shape(values);
        let worst = View { layout: Layout::repeated(shape), ..*self.recording.view(worst) };
        let worst = self.recording.push_view(worst);
        let [is_finite, is_nan] =
            [MapOp::IsFinite, MapOp::IsNan].map(|op| self.map(op, DType::Bool, &[values]));
        let is_not_finite = self.map(MapOp::Not, DType::Bool, &[is_finite]);
        let mut checked = values;
        for (is_bad, inputs, reason) in
            [(is_not_finite, Grade::Finite, FROM_FINITE), (is_nan, Grade::Infinite, FROM_INFINITY)]
        {
            let inputs = self.constant(inputs, shape);
            let is_new = self.map(MapOp::Eq, DType::Bool, &[worst, inputs]);
            let is_wrong = self.map(MapOp::And, DType::Bool, &[is_bad, is_new]);
            checked =
                self.push(Check(Reason::Other(reason)), dtype, shape, &[checked, is_wrong, values]);
        }
        self.recording.view(checked).node
    }

    fn shape(&self, view: ViewId) -> Shape {
        self.recording.view(view).layout.shape
    }

    fn constant(&mut self, grade: Grade, shape: Shape) -> ViewId {
        self.push(Constant::of(grade as u32), DType::U32, shape, &[])
    }

    fn map(&mut self, op: MapOp, dtype: DType, operands: &[ViewId]) -> ViewId {
        self.push(Map(op), dtype, self.shape(operands[0]), operands)
    }

    fn push(
        &mut self,
        prim: impl Into<Prim>,
        dtype: DType,
        shape: Shape,
        operands: &[ViewId],
    ) -> ViewId {
        self.recording.push(self.holder, self.site.clone(), prim.into(), dtype, &shape, operands)
    }
}

impl Grade {
    fn of(number: f32) -> Self {
        match number {
            _ if number.is_nan() => Self::NotANumber,
            _ if number.is_infinite() => Self::Infinite,
            _ => Self::Finite,
        }
    }
}
