//! A tensor's memory as a kernel sees it: typed `load` and `store` functions over its pages.

use crate::DType;
use crate::template::Vars;

/// One tensor bound to a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    /// The type of its elements.
    pub dtype: DType,
    /// How many storage bindings it takes: more than one when it is past the binding limit.
    pub pages: u8,
}

/// How a kernel uses a binding, which decides the type that it is declared with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) quads: bool,
    pub(crate) scalar_stores: bool,
    pub(crate) adds: bool,
}

impl Binding {
    /// Declares the binding at `position`, whose first page has the number `first_page`.
    pub(crate) fn wgsl(
        self,
        position: usize,
        first_page: u32,
        page_bytes: u32,
        usage: Usage,
    ) -> String {
        // Writing one component of a vector may rewrite the others, which belong to other threads.
        let quads = usage.quads && !usage.scalar_stores;
        let half = self.dtype == DType::F16;
        let atomic = usage.adds || (half && usage.scalar_stores);
        let register = self.dtype.register();
        let (cell, cell_bytes) = match (half, quads) {
            (false, true) => (format!("vec4<{register}>"), 16),
            (false, false) => (register.to_owned(), 4),
            (true, true) => ("vec2u".to_owned(), 8),
            (true, false) => ("u32".to_owned(), 4),
        };
        Vars::default()
            .set("B", position)
            .set("FIRST_PAGE", first_page)
            .set("PAGES", self.pages)
            .set("LAST", self.pages - 1)
            .set("PAGE_CELLS", page_bytes / cell_bytes)
            .set("T", register)
            .set("STORED", if atomic { "atomic<u32>" } else { &cell })
            .set("CELL", &cell)
            .set("QUADS", quads)
            .set("HALF", half)
            .set("ATOMIC", atomic)
            .render(include_str!("wgsl/binding.wgsl"))
    }
}
