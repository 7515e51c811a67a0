//! A whole kernel, and the assembly of its source.

use crate::binding::Usage;
use crate::template::Vars;
use crate::{
    Addressing, Attention, Binding, Body, CooperativeLinear, DType, Destination, Expr, Level,
    Linear, MatrixUnits, Program, QuadLayout, Space, Template, Width, math, wgsl,
};

/// The argument words that end every kernel's: a 0 that no compiler can see, and the first of the
/// workgroups that are dispatched.
pub const LAST_ARGS: [&str; 2] = ["zero", "first_workgroup"];

/// Everything that decides a kernel's source. Equal kernels share a pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelSpec {
    /// How threads are laid over the work.
    pub body: Body,
    /// What each element computes.
    pub programs: Vec<Program>,
    /// The tensors, in binding order.
    pub bindings: Vec<Binding>,
    /// The number of argument words: the body's parameters, the programs' words, and [`LAST_ARGS`].
    pub arg_words: u16,
    /// Where the argument words are.
    pub arg_space: ArgSpace,
    /// What the kernel may use of the device.
    pub features: Features,
}

/// What a device offers that changes a kernel's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Features {
    /// The size of a full page of a binding: a multiple of 16.
    pub page_bytes: u32,
    /// Whether the device has subgroup operations.
    pub subgroups: bool,
    /// Whether the device has the type `f16`. Without it, halves are packed in words.
    pub f16: bool,
    /// The device's matrix units, if they are in use.
    pub matrix_units: Option<MatrixUnits>,
    /// Whether the device can add to an `f32` atomically.
    pub float_atomics: bool,
    /// Whether the kernel's addresses divide by [reciprocals](crate::reciprocal), in products of 64 bits.
    pub reciprocals: bool,
    /// Whether long loops stay loops. FXC takes many seconds over the unrolled ones.
    pub rolled_loops: bool,
    /// Whether a thread has only about 128 registers, and so loads nothing ahead of its use.
    pub lean: bool,
    /// Whether an access outside a binding is reported, in one more binding after the last page.
    pub bounds_checks: bool,
}

impl Features {
    /// Whether the device is known to convert to `f16` by rounding to the nearest, which WGSL does not promise.
    pub fn rounds_natively(matrix_units: Option<MatrixUnits>) -> bool {
        matrix_units == Some(MatrixUnits::Tiles16)
    }
}

/// Where a kernel finds its argument words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ArgSpace {
    /// In immediate data.
    Immediate,
    /// In a uniform buffer, bound after the last page.
    Uniform,
}

impl KernelSpec {
    /// The number of bindings that the kernel's tensors and textures take.
    pub fn pages(&self) -> u32 {
        self.bindings.iter().map(|binding| binding.pages()).sum()
    }

    /// How many of those are buffers.
    pub fn buffer_pages(&self) -> u32 {
        let buffers = self.bindings.iter().filter(|it| matches!(it.space, Space::Pages(_)));
        buffers.map(|binding| binding.pages()).sum()
    }

    /// The number of bindings before the arguments, with the one for reports.
    pub fn storage_bindings(&self) -> u32 {
        self.pages() + u32::from(self.features.bounds_checks)
    }

    /// The kernel's source, with the entry point `main`.
    ///
    /// The kernel reads and writes only inside its bindings, and every loop ends, provided that the argument words
    /// describe the tensors that are bound.
    pub fn wgsl(&self) -> String {
        let Features { bounds_checks, reciprocals, matrix_units, .. } = self.features;
        let vars = Vars::default()
            .set_each(["CHECKED", "RECIPROCALS"], [bounds_checks, reciprocals])
            .set("PAGES", self.pages());
        let mut source = self.args() + &vars.render(wgsl::common::ENTRY);
        let (mut page, mut types) = (0, Vec::new());
        for (position, (binding, usage)) in self.bindings.iter().zip(self.usages()).enumerate() {
            let (functions, own) = binding.wgsl(position, page, usage, self.features);
            source += &functions;
            types.push(own);
            page += binding.pages();
        }
        source += &self.body.wgsl(&self.programs, &types, self.features);
        let rounds_natively = Features::rounds_natively(matrix_units) && self.has_native_halves();
        let own = if rounds_natively { wgsl::common::NATIVE_ROUNDING } else { "" };
        self.directives() + &math::linked(&source, own)
    }

    /// Whether the kernel uses the type `f16`.
    pub fn has_native_halves(&self) -> bool {
        self.features.f16 && self.bindings.iter().any(|binding| binding.dtype == DType::F16)
    }

    /// Whether the kernel adds to an `f32` atomically.
    pub fn has_float_atomics(&self) -> bool {
        let mut stores = self.programs.iter().flat_map(|program| &program.stores);
        self.features.float_atomics
            && stores.any(|store| {
                matches!(store.to, Destination::ScatterAdd(_))
                    && self.bindings[usize::from(store.binding)].dtype == DType::F32
            })
    }

    fn directives(&self) -> String {
        let mut directives = String::new();
        if self.has_native_halves() {
            directives += "enable f16;\n";
        }
        if self.body.is_cooperative() {
            if self.features.matrix_units != Some(MatrixUnits::Emulated) {
                directives += "enable wgpu_cooperative_matrix;\n";
            }
            // naga takes a subgroup's own fragment for a sign of divergence.
            directives += "diagnostic(off, derivative_uniformity);\n";
        }
        directives
    }

    /// The name of each argument word.
    pub(crate) fn arg_names(&self) -> Vec<String> {
        let named = self.body.param_names();
        let numbered = usize::from(self.arg_words) - named.len() - LAST_ARGS.len();
        let numbered = (0..numbered).map(|at| format!("a{at}"));
        let names = named.iter().map(|&name| name.to_owned()).chain(numbered);
        names.chain(LAST_ARGS.map(str::to_owned)).collect()
    }

    fn args(&self) -> String {
        let fields: String =
            self.arg_names().iter().map(|name| format!("    {name}: u32,\n")).collect();
        let space = match self.arg_space {
            ArgSpace::Immediate => "var<immediate>".to_owned(),
            ArgSpace::Uniform => {
                format!("@group(0) @binding({}) var<uniform>", self.storage_bindings())
            }
        };
        format!("struct Args {{\n{fields}}}\n{space} args: Args;\n")
    }

    fn usages(&self) -> Vec<Usage> {
        let mut usages = vec![Usage::default(); self.bindings.len()];
        if let Body::Bundle(parts) = &self.body {
            for part in parts {
                for (&at, own) in part.bindings.iter().zip(part.kernel.usages()) {
                    usages[usize::from(at)] = usages[usize::from(at)].and(own);
                }
            }
            return usages;
        }
        for program in &self.programs {
            let whole_quads = |access: Addressing, level| {
                program.width == Width::Quad
                    && level == Level::Element
                    && access.run() == QuadLayout::Contiguous
            };
            for value in &program.values {
                if let Expr::Load(binding, access) | Expr::LoadByColumn(binding, access) =
                    value.expr
                {
                    usages[usize::from(binding)].quads |= whole_quads(access, value.level);
                }
            }
            for store in &program.stores {
                let usage = &mut usages[usize::from(store.binding)];
                let quads = matches!(store.to, Destination::Own(access) if whole_quads(access, store.level));
                usage.adds |= matches!(store.to, Destination::ScatterAdd(_));
                usage.quads |= quads;
                usage.scalar_stores |= !quads;
            }
        }
        for binding in self.body.quad_bindings(self.programs[0].width) {
            usages[usize::from(binding)].quads = true;
        }
        if let Body::Template(Template { octets: Some(binding), .. }) = self.body {
            let usage = &mut usages[usize::from(binding)];
            (usage.quads, usage.octets) = (true, true);
        }
        if let Body::Attention(Attention { operands, in_octets: true, .. }) = self.body {
            operands[1..].iter().for_each(|it| usages[usize::from(it.binding)].octets = true);
        }
        if let Body::Template(Template { fragments: Some(binding), .. }) = self.body {
            usages[usize::from(binding)].quads =
                !self.features.matrix_units.is_some_and(MatrixUnits::needs_scalars);
        }
        if let Body::Matmul { operands, .. }
        | Body::Linear(Linear { operands, .. })
        | Body::CooperativeLinear(CooperativeLinear { operands, .. }) = &self.body
        {
            for operand in operands {
                usages[usize::from(operand.binding)].octets |= operand.run == 8;
            }
        }
        usages
    }
}

#[cfg(test)]
mod tests {
    use naga::back::spv;
    use naga::valid::{ValidationFlags, Validator};

    use crate::*;

    /// No adapter without matrix units ever compiles the kernels for them, so they are translated here.
    #[test]
    fn kernels_for_matrix_units_translate_and_fit_the_memory_that_they_claim() {
        let matrix = |binding, along_k, run| {
            let (batch, line, step) = (Addressing::Flat, Addressing::Flat, Addressing::Flat);
            MatrixOperand { binding, batch, line, step, along_k, run, packing: None, padded: None }
        };
        let tile = Tile {
            unit: Unit::Subgroup,
            units: [2, 2],
            blocks: [2, 3],
            slices: 1,
            depth: 64,
            dense: false,
        };
        let products = [(1, 4, Width::Scalar), (4, 8, Width::Quad), (8, 1, Width::Quad)];
        let products = products.map(|(left, right, width)| {
            let operands = [matrix(0, true, left), matrix(1, false, right)];
            (
                Body::Matmul { operands, tile, whole: left == 4, by_rows: false, prologue: None },
                width,
                tile.workgroup_bytes(),
            )
        });
        let attentions = [4, 12, 16, 32].into_iter().flat_map(|quads| {
            let operands = [0, 1, 1].map(|binding| Heads { binding, origin: Addressing::Flat });
            let forms = Form::ranked(100, quads, 48 << 10, true);
            forms.map(move |form| {
                let (in_octets, role) = (matches!(form, Form::Resident { .. }), Role::Whole);
                let (mask, args, has_window) = (None, 0, false);
                let attention =
                    Attention { operands, mask, args, has_window, quads, in_octets, form, role };
                (Body::Attention(attention), Width::Quad, 48 << 10)
            })
        });
        for (body, width, claimed) in attentions.chain(products) {
            let (dtype, level) = (DType::F16, Level::Element);
            let program = Program {
                values: vec![Instruction { expr: Expr::Product, dtype, level }],
                stores: vec![Store {
                    binding: 2,
                    to: Destination::Own(Addressing::Flat),
                    value: 0,
                    level,
                }],
                width,
                halved: false,
            };
            let kernel = KernelSpec {
                body,
                programs: vec![program],
                bindings: vec![Binding { dtype, space: Space::Pages(1) }; 3],
                arg_words: 16,
                arg_space: ArgSpace::Immediate,
                features: Features {
                    page_bytes: 1 << 20,
                    subgroups: true,
                    f16: true,
                    matrix_units: Some(MatrixUnits::Tiles16),
                    float_atomics: false,
                    reciprocals: false,
                    rolled_loops: false,
                    lean: false,
                    bounds_checks: false,
                },
            };
            let source = kernel.wgsl();
            let module = naga::front::wgsl::parse_str(&source)
                .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
            let info = Validator::new(ValidationFlags::all(), spv::supported_capabilities())
                .validate(&module)
                .unwrap();
            spv::write_vec(&module, &info, &Default::default(), None).unwrap();
            let shared = module
                .global_variables
                .iter()
                .filter(|(_, global)| global.space == naga::AddressSpace::WorkGroup);
            let bytes: u32 =
                shared.map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx())).sum();
            assert!(bytes <= claimed, "{:?} takes {bytes} bytes", kernel.body);
        }
    }
}
