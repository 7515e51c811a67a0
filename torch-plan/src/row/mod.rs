//! From the nodes that were recorded for a batch to a [`Function`] of one of its rows.
//!
//! A node that depends on an input becomes a list of scalars, once its views have been shown to keep the rows apart. What
//! all rows share is a literal if it comes from numbers alone, and otherwise a [`Weight`], which tensor ops compute.

mod lines;
mod ops;
mod rows;
mod shared;

use rustc_hash::FxHashMap;
use torch_shaders::{DType, Function, Member, Scalar};

use self::rows::Rows;
use crate::{Layout, Prim, Shape};

/// Past these, a shader would take minutes to compile, and far more registers than a thread has.
const MAX_WIDTH: usize = 1 << 16;
const MAX_STATEMENTS: usize = 1 << 15;

/// A recorded node.
pub struct Node {
    pub prim: Prim,
    pub dtype: DType,
    pub shape: Shape,
    pub operands: Vec<Operand>,
    pub op: &'static str,
    /// The op and its line, for errors.
    pub site: String,
    /// The views that were taken of it, in order, each with its site.
    pub views: Vec<(Layout, String)>,
    /// Its elements, if the host has them and they never change.
    pub contents: Option<Vec<u32>>,
}

/// A view of an earlier node.
#[derive(Clone, Copy, PartialEq)]
pub struct Operand {
    pub node: usize,
    pub layout: Layout,
}

/// What a member of the function's buffer is filled from: a matrix of `[inputs, outputs]`, or a vector.
#[derive(Clone, Copy, PartialEq)]
pub struct Weight {
    pub source: Operand,
    pub member: Member,
}

/// A function of one row.
pub struct Lowered {
    pub function: Function,
    pub results: Vec<Vec<Scalar>>,
    pub weights: Vec<Weight>,
}

/// Why a node has no code for one row.
enum Refusal {
    /// The node that is being lowered mixes rows.
    Mixes,
    /// A view of this node does.
    View(usize),
    Other(String),
}

type Result<T> = std::result::Result<T, Refusal>;

struct Lowering<'a> {
    nodes: &'a [Node],
    rows: Rows,
    /// Whether matrices and tables of floats are stored as halves.
    halves: bool,
    /// The pitch of each node so far that depends on an input.
    pitches: Vec<Option<usize>>,
    /// The first row of each such node, and of each other that has been read as if it had rows of that pitch.
    first_rows: FxHashMap<(usize, usize), Vec<Scalar>>,
    literals: FxHashMap<(usize, u32), Option<Scalar>>,
    function: Function,
    weights: Vec<Weight>,
}

/// The nodes `inputs` have `rows` as their first size, and are not empty.
///
/// # Errors
/// The op that stands in the way, and why.
pub fn lower(
    nodes: &[Node],
    rows: usize,
    inputs: &[usize],
    results: &[Operand],
    halves: bool,
) -> std::result::Result<Lowered, String> {
    let (first_rows, literals, function, weights) = Default::default();
    let (pitches, rows) = (vec![None; nodes.len()], Rows(rows));
    let mut lowering =
        Lowering { nodes, rows, halves, pitches, first_rows, literals, function, weights };
    let pitch = |shape: Shape| if rows.0 == 1 { 1 } else { shape.numel() / rows.0 };
    for (input, &id) in inputs.iter().enumerate() {
        let Node { dtype, shape, site, .. } = &nodes[id];
        let width = lowering.width(*shape).map_err(|it| lowering.explain(it, site))?;
        let scalars = (0..width).map(|at| Scalar::input(*dtype, input, at)).collect();
        lowering.first_rows.insert((id, pitch(*shape)), scalars);
        lowering.pitches[id] = Some(pitch(*shape));
    }

    let mut is_needed = vec![false; nodes.len()];
    results.iter().for_each(|it| is_needed[it.node] = true);
    for (id, node) in nodes.iter().enumerate().rev() {
        if is_needed[id] {
            node.operands.iter().for_each(|it| is_needed[it.node] = true);
        }
    }
    for (id, node) in nodes.iter().enumerate().filter(|&(id, _)| is_needed[id]) {
        if node.operands.iter().any(|it| lowering.varies(it)) {
            lowering.add(id).map_err(|it| lowering.explain(it, &node.site))?;
        }
    }

    let mut read = |(at, result): (usize, &Operand)| {
        let shape = result.layout.shape;
        if shape.first() != Some(&rows.0) || shape.numel() == 0 {
            return Err(format!("result {at} has the shape {shape}, and not [{}, width]", rows.0));
        }
        let scalars = lowering.read(result, pitch(shape));
        scalars.map_err(|it| lowering.explain(it, &format!("the layout of result {at}")))
    };
    let results =
        results.iter().enumerate().map(&mut read).collect::<std::result::Result<_, _>>()?;
    Ok(Lowered { function: lowering.function, results, weights: lowering.weights })
}

impl Lowering<'_> {
    /// Whether a view is of a node that depends on an input.
    fn varies(&self, operand: &Operand) -> bool {
        self.pitches[operand.node].is_some()
    }

    /// Lowers a node that depends on an input.
    fn add(&mut self, id: usize) -> Result<()> {
        let pitch = self.pitch_of(id)?;
        self.evaluate(id, pitch)?;
        self.pitches[id] = Some(pitch);
        Ok(())
    }

    /// Works out the first row of a node, if its rows have this pitch.
    fn evaluate(&mut self, id: usize, pitch: usize) -> Result<()> {
        if !self.first_rows.contains_key(&(id, pitch)) {
            self.width(self.nodes[id].shape)?;
            let outer = std::mem::replace(&mut self.function.op, self.nodes[id].op);
            let scalars = self.first_row_of(id, pitch)?;
            self.function.op = outer;
            self.first_rows.insert((id, pitch), scalars);
        }
        self.check_length()
    }

    fn check_length(&self) -> Result<()> {
        match self.function.statements() {
            ..=MAX_STATEMENTS => Ok(()),
            _ => Err(Refusal::Other(format!("it takes more than {MAX_STATEMENTS} lines of WGSL"))),
        }
    }

    /// The numbers in one row of this shape.
    fn width(&self, shape: Shape) -> Result<usize> {
        match shape.numel() / self.rows.0 {
            width @ ..=MAX_WIDTH => Ok(width),
            width => Err(Refusal::Other(format!(
                "a value of the shape {shape} has {width} numbers for each row, and the most is {MAX_WIDTH}"
            ))),
        }
    }

    /// The pitch of a view of a node that depends on an input.
    fn pitch_of_view(&self, operand: &Operand) -> Result<usize> {
        let own = self.pitches[operand.node].expect("it varies");
        self.rows.pitch_of_view(&operand.layout, own).ok_or(Refusal::View(operand.node))
    }

    /// The distance between the rows of a view in memory, and the addresses of its first.
    fn addresses(&self, operand: &Operand, pitch: usize) -> Result<(usize, Vec<u32>)> {
        self.width(operand.layout.shape)?;
        let (stride, addresses) =
            self.rows.first_row(&operand.layout, pitch).ok_or(Refusal::Mixes)?;
        Ok((
            if self.rows.0 == 1 { self.varies(operand).into() } else { stride as usize },
            addresses,
        ))
    }

    /// The first row of a view whose rows have this pitch.
    fn read(&mut self, operand: &Operand, pitch: usize) -> Result<Vec<Scalar>> {
        let (id, (stride, addresses)) = (operand.node, self.addresses(operand, pitch)?);
        match self.pitches[id] {
            Some(own) if own == stride => {}
            Some(_) => return Err(Refusal::View(id)),
            None if stride == 0 => return Ok(self.shared(id, &addresses)),
            // A node such as `ones_like(x) * 2` has rows, though they are all the same.
            None if self.nodes[id]
                .shape
                .numel()
                .is_multiple_of(stride.saturating_mul(self.rows.0)) =>
            {
                self.evaluate(id, stride)?;
            }
            None => return Err(self.differs_by_row(id)),
        }
        let row = &self.first_rows[&(id, stride)];
        let scalar = |&address: &u32| Some(row[self.rows.position(address, stride)?]);
        addresses.iter().map(scalar).collect::<Option<_>>().ok_or(Refusal::View(id))
    }

    fn differs_by_row(&self, id: usize) -> Refusal {
        let Node { site, shape, .. } = &self.nodes[id];
        Refusal::Other(format!(
            "{site} has values of the shape {shape} that differ from row to row, and come from no input; \
             make them an input"
        ))
    }

    fn explain(&self, refusal: Refusal, site: &str) -> String {
        let site = match refusal {
            Refusal::Other(reason) if reason.starts_with(site) => return reason,
            Refusal::Other(reason) => return format!("{site}: {reason}"),
            Refusal::Mixes => site,
            Refusal::View(id) => self.site_of_mixing_view(id).unwrap_or(site),
        };
        format!("{site} mixes rows, and a shader's function sees only one")
    }

    /// A view is no node, so the op that has moved the rows may be an earlier one than that which reads them.
    fn site_of_mixing_view(&self, id: usize) -> Option<&str> {
        let own = self.pitches[id]?;
        let keeps_rows = |layout: Layout| {
            let pitch = self.rows.pitch_of_view(&layout, own)?;
            let (_, addresses) = self.addresses(&Operand { node: id, layout }, pitch).ok()?;
            addresses.iter().try_for_each(|&at| self.rows.position(at, own).map(drop))
        };
        let mut views = self.nodes[id].views.iter().filter(|it| it.0.shape.numel() > 0);
        views.find(|it| keeps_rows(it.0).is_none()).map(|it| &it.1[..])
    }
}
