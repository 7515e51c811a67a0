//! All of the library's WGSL templates, in a folder for each primitive. `common/` has what kernels share.
//!
//! `conv/direct.wgsl` is [`conv::DIRECT`]. [`Vars`](crate::Vars) fills a template in.

/// Declares a module for each folder, with a constant for each template. A file with no name is only included by others.
macro_rules! templates {
    ($($visibility:vis $folder:ident { $($($name:ident:)? $file:literal,)* })*) => {
        $(
            #[doc = concat!("The templates in `", stringify!($folder), "/`.")]
            $visibility mod $folder {$($(
                #[doc = concat!("`", $file, ".wgsl`")]
                $visibility const $name: &str =
                    include_str!(concat!(stringify!($folder), "/", $file, ".wgsl"));
            )?)*}
        )*

        /// Each template, with its path as `#include` spells it.
        pub(crate) const ALL: &[(&str, &str)] = &[$($((
            concat!(stringify!($folder), "/", $file),
            include_str!(concat!(stringify!($folder), "/", $file, ".wgsl")),
        ),)*)*];
    };
}

templates! {
    pub(crate) attention {
        BANDS: "bands",
        COOPERATIVE: "cooperative",
        DECODE: "decode",
        GRADIENT: "gradient",
        "gradient_rows",
        HELD: "held",
        HELD_GRADIENT: "held_gradient",
        JOIN: "join",
        JOIN_QUADS: "join_quads",
        PREFILL: "prefill",
        RESIDENT: "resident",
        RESIDENT_GRADIENT: "resident_gradient",
        SCORES: "scores",
    }
    pub(crate) common {
        BATCH_EPILOGUE: "batch_epilogue",
        BINDING: "binding",
        ENTRY: "entry",
        EPILOGUE: "epilogue",
        MATH: "math",
        NATIVE_ROUNDING: "native_rounding",
        TEAM: "team",
        TEAM_REDUCE: "team_reduce",
    }
    pub conv {
        BORDER: "border",
        BOUNDS: "bounds",
        COOPERATIVE: "cooperative",
        DIRECT: "direct",
        "cooperative_fetch",
        "cooperative_weights",
        FRAGMENTS: "fragments",
        PART: "part",
        "places",
        "sites",
        SMALL: "small",
        STAGED: "staged",
        WINOGRAD: "winograd",
        WINOGRAD_WEIGHTS: "winograd_weights",
    }
    pub fft {
        STOCKHAM: "stockham",
    }
    pub(crate) fragments {
        "emulation",
        "entry",
        "exchange",
        "factors",
        "results",
        "round",
        "shuffles",
        "sums",
        "tiles",
    }
    pub image {
        "plane",
        POOL: "pool",
        RESIZE: "resize",
    }
    pub linalg {
        CHOLESKY: "cholesky",
        EIGH: "eigh",
        ELIMINATION: "elimination",
        "item",
        "jacobi",
        SVD: "svd",
    }
    pub live {
        GRIDS: "grids",
    }
    pub(crate) map {
        MAIN: "main",
        PART: "part",
    }
    pub(crate) matmul {
        BLOCKS: "blocks",
        COOPERATIVE: "cooperative",
        COOPERATIVE_STAGE: "cooperative_stage",
        HELD_ROW: "held_row",
        INT8_DOT: "int8_dot",
        LINEAR: "linear",
        LINEAR_COOPERATIVE: "linear_cooperative",
        MATVEC: "matvec",
        OPERAND: "operand",
        PARTIALS: "partials",
        PROLOGUE: "prologue",
        TILE: "tile",
        TILE_EPILOGUE: "tile_epilogue",
        TILED: "tiled",
        TILED_STAGE: "tiled_stage",
    }
    pub mlp {
        COOPERATIVE: "cooperative",
        COOPERATIVE_LAYER: "cooperative_layer",
        INPUT: "input",
        THREADS: "threads",
        THREADS_LAYER: "threads_layer",
        WEIGHTS: "weights",
        WEIGHTS_LAYER: "weights_layer",
    }
    pub pooled {
        FIRST: "first",
        SECOND: "second",
        "team",
    }
    pub recurrent {
        START: "start",
        STEP: "step",
    }
    pub(crate) reduce {
        ROWS: "rows",
    }
    pub scan {
        SEGMENTS: "segments",
    }
    pub sort {
        MERGE: "merge",
        SPANS: "spans",
    }
    pub(crate) texture {
        DRAW: "draw",
        "load",
    }
    pub training {
        "block",
        MAIN: "main",
        MATRIX: "matrix",
        RESULT: "result",
        ROWS: "rows",
        STAGE: "stage",
        SUM: "sum",
        SUM_END: "sum_end",
        TOTAL: "total",
        WORK: "work",
    }
}
