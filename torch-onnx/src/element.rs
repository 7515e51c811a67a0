//! ONNX's types of element, and single numbers of them.

use std::fmt;

use torch::{DType, bf16, f16};

/// How the bits of an element are read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Encoding {
    Float,
    Signed,
    Unsigned,
    Truth,
}

macro_rules! element_types {
    ($($variant:ident $name:literal: $code:literal, $bits:literal, $encoding:ident, $dtype:ident;)*) => {
        /// The type of a value's elements in a file.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {$(
            #[doc = concat!("`", $name, "`, which is `", stringify!($dtype), "` on the GPU.")]
            $variant,
        )*}

        impl ElementType {
            /// The type that has this number in `TensorProto.DataType`.
            pub(crate) fn from_code(code: i64) -> Result<Self, String> {
                match code {
                    $($code => Ok(Self::$variant),)*
                    8 => Err("strings are not supported".to_owned()),
                    14 | 15 => Err("complex numbers are not supported".to_owned()),
                    _ => Err(format!("the element type number {code} is not supported")),
                }
            }

            const fn facts(self) -> (&'static str, u32, Encoding, DType) {
                match self {
                    $(Self::$variant => ($name, $bits, Encoding::$encoding, DType::$dtype),)*
                }
            }
        }
    };
}

element_types! {
    F32 "float32": 1, 32, Float, F32;
    U8 "uint8": 2, 8, Unsigned, I32;
    I8 "int8": 3, 8, Signed, I32;
    U16 "uint16": 4, 16, Unsigned, I32;
    I16 "int16": 5, 16, Signed, I32;
    I32 "int32": 6, 32, Signed, I32;
    I64 "int64": 7, 64, Signed, I32;
    Bool "bool": 9, 8, Truth, Bool;
    F16 "float16": 10, 16, Float, F16;
    F64 "float64": 11, 64, Float, F32;
    U32 "uint32": 12, 32, Unsigned, U32;
    U64 "uint64": 13, 64, Unsigned, U32;
    Bf16 "bfloat16": 16, 16, Float, F32;
    U4 "uint4": 21, 4, Unsigned, I32;
    I4 "int4": 22, 4, Signed, I32;
    U2 "uint2": 25, 2, Unsigned, I32;
    I2 "int2": 26, 2, Signed, I32;
}

impl ElementType {
    /// The dtype of a tensor that holds such elements.
    pub fn dtype(self) -> DType {
        self.facts().3
    }

    /// The dtype that steps work in. `precision.rs` chooses where halves take its place.
    pub(crate) fn computed_as(self) -> DType {
        if self.is_float() { DType::F32 } else { self.dtype() }
    }

    pub(crate) fn bits(self) -> u32 {
        self.facts().1
    }

    pub(crate) fn is_float(self) -> bool {
        self.facts().2 == Encoding::Float
    }

    pub(crate) fn is_signed(self) -> bool {
        self.facts().2 == Encoding::Signed
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self.facts().2, Encoding::Signed | Encoding::Unsigned)
    }

    /// Whether it is an integer type of which the GPU holds only the lower bits.
    pub(crate) fn is_narrowed(self) -> bool {
        matches!(self, Self::I64 | Self::U64)
    }

    /// The least and the greatest value that the GPU holds of this type.
    pub(crate) fn range(self) -> [Number; 2] {
        let bits = self.bits().min(32);
        match self.facts().2 {
            Encoding::Float => [f64::NEG_INFINITY, f64::INFINITY].map(Number::Float),
            Encoding::Signed => [-1 << (bits - 1), (1 << (bits - 1)) - 1].map(Number::Int),
            Encoding::Unsigned => [0, (1 << bits) - 1].map(Number::Int),
            Encoding::Truth => [0, 1].map(Number::Int),
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.facts().0)
    }
}

/// One element on the host. A truth value is the integer 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Number {
    Int(i64),
    Float(f64),
}

impl Number {
    pub(crate) fn int(self) -> i64 {
        match self {
            Self::Int(int) => int,
            Self::Float(float) => float as i64,
        }
    }

    pub(crate) fn float(self) -> f64 {
        match self {
            Self::Int(int) => int as f64,
            Self::Float(float) => float,
        }
    }

    /// Converts it as `Cast` does: floats are rounded, and integers wrap around.
    pub(crate) fn to(self, ty: ElementType) -> Self {
        let spare = 64 - ty.bits();
        match (ty, ty.facts().2) {
            (ElementType::F32, _) => Self::Float((self.float() as f32).into()),
            (ElementType::F16, _) => Self::Float(f16::from_f64(self.float()).into()),
            (ElementType::Bf16, _) => Self::Float(bf16::from_f64(self.float()).into()),
            (_, Encoding::Float) => Self::Float(self.float()),
            (_, Encoding::Signed) => Self::Int(self.int() << spare >> spare),
            (_, Encoding::Unsigned) => Self::Int(((self.int() as u64) << spare >> spare) as i64),
            (_, Encoding::Truth) => Self::Int((self.float() != 0.0).into()),
        }
    }

    /// The number that the GPU holds for this one of the type `ty`.
    ///
    /// Exporters write the ends of `int64` for "no bound", so those become the ends of 32 bits.
    pub(crate) fn narrowed(self, ty: ElementType) -> Result<Self, String> {
        let [least, most] = ty.range().map(Self::int);
        match self {
            Self::Int(int)
                if int.unsigned_abs() >= i64::MAX.unsigned_abs() - 1 && ty.is_signed() =>
            {
                Ok(Self::Int(int.clamp(least, most)))
            }
            Self::Float(float) if float.abs() < f64::MAX && (float as f32).is_infinite() => Err(
                format!("the {ty} value {float:e} does not fit in the 32 bits that the GPU has"),
            ),
            Self::Int(int) if !(least..=most).contains(&int) => {
                Err(format!("the {ty} value {int} does not fit in the 32 bits that the GPU has"))
            }
            _ => Ok(self),
        }
    }
}

impl From<f64> for Number {
    fn from(float: f64) -> Self {
        Self::Float(float)
    }
}

impl From<i64> for Number {
    fn from(int: i64) -> Self {
        Self::Int(int)
    }
}

impl From<i32> for Number {
    fn from(int: i32) -> Self {
        Self::Int(int.into())
    }
}

impl From<usize> for Number {
    fn from(size: usize) -> Self {
        Self::Int(size as i64)
    }
}
