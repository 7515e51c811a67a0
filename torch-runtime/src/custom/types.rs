//! WGSL types as memory: which tensors fit a storage binding, and where a uniform's numbers lie.

use torch_shaders::DType;
use wgpu::naga::{ArraySize, Handle, Module, Scalar, ScalarKind, Type, TypeInner};

use crate::shape::Shape;

/// The memory of a storage binding: a head, and then equal elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Storage {
    /// The type of all its numbers. `None` where they are mixed, and all of 32 bits.
    pub(super) dtype: Option<DType>,
    /// In bytes. Only a struct that ends in a run-time array has one.
    head: usize,
    stride: usize,
    /// The number of elements, unless the tensor decides it.
    count: Option<usize>,
    /// Whether an element has bytes that belong to no number.
    padded: bool,
}

/// What a type is made of.
#[derive(Clone, Default)]
struct Contents {
    dtypes: Vec<DType>,
    bytes: usize,
}

impl Storage {
    /// The error says why no tensor can stand for the type.
    pub(super) fn of(module: &Module, ty: Handle<Type>) -> Result<Self, String> {
        let inner = |ty: Handle<Type>| &module.types[ty].inner;
        let is_open = |ty| matches!(inner(ty), TypeInner::Array { size: ArraySize::Dynamic, .. });
        let (head, array) = match inner(ty) {
            TypeInner::Struct { members, .. } => members
                .last()
                .filter(|last| members.len() == 1 || is_open(last.ty))
                .map_or((0, ty), |last| (last.offset as usize, last.ty)),
            _ => (0, ty),
        };
        let (element, stride, count) = match *inner(array) {
            TypeInner::Array { base, size, stride } => (base, stride, length(size)?),
            _ => (array, inner(array).size(module.to_ctx()), Some(1)),
        };
        // A type stands after its parts, so each is looked at once, however often it is used.
        let mut known = Vec::new();
        for (_, ty) in module.types.iter() {
            known.push(contents(&ty.inner, &known));
        }
        let Contents { dtypes, .. } = known[ty.index()].clone()?;
        let dtype = match dtypes[..] {
            [dtype] => Some(dtype),
            _ if dtypes.contains(&DType::F16) => return Err("it mixes f16 with other types".into()),
            _ => None,
        };
        let stride = stride as usize;
        let padded = known[element.index()].clone()?.bytes != stride;
        Ok(Self { dtype, head, stride, count, padded })
    }

    /// The bytes of one of its numbers.
    fn unit(&self) -> usize {
        self.dtype.map_or(4, DType::size)
    }

    /// The numbers of the smallest tensor that it can be bound to.
    pub(super) fn least_numel(&self) -> usize {
        (self.head + self.stride).next_multiple_of(16) / self.unit()
    }

    /// How many elements the shader sees in a tensor. The error says what shape it needs.
    pub(super) fn length(&self, shape: Shape) -> Result<usize, String> {
        let (head, width) = (self.head / self.unit(), self.stride / self.unit());
        let last = shape.last().copied().unwrap_or(1);
        let spans_axes = (0..=shape.len()).any(|from| Shape::from(&shape[from..]).numel() == width);
        // A total that happens to divide is not enough: [4, 3] is not three padded vectors.
        let in_rows = match self.padded {
            _ if head > 0 && shape.len() == 1 => true,
            true => last == width || (last == 4 && spans_axes),
            false => last.is_multiple_of(width) || spans_axes,
        };
        if !in_rows {
            let padding = if self.padded { ", padding included" } else { "" };
            return Err(format!(
                "each element takes {} bytes{padding}, so the last dimension must be {width}",
                self.stride
            ));
        }
        let rest = shape.numel().checked_sub(head).filter(|rest| rest.is_multiple_of(width));
        match (rest.map(|rest| rest / width), self.count) {
            (Some(length), None) => Ok(length),
            (Some(length), Some(count)) if length == count => Ok(length),
            (_, Some(count)) => Err(format!("it holds exactly {} numbers", count * width)),
            (None, None) => {
                Err(format!("it holds {head} numbers and then {width} for each element"))
            }
        }
    }
}

fn length(size: ArraySize) -> Result<Option<usize>, String> {
    match size {
        ArraySize::Constant(count) => Ok(Some(count.get() as usize)),
        ArraySize::Dynamic => Ok(None),
        ArraySize::Pending(_) => Err("its length is an `override`".into()),
    }
}

fn dtype(scalar: Scalar) -> Result<DType, String> {
    match (scalar.kind, scalar.width) {
        (ScalarKind::Float, 4) => Ok(DType::F32),
        (ScalarKind::Float, 2) => Ok(DType::F16),
        (ScalarKind::Sint, 4) => Ok(DType::I32),
        (ScalarKind::Uint, 4) => Ok(DType::U32),
        _ => Err("it holds a type other than f32, f16, i32 and u32".into()),
    }
}

fn contents(ty: &TypeInner, known: &[Result<Contents, String>]) -> Result<Contents, String> {
    let plain = |scalar: Scalar, count: usize| {
        Ok(Contents { dtypes: vec![dtype(scalar)?], bytes: count * usize::from(scalar.width) })
    };
    match *ty {
        TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => plain(scalar, 1),
        TypeInner::Vector { size, scalar } => plain(scalar, size as usize),
        TypeInner::Matrix { columns, rows, scalar } => {
            plain(scalar, columns as usize * rows as usize)
        }
        TypeInner::Array { base, size, .. } => {
            let element = known[base.index()].clone()?;
            Ok(Contents { bytes: element.bytes * length(size)?.unwrap_or(1), ..element })
        }
        TypeInner::Struct { ref members, .. } => {
            members.iter().try_fold(Contents::default(), |mut all, member| {
                let Contents { mut dtypes, bytes } = known[member.ty.index()].clone()?;
                dtypes.retain(|dtype| !all.dtypes.contains(dtype));
                all.dtypes.extend(dtypes);
                Ok(Contents { bytes: all.bytes + bytes, ..all })
            })
        }
        _ => Err("it is not plain data".into()),
    }
}

/// Appends the byte offset and type of each number of a value that starts at `at`. A matrix goes
/// column by column.
pub(super) fn numbers(
    module: &Module,
    ty: Handle<Type>,
    at: usize,
    out: &mut Vec<(usize, DType)>,
) -> Result<(), String> {
    let mut vector = |at: usize, size: usize, scalar: Scalar| {
        let dtype = dtype(scalar)?;
        out.extend((0..size).map(|part| (at + part * dtype.size(), dtype)));
        Ok(())
    };
    match module.types[ty].inner {
        TypeInner::Scalar(scalar) => vector(at, 1, scalar),
        TypeInner::Vector { size, scalar } => vector(at, size as usize, scalar),
        TypeInner::Matrix { columns, rows, scalar } => {
            let stride = (rows as usize).next_power_of_two() * usize::from(scalar.width);
            (0..columns as usize)
                .try_for_each(|column| vector(at + column * stride, rows as usize, scalar))
        }
        TypeInner::Array { base, size, stride } => (0..length(size)?.unwrap_or(0))
            .try_for_each(|element| numbers(module, base, at + element * stride as usize, out)),
        TypeInner::Struct { ref members, .. } => members
            .iter()
            .try_for_each(|member| numbers(module, member.ty, at + member.offset as usize, out)),
        _ => Err("it is not plain data".into()),
    }
}
