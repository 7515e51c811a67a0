//! The macros, with their docs.

/// Turns an `Out<Temp>` into an `Out<Tensor>` in [`escape!`](crate::escape!).
///
/// Each type parameter is taken to be a tensor, or something that holds tensors; mark any other
/// `#[escape(plain)]`. Fields that name no tensor parameter are moved as they are. If the library
/// is not reached as `torch`, put `#[escape(crate = PATH)]` on the type.
///
/// ```
/// use torch::prelude::*;
///
/// #[derive(Escape)]
/// struct Stats<T> {
///     mean: T,
///     extremes: [T; 2],
///     count: usize,
/// }
///
/// let stats: Stats<Tensor> = scope!({
///     let x = torch::arange(5.0);
///     escape!(Stats { mean: x.mean(), extremes: [x.min(), x.max()], count: x.numel() })
/// });
/// assert_eq!((stats.mean.item::<f32>(), stats.count), (2.0, 5));
/// ```
pub use torch_macros::Escape;
/// Opens a span around a function, an `async fn`, or every method of an `impl` block.
///
/// A [profile](crate::profiler) charges each kernel to the spans that were open when its ops were
/// recorded. The span has the function's name, or `Type::method` in an `impl` block.
///
/// | Option | |
/// |---|---|
/// | `name = "…"` | The span's name; on an `impl` block, what stands for the type. |
/// | `crate = PATH` | The library, if it is not reached as `torch`. |
///
/// With no profiler running it costs one relaxed load and a branch. Without the `profiler` feature
/// it expands to the bare function. It may come before or after [`#[scoped]`](scoped).
///
/// ```
/// use torch::prelude::*;
///
/// #[profiled(name = "activation")]
/// fn swish(x: Temp) -> Temp {
///     x * x.sigmoid()
/// }
///
/// let (_, profile) = torch::profiler::profile(|| scope!({ escape!(swish(torch::randn([64]))) }));
/// assert_eq!(profile.key_averages().get("activation").unwrap().calls, 1);
/// ```
pub use torch_macros::profiled;
/// Makes a function's body a scope.
///
/// Parameters spelled `Tensor` or `&Tensor` are [`Temp`](crate::Temp)s in the body, and calls such
/// as `torch::randn(..)` make `Temp`s. Return what should survive through
/// [`escape!`](crate::escape!). A helper that takes `Temp`s needs no attribute.
///
/// | Option | |
/// |---|---|
/// | `try` | Gives failures as errors. The function returns a `Result` whose error is `From<torch::Error>`. |
/// | `budget = BYTES` | Fails before it dispatches if its arena and escapes need more. |
/// | `device = EXPR` | Runs on this device, which is the default inside it. |
/// | `crate = PATH` | The library, if it is not reached as `torch`. |
///
/// ```
/// use torch::prelude::*;
///
/// #[scoped(try, budget = 1 << 20)]
/// fn gram_sum(n: usize) -> torch::Result<Tensor> {
///     let x = torch::randn([n, n]);
///     Ok(escape!(x.matmul(x.t()).sum()))
/// }
///
/// assert!(gram_sum(16).is_ok());
/// assert!(matches!(gram_sum(1024), Err(torch::Error::OverBudget { .. })));
/// ```
///
/// `#[shape(…)]` on a parameter is a contract, with the entries of [`expect_shape!`](crate::expect_shape!). It is
/// checked on entry, and a conflict between known sizes in the body is a compile error.
///
/// ```
/// use torch::prelude::*;
///
/// #[scoped]
/// fn policy(#[shape(agents, 64)] seen: &Tensor, #[shape(64, hidden)] w: &Tensor) -> Tensor {
///     escape!(seen.matmul(w).relu() + torch::randn([agents, hidden]))
/// }
///
/// assert_eq!(policy(&torch::ones([5, 64]), &torch::ones([64, 3])).shape(), [5, 3]);
/// ```
pub use torch_macros::scoped;

/// Makes a block a scope, as [`#[scoped]`](scoped) does a function.
///
/// The tensors named between `<` and `>` are `Temp`s inside it. The options `budget`, `device` and
/// `crate` come first. `return`, `?`, `break` and `continue` keep their meaning.
///
/// ```
/// use torch::prelude::*;
///
/// let a = torch::tensor(&[1.0f32, 2.0, 3.0], [3]);
/// let total = scope!(<a> { escape!(a.square().sum()) });
/// let noise = scope!({ escape!(torch::randn([3]) * &total) });
/// let small = scope!(budget = 4096, <noise> { escape!(noise.abs()) });
/// assert_eq!((total.item::<f32>(), small.numel()), (14.0, 3));
/// ```
#[macro_export]
macro_rules! scope {
    ($($input:tt)*) => {
        $crate::__private::scope_block!([$crate]; $($input)*)
    };
}

/// Like [`scope!`], but gives a `Result<_, torch::Error>` where that panics.
///
/// It runs at its own exit even inside another scope.
///
/// ```
/// use torch::prelude::*;
///
/// let result = try_scope!({ escape!(torch::randn([1 << 20, 1 << 20])) });
/// assert!(matches!(result, Err(torch::Error::TooLarge { .. })));
/// ```
#[macro_export]
macro_rules! try_scope {
    ($($input:tt)*) => {
        $crate::__private::scope_block!([$crate] try; $($input)*)
    };
}

/// Panics unless a tensor has a shape, as `#[shape(…)]` does for a parameter of a [`#[scoped]`](macro@scoped) function.
///
/// An entry is a number, a name, `_`, or one `..`. In a `#[scoped]` function, a name's first use binds it
/// as a `usize`. Elsewhere a macro cannot see which names there are, so write `let` before a new one.
///
/// ```
/// use torch::prelude::*;
///
/// fn split_heads(x: Temp, heads: usize) -> Temp {
///     expect_shape!(x, [let tokens, let width]);
///     let split = x.reshape([tokens, heads, width / heads]).transpose(0, 1);
///     expect_shape!(split, [heads, tokens, _]);
///     split
/// }
/// # scope!({ split_heads(torch::ones([5, 8]), 2); });
/// ```
#[macro_export]
macro_rules! expect_shape {
    ($($input:tt)*) => {
        $crate::__private::shape_check! { [$crate] $($input)* }
    };
}

/// Lifts a value out of its scope: each [`Temp`](crate::Temp) in it becomes a
/// [`Tensor`](crate::Tensor).
///
/// It goes anywhere in a scope's body, and works through tuples, arrays, `Vec`, `Option`, maps and
/// [derived](macro@Escape) types. The tensor is computed when the outermost scope ends, or when it
/// is read. One that is dropped before then costs nothing.
///
/// ```
/// use torch::prelude::*;
///
/// let x = torch::arange(4);
/// let (low, high) = scope!(<x> { escape!((x.min(), x.max())) });
/// assert_eq!((low.item::<i32>(), high.item::<i32>()), (0, 3));
/// ```
#[macro_export]
macro_rules! escape {
    (@in_scope $value:expr $(,)?) => {
        $crate::__private::escape($value)
    };
    (@in_scope $first:expr, $($rest:tt)+) => {
        ::core::compile_error!("`escape!` takes one value; for several, write a tuple: `escape!((a, b))`")
    };
    (@in_scope $($anything:tt)*) => {
        ::core::compile_error!("`escape!` takes one value; write `escape!(x)`")
    };
    ($($anything:tt)*) => {
        ::core::compile_error!(
            "`escape!` works only in the body of a scope; add `#[scoped]` or `scope!`, or in a helper return the `Temp` itself"
        )
    };
}

/// Brings a [`Tensor`](crate::Tensor) into the scope as a [`Temp`](crate::Temp).
///
/// It is for fields and other places, and takes a reference itself. An operand needs no lift:
/// `x + &self.bias` works. In a helper, write [`x.scope().lift(&t)`](crate::Scope::lift).
///
/// ```
/// use torch::prelude::*;
///
/// let tables = vec![torch::eye(2), torch::ones([2, 2])];
/// let sum = scope!({ escape!(lift!(tables[0]).matmul(&tables[1]).sum()) });
/// assert_eq!(sum.item::<f32>(), 4.0);
/// ```
#[macro_export]
macro_rules! lift {
    (@in_scope [$scope:expr] $tensor:expr $(,)?) => {{
        // A tensor that was made only to be lifted is dropped here, so that no run has to store it.
        let lifted = $crate::__private::Lift::lift(&$tensor, $scope);
        lifted
    }};
    (@in_scope [$scope:expr] $($anything:tt)*) => {{
        let _ = $scope;
        ::core::compile_error!("`lift!` takes one tensor; write `lift!(t)` for each")
    }};
    ($($anything:tt)*) => {
        ::core::compile_error!(
            "`lift!` works only in the body of a scope; add `#[scoped]` or `scope!`, or in a helper write `x.scope().lift(&t)`"
        )
    };
}

/// Opens a span that lasts to the end of the enclosing block, with a name as `format!` takes it.
///
/// The name is formatted only while a profiler runs. Do not hold the span across an `.await`: put
/// [`#[profiled]`](profiled) on an `async fn` instead.
///
/// ```
/// use torch::prelude::*;
///
/// #[scoped]
/// fn layers(mut x: &Tensor, w: &Tensor) -> Tensor {
///     for i in 0..3 {
///         profile_span!("layer {i}");
///         x = x.matmul(w).relu();
///     }
///     escape!(x)
/// }
///
/// let (_, profile) = torch::profiler::profile(|| layers(&torch::eye(4), &torch::eye(4)));
/// assert_eq!(profile.key_averages().get("layer 2").unwrap().kernels, 1);
/// ```
#[macro_export]
macro_rules! profile_span {
    ($($name:tt)+) => {
        let _span = match $crate::__private::PROFILER {
            true => ::core::option::Option::Some($crate::__private::Span::enter_with(::core::format_args!($($name)+))),
            false => ::core::option::Option::None,
        };
    };
}
