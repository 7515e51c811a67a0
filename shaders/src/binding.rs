//! A tensor's memory as a kernel sees it: typed `load` and `store` functions over its pages.

use crate::template::Vars;
use crate::{DType, Features, TexelAccess, Texels, wgsl};

/// A tensor that is bound to a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    /// The type of its elements.
    pub dtype: DType,
    /// Where its elements are.
    pub space: Space,
}

/// The memory behind a [`Binding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// This many storage bindings: more than one when the tensor is past the binding limit.
    Pages(u8),
    /// This many quads of workgroup memory, which the kernel fills itself.
    Workgroup(u32),
    /// A texture.
    Texture(Texels),
}

/// How a kernel uses a binding, which decides the type that it is declared with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) quads: bool,
    /// Halves that a product reads in eights. Nothing stores to a product's operand.
    pub(crate) octets: bool,
    pub(crate) scalar_stores: bool,
    pub(crate) adds: bool,
}

/// The types that a binding's `fetch` and `fetch4` give. They have to be spelt out: with an alias, naga writes HLSL that
/// declares one function twice.
#[derive(Clone, Default)]
pub(crate) struct FetchTypes {
    pub(crate) element: String,
    pub(crate) quad: String,
}

impl Usage {
    /// The usage of a binding that two kernels share.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            quads: self.quads | other.quads,
            octets: self.octets | other.octets,
            scalar_stores: self.scalar_stores | other.scalar_stores,
            adds: self.adds | other.adds,
        }
    }
}

impl Binding {
    /// The bindings that the tensor takes.
    pub fn pages(self) -> u32 {
        match self.space {
            Space::Pages(pages) => pages.into(),
            Space::Workgroup(_) => 0,
            Space::Texture(texels) => (texels.access != TexelAccess::Render).into(),
        }
    }

    /// Declares the binding at `position`, whose first page has the number `first_page`.
    pub(crate) fn wgsl(
        self,
        position: usize,
        first_page: u32,
        usage: Usage,
        features: Features,
    ) -> (String, FetchTypes) {
        let texels = if let Space::Texture(texels) = self.space { Some(texels) } else { None };
        if texels.is_some_and(|it| it.access != TexelAccess::Load) {
            // The body declares the texture that it writes.
            return Default::default();
        }
        // Writing one component of a vector may rewrite the others, which belong to other threads.
        let quads = usage.quads && !usage.scalar_stores;
        let register = self.dtype.register();
        let half = self.dtype == DType::F16 && self.pages() > 0;
        let packed = half && !features.f16;
        let scalar = if half { "f16" } else { register };
        let (raw, elements) = match (packed, quads) {
            _ if usage.octets => ("vec4u".to_owned(), 8),
            (false, true) => (format!("vec4<{scalar}>"), 4),
            (false, false) => (scalar.to_owned(), 1),
            (true, true) => ("vec2u".to_owned(), 4),
            (true, false) => ("u32".to_owned(), 2),
        };
        let in_words = usage.octets || (packed && quads);
        let quad = match quads {
            _ if in_words => "vec2u".to_owned(),
            true => raw.clone(),
            false => format!("vec4<{register}>"),
        };
        let raw_bytes = elements * self.dtype.size() as u32;
        let atomic = usage.adds || (packed && usage.scalar_stores);
        let adds_at_once = usage.adds && (features.float_atomics || self.dtype != DType::F32);
        let word = if adds_at_once { register } else { "u32" };
        let element = if quads {
            &quad
        } else if atomic {
            word
        } else {
            &raw
        }
        .to_owned();
        let functions = (texels.map_or_else(Vars::default, |it| it.vars(Vars::default())))
            .set_each(
                ["TEXTURE", "WRITABLE"],
                [texels.is_some(), texels.is_none() && !usage.octets],
            )
            .set("ROUNDS", half)
            .set("B", position)
            .set("FIRST_PAGE", first_page)
            .set("PAGES", self.pages())
            .set("LAST", self.pages().saturating_sub(1))
            .set("SHARED", self.pages() == 0)
            .set("SHARED_QUADS", if let Space::Workgroup(quads) = self.space { quads } else { 0 })
            .set("PAGE_LENGTH", features.page_bytes / raw_bytes)
            .set("T", register)
            .set("STORED", if atomic { format!("atomic<{word}>") } else { raw.clone() })
            .set("ADDS_AT_ONCE", adds_at_once)
            .set("RAW", &raw)
            .set("FETCHED", &element)
            .set("QUADS", quads)
            .set("QUAD", &quad)
            .set("OCTETS", usage.octets)
            .set("IN_WORDS", in_words)
            .set("HALF", packed)
            .set("WORD", word)
            .set_each(["ATOMIC", "ATOMIC_HALVES"], [atomic, atomic && packed])
            .set("CHECKED", features.bounds_checks)
            .render(wgsl::common::BINDING);
        (functions, FetchTypes { element, quad })
    }
}
