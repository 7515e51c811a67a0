//! The nodes that may work on dead rows: those whose result for one row depends on that row alone, and not on how many
//! there are. Each rule gives `None` where it cannot tell that this holds.
//!
//! Exporters spell `rows[..., 0] = x` with the rows' count and their numbers, so those are followed too. Products are
//! left out: a model that routes rows to them does so to save their work.

use crate::ElementType::{self, I32, I64};
use crate::ops::call::axes;
use crate::ops::index::{scatter_elements, scatter_nd};
use crate::ops::{self, Call, math};
use crate::values::{Id, Value};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// It has a position along this axis for each row, dead or not.
    Rows(usize, Content),
    /// Integers on the host. This other value is 1 wherever one is the count of the rows, and 0 elsewhere.
    Sizes(Id),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    /// What each row would have with no dead ones.
    Data,
    /// Each element is the number of its own row.
    Numbers,
    /// Along the last axis, the number of the row and then data.
    Tuples,
    /// It was computed from the rows' numbers, so only its shape is right.
    Spoilt,
}
use Content::{Data, Numbers, Spoilt, Tuples};

/// A node with a tagged input.
pub(super) struct Masked<'a, 'b> {
    pub(super) call: &'a Call<'b>,
    /// One for each input.
    pub(super) forms: Vec<Option<Form>>,
    pub(super) live: Value<'b>,
}

type Tagged<'b> = Option<Vec<(Value<'b>, Option<Form>)>>;

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

fn tagged<'b>(outputs: Vec<Value<'b>>, form: Option<Form>) -> Tagged<'b> {
    Some(outputs.into_iter().map(|output| (output, form)).collect())
}

fn is_elementwise(op: &str) -> bool {
    let is_listed = math::ARITHMETIC.iter().chain(math::ACTIVATIONS).any(|it| it.name == op);
    is_listed && !["CastLike", "Dropout", "GeGLU", "SwiGLU"].contains(&op)
}

/// Whether the axis of a result that is `back` from its end is one that these sizes are broadcast over.
fn is_broadcast(sizes: &[usize], back: usize) -> bool {
    sizes.len() < back || sizes[sizes.len() - back] == 1
}

impl<'b> Masked<'_, 'b> {
    pub(super) fn lower(&self) -> Tagged<'b> {
        let op = &*self.call.node.op;
        self.call.prepare(ops::find(&self.call.node).ok()?).ok()?;
        let has_rows = self.forms.iter().any(|form| matches!(form, Some(Form::Rows(..))));
        match op {
            "Identity" => tagged(vec![self.call.input(0)], self.forms[0]),
            "Expand" => self.expand(),
            _ if !has_rows => self.of_sizes(),
            "Shape" => self.shape(),
            "Flatten" | "Reshape" | "Squeeze" | "Unsqueeze" => self.reshape(),
            "Transpose" => self.transpose(),
            "Concat" => self.concat(),
            "Gather" | "GatherND" if self.forms[0].is_none() => self.lookup(),
            "ScatterElements" | "ScatterND" => self.scatter(),
            "Slice" if self.marks(2).is_some() => self.all_rows(),
            _ if is_elementwise(op) => self.elementwise(),
            _ => self.within_rows(),
        }
    }

    fn rows(&self, at: usize) -> Option<(usize, Content)> {
        if let Form::Rows(axis, content) = (*self.forms.get(at)?)? {
            Some((axis, content))
        } else {
            None
        }
    }

    /// The positions in an input that are the count of the rows, if it has any.
    fn marks(&self, at: usize) -> Option<Vec<usize>> {
        let Form::Sizes(marks) = (*self.forms.get(at)?)? else { return None };
        let marks = self.call.builder.value(marks).host()?.ints();
        Some((0..marks.len()).filter(|&at| marks[at] != 0).collect())
    }

    /// Requires that no other input is tagged.
    fn only(&self, positions: &[usize]) -> Option<()> {
        require((0..self.forms.len()).all(|at| self.forms[at].is_none() || positions.contains(&at)))
    }

    /// The same node, on what `replace` gives for each input and its position.
    fn call_with(&self, replace: impl Fn(usize, Value<'b>) -> Value<'b>) -> Call<'b> {
        let input = |at| self.call.optional(at).map(|input| replace(at, input));
        self.call.with_inputs(&Vec::from_iter((0..self.forms.len()).map(input)))
    }

    fn lowered(call: &Call<'b>) -> Option<Vec<Value<'b>>> {
        let outputs = (ops::find(&call.node).ok()?.lower)(call).ok()?;
        call.builder.check().ok().map(|()| outputs)
    }

    /// Whether rows meet floats that may need a gradient. A NaN in a dead row would reach that.
    fn meets_other_floats(&self) -> bool {
        let other = |at: usize| self.call.optional(at).filter(|_| self.forms[at].is_none());
        (0..self.forms.len()).filter_map(other).any(|it| it.ty().is_float() && !it.is_on_host())
    }

    fn filled(&self, rows: Value<'b>, axis: usize, number: i64) -> Value<'b> {
        self.live.along(axis, rows.rank()).choose(rows, number)
    }

    /// The same node, with harmless numbers in the dead rows wherever others could raise a fault.
    fn harmless(&self) -> Call<'b> {
        let (op, to) = (&*self.call.node.op, self.call.element_type("to", ElementType::F32));
        let fills_floats = self.meets_other_floats() || to.is_ok_and(ElementType::is_integer);
        self.call_with(|at, input| match self.rows(at) {
            Some((axis, Data)) if input.ty().is_integer() && !input.is_on_host() => {
                self.filled(input, axis, (at == 1 && ["Div", "Mod"].contains(&op)).into())
            }
            Some((axis, Data)) if input.ty().is_float() && fills_floats => {
                self.filled(input, axis, 1)
            }
            _ => input,
        })
    }

    /// Lowers a node that computes on rows. `axis_in` tells where a result has them.
    fn computed(&self, axis_in: impl Fn(Value) -> Option<usize>) -> Tagged<'b> {
        let is_data = (0..self.forms.len()).filter_map(|at| self.rows(at)).all(|it| it.1 == Data);
        let tag = |output: Value<'b>| {
            let axis = axis_in(output)
                .filter(|&axis| output.shape().get(axis) == Some(&self.live.numel()))?;
            let is_filled = output.ty().is_float() && self.meets_other_floats();
            let output = if is_filled { self.filled(output, axis, 1) } else { output };
            Some((output, Some(Form::Rows(axis, if is_data { Data } else { Spoilt }))))
        };
        Self::lowered(&self.harmless())?.into_iter().map(tag).collect()
    }

    fn sizes(sizes: Value<'b>, marks: Value<'b>) -> Tagged<'b> {
        let has_count = marks.host()?.ints().contains(&1);
        require(sizes.is_on_host())?;
        tagged(vec![sizes], has_count.then_some(Form::Sizes(marks.id)))
    }

    fn shape(&self) -> Tagged<'b> {
        let (axis, _) = self.rows(0)?;
        let sizes = Self::lowered(self.call)?[0];
        let with_one_row = Self::lowered(&self.call_with(|_, rows| rows.narrow(axis, 0, 1)))?[0];
        Self::sizes(sizes, (!sizes.eq(with_one_row)).cast(I64))
    }

    /// A node whose only tagged inputs are sizes.
    fn of_sizes(&self) -> Tagged<'b> {
        let (call, outputs) =
            (self.call, Self::lowered(self.call).filter(|_| self.can_take_sizes())?);
        let host = |at: usize| call.input(at).host().map(|array| array.ints());
        let moved = match &*call.node.op {
            "Shape" | "Size" => return tagged(outputs, None),
            // Exporters look for a size of -1, which no count is.
            "Equal" => {
                self.only(&[0])?;
                require(host(1)?.iter().all(|&it| it < 0))?;
                return tagged(outputs, None);
            }
            "ConstantOfShape" => {
                let [axis] = self.marks(0)?[..] else { return None };
                return tagged(outputs, Some(Form::Rows(axis, Data)));
            }
            "Range" => {
                self.only(&[1])?;
                require(host(0)? == [0] && host(2)? == [1])?;
                return tagged(outputs, Some(Form::Rows(0, Numbers)));
            }
            "Concat" => 0..self.forms.len(),
            "Where" => 1..3,
            _ => 0..1,
        };
        self.only(&Vec::from_iter(moved.clone()))?;
        require([I32, I64].contains(&outputs[0].ty()))?;
        let marks = self.call_with(|at, input| match self.forms[at] {
            Some(Form::Sizes(marks)) => call.builder.value(marks),
            _ if moved.contains(&at) => call.builder.full(input.ty(), &input.shape(), 0),
            _ => input,
        });
        Self::sizes(outputs[0], Self::lowered(&marks)?[0])
    }

    fn can_take_sizes(&self) -> bool {
        let ops = "Cast Concat ConstantOfShape Equal Gather Range Reshape Shape Size Slice Squeeze Unsqueeze Where";
        ops.split(' ').any(|op| op == self.call.node.op)
    }

    fn expand(&self) -> Tagged<'b> {
        let (x, sizes) = (self.call.input(0), self.call.shape_input(1).ok()?);
        require((self.forms[0].is_none() || self.rows(0).is_some()) && self.rows(1).is_none())?;
        // Each tells how far from the end the rows lie.
        let own = self.rows(0).map(|(axis, _)| x.rank() - axis);
        let wanted = match self.marks(1).as_deref() {
            Some(&[axis]) => Some(sizes.len() - axis),
            Some(_) => return None,
            None => None,
        };
        let back = own.or(wanted)?;
        require(own.map_or(is_broadcast(&x.shape(), back), |own| own == back))?;
        require(wanted.map_or(is_broadcast(&sizes, back), |wanted| wanted == back))?;
        let content = self.rows(0).map_or(Data, |(_, content)| content);
        let axis = x.rank().max(sizes.len()) - back;
        tagged(Self::lowered(self.call)?, Some(Form::Rows(axis, content)))
    }

    /// The same rows in another layout, which has them along `axis`.
    fn moved(&self, outputs: Vec<Value<'b>>, axis: usize) -> Tagged<'b> {
        let content = self.rows(0)?.1;
        tagged(outputs, Some(Form::Rows(axis, if content == Tuples { Spoilt } else { content })))
    }

    fn reshape(&self) -> Tagged<'b> {
        let (call, (from, _), outputs) = (self.call, self.rows(0)?, Self::lowered(self.call)?);
        let (before, shape) =
            (call.input(0).shape()[..from].iter().product::<usize>(), outputs[0].shape());
        let has_rows = |&axis: &usize| {
            shape[axis] == self.live.numel() && shape[..axis].iter().product::<usize>() == before
        };
        let (axis, given) = ((0..shape.len()).find(has_rows)?, call.list(1, "axes").ok()?);
        match (&*call.node.op, self.marks(1)) {
            ("Reshape", marks) => {
                // A size of 0 is a copy of the input's.
                let (given, is_moved) = (given?, axis != from);
                let follows = marks
                    .map_or(given[axis] == -1 || (given[axis] == 0 && !is_moved), |it| {
                        it == [axis]
                    });
                require(
                    follows && self.rows(1).is_none() && !(is_moved && given.get(from) == Some(&0)),
                )?;
            }
            // With no axes, it would drop that of the rows if there were just one.
            ("Squeeze", _) if given.is_none_or(|axes| axes.is_empty()) => return None,
            _ => self.only(&[0])?,
        }
        self.moved(outputs, axis)
    }

    fn transpose(&self) -> Tagged<'b> {
        let ((from, _), rank) = (self.rows(0)?, self.call.input(0).rank());
        let axis = match self.call.node.ints("perm") {
            Some(order) => axes(order, rank).ok()?.iter().position(|&axis| axis == from)?,
            None => rank - 1 - from,
        };
        self.moved(Self::lowered(self.call)?, axis)
    }

    /// A `Slice` from 0 up to the count.
    fn all_rows(&self) -> Tagged<'b> {
        let ((axis, _), x) = (self.rows(0)?, self.call.input(0));
        let list = |at, default| self.call.list(at, "").ok().map(|it| it.unwrap_or(vec![default]));
        self.only(&[0, 2])?;
        require(list(1, 0)? == [0] && self.call.input(2).numel() == 1 && list(4, 1)? == [1])?;
        require(axes(&list(3, 0)?, x.rank()).ok()? == [axis])?;
        tagged(vec![x], self.forms[0])
    }

    fn concat(&self) -> Tagged<'b> {
        let parts: Vec<_> = (0..self.forms.len()).map(|at| self.rows(at)).collect::<Option<_>>()?;
        let ((axis, first), x) = (parts[0], self.call.input(0));
        let along = x.axis(self.call.int("axis", 0)).ok()?;
        require(along != axis && parts.iter().all(|part| part.0 == axis))?;
        let content = match first {
            _ if parts[1..].iter().any(|part| part.1 != Data) => Spoilt,
            Numbers if along + 1 == x.rank() && x.size(along) == 1 => Tuples,
            Data => Data,
            _ => Spoilt,
        };
        tagged(Self::lowered(&self.harmless())?, Some(Form::Rows(axis, content)))
    }

    fn elementwise(&self) -> Tagged<'b> {
        let inputs = || (0..self.forms.len()).filter_map(|at| Some((at, self.call.optional(at)?)));
        let back = |(at, input): (usize, Value)| Some(input.rank() - self.rows(at)?.0);
        let first = inputs().find_map(back)?;
        require(inputs().all(|(at, input)| match self.forms[at] {
            Some(_) => back((at, input)) == Some(first),
            None => is_broadcast(&input.shape(), first),
        }))?;
        self.computed(|output| output.rank().checked_sub(first))
    }

    /// Each row has indices into a table.
    fn lookup(&self) -> Tagged<'b> {
        let (call, (axis, _)) = (self.call, self.rows(1)?);
        let before = match &*call.node.op {
            "Gather" => call.input(0).axis(call.int("axis", 0)).ok()?,
            _ if call.flag("batch_dims") || axis + 1 == call.input(1).rank() => return None,
            _ => 0,
        };
        self.computed(|_| Some(before + axis))
    }

    fn scatter(&self) -> Tagged<'b> {
        let (call, (axis, indices), rank) = (self.call, self.rows(1)?, self.call.input(1).rank());
        let (is_nd, x) = (call.node.op == "ScatterND", call.input(0));
        require(self.rows(2)? == (axis, Data))?;
        require(if is_nd { axis + 1 < rank } else { x.axis(call.int("axis", 0)).ok()? == axis })?;
        match (self.forms[0], indices) {
            (None, Data) if is_nd => tagged(
                scatter_nd(&self.harmless(), Some(self.live.along(axis, rank - 1))).ok()?,
                None,
            ),
            (None, Data) => tagged(
                scatter_elements(&self.harmless(), Some(self.live.along(axis, rank))).ok()?,
                None,
            ),
            // Each row writes into itself.
            (Some(Form::Rows(0, Data)), Tuples) if is_nd && axis == 0 => {
                tagged(Self::lowered(&self.harmless())?, self.forms[0])
            }
            _ => None,
        }
    }

    /// A node that works along other axes than that of the rows.
    fn within_rows(&self) -> Tagged<'b> {
        let (call, (axis, _)) = (self.call, self.rows(0)?);
        let (op, rank) = (&*call.node.op, call.input(0).rank());
        let list = |at, name| call.list(at, name).ok().flatten();
        let along = match op {
            "ArgMax" | "ArgMin" | "Gather" | "GatherElements" | "Split" => {
                vec![call.int("axis", 0)]
            }
            "TopK" => vec![call.int("axis", -1)],
            "Hardmax" | "LogSoftmax" | "Softmax" if call.node.opset >= 13 => {
                vec![call.int("axis", -1)]
            }
            "Hardmax" | "LogSoftmax" | "Softmax" => {
                (call.input(0).axis(call.int("axis", 1)).ok()? as i64..rank as i64).collect()
            }
            "CumProd" | "CumSum" => list(1, "")?,
            "Slice" => list(3, "axes").or(Some((0..list(1, "starts")?.len() as i64).collect()))?,
            "Pad" if call.optional(3).is_none() => {
                let pads = list(1, "pads").filter(|pads| pads.len() == 2 * rank)?;
                (0..rank)
                    .filter(|&at| pads[at] != 0 || pads[rank + at] != 0)
                    .map(|at| at as i64)
                    .collect()
            }
            _ if op.starts_with("Reduce") => list(1, "axes").filter(|axes| !axes.is_empty())?,
            _ => return None,
        };
        let along = axes(&along, rank).ok().filter(|along| !along.contains(&axis))?;
        match op {
            "GatherElements" => require(self.rows(1)?.0 == axis)?,
            _ => self.only(&[0])?,
        }
        self.computed(|output| match output.rank() {
            own if own == rank || along.iter().all(|&it| it > axis) => Some(axis),
            own if along.iter().all(|&it| it < axis) => own.checked_sub(rank - axis),
            _ => None,
        })
    }
}
