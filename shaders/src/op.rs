//! The scalar operations that programs are made of, each with its WGSL.
//! Anything longer than an expression is a function in `common/math.wgsl`.

use crate::DType;
use crate::math::Imports;

/// An operation on one, two or three scalars. The variants are named after PyTorch's ops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum MapOp {
    /// Converts to the result's dtype, or copies when the two are equal.
    Cast,
    /// The same 32 bits as the result's dtype.
    Bitcast,
    /// The 16 bits of a half, and the half that the low 16 bits of a word stand for.
    HalfBits,
    HalfOfBits,
    Neg,
    Abs,
    Sign,
    Floor,
    Round,
    Trunc,
    Not,
    Exp,
    Exp2,
    Expm1,
    Log,
    Log2,
    Log10,
    Log1p,
    Sqrt,
    Rsqrt,
    Sin,
    Cos,
    Tanh,
    Erf,
    Sigmoid,
    Relu,
    Gelu,
    GeluTanh,
    IsNan,
    IsFinite,
    Add,
    Sub,
    Mul,
    Div,
    /// The remainder with the sign of the first operand.
    Fmod,
    /// The remainder with the sign of the second operand.
    Remainder,
    FloorDivide,
    Pow,
    Atan2,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    Maximum,
    Minimum,
    /// `Maximum` and `Minimum`, with all of the gradient going to the first operand at a tie.
    ClampMin,
    ClampMax,
    Eq,
    Ne,
    Lt,
    Le,
    /// Condition, value if true, value if false.
    Where,
    /// Start, end, weight.
    Lerp,
    /// Counter and two key words to 32 random bits.
    RandomBits,
    /// The high and the low word of a fraction, times a count, rounded down. A count of 0 is 2³².
    FractionOf,
    /// Counter and two key words to a float in `[0, 1)`.
    Uniform,
    /// Counter and two key words to a standard normal float.
    Normal,
}

impl MapOp {
    /// Whether the op is an instruction or two, and no call of a function.
    pub fn is_simple(self) -> bool {
        use MapOp::{
            Abs, Add, And, Cast, Eq, Floor, Le, Lt, Mul, Neg, Not, Or, Round, Sub, Trunc, Where,
            Xor,
        };
        matches!(self, Cast | Neg | Abs | Floor | Round | Trunc | Add | Sub | Mul)
            || matches!(self, Not | And | Or | Xor | Eq | Lt | Le | Where)
    }

    /// The WGSL for this op on the operands `x`, the first of which has the dtype `from`.
    pub(crate) fn wgsl(
        self,
        from: DType,
        to: DType,
        x: &[String],
        imports: &mut Imports,
    ) -> String {
        let call = |name: &str| format!("{name}({})", x.join(", "));
        let mut library = |name: &str| imports.call(name, x);
        let typed = |name: &str| format!("{name}_{}", from.register());
        let infix = |sign: &str| format!("{} {sign} {}", x[0], x[1]);
        let float = from.is_floating_point();
        let result = match self {
            Self::Cast if from == to => return x[0].clone(),
            Self::Cast if to == DType::Bool && float => format!("u32({})", library("is_nonzero")),
            Self::Cast if to == DType::Bool => format!("u32({} != 0)", x[0]),
            Self::Cast => call(to.register()),
            Self::Bitcast => call(&format!("bitcast<{}>", to.register())),
            Self::HalfBits => library("half_bits"),
            Self::HalfOfBits => return call("unpack2x16float") + ".x",
            Self::Neg if from == DType::U32 => format!("0u - {}", x[0]),
            Self::Neg => format!("-{}", x[0]),
            Self::Abs => call("abs"),
            Self::Sign if from == DType::U32 => format!("min({}, 1u)", x[0]),
            Self::Sign if float => library(&typed("sign")),
            Self::Sign => call("sign"),
            Self::Floor | Self::Round | Self::Trunc if !float => x[0].clone(),
            Self::Floor => call("floor"),
            Self::Round => call("round"),
            Self::Trunc => call("trunc"),
            Self::Not if from == DType::Bool => format!("{} ^ 1u", x[0]),
            Self::Not => format!("~{}", x[0]),
            Self::Exp => library(&typed("exp")),
            Self::Exp2 => library(&typed("exp2")),
            Self::Log2 => library(&typed("log2")),
            Self::Log10 => library(&typed("log10")),
            Self::Expm1 => library(&typed("expm1")),
            Self::Log1p => library(&typed("log1p")),
            Self::Log => library(&typed("log")),
            Self::Sqrt => library(&typed("sqrt")),
            Self::Rsqrt => call("inverseSqrt"),
            Self::Sin => library(&typed("sin")),
            Self::Cos => library(&typed("cos")),
            Self::Tanh => library(&typed("tanh")),
            Self::Erf => library(&typed("erf")),
            Self::Sigmoid => library(&typed("sigmoid")),
            Self::Relu if float => library(&typed("relu")),
            Self::Relu => format!("max({}, 0)", x[0]),
            Self::Gelu => library(&typed("gelu")),
            Self::GeluTanh => library(&typed("gelu_tanh")),
            Self::IsNan if float => format!("u32({})", library("is_nan")),
            Self::IsNan => "0u".to_owned(),
            Self::IsFinite if float => format!("u32({})", library("is_finite")),
            Self::IsFinite => "1u".to_owned(),
            Self::Add if to == DType::Bool => infix("|"),
            Self::Add => infix("+"),
            Self::Sub => infix("-"),
            Self::Mul => infix("*"),
            Self::Div => library(&typed("div")),
            Self::Fmod => library(&typed("fmod")),
            Self::Remainder => library(&typed("remainder")),
            Self::FloorDivide => library(&typed("floor_divide")),
            Self::Pow => library(&typed("pow")),
            Self::Atan2 => library(&typed("atan2")),
            Self::And => infix("&"),
            Self::Or => infix("|"),
            Self::Xor => infix("^"),
            Self::ShiftLeft => library(&typed("shift_left")),
            Self::ShiftRight => library(&typed("shift_right")),
            Self::Maximum | Self::ClampMin if float => library(&typed("max")),
            Self::Maximum | Self::ClampMin => call("max"),
            Self::Minimum | Self::ClampMax if float => library(&typed("min")),
            Self::Minimum | Self::ClampMax => call("min"),
            Self::Eq => format!("u32({})", infix("==")),
            // Ordered `!=` is false for NaN on some backends.
            Self::Ne if float => format!("u32({})", library("differs")),
            Self::Ne => format!("u32({})", infix("!=")),
            Self::Lt => format!("u32({})", infix("<")),
            Self::Le => format!("u32({})", infix("<=")),
            Self::Where => format!("select({}, {}, {} != 0u)", x[2], x[1], x[0]),
            Self::Lerp if float => library(&typed("lerp")),
            Self::Lerp => format!("{0} + {2} * ({1} - {0})", x[0], x[1], x[2]),
            Self::RandomBits => library("threefry") + ".x",
            Self::FractionOf => library("fraction_of"),
            Self::Uniform => library("random_uniform"),
            Self::Normal => library("random_normal"),
        };
        rounded(to, result, imports)
    }
}

/// Rounds a register to what `dtype` can store, so that fusing changes no result.
pub(crate) fn rounded(dtype: DType, value: String, imports: &mut Imports) -> String {
    match dtype {
        DType::F16 => imports.call("round_to_f16", &[value]),
        _ => value,
    }
}

/// A way to combine many scalars into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ReduceOp {
    Sum,
    Prod,
    Max,
    Min,
    /// The maximum of floats, in a fifth of the instructions. With a NaN among them, the result is unspecified.
    Peak,
}

impl ReduceOp {
    /// The WGSL that combines two partial results.
    pub(crate) fn wgsl(self, dtype: DType, a: &str, b: &str, imports: &mut Imports) -> String {
        let op = match self {
            Self::Sum => MapOp::Add,
            Self::Prod => MapOp::Mul,
            Self::Max => MapOp::Maximum,
            Self::Min => MapOp::Minimum,
            Self::Peak => return format!("max({a}, {b})"),
        };
        let exact = dtype.accumulator();
        op.wgsl(exact, exact, &[a.to_owned(), b.to_owned()], imports)
    }

    /// The WGSL for the value that changes no result. It may call `infinity`.
    pub(crate) fn identity(self, dtype: DType) -> &'static str {
        match (self, dtype) {
            (Self::Sum, DType::F32 | DType::F16) => "0.0f",
            (Self::Max, DType::F32 | DType::F16) | (Self::Peak, _) => "-infinity()",
            (Self::Min, DType::F32 | DType::F16) => "infinity()",
            (Self::Prod, DType::F32 | DType::F16) => "1.0f",
            (Self::Prod, DType::I32) => "1i",
            (Self::Prod, DType::U32 | DType::Bool) => "1u",
            (Self::Sum, DType::I32) => "0i",
            (Self::Max, DType::I32) => "i32(-2147483648)",
            (Self::Min, DType::I32) => "2147483647i",
            (Self::Sum | Self::Max, DType::U32 | DType::Bool) => "0u",
            (Self::Min, DType::U32 | DType::Bool) => "0xffffffffu",
        }
    }
}
