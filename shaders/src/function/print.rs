//! Writes a function as WGSL. A statement stands just before its first use, so few values are alive at once.

use super::stream::Stream;
use super::weights::{letters, vector_type};
use super::{Function, Lookup, Scalar, Source, Statement, Work};
use crate::math::{Imports, linked};
use crate::template::is_word;
use crate::{DType, MapOp};

const LANES: [char; 4] = ['x', 'y', 'z', 'w'];
/// A product of more 4×4 blocks shares a loop with the next product, if it can.
const STREAMED_BLOCKS: usize = 16;
/// Any other product of more blocks is a loop too. Written out, it would overflow the cache of instructions.
const UNROLLED_BLOCKS: usize = 128;

/// What a function takes and gives. All the names are identifiers.
pub struct Signature<'a> {
    /// The function's name, with which each of its other declarations starts.
    pub name: &'a str,
    /// The name, dtype and width of each input.
    pub inputs: &'a [(&'a str, DType, usize)],
    /// The numbers of each result.
    pub results: &'a [Vec<Scalar>],
    /// The fields of the struct of several results. Without them they are `a`, `b` and so on.
    pub fields: &'a [String],
}

/// The vector or scalar that holds a number, its width, and the number's lane in it.
type Home = (String, usize, usize);

struct Printer<'a> {
    function: &'a Function,
    signature: &'a Signature<'a>,
    /// The variable of each statement that has been written.
    variables: Vec<Option<String>>,
    numbered: usize,
    imports: Imports,
    body: String,
}

impl Function {
    /// All of the WGSL but the declaration of the variable `NAME_weights`, whose type is `NAME_layout`.
    pub fn wgsl(&self, signature: &Signature) -> String {
        let Signature { name, inputs, results, .. } = *signature;
        let (variables, imports, body) =
            (vec![None; self.statements.len()], Imports::default(), String::new());
        let mut printer =
            Printer { function: self, signature, variables, numbered: 0, imports, body };
        results.iter().flatten().for_each(|&scalar| printer.write_up_to(scalar));
        let (declaration, result_type, result) = printer.results();
        let Printer { imports, mut body, .. } = printer;
        if !body.contains(&format!("{name}_weights.")) {
            // An automatic layout has only the bindings that a shader uses.
            body += &format!("    _ = {name}_weights.zeros[0];\n");
        }

        let members = self.members.iter().enumerate();
        let members: String = members
            .map(|(at, it)| format!("    {}: {},\n", it.name(at), it.array_type()))
            .collect();
        let parameters: Vec<_> = inputs
            .iter()
            .map(|&(name, dtype, width)| format!("{name}: {}", vector_type(dtype, width)))
            .collect();
        // There are no arguments, so the zero that a compiler cannot see comes from the buffer.
        let helpers = linked(&imports.line(), include_str!("helpers.wgsl"))
            .replace("args.zero", &format!("{name}_weights.zeros[0]"))
            .replace("}\nfn ", "}\n\nfn ");
        let rename = |text: &str| with_prefix(text, name, &helpers);
        // A struct that ends in an array of no fixed size is never declared in HLSL, whose arrays must be short.
        format!(
            "struct {name}_layout {{\n{members}    zeros: array<u32>,\n}}\n\n{declaration}\
             fn {name}({}) -> {result_type} {{\n{}    return {};\n}}\n{}{}",
            parameters.join(", "),
            rename(&body),
            rename(&result),
            if helpers.is_empty() { "" } else { "\n" },
            rename(&helpers),
        )
    }
}

/// `text`, with `prefix` before each call or declaration of a function that `helpers` declares.
fn with_prefix(text: &str, prefix: &str, helpers: &str) -> String {
    let piece = |piece: &str| match piece.strip_suffix('(') {
        Some(word) if helpers.contains(&format!("fn {word}(")) => {
            // See `Member::name` on digits.
            let word = word.trim_end_matches("_f32");
            let end = if word.ends_with(|it: char| it.is_ascii_digit()) { "_fn" } else { "" };
            format!("{prefix}_{word}{end}(")
        }
        _ => piece.to_owned(),
    };
    text.split_inclusive(|it| !is_word(it)).map(piece).collect()
}

impl Work {
    pub(super) fn operands(&self) -> Vec<Scalar> {
        match self {
            Self::Apply(_, lanes) => lanes.concat(),
            Self::Load { .. } => Vec::new(),
            Self::Lookup(lookup) => vec![lookup.index],
            Self::Product { vector, .. } => vector.clone(),
        }
    }
}

impl Printer<'_> {
    /// Writes the statements that `scalar` needs, depth first.
    fn write_up_to(&mut self, scalar: Scalar) {
        let mut waiting = vec![(scalar, false)];
        while let Some((scalar, is_ready)) = waiting.pop() {
            match scalar.source {
                Source::Lane { statement, .. } if self.variables[statement].is_none() => {
                    if is_ready {
                        self.variables[statement] = Some(self.write(statement));
                    } else {
                        waiting.push((scalar, true));
                        let operands = |at: usize| self.function.statements[at].work.operands();
                        let needed = match self.stream_into(statement) {
                            Some((stream, source)) => {
                                [operands(source), stream.invariants].concat()
                            }
                            None => operands(statement),
                        };
                        waiting.extend(needed.into_iter().rev().map(|it| (it, false)));
                    }
                }
                _ => {}
            }
        }
    }

    /// A new name, which is no input's.
    fn variable(&mut self, stem: &str) -> String {
        self.numbered += 1;
        let name = format!("{stem}_{}", self.numbered);
        let is_taken = self.signature.inputs.iter().any(|input| input.0 == name);
        if is_taken { self.variable(stem) } else { name }
    }

    fn bind(&mut self, stem: &str, expression: &str) -> String {
        let name = self.variable(stem);
        self.body += &format!("    let {name} = {expression};\n");
        name
    }

    /// Writes a statement, and gives its variable.
    fn write(&mut self, at: usize) -> String {
        let statement = &self.function.statements[at];
        let expression = match &statement.work {
            Work::Apply(op, operands) => self.apply(*op, statement.dtype, operands),
            Work::Load { member, element } => self.element(*member, &format!("{element}u")),
            Work::Lookup(lookup) => self.look_up(lookup, statement),
            Work::Product { member, vector } => return self.product(at, *member, vector),
        };
        self.bind(statement.op, &expression)
    }

    fn member(&self, at: usize) -> String {
        format!("{}_weights.{}", self.signature.name, self.function.members[at].name(at))
    }

    fn element(&mut self, member: usize, at: &str) -> String {
        let (array, own) = (self.member(member), self.function.members[member]);
        match own.width() {
            _ if !own.is_halved => format!("{array}[{at}]"),
            1 => self.imports.call("unpack_half", &[format!("{array}[({at}) / 2u]"), at.into()]),
            2 => format!("unpack2x16float({array}[{at}])"),
            _ => self.imports.call("unpack_quad", &[format!("{array}[{at}]")]),
        }
    }

    fn look_up(&mut self, lookup: &Lookup, statement: &Statement) -> String {
        let Lookup { member, index, count, first, step } = *lookup;
        let (is_inside, index) = (self.function.is_below(index, count), self.scalar(index));
        let mut at =
            if is_inside { index.clone() } else { format!("min({index}, {}u)", count - 1) };
        if step != 1 {
            at += &format!(" * {step}u");
        }
        if first != 0 {
            at += &format!(" + {first}u");
        }
        let (zeros, element) =
            (vector_type(statement.dtype, statement.width), self.element(member, &at));
        if is_inside {
            element
        } else {
            format!("select({zeros}(), {element}, {index} < {count}u)")
        }
    }

    /// The line that adds a block of a matrix times `input` to `sum`. The block's number is `base` plus `at`.
    fn add_block(&mut self, sum: &str, member: usize, (base, at): (&str, usize), input: &str) {
        let array = self.member(member);
        let number = if base.is_empty() { format!("{at}u") } else { format!("{base} + {at}u") };
        let block = match self.function.members[member].is_halved {
            true => {
                let halves = ["", " + 1u"].map(|more| format!("{array}[2u * ({number}){more}]"));
                self.imports.call("unpack_block", &halves)
            }
            false => format!("{array}[{number}]"),
        };
        let total = self.imports.call("add_product", &[sum, &block, input]);
        self.body += &format!("    {sum} = {total};\n");
    }

    fn quads(&mut self, vector: &[Scalar]) -> Vec<String> {
        vector.chunks(4).map(|quad| self.vector(quad)).collect()
    }

    /// Writes a loop of so many `rounds` around what `write` writes, given the loop's counter.
    fn repeat(&mut self, rounds: usize, write: impl FnOnce(&mut Self, &str)) {
        let (quad, before) = (self.variable("quad"), std::mem::take(&mut self.body));
        write(self, &quad);
        let lines: String = self.body.lines().map(|line| format!("    {line}\n")).collect();
        self.body = format!(
            "{before}    for (var {quad} = 0u; {quad} < {rounds}u; {quad}++) {{\n{lines}    }}\n"
        );
    }

    /// Writes the quad of a product that a loop's counter picks, as an array of one.
    fn quad_of_product(
        &mut self,
        op: &str,
        member: usize,
        vector: &[Scalar],
        quad: &str,
    ) -> String {
        let (name, inputs) = (self.variable(op), self.quads(vector));
        self.body += &format!("    var {name} = array(vec4f());\n");
        let (sum, base) = (format!("{name}[0]"), format!("{quad} * {}u", inputs.len()));
        inputs
            .iter()
            .enumerate()
            .for_each(|(at, input)| self.add_block(&sum, member, (&base, at), input));
        name
    }

    fn product(&mut self, at: usize, member: usize, vector: &[Scalar]) -> String {
        let Statement { op, width, .. } = self.function.statements[at];
        let (name, outputs, inputs) = (self.variable(op), width.div_ceil(4), vector.len() / 4);
        // With a value, it starts as zeros even where it is called in a loop.
        self.body += &format!("    var {name} = array<vec4f, {outputs}>();\n");
        if let Some((stream, source)) = self.stream_into(at) {
            self.repeat(inputs, |printer, quad| {
                let input = printer.round_of(&stream, source, &vector[..4], quad);
                for output in 0..outputs {
                    printer.add_block(
                        &format!("{name}[{output}]"),
                        member,
                        (quad, output * inputs),
                        &input,
                    );
                }
            });
        } else if outputs > 1 && outputs * inputs > UNROLLED_BLOCKS {
            self.repeat(outputs, |printer, quad| {
                let sum = printer.quad_of_product(op, member, vector, quad);
                printer.body += &format!("    {name}[{quad}] = {sum}[0];\n");
            });
        } else {
            let quads = self.quads(vector);
            for block in 0..outputs * inputs {
                self.add_block(
                    &format!("{name}[{}]", block / inputs),
                    member,
                    ("", block),
                    &quads[block % inputs],
                );
            }
        }
        name
    }

    /// The stream that the product `at` takes its vector from, with its source, if that is long enough for a loop.
    fn stream_into(&self, at: usize) -> Option<(Stream, usize)> {
        let stream = self.function.stream_into(at, self.signature.results)?;
        let (source, statements) = (stream.source?, &self.function.statements);
        let blocks = statements[source].width / 4 * statements[source].work.operands().len() / 4;
        (blocks > STREAMED_BLOCKS).then_some((stream, source))
    }

    /// Writes one round of a stream, and gives what stands there for `first`, the first quad of its vector.
    fn round_of(&mut self, stream: &Stream, source: usize, first: &[Scalar], quad: &str) -> String {
        let (statements, outside) = (&self.function.statements, self.variables.clone());
        for &at in [source].iter().chain(&stream.body) {
            let Statement { op, ref work, .. } = statements[at];
            self.variables[at] = Some(match work {
                Work::Product { member, vector } => self.quad_of_product(op, *member, vector, quad),
                Work::Load { member, element } => {
                    let loaded = self.element(*member, &format!("{quad} + {element}u"));
                    self.bind(op, &loaded)
                }
                _ => self.write(at),
            });
        }
        let input = self.vector(first);
        self.variables = outside;
        input
    }

    fn apply(&mut self, op: MapOp, dtype: DType, operands: &[Vec<Scalar>]) -> String {
        let (from, width) = (operands[0][0].dtype, operands[0].len());
        let is_literal = |at: usize| operands.iter().all(|lanes| lanes[at].bits().is_some());
        if !(0..width).any(is_literal) {
            let vectors: Vec<_> = operands.iter().map(|lanes| self.vector(lanes)).collect();
            if (op, dtype, width) == (MapOp::Relu, DType::F32, 4) {
                return self.imports.call("relu_quad", &vectors);
            }
            if let Some(expression) = on_vectors(op, from, dtype, width, &vectors) {
                return expression;
            }
        }
        let lane = |at: usize| {
            let mut scalars: Vec<_> = operands.iter().map(|lanes| self.scalar(lanes[at])).collect();
            if is_literal(at) {
                // A constant expression that overflows would not compile.
                scalars[0] = self.bind("number", &scalars[0]);
            }
            op.wgsl(from, dtype, &scalars, &mut self.imports)
        };
        construct(dtype, (0..width).map(lane).collect())
    }

    fn scalar(&mut self, scalar: Scalar) -> String {
        self.vector(&[scalar])
    }

    /// `None` for a literal.
    fn home(&self, scalar: Scalar) -> Option<Home> {
        Some(match scalar.source {
            Source::Literal(_) => return None,
            Source::Input { input, at } => match self.signature.inputs[input] {
                (name, _, width @ ..=4) => (name.to_owned(), width, at),
                (name, ..) => (format!("{name}[{at}]"), 1, 0),
            },
            Source::Lane { statement, at } => {
                let name = self.variables[statement].clone().expect("operands are written first");
                match self.function.statements[statement] {
                    Statement { work: Work::Product { .. }, .. } => {
                        (format!("{name}[{}]", at / 4), 4, at % 4)
                    }
                    Statement { width, .. } => (name, width, at),
                }
            }
        })
    }

    /// Up to four scalars as a vector, with a swizzle for each run of them that comes from one variable.
    fn vector(&mut self, scalars: &[Scalar]) -> String {
        let dtype = scalars[0].dtype;
        if scalars.len() > 1 && scalars.iter().all(|&it| it == scalars[0]) {
            return format!("{}({})", vector_type(dtype, scalars.len()), self.scalar(scalars[0]));
        }
        let homes: Vec<_> = scalars.iter().map(|&it| (it, self.home(it))).collect();
        let runs = homes
            .chunk_by(|a, b| matches!((&a.1, &b.1), (Some(a), Some(b)) if a.0 == b.0 && a.1 > 1));
        let part = |run: &[(Scalar, Option<Home>)]| {
            let lanes = run.iter().filter_map(|it| Some(it.1.as_ref()?.2));
            match &run[0] {
                (_, Some((name, width, _))) if lanes.clone().eq(0..*width) => name.clone(),
                (_, Some((name, ..))) => {
                    format!("{name}.{}", lanes.map(|at| LANES[at]).collect::<String>())
                }
                (scalar, None) => literal(*scalar, &mut self.imports),
            }
        };
        match &runs.map(part).collect::<Vec<_>>()[..] {
            [only] => only.clone(),
            parts => format!("{}({})", vector_type(dtype, scalars.len()), parts.join(", ")),
        }
    }

    /// The declaration that the results need, their type, and their expression.
    fn results(&mut self) -> (String, String, String) {
        let Signature { name, results, fields, .. } = *self.signature;
        let type_of = |result: &[Scalar]| vector_type(result[0].dtype, result.len());
        let value = |result: &Vec<Scalar>| match result.len() {
            ..=4 => self.vector(result),
            _ => construct(result[0].dtype, result.iter().map(|&it| self.scalar(it)).collect()),
        };
        let values = results.iter().map(value).collect::<Vec<_>>().join(", ");
        if let [only] = results {
            return (String::new(), type_of(only), values);
        }
        let field = |(at, result): (usize, &Vec<Scalar>)| {
            format!(
                "    {}: {},\n",
                fields.get(at).cloned().unwrap_or_else(|| letters(at)),
                type_of(result)
            )
        };
        let fields: String = results.iter().enumerate().map(field).collect();
        (
            format!("struct {name}_results {{\n{fields}}}\n\n"),
            format!("{name}_results"),
            format!("{name}_results({values})"),
        )
    }
}

fn construct(dtype: DType, scalars: Vec<String>) -> String {
    match &scalars[..] {
        [only] => only.clone(),
        all => format!("{}({})", vector_type(dtype, all.len()), all.join(", ")),
    }
}

fn literal(scalar: Scalar, imports: &mut Imports) -> String {
    let bits = scalar.bits().expect("it is a literal");
    let (float, integer) = (f32::from_bits(bits), bits.cast_signed());
    match scalar.dtype {
        DType::U32 | DType::Bool => format!("{bits}u"),
        DType::I32 if integer < 0 => format!("i32({integer})"),
        DType::I32 => format!("{integer}i"),
        // Metal's compiler deletes an infinity or a NaN that it can see, and naga refuses one.
        _ if !float.is_finite() => {
            format!("bitcast<f32>({})", imports.call("opaque", &[format!("{bits:#x}u")]))
        }
        _ if float.is_sign_negative() => format!("({float:?}f)"),
        _ => format!("{float:?}f"),
    }
}

/// The ops that WGSL has for whole vectors. Its `max`, `min` and `exp` need not pass a NaN on, so floats take the kernels'.
fn on_vectors(op: MapOp, from: DType, to: DType, width: usize, x: &[String]) -> Option<String> {
    let (own, words) = (vector_type(to, width), vector_type(DType::U32, width));
    let call = |name: &str| format!("{name}({})", x.join(", "));
    let infix = |sign: &str| format!("{} {sign} {}", x[0], x[1]);
    let is_float = from.is_floating_point();
    Some(match op {
        // A half has to be rounded.
        _ if to == DType::F16 => return None,
        MapOp::Cast if to != DType::Bool => call(&own),
        MapOp::Add if to != DType::Bool => infix("+"),
        MapOp::Sub => infix("-"),
        MapOp::Mul => infix("*"),
        MapOp::And => infix("&"),
        MapOp::Or => infix("|"),
        MapOp::Xor => infix("^"),
        MapOp::Neg if is_float => format!("-{}", x[0]),
        MapOp::Abs => call("abs"),
        MapOp::Floor if is_float => call("floor"),
        MapOp::Round if is_float => call("round"),
        MapOp::Trunc if is_float => call("trunc"),
        MapOp::Rsqrt => call("inverseSqrt"),
        MapOp::Relu if !is_float => format!("max({}, {own}())", x[0]),
        MapOp::Maximum | MapOp::ClampMin if !is_float => call("max"),
        MapOp::Minimum | MapOp::ClampMax if !is_float => call("min"),
        MapOp::Eq => format!("{words}({})", infix("==")),
        MapOp::Ne if !is_float => format!("{words}({})", infix("!=")),
        MapOp::Lt => format!("{words}({})", infix("<")),
        MapOp::Le => format!("{words}({})", infix("<=")),
        MapOp::Where => format!("select({}, {}, {} != {words}())", x[2], x[1], x[0]),
        _ => return None,
    })
}
