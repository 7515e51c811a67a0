//! Checks a user's shader, and finds what a call of it has to give.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use rustc_hash::FxHashMap;
use torch_shaders::DType;
use wgpu::Features;
use wgpu::naga::valid::{Capabilities, GlobalUse, ModuleInfo, ValidationFlags, Validator};
use wgpu::naga::{
    AddressSpace, EntryPoint, Expression, GlobalVariable, Handle, Module, ShaderStage, Span,
    StorageAccess, TypeInner, front,
};

use super::rewrite::{Numbering, rewrite, tokens};
use super::types::{Storage, numbers};
use crate::error::{Error, Result};
use crate::util::{Cache, lock};
use torch_plan::MAX_ARG_BYTES;
use torch_plan::Shader;

const MAX_UNIFORM_BYTES: usize = MAX_ARG_BYTES as usize - 4 * Shader::LENGTH_WORDS;

/// The most tensors, textures and samplers of one kernel.
const MAX_BINDINGS: usize = 16;

/// A shader and its interface.
pub(super) struct Checked {
    pub(super) shader: Arc<Shader>,
    /// In the order of the shader's bindings.
    pub(super) bindings: Vec<Binding>,
    /// Its textures and samplers, which come after those.
    pub(super) resources: Vec<(String, wgpu::BindingType)>,
    pub(super) uniforms: Vec<Member>,
    pub(super) workgroup_size: [u32; 3],
}

/// A storage binding.
pub(super) struct Binding {
    pub(super) name: String,
    /// Its type as the source spells it.
    pub(super) spelled: String,
    pub(super) writable: bool,
    /// Whether the entry point could change it.
    pub(super) is_written: bool,
    pub(super) storage: Storage,
    at: Option<usize>,
}

/// A member of the uniform, or all of one that is no struct.
pub(super) struct Member {
    pub(super) name: String,
    /// The byte offset and type of each.
    pub(super) numbers: Vec<(usize, DType)>,
    at: Option<usize>,
}

/// A shader to check, and what it has to fit.
pub(super) struct Request<'a> {
    pub(super) name: &'static str,
    pub(super) source: &'a str,
    pub(super) entry_point: Option<&'a str>,
    pub(super) replaces: Option<&'a Checked>,
    pub(super) features: Features,
    pub(super) limits: &'a wgpu::Limits,
    pub(super) max_tensors: u32,
}

fn start(span: Span) -> Option<usize> {
    span.to_range().map(|range| range.start)
}

/// Whether a function of this name may be called only where all threads take the same branches.
fn needs_uniformity(name: &str) -> bool {
    ["workgroupBarrier", "storageBarrier", "textureBarrier", "workgroupUniformLoad"].contains(&name)
        || name.starts_with("subgroup")
        || name.starts_with("quad")
            && ["Broadcast", "Swap"].iter().any(|kind| name[4..].starts_with(kind))
}

fn name_of(global: &GlobalVariable) -> &str {
    global.name.as_deref().unwrap_or_default()
}

impl Request<'_> {
    pub(super) fn check(&self) -> Result<Checked> {
        let module = front::wgsl::parse_str(self.source).map_err(|error| {
            let at = error.labels().find_map(|(span, _)| start(span));
            self.error(at, error.message().to_owned())
        })?;
        let (position, entry) = self.entry(&module)?;
        self.check_workgroup(entry)?;
        let info = self.validate(&module)?;

        // With one entry point, code that stops using a binding does not change the calls.
        let alone = module.entry_points.len() == 1;
        let resources = module.global_variables.iter().filter(|(_, global)| {
            global.binding.is_some() || global.space == AddressSpace::Immediate
        });
        let (given, others): (Vec<_>, Vec<_>) = resources.partition(|&(handle, global)| {
            alone || !info.get_entry_point(position)[handle].is_empty() || self.had(&module, global)
        });

        let (mut bindings, mut resources, mut uniform) = (Vec::new(), Vec::new(), None);
        for &(handle, global) in &given {
            let (name, at) = (name_of(global), start(module.global_variables.get_span(handle)));
            let refused = |why: &str| self.error(at, format!("`{name}` cannot be bound: {why}"));
            match global.space {
                AddressSpace::Storage { .. } if bindings.len() == self.max_tensors as usize => {
                    let limit = self.max_tensors;
                    return Err(refused(&format!("this device allows {limit} storage bindings")));
                }
                AddressSpace::Storage { .. } | AddressSpace::Handle
                    if bindings.len() + resources.len() == MAX_BINDINGS =>
                {
                    return Err(refused(&format!(
                        "a kernel has at most {MAX_BINDINGS} tensors, textures and samplers"
                    )));
                }
                AddressSpace::Handle => {
                    let ty = super::resources::binding_type(
                        &module,
                        info.get_entry_point(position),
                        handle,
                    );
                    resources.push((name.to_owned(), ty.map_err(refused)?));
                }
                AddressSpace::Storage { access } => bindings.push(Binding {
                    name: name.to_owned(),
                    spelled: self.spelled_type(at),
                    writable: access.contains(StorageAccess::STORE),
                    is_written: !(GlobalUse::READ | GlobalUse::QUERY)
                        .contains(info.get_entry_point(position)[handle]),
                    storage: Storage::of(&module, global.ty).map_err(|why| refused(&why))?,
                    at,
                }),
                AddressSpace::Uniform if uniform.is_none() => {
                    uniform = Some(members(&module, global, at).map_err(|why| refused(&why))?);
                }
                AddressSpace::Uniform => {
                    return Err(refused("a kernel has one uniform; make a struct of them"));
                }
                _ => {
                    return Err(refused(
                        "a kernel has only `storage` and `uniform` variables, textures and samplers",
                    ));
                }
            }
        }
        let (uniforms, uniform_bytes) = uniform.unwrap_or_default();

        let count = (bindings.len() + resources.len()) as u32;
        let number_of = |name: &str| {
            let mut names =
                bindings.iter().map(|it| &it.name).chain(resources.iter().map(|it| &it.0));
            names.position(|it| it == name).map(|at| at as u32)
        };
        let own = given
            .iter()
            .map(|(_, it)| (name_of(it), (0, number_of(name_of(it)).unwrap_or(count + 1))));
        // What only other entry points use goes in a group that is never bound.
        let apart = others.iter().filter(|(_, global)| global.binding.is_some());
        let apart = (0..).zip(apart).map(|(at, (_, global))| (name_of(global), (1, at)));
        let words = tokens(self.source);
        let keeps_access = words.iter().any(|word| needs_uniformity(word.text));
        let read_only = (0..).zip(&bindings).filter(|(_, it)| keeps_access && !it.writable);
        let read_only = read_only.map(|(at, _)| 1 << at).sum();
        let numbering = Numbering {
            keeps_access,
            bindings: own.chain(apart).collect(),
            lengths: self.lengths(&module, number_of)?,
            lengths_at: count,
        };
        let source = rewrite(self.source, &numbering);
        let shader = Arc::new(Shader {
            id: identify(self.name, &entry.name, &source),
            name: self.name,
            source,
            entry_point: entry.name.clone(),
            bindings: count,
            has_resources: !resources.is_empty(),
            read_only,
            arg_words: (Shader::LENGTH_WORDS + uniform_bytes.div_ceil(4)) as u32,
            racy: !resources.is_empty() || words.iter().any(|token| token.text == "atomic"),
        });
        let checked =
            Checked { shader, bindings, resources, uniforms, workgroup_size: entry.workgroup_size };
        self.replaces.map_or(Ok(()), |old| self.check_same_calls(old, &checked))?;
        Ok(checked)
    }

    /// `at` is an offset into the source.
    fn error(&self, at: Option<usize>, reason: String) -> Error {
        let position = at.and_then(|at| self.source.get(..at)).map(|before| {
            let line = before.rsplit('\n').next().unwrap_or_default();
            (before.matches('\n').count() as u32 + 1, line.chars().count() as u32 + 1)
        });
        Error::Kernel { name: self.name, position, reason }
    }

    fn validate(&self, module: &Module) -> Result<ModuleInfo> {
        // The device has the last word. These are checked here, where a fault has a position.
        let mut capabilities = Capabilities::all();
        for (capability, feature) in [
            (Capabilities::SHADER_FLOAT16, Features::SHADER_F16),
            (Capabilities::FLOAT64, Features::SHADER_F64),
            (Capabilities::SHADER_INT64, Features::SHADER_INT64),
            (Capabilities::SHADER_FLOAT32_ATOMIC, Features::SHADER_FLOAT32_ATOMIC),
            (Capabilities::SUBGROUP, Features::SUBGROUP),
        ] {
            capabilities.set(capability, self.features.contains(feature));
        }
        // Binding numbers are about to be replaced, so they may collide.
        let flags = ValidationFlags::all() - ValidationFlags::BINDINGS;
        Validator::new(flags, capabilities).validate(module).map_err(|error| {
            let first: &dyn std::error::Error = error.as_inner();
            let causes = std::iter::successors(Some(first), |cause| cause.source());
            let causes: Vec<_> = causes.map(ToString::to_string).collect();
            // The spans run from the function down to the expression.
            let at = error.spans().filter_map(|&(span, _)| start(span)).last();
            self.error(at, causes.join(": "))
        })
    }

    fn entry<'m>(&self, module: &'m Module) -> Result<(usize, &'m EntryPoint)> {
        let all = module.entry_points.iter().enumerate();
        let all: Vec<_> = all.filter(|(_, entry)| entry.stage == ShaderStage::Compute).collect();
        let named = |name: &str| all.iter().find(|(_, entry)| entry.name == name).copied();
        let names: Vec<_> = all.iter().map(|(_, entry)| &entry.name).collect();
        match (self.entry_point, &all[..]) {
            (_, []) => Err("it has no `@compute` function".to_owned()),
            (None, &[only]) => Ok(only),
            (None, _) => Err(format!(
                "its `@compute` functions are {names:?}; pick one with `with_entry_point`"
            )),
            (Some(name), _) => named(name)
                .ok_or_else(|| format!("its `@compute` functions are {names:?}, not {name:?}")),
        }
        .map_err(|reason| self.error(None, reason))
    }

    fn check_workgroup(&self, entry: &EntryPoint) -> Result<()> {
        let (size, limits) = (entry.workgroup_size, self.limits);
        let threads = limits.max_compute_invocations_per_workgroup;
        let most = [
            limits.max_compute_workgroup_size_x,
            limits.max_compute_workgroup_size_y,
            limits.max_compute_workgroup_size_z,
        ];
        let reason = if entry.workgroup_size_overrides.is_some() {
            "its workgroup size is an `override`; make that a `const`".to_owned()
        } else if size.iter().zip(most).any(|(&size, most)| size > most)
            || size.into_iter().fold(1, u32::saturating_mul) > threads
        {
            format!(
                "its workgroup size is {size:?}, and this device allows {most:?} and {threads} threads in all"
            )
        } else {
            return Ok(());
        };
        let tokens = tokens(self.source);
        let function =
            tokens.windows(2).position(|two| two[0].text == "fn" && two[1].text == entry.name);
        let attribute =
            tokens[..function.unwrap_or(0)].iter().rfind(|it| it.text == "workgroup_size");
        Err(self.error(attribute.map(|token| token.at), reason))
    }

    /// Whether the calls of the shader that this replaces give `global`.
    fn had(&self, module: &Module, global: &GlobalVariable) -> bool {
        self.replaces.is_some_and(|old| match global.space {
            AddressSpace::Uniform => members(module, global, None).is_ok_and(|(new, _)| {
                new.iter().map(|it| &it.name).eq(old.uniforms.iter().map(|it| &it.name))
            }),
            AddressSpace::Handle => old.resources.iter().any(|it| it.0 == name_of(global)),
            _ => old.bindings.iter().any(|binding| binding.name == name_of(global)),
        })
    }

    /// The type in the declaration that starts at `at`.
    fn spelled_type(&self, at: Option<usize>) -> String {
        let tokens = tokens(&self.source[at.unwrap_or(0)..]);
        let parts = tokens.iter().map(|token| token.text).skip_while(|&text| text != ":").skip(1);
        parts.take_while(|&text| text != ";").collect::<String>().replace(',', ", ")
    }

    /// Finds each `arrayLength` of a binding that `number_of` knows.
    fn lengths(
        &self,
        module: &Module,
        number_of: impl Fn(&str) -> Option<u32>,
    ) -> Result<FxHashMap<usize, u32>> {
        let functions = module.functions.iter().map(|(_, function)| function);
        let mut lengths = FxHashMap::default();
        for function in functions.chain(module.entry_points.iter().map(|entry| &entry.function)) {
            let expressions = &function.expressions;
            let root = |mut pointer: Handle<Expression>| loop {
                match expressions[pointer] {
                    Expression::AccessIndex { base, .. } => pointer = base,
                    Expression::GlobalVariable(global) => break Some(global),
                    _ => break None,
                }
            };
            for (handle, expression) in expressions.iter() {
                let Expression::ArrayLength(pointer) = *expression else { continue };
                let at = start(expressions.get_span(handle));
                let (Some(at), Some(global)) = (at, root(pointer)) else {
                    let reason =
                        "`arrayLength` has to name its binding; pass the length in instead";
                    return Err(self.error(at, reason.to_owned()));
                };
                lengths.extend(
                    number_of(name_of(&module.global_variables[global])).map(|number| (at, number)),
                );
            }
        }
        Ok(lengths)
    }

    fn check_same_calls(&self, old: &Checked, new: &Checked) -> Result<()> {
        let changed =
            differences(new, old).next().map(|(name, at)| (name, at, "is new or has changed"));
        let gone = || differences(old, new).next().map(|(name, _)| (name, None, "is gone"));
        changed.or_else(gone).map_or(Ok(()), |(name, at, how)| {
            Err(self.error(
                at,
                format!(
                    "`{name}` {how}, so the program's calls would not fit; make a new `Kernel`"
                ),
            ))
        })
    }
}

/// The bindings and uniforms of `a` that `b` does not take in the same way, each with its place.
fn differences<'a>(
    a: &'a Checked,
    b: &'a Checked,
) -> impl Iterator<Item = (&'a str, Option<usize>)> {
    let same_binding = |x: &Binding, y: &Binding| {
        (&x.name, x.writable, &x.storage) == (&y.name, y.writable, &y.storage)
    };
    let same_member = |x: &Member, y: &Member| {
        x.name == y.name && x.numbers.iter().map(|it| it.1).eq(y.numbers.iter().map(|it| it.1))
    };
    let bindings =
        a.bindings.iter().filter(move |x| !b.bindings.iter().any(|y| same_binding(x, y)));
    let uniforms = a.uniforms.iter().filter(move |x| !b.uniforms.iter().any(|y| same_member(x, y)));
    let resources =
        a.resources.iter().filter(|it| !b.resources.contains(it)).map(|it| (&*it.0, None));
    bindings
        .map(|it| (&*it.name, it.at))
        .chain(uniforms.map(|it| (&*it.name, it.at)))
        .chain(resources)
}

/// The members of a uniform, and its size.
fn members(
    module: &Module,
    global: &GlobalVariable,
    at: Option<usize>,
) -> Result<(Vec<Member>, usize), String> {
    let inner = &module.types[global.ty].inner;
    let bytes = inner.size(module.to_ctx()) as usize;
    if bytes > MAX_UNIFORM_BYTES {
        return Err(format!(
            "it has {bytes} bytes, and a uniform may have {MAX_UNIFORM_BYTES}; use a tensor"
        ));
    }
    let member = |name: &Option<String>, ty, offset: u32| {
        let mut member = Member { name: name.clone().unwrap_or_default(), numbers: Vec::new(), at };
        numbers(module, ty, offset as usize, &mut member.numbers).map(|()| member)
    };
    let members = match inner {
        TypeInner::Struct { members, .. } => {
            members.iter().map(|it| member(&it.name, it.ty, it.offset)).collect::<Result<_, _>>()?
        }
        _ => vec![member(&global.name, global.ty, 0)?],
    };
    Ok((members, bytes))
}

/// A number that no other shader has, and that a recent equal one had too.
fn identify(name: &'static str, entry_point: &str, source: &str) -> u64 {
    type Key = (&'static str, String, String);
    static KNOWN: LazyLock<Mutex<Cache<Key, u64>>> = LazyLock::new(|| Mutex::new(Cache::new(256)));
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (key, mut known) = ((name, entry_point.to_owned(), source.to_owned()), lock(&KNOWN));
    known.get(&key).unwrap_or_else(|| {
        let id = NEXT.fetch_add(1, Relaxed);
        known.insert(key, id);
        id
    })
}
