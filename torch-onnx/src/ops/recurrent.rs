//! RNN, GRU and LSTM. The forms that PyTorch has are the library's own, and others are unrolled over time.

use torch::Recurrence;

use super::index::reversed_sequences;
use super::math::{elu, hard_sigmoid, leaky_relu};
use super::rounding::{ROUNDING_LSTM, through_bytes};
use super::{Call, Lowered, Op, Stop, op};
use crate::ElementType::I64;
use crate::error::ensure;
use crate::values::{Kind, Value};

const RNN: &str = "activation_alpha activation_beta activations clip direction hidden_size layout";
const GRU: &str = "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset";
pub(super) const LSTM: &str =
    "activation_alpha activation_beta activations clip direction hidden_size input_forget layout";

pub(super) const OPS: &[Op] = &[
    op("GRU", 3..=6, GRU, |call| recurrent(call, Cell::Gru)),
    op("LSTM", 3..=8, LSTM, lstm),
    op("RNN", 3..=6, RNN, |call| recurrent(call, Cell::Plain)),
];

pub(super) fn lstm<'b>(call: &Call<'b>) -> Lowered<'b> {
    recurrent(call, Cell::Lstm)
}

/// An input or a state, as the node's weights are multiplied by it.
fn as_factor<'b>(call: &Call, x: Value<'b>) -> Value<'b> {
    if call.node.op == ROUNDING_LSTM { through_bytes(x) } else { x }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cell {
    Plain,
    Gru,
    Lstm,
}

type Activation = Box<dyn for<'b> Fn(Value<'b>) -> Value<'b>>;

/// Those of every direction, in order. Each that has an alpha or a beta takes the next one.
fn activations(call: &Call, defaults: &[&str], directions: usize) -> Result<Vec<Activation>, Stop> {
    let given =
        call.node.texts("activations").map(|names| names.iter().map(String::as_str).collect());
    let names: Vec<_> = given.unwrap_or(defaults.repeat(directions));
    ensure!(names.len() >= defaults.len() * directions, "it has too few activations");
    let [mut alphas, mut betas] = ["activation_alpha", "activation_beta"]
        .map(|name| call.node.floats(name).unwrap_or_default().iter().copied());
    let activation = |name: &str| -> Result<Activation, Stop> {
        let (mut alpha, mut beta) =
            (|default| alphas.next().unwrap_or(default), |default| betas.next().unwrap_or(default));
        Ok(match &*name.to_lowercase() {
            "relu" => Box::new(|x| x.relu()),
            "tanh" => Box::new(|x| x.tanh()),
            "sigmoid" => Box::new(|x| x.sigmoid()),
            "softplus" => Box::new(|x| x.softplus()),
            "softsign" => Box::new(|x| x / (x.abs() + 1)),
            "elu" => {
                let alpha = alpha(1.0);
                Box::new(move |x| elu(x, alpha))
            }
            "leakyrelu" => {
                let slope = alpha(0.01);
                Box::new(move |x| leaky_relu(x, slope))
            }
            "hardsigmoid" => {
                let (alpha, beta) = (alpha(0.2), beta(0.5));
                Box::new(move |x| hard_sigmoid(x, alpha, beta))
            }
            _ => return Err(format!("the activation {name:?} is not supported").into()),
        })
    };
    names.into_iter().map(activation).collect()
}

/// The weights of one direction.
struct Direction<'a, 'b> {
    call: &'a Call<'b>,
    cell: Cell,
    hidden: usize,
    /// `[gates * hidden, hidden]`.
    weight: Value<'b>,
    /// The bias of a GRU's candidate that its reset gate scales.
    late_bias: Option<Value<'b>>,
    peepholes: Option<Value<'b>>,
    activations: &'a [Activation],
}

impl<'b> Direction<'_, 'b> {
    fn activate(&self, which: usize, x: Value<'b>) -> Value<'b> {
        self.activations[which](self.call.node.float("clip").map_or(x, |edge| x.clamp(-edge, edge)))
    }

    /// The next hidden and cell states, given what the input adds to every gate.
    fn step(&self, input: Value<'b>, [state, memory]: [Value<'b>; 2]) -> [Value<'b>; 2] {
        let hidden = self.hidden;
        let gate = |all: Value<'b>, at: usize| {
            all.narrow(all.rank().saturating_sub(1), at * hidden, hidden)
        };
        let through = |x: Value<'b>, first, count| {
            as_factor(self.call, x)
                .matmul(self.weight.narrow(0, first * hidden, count * hidden).transposed())
        };
        match self.cell {
            Cell::Plain => [self.activate(0, input + through(state, 0, 1)), memory],
            Cell::Gru => {
                let resets_last = self.call.flag("linear_before_reset");
                let own = through(state, 0, if resets_last { 3 } else { 2 });
                let [update, reset] =
                    [0, 1].map(|at| self.activate(0, gate(input, at) + gate(own, at)));
                let recalled = match resets_last {
                    true => reset * self.late_bias.map_or(gate(own, 2), |bias| gate(own, 2) + bias),
                    false => through(reset * state, 2, 1),
                };
                let candidate = self.activate(1, gate(input, 2) + recalled);
                [candidate + update * (state - candidate), memory]
            }
            Cell::Lstm => {
                let gates = input + through(state, 0, 4);
                let peeping = |at, memory: Value<'b>| {
                    self.activate(
                        0,
                        self.peepholes
                            .map_or(gate(gates, at), |it| gate(gates, at) + gate(it, at) * memory),
                    )
                };
                let admit = peeping(0, memory);
                let keep =
                    if self.call.flag("input_forget") { -admit + 1 } else { peeping(2, memory) };
                let memory = keep * memory + admit * self.activate(1, gate(gates, 3));
                [peeping(1, memory) * self.activations[2](memory), memory]
            }
        }
    }
}

/// Whether the library has this form. `defaults` are the activations of one direction.
fn is_pytorchs(call: &Call, cell: Cell, defaults: &[&str]) -> bool {
    let names = call.node.texts("activations").unwrap_or_default();
    let is_default = names.iter().zip(defaults.iter().cycle()).all(|(name, usual)| name == usual);
    (is_default || is_all_relu(call, cell))
        && call.node.float("clip").is_none()
        && call.optional(7).is_none()
        && !call.flag("input_forget")
        && call.node.op != ROUNDING_LSTM
        && (cell != Cell::Gru || call.flag("linear_before_reset"))
}

fn is_all_relu(call: &Call, cell: Cell) -> bool {
    let names = call.node.texts("activations");
    cell == Cell::Plain && names.is_some_and(|names| names.iter().all(|name| name == "Relu"))
}

/// The outputs and the last two states of the direction `at`, as one of the library's ops.
fn by_library<'b>(
    call: &Call<'b>,
    cell: Cell,
    x: Value<'b>,
    (at, is_backward): (usize, bool),
    states: [Value<'b>; 2],
) -> Result<[Value<'b>; 3], Stop> {
    let ([steps, batch, inputs], [_, rows, hidden]) = (x.sizes()?, call.input(2).sizes()?);
    // Where ONNX has each of PyTorch's gates.
    let order: &[i64] = match cell {
        Cell::Plain => &[0],
        Cell::Gru => &[1, 0, 2],
        Cell::Lstm => &[0, 2, 3, 1],
    };
    let reordered = |all: Value<'b>, sizes: &[usize]| {
        let gates = all.of_type(x.ty()).reshape(sizes).unflatten(0, &[order.len(), hidden]);
        gates.take(0, x.builder.array(I64, &[order.len()], order.iter().copied())).reshape(sizes)
    };
    let biases = call.optional(3).map(|all| all.select(0, at).reshape(&[2, rows]));
    let bias = |which| biases.map_or(x.builder.full(x.ty(), &[rows], 0), |it| it.select(0, which));
    let mut operands = vec![
        x,
        reordered(call.input(1).select(0, at), &[rows, inputs]),
        reordered(call.input(2).select(0, at), &[rows, hidden]),
        reordered(bias(0), &[rows]),
        reordered(bias(1), &[rows]),
        states[0].of_type(x.ty()),
        states[1].of_type(x.ty()),
    ];
    operands.extend(call.optional(4).map(|lengths| lengths.within(steps + 1).reshape(&[batch])));

    let (is_relu, sizes) = (is_all_relu(call, cell), [steps + 2, batch, hidden]);
    let all = x.builder.step(Kind::Other, (x.ty(), &sizes), &operands, move |_, x| {
        let layer = Recurrence::new(x[1], x[2]).bias(x[3], x[4]).reverse(is_backward);
        let layer = x.get(7).map_or(layer, |&lengths| layer.lengths(lengths));
        let alone = |(outputs, last)| (outputs, (last, last));
        let (outputs, (state, memory)) = match cell {
            Cell::Plain if is_relu => alone(x[0].rnn_relu(layer, x[5])),
            Cell::Plain => alone(x[0].rnn_tanh(layer, x[5])),
            Cell::Gru => alone(x[0].gru(layer, x[5])),
            Cell::Lstm => x[0].lstm(layer, (x[5], x[6])),
        };
        torch::cat(&[outputs, state.unsqueeze(0), memory.unsqueeze(0)], 0)
    });
    Ok([all.narrow(0, 0, steps), all.select(0, steps), all.select(0, steps + 1)])
}

fn recurrent<'b>(call: &Call<'b>, cell: Cell) -> Lowered<'b> {
    let (gates, defaults) = match cell {
        Cell::Plain => (1, &["Tanh"][..]),
        Cell::Gru => (3, &["Sigmoid", "Tanh"][..]),
        Cell::Lstm => (4, &["Sigmoid", "Tanh", "Tanh"][..]),
    };
    let backwards = match call.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false][..],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let batch_last = |x: Value<'b>| if call.flag("layout") { x.move_axis(0, 1) } else { x };
    let (x, activations) =
        (batch_last(call.input(0).floats()), activations(call, defaults, backwards.len())?);
    let ([steps, batch, _], [directions, rows, hidden]) = (x.sizes()?, call.input(2).sizes()?);
    ensure!(
        (directions, rows) == (backwards.len(), gates * hidden)
            && call.int("hidden_size", hidden as i64) == hidden as i64,
        "its recurrent weight has the shape {}",
        call.input(2).shape()
    );
    let initial = [5, 6].map(|at| {
        call.optional(at)
            .map_or(x.builder.full(x.ty(), &[directions, batch, hidden], 0), batch_last)
    });
    for state in initial {
        ensure!(
            state.shape() == [directions, batch, hidden],
            "its state must have the shape {:?}, not {}",
            [directions, batch, hidden],
            state.shape()
        );
    }
    let lengths = call.optional(4).map(|lengths| lengths.within(steps + 1).reshape(&[batch, 1]));

    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    for (at, &is_backward) in backwards.iter().enumerate() {
        // One step, as a policy takes, has fewer dispatches when it is spelt out.
        if steps > 1 && is_pytorchs(call, cell, defaults) {
            let states = initial.map(|state| state.select(0, at));
            let own = by_library(call, cell, x, (at, is_backward), states)?;
            results.iter_mut().zip(own).for_each(|(all, own)| all.push(own));
            continue;
        }
        let turned = |x: Value<'b>| match lengths {
            _ if !is_backward => x,
            Some(lengths) => reversed_sequences(x, 0, lengths),
            None => x.flip(0),
        };
        let (mut inputs, mut late_bias) =
            (as_factor(call, x).matmul(call.input(1).select(0, at).transposed()), None);
        if let Some(biases) = call.optional(3).map(|all| all.select(0, at).reshape(&[2, rows])) {
            let mut second = biases.select(0, 1);
            if cell == Cell::Gru && call.flag("linear_before_reset") {
                late_bias = Some(second.narrow(0, 2 * hidden, hidden));
                second = second.narrow(0, 0, 2 * hidden).pad(&[[0, hidden as i64]], 0);
            }
            inputs = inputs + (biases.select(0, 0) + second);
        }
        let (weight, peepholes) =
            (call.input(2).select(0, at), call.optional(7).map(|all| all.select(0, at)));
        let activations = &activations[at * defaults.len()..];
        let direction = Direction { call, cell, hidden, weight, late_bias, peepholes, activations };

        let (inputs, mut states) = (turned(inputs), initial.map(|state| state.select(0, at)));
        let mut outputs = vec![x.builder.full(x.ty(), &[0, batch, hidden], 0)];
        for time in 0..steps {
            call.builder.check()?;
            let next = direction.step(inputs.select(0, time), states);
            let is_running = lengths.map(|lengths| lengths.gt(time));
            outputs.push(is_running.map_or(next[0], |it| it.choose(next[0], 0)).unsqueeze(0));
            states = is_running.map_or(next, |it| [0, 1].map(|at| it.choose(next[at], states[at])));
        }
        for (all, own) in
            results.iter_mut().zip([turned(Value::cat(&outputs, 0)), states[0], states[1]])
        {
            all.push(own);
        }
    }
    let [outputs, states, memories] = results;
    let outputs = Value::stack(&outputs, 1);
    let outputs = if call.flag("layout") { outputs.move_axis(2, 0) } else { outputs };
    Ok(vec![outputs, batch_last(Value::stack(&states, 0)), batch_last(Value::stack(&memories, 0))])
}
