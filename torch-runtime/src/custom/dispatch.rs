//! One call of a kernel: its operands, checked against the shader as they are given.

use std::fmt;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use torch_shaders::DType;

use super::reflect::{Binding, Checked};
use super::resources;
use crate::error::Error;
use crate::memory::Resource;
use crate::scope::{Bound, Call, with_stack};
use crate::shape::Shape;
use crate::tensor::operand::Scalar;
use crate::tensor::{Number, Operand, Scope, Temp, misuse};
use torch_plan::{Invocation, Shader};

/// What a member of a kernel's uniform can be set to: a [`Number`], or an array of them for a vector.
/// Arrays nest, for a matrix's columns. The member's type decides how each number is stored.
pub trait Uniform: sealed::Numbers {}

mod sealed {
    pub trait Numbers {
        fn append(&self, out: &mut smallvec::SmallVec<[super::Scalar; 16]>);
    }
}

impl<T: Number> Uniform for T {}
impl<T: Number> sealed::Numbers for T {
    fn append(&self, out: &mut SmallVec<[Scalar; 16]>) {
        out.push(self.scalar());
    }
}

impl<T: Uniform, const N: usize> Uniform for [T; N] {}
impl<T: Uniform, const N: usize> sealed::Numbers for [T; N] {
    fn append(&self, out: &mut SmallVec<[Scalar; 16]>) {
        self.iter().for_each(|part| part.append(out));
    }
}

/// A call of a [`Kernel`](super::Kernel) in the making, from [`on`](super::Kernel::on).
///
/// Give each of the shader's bindings and uniforms once, by name, and then [`run`](Self::run) it.
/// A tensor's dtype has to be that of the binding's numbers, and its last dimension has to hold whole
/// elements, padding included: an `array<vec3f>` takes `[n, 4]`, and never `[n, 3]`. A struct of mixed
/// numbers takes the bits of any 32-bit dtype. Anything else is a bug in the program, and panics.
#[must_use = "nothing is recorded until `run`"]
pub struct Dispatch<'s> {
    kernel: Arc<Checked>,
    scope: Scope<'s>,
    /// For each binding, what it was given.
    given: SmallVec<[Option<Given<'s>>; 8]>,
    /// For each texture and sampler, what it was given, or why that cannot be bound.
    resources: Vec<Option<Result<Resource, Error>>>,
    /// The bindings that have a result, in the order that they were given.
    results: SmallVec<[usize; 8]>,
    /// For each uniform, whether it is set.
    set: SmallVec<[bool; 16]>,
    args: SmallVec<[u32; 128]>,
}

#[derive(Clone, Copy)]
enum Given<'s> {
    Read(Temp<'s>),
    Update(Temp<'s>),
    New { dtype: DType, shape: Shape, zeroed: bool },
}

impl<'s> Dispatch<'s> {
    pub(super) fn new(kernel: Arc<Checked>, scope: Scope<'s>) -> Self {
        Self {
            scope,
            given: smallvec![None; kernel.bindings.len()],
            resources: vec![None; kernel.resources.len()],
            results: SmallVec::new(),
            set: smallvec![false; kernel.uniforms.len()],
            args: smallvec![0; kernel.shader.arg_words as usize],
            kernel,
        }
    }

    /// Gives a `var<storage, read>` binding its tensor, or a `read_write` one that the kernel never writes. A
    /// strided view is copied first.
    #[track_caller]
    pub fn input(mut self, name: &str, value: impl Operand<'s>) -> Self {
        let _call = Call::enter(self.kernel.shader.name);
        let (at, value) = (self.find(name, false), self.bring(&value));
        self.give(at, Given::Read(value))
    }

    /// Gives a `read_write` binding its first contents, and adds what they become to the results.
    ///
    /// `value` itself never changes. The kernel works in its memory whenever nothing needs the old
    /// contents afterwards: an intermediate that is not used again, or a `Tensor` that the result
    /// is [assigned](crate::Tensor::assign) to. Otherwise it works in a copy.
    #[track_caller]
    pub fn update(mut self, name: &str, value: impl Operand<'s>) -> Self {
        let _call = Call::enter(self.kernel.shader.name);
        let (at, value) = (self.find(name, true), self.bring(&value));
        self.give(at, Given::Update(value))
    }

    /// Gives a `read_write` binding a new tensor of zeros, and adds that to the results. Its dtype is
    /// that of the binding's numbers, or `U32` if they are mixed.
    #[track_caller]
    pub fn output(self, name: &str, shape: impl Into<Shape>) -> Self {
        self.create(name, shape, true)
    }

    /// Like [`output`](Self::output), without the dispatch that fills it with zeros. What the kernel
    /// does not write is left as whatever an earlier tensor held.
    #[track_caller]
    pub fn output_uninit(self, name: &str, shape: impl Into<Shape>) -> Self {
        self.create(name, shape, false)
    }

    /// Gives a texture binding of any kind its texture, which is used when the scope runs. A sampled one shows all its mip
    /// levels, and a storage one its first.
    ///
    /// A kernel that may write a texture runs even if nothing needs its results, at the time that
    /// [`copy_to_texture`](crate::Tensor::copy_to_texture) would. A texture that does not suit the binding fails the scope
    /// with [`Error::Texture`].
    #[track_caller]
    pub fn texture(mut self, name: &str, texture: &wgpu::Texture) -> Self {
        let _call = Call::enter(self.kernel.shader.name);
        let (at, features) =
            (self.find_resource(name, false), self.scope.device().executor().gpu.features);
        let bound =
            resources::bind(texture, self.kernel.resources[at].1, features).and_then(|bound| {
                let mut others =
                    self.resources.iter().flatten().flatten().filter_map(Resource::texture);
                match others
                    .any(|it| bound.texture().is_some_and(|own| own.usage.clashes_with(&it.usage)))
                {
                    true => {
                        Err("a texture that no other binding has, since it is written".to_owned())
                    }
                    false => Ok(bound),
                }
            });
        let refusal = |needed| Error::Texture {
            reason: format!("`{name}` of {:?} needs {needed}", self.kernel.shader.name),
        };
        self.resources[at] = Some(bound.map_err(refusal));
        self
    }

    /// Gives a `sampler` or a `sampler_comparison` binding a sampler of that kind.
    #[track_caller]
    pub fn sampler(mut self, name: &str, sampler: &wgpu::Sampler) -> Self {
        let _call = Call::enter(self.kernel.shader.name);
        let at = self.find_resource(name, true);
        self.resources[at] = Some(Ok(Resource::Sampler(sampler.clone())));
        self
    }

    #[track_caller]
    fn find_resource(&self, name: &str, is_sampler: bool) -> usize {
        let all = self.kernel.resources.iter().enumerate();
        let mut alike =
            all.filter(|(_, it)| matches!(it.1, wgpu::BindingType::Sampler(_)) == is_sampler);
        let names = alike.clone().map(|(_, it)| &it.0);
        match alike.find(|(_, it)| it.0 == name) {
            Some((at, _)) if self.resources[at].is_some() => misuse!("`{name}` is given twice"),
            Some((at, _)) => at,
            None => misuse!(
                "the shader's {} are {:?}, not {name:?}",
                if is_sampler { "samplers" } else { "textures" },
                Vec::from_iter(names)
            ),
        }
    }

    /// Sets a member of the uniform struct, or a uniform that is no struct. A value that changes from
    /// call to call compiles and plans nothing.
    #[track_caller]
    pub fn uniform(mut self, name: &str, value: impl Uniform) -> Self {
        let _call = Call::enter(self.kernel.shader.name);
        let uniforms = &self.kernel.uniforms;
        let Some(at) = uniforms.iter().position(|member| member.name == name) else {
            let names: Vec<_> = uniforms.iter().map(|member| &member.name).collect();
            misuse!("the shader's uniforms are {names:?}, not {name:?}");
        };
        if std::mem::replace(&mut self.set[at], true) {
            misuse!("`{name}` is given twice");
        }
        let (places, mut numbers) = (&uniforms[at].numbers, SmallVec::new());
        value.append(&mut numbers);
        if numbers.len() != places.len() {
            misuse!("`{name}` holds {} numbers, not {}", places.len(), numbers.len());
        }
        for (number, &(offset, dtype)) in numbers.into_iter().zip(places) {
            let Some(bits) = bits(number.as_f64(), dtype) else {
                misuse!("`{name}` is {dtype}, which cannot hold {}", number.as_f64());
            };
            self.args[Shader::LENGTH_WORDS + offset / 4] |= bits << (8 * (offset % 4));
        }
        self
    }

    /// Records the call, with at least these many threads along each of up to three axes, and gives
    /// its results in the order that they were named.
    ///
    /// Threads come in whole workgroups, so the shader has to send those past the end home. A grid or
    /// a tensor past the device's limits fails the scope with an [`Error`].
    #[track_caller]
    pub fn run<const N: usize>(self, threads: impl Into<Shape>) -> [Temp<'s>; N] {
        let size = self.kernel.workgroup_size;
        self.record(threads, size, None)
    }

    /// Like [`run`](Self::run), with the grid counted in workgroups.
    #[track_caller]
    pub fn run_workgroups<const N: usize>(self, workgroups: impl Into<Shape>) -> [Temp<'s>; N] {
        self.record(workgroups, [1; 3], None)
    }

    /// Like [`run`](Self::run) along one axis, with a number of `threads` that only the GPU knows, such as the count of
    /// [`compact`](Temp::compact). Nothing is read back, and workgroups past that count are never started.
    ///
    /// `threads` is one integer. If it is negative or more than `most`, the results have a [fault](crate::Fault).
    #[track_caller]
    pub fn run_indirect<const N: usize>(
        mut self,
        threads: impl Operand<'s>,
        most: usize,
    ) -> [Temp<'s>; N] {
        let _call = Call::enter(self.kernel.shader.name);
        let (threads, size) = (self.bring(&threads), self.kernel.workgroup_size);
        let (shape, dtype) = threads.describe();
        if shape.numel() != 1 || !matches!(dtype, DType::I32 | DType::U32) {
            misuse!("the number of threads must be one integer, not {dtype}{shape}");
        }
        // The grid's three sizes and a word of padding, all from one kernel.
        let threads = threads.reshape([1]).expand([4]);
        let limit = most.min(i32::MAX as usize);
        let is_wrong = threads.to_dtype(DType::U32).gt(limit);
        let reason = "the number of threads is negative, or past its most";
        let threads = is_wrong.where_cond(0, threads.fault_where(is_wrong, threads, reason));
        let workgroups = (threads.to_dtype(DType::U32) + (size[0] - 1)).floor_divide(size[0]);
        let grid = self.scope.iota([4].into()).eq(0).where_cond(workgroups, 1);
        self.record([most.max(1)], size, Some(grid))
    }

    #[track_caller]
    fn bring(&mut self, value: &impl Operand<'s>) -> Temp<'s> {
        self.scope = self.scope.innermost(&[value.arg()]);
        self.scope.bring(value.arg())
    }

    #[track_caller]
    fn create(self, name: &str, shape: impl Into<Shape>, zeroed: bool) -> Self {
        let _call = Call::enter(self.kernel.shader.name);
        let at = self.find(name, true);
        let dtype = self.kernel.bindings[at].storage.dtype.unwrap_or(DType::U32);
        self.give(at, Given::New { dtype, shape: shape.into(), zeroed })
    }

    #[track_caller]
    fn find(&self, name: &str, writable: bool) -> usize {
        let bindings = &self.kernel.bindings;
        let Some(at) = bindings.iter().position(|binding| binding.name == name) else {
            let names: Vec<_> = bindings.iter().map(|binding| &binding.name).collect();
            misuse!("the shader's storage bindings are {names:?}, not {name:?}");
        };
        match bindings[at].writable {
            _ if self.given[at].is_some() => misuse!("`{name}` is given twice"),
            true if !writable && bindings[at].is_written => {
                misuse!("`{name}` is `read_write` and written; give it with `update` or `output`")
            }
            false if writable => misuse!("`{name}` is read-only; give it with `input`"),
            _ => at,
        }
    }

    #[track_caller]
    fn give(mut self, at: usize, given: Given<'s>) -> Self {
        let Binding { name, spelled, storage, .. } = &self.kernel.bindings[at];
        let writable = !matches!(given, Given::Read(_));
        let (dtype, shape) = given.describe();
        let fits = match (dtype, storage.dtype) {
            // A kernel could write it a value that is neither 0 nor 1.
            (DType::Bool, needed) => needed == Some(DType::U32) && !writable,
            (_, Some(needed)) => dtype == needed,
            (_, None) => dtype.size() == 4,
        };
        if !fits {
            misuse!(
                "`{name}` is `{spelled}`, which cannot take {dtype}; convert it with `to_dtype`"
            );
        }
        match storage.length(shape) {
            Ok(length) => self.args[at] = length as u32,
            Err(why) => {
                misuse!("`{name}` is `{spelled}`, which cannot take the shape {shape}: {why}")
            }
        }
        self.results.extend(writable.then_some(at));
        self.given[at] = Some(given);
        self
    }

    /// With an `indirect` grid of this scope, `grid` is the largest that it can be.
    #[track_caller]
    fn record<const N: usize>(
        self,
        grid: impl Into<Shape>,
        per_group: [u32; 3],
        indirect: Option<Temp<'s>>,
    ) -> [Temp<'s>; N] {
        let _call = Call::enter(self.kernel.shader.name);
        let Self { kernel, scope, given, resources, results, set, args } = self;
        let unbound = kernel.resources.iter().zip(&resources).filter(|(_, given)| given.is_none());
        let lacking = kernel.bindings.iter().zip(&given).filter(|(_, given)| given.is_none());
        let unset = kernel.uniforms.iter().zip(&set).filter(|(_, set)| !**set);
        let missing: Vec<_> = lacking
            .map(|(it, _)| &it.name)
            .chain(unbound.map(|(it, _)| &it.0))
            .chain(unset.map(|(it, _)| &it.name))
            .collect();
        if !missing.is_empty() {
            misuse!("the shader also needs {missing:?}");
        }
        if results.len() != N {
            misuse!("the call has {} results, not {N}", results.len());
        }
        let sizes = grid.into();
        if !(1..=3).contains(&sizes.len()) {
            misuse!("a grid has one to three axes, not {sizes}");
        }
        let grid: [usize; 3] = std::array::from_fn(|axis| {
            sizes.get(axis).map_or(1, |size| size.div_ceil(per_group[axis] as usize))
        });

        let given: SmallVec<[Given; 8]> = given.into_iter().flatten().collect();
        let unsuited = resources.iter().flatten().find_map(|it| it.clone().err());
        let refusal = unsuited.or_else(|| refusal(kernel.shader.name, scope, grid, &given));
        let mut written = SmallVec::<[_; 8]>::new();
        if let Some(error) = refusal {
            with_stack(|stack| stack.fail(scope.id, error));
        } else if !grid.contains(&0) {
            let mut bound = SmallVec::<[Bound; 8]>::new();
            for (given, binding) in given.iter().zip(&kernel.bindings) {
                bound.push(given.bind(scope, binding));
            }
            for resource in resources.into_iter().flatten().flatten() {
                let is_written = resource.is_written();
                let input = with_stack(|stack| {
                    stack.bring_resource(scope.id, resource, DType::U32, Shape::default())
                });
                bound.push(Bound::Resource(input, is_written));
            }
            bound.extend(indirect.map(|grid| Bound::Read(grid.handle)));
            let grid = grid.map(|size| size as u32);
            let invocation = Invocation { shader: &kernel.shader, grid, args: &args };
            written = with_stack(|stack| stack.dispatch(scope.id, invocation, &bound));
            if bound.iter().any(|it| matches!(it, Bound::Resource(_, true))) {
                // A failure stays with the scope, which reports it.
                let _ = with_stack(|stack| stack.show_effects(scope.id));
            }
        }
        std::array::from_fn(|position| {
            let at = results[position];
            match written.get(at) {
                Some(&Some(result)) if given[at].describe().1.numel() > 0 => Temp::new(result),
                _ => given[at].contents(scope),
            }
        })
    }
}

impl<'s> Given<'s> {
    fn describe(self) -> (DType, Shape) {
        match self {
            Self::Read(value) | Self::Update(value) => (value.dtype(), value.shape()),
            Self::New { dtype, shape, .. } => (dtype, shape),
        }
    }

    /// What it holds before the kernel runs.
    #[track_caller]
    fn contents(self, scope: Scope<'s>) -> Temp<'s> {
        match self {
            Self::Read(value) | Self::Update(value) => scope.bring(value.into()),
            Self::New { dtype, shape, .. } => scope.constant(Scalar::Int(0), dtype, shape),
        }
    }

    #[track_caller]
    fn bind(self, scope: Scope<'s>, binding: &Binding) -> Bound {
        let (dtype, shape) = self.describe();
        match self {
            // A binding cannot be empty. The shader is told a length of 0, and leaves this alone.
            _ if shape.numel() == 0 => Bound::New(dtype, [binding.storage.least_numel()].into()),
            Self::Read(_) => Bound::Read(self.contents(scope).handle),
            Self::New { zeroed: false, .. } => Bound::New(dtype, shape),
            Self::Update(_) | Self::New { .. } => Bound::Update(self.contents(scope).handle),
        }
    }
}

/// Why the device cannot run a call, if it cannot.
fn refusal(name: &'static str, scope: Scope, grid: [usize; 3], given: &[Given]) -> Option<Error> {
    let device = scope.device();
    let executor = device.executor();
    let most = executor.gpu.limits.max_compute_workgroups_per_dimension;
    let limit = u64::from(executor.target().page_bytes);
    let sizes = given.iter().map(|given| given.describe());
    let bytes =
        sizes.map(|(dtype, shape)| (shape.numel() as u64).saturating_mul(dtype.size() as u64));
    let reason = match bytes.max() {
        Some(bytes) if bytes > limit => {
            format!(
                "a tensor has {bytes} bytes, and this device binds at most {limit}; call it on parts"
            )
        }
        _ if grid.iter().any(|&size| size > most as usize) => {
            format!(
                "the grid has {grid:?} workgroups, and this device allows {most} along each axis"
            )
        }
        _ => return None,
    };
    Some(Error::Kernel { name, position: None, reason })
}

/// The bits of a number in a uniform, unless it is a fraction or out of range for an integer.
fn bits(number: f64, dtype: DType) -> Option<u32> {
    match dtype {
        DType::I32 => {
            (f64::from(number as i32) == number).then_some((number as i32).cast_unsigned())
        }
        DType::U32 => (f64::from(number as u32) == number).then_some(number as u32),
        DType::F16 => Some(half::f16::from_f64(number).to_bits().into()),
        _ => Some((number as f32).to_bits()),
    }
}

impl fmt::Debug for Dispatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dispatch").field("kernel", &self.kernel.shader.name).finish_non_exhaustive()
    }
}
