//! Shaders that are not valid, and calls that do not fit their shader.

use torch::prelude::*;
use torch::{DeviceOptions, Dispatch, Error, Kernel};

use crate::custom::{AXPY, axpy};
use crate::support::{alone, assert_says, open, panic_of};

const MAIN: &str = "@compute @workgroup_size(1) fn main() {}";

#[track_caller]
fn refusal<T: std::fmt::Debug>(result: torch::Result<T>) -> (Option<(u32, u32)>, String) {
    let error = result.unwrap_err();
    let Error::Kernel { position, .. } = error else { panic!("{error}") };
    (position, error.to_string())
}

#[test]
fn a_bad_shader_is_an_error_with_its_line_and_column() {
    let many: String =
        (0..9).map(|at| format!("@group(0) @binding({at})\nvar<storage> b{at}: f32;\n")).collect();
    let uniform = "@group(0) @binding(0)\nvar<uniform> u: f32;\n";
    let cases = [
        (AXPY.replace("params.a *", "/* é */ parms.a *"), Some((10, 28)), "parms"),
        (AXPY.replace("y[id.x] +=", "x[id.x] +="), Some((10, 9)), "invalid"),
        (AXPY.replace("(64)", "(512)"), Some((7, 11)), "256 threads"),
        (format!("{many}{MAIN}"), Some((18, 1)), "allows 8 storage bindings"),
        (format!("{uniform}{}{MAIN}", uniform.replace("u:", "v:")), Some((4, 1)), "one uniform"),
        (uniform.replace("f32", "array<vec4f, 241>") + MAIN, Some((2, 1)), "3856 bytes"),
        (format!("@group(0) @binding(0)\nvar t: texture_external;{MAIN}"), Some((2, 1)), "`t`"),
        (String::new(), None, "no `@compute`"),
        (MAIN.to_owned() + &MAIN.replace("main", "other"), None, "with_entry_point"),
        (
            "override N: u32; @compute @workgroup_size(1) fn main() { var n = N; }".to_owned(),
            None,
            "N",
        ),
    ];
    open(DeviceOptions::default().portable(true)).with(|| {
        for (source, expected, cause) in cases {
            let (position, message) = refusal(Kernel::new("bad", &source));
            assert_eq!(position, expected, "{message}");
            let place = expected.map(|(line, column)| format!("line {line}, column {column}"));
            assert_says(&message, &["\"bad\"", cause, &place.unwrap_or_default()]);
        }
        assert_eq!(torch::ones([2]).sum().item::<f32>(), 2.0);
    });
}

#[test]
fn a_failed_reload_keeps_the_old_kernel() {
    alone(|| {
        let kernel = Kernel::new("axpy", AXPY).unwrap();
        let (clone, x) = (kernel.clone(), torch::ones([1]));
        let result = || scope!(<x> { escape!(axpy(&clone, 3.0, x, x)) }).item::<f32>();
        assert_eq!(result(), 4.0);

        for (from, to, cause) in [
            ("+=", "+", "line 10"),
            ("a: f32", "a: f32, b: f32", "`b` is new"),
            ("read> x", "read_write> x", "`x` is new or has changed"),
            ("fn main", "fn other", "not \"main\""),
            ("(64)", "(100000)", "line 7"),
        ] {
            assert_says(&refusal(kernel.reload(&AXPY.replace(from, to))).1, &[cause]);
            assert_eq!(result(), 4.0);
        }
        kernel.reload(&AXPY.replace("+=", "-=").replace("(64)", "(2)")).unwrap();
        assert_eq!(result(), -2.0);
        kernel.reload(&AXPY.replace("params.a * x[id.x]", "7.0")).unwrap();
        assert_eq!(result(), 8.0);
    });
}

#[test]
fn each_entry_point_takes_only_what_it_uses() {
    let source = AXPY.to_owned()
        + "
        @group(0) @binding(1) var picture: texture_2d<f32>;
        @fragment fn draw() -> @location(0) vec4f { return textureLoad(picture, vec2(0), 0); }
        @compute @workgroup_size(1) fn clear() { y[arrayLength(&y) - 1] = 0.0; }";
    alone(|| {
        let [add, clear] =
            ["main", "clear"].map(|entry| Kernel::with_entry_point(entry, &source, entry).unwrap());
        add.reload(&source.replace("params.a * x[id.x]", "2.0")).unwrap();
        let x = torch::ones([3]);
        let out = scope!(<x> {
            let [y] = clear.on(x.scope()).update("y", axpy(&add, 9.0, x, x)).run([1]);
            escape!(y)
        });
        assert_eq!(out.to_vec::<f32>(), [3.0, 3.0, 0.0]);
    });
}

#[test]
fn a_tensor_that_does_not_match_the_elements_stride_is_refused() {
    type Shapes = &'static [&'static [usize]];
    let cases: [(&str, Shapes, Shapes); 7] = [
        (
            "array<vec3f>",
            &[&[5, 4], &[0, 4], &[2, 3, 4]],
            &[&[4, 3], &[5, 3], &[12], &[2, 12], &[0, 3]],
        ),
        ("array<vec3f, 3>", &[&[3, 4]], &[&[4, 3], &[4, 4]]),
        ("array<vec4f>", &[&[5, 4], &[8], &[3, 2, 2]], &[&[4, 3], &[6]]),
        ("array<array<f32, 3>>", &[&[5, 3]], &[&[3, 4]]),
        ("array<mat3x3f>", &[&[2, 3, 4], &[2, 12]], &[&[4, 3, 3], &[2, 4, 3]]),
        ("array<Body>", &[&[3, 8]], &[&[8, 7], &[24]]),
        ("f32", &[&[], &[1, 1]], &[&[2], &[0]]),
    ];
    alone(|| {
        for (ty, fit, misfit) in cases {
            let body = "struct Body { at: vec3f, speed: vec3f, id: u32 }";
            let source = format!("{body} @group(0) @binding(0) var<storage> data: {ty}; {MAIN}");
            let kernel = Kernel::new("strides", &source).unwrap();
            let give = |shape: &[usize]| {
                scope!({
                    let data = torch::zeros(shape);
                    let [] = kernel.on(data.scope()).input("data", data).run([1]);
                });
            };
            fit.iter().for_each(|shape| give(shape));
            for shape in misfit {
                assert_says(&panic_of(|| give(shape)), &["strides", ty, &format!("{shape:?}")]);
            }
            if ty == "array<vec3f>" {
                assert_says(&panic_of(|| give(&[4, 3])), &["16 bytes", "must be 4"]);
            }
        }
    });
}

#[test]
fn a_call_that_does_not_fit_panics_and_says_why() {
    type Mistake = for<'s> fn(Dispatch<'s>, Temp<'s>) -> Dispatch<'s>;
    let cases: [(Mistake, &str); 9] = [
        (|call, x| call.input("z", x), "[\"x\", \"y\"], not \"z\""),
        (|call, x| call.input("y", x), "`y` is `read_write`"),
        (|call, x| call.update("x", x), "`x` is read-only"),
        (|call, x| call.input("x", x).input("x", x), "`x` is given twice"),
        (|call, x| call.input("x", x.to_dtype(DType::I32)), "`array<f32>`, which cannot take i32"),
        (|call, _| call.uniform("b", 1), "[\"a\"], not \"b\""),
        (|call, _| call.uniform("a", [1, 2]), "holds 1 numbers, not 2"),
        (|call, x| call.input("x", x), "also needs [\"y\", \"a\"]"),
        (|call, x| call.input("x", x).update("y", x).uniform("a", 1), "has 1 results, not 2"),
    ];
    alone(|| {
        let (kernel, x) = (Kernel::new("axpy", AXPY).unwrap(), torch::ones([3]));
        for (mistake, cause) in cases {
            let message =
                panic_of(|| scope!(<x> { _ = mistake(kernel.on(x.scope()), x).run::<2>([3]); }));
            assert_says(&message, &["axpy: ", cause]);
        }
        let counts =
            Kernel::new("n", &format!("@group(0) @binding(0) var<uniform> n: u32; {MAIN}"))
                .unwrap();
        for bad in [-1.0, 0.5, 5e9, f64::NAN] {
            let message = panic_of(|| scope!(<x> { _ = counts.on(x.scope()).uniform("n", bad); }));
            assert_says(&message, &["`n` is u32, which cannot hold"]);
        }
    });
}

#[test]
fn a_call_past_the_devices_limits_fails_its_scope() {
    open(DeviceOptions::default().portable(true)).with(|| {
        let (kernel, x) = (Kernel::new("axpy", AXPY).unwrap(), torch::ones([1]));
        let attempt =
            |len: usize| try_scope!(<x> { escape!(axpy(&kernel, 1.0, x, x.expand([len]))) });
        assert_says(&refusal(attempt(64 * 65_535 + 1)).1, &["[65536, 1, 1]", "65535"]);
        assert_says(&refusal(attempt((32 << 20) + 1)).1, &["134217732", "134217728"]);
        assert_eq!(attempt(1).unwrap().item::<f32>(), 2.0);
    });
}

#[test]
fn a_type_that_doubles_at_each_level_is_not_walked_leaf_by_leaf() {
    let levels = (1..=25).map(|level| format!("struct S{level} {{ a: S{0}, b: S{0} }}", level - 1));
    let source = format!(
        "struct S0 {{ x: vec4f }} {}
        @group(0) @binding(0) var<storage, read_write> tree: S25;
        @group(0) @binding(1) var<uniform> big: S25;
        @compute @workgroup_size(1) fn main() {{ _ = &tree; _ = &big; }}",
        levels.collect::<String>()
    );
    assert_says(&Kernel::new("tree", &source).unwrap_err().to_string(), &["big", "3840"]);
}
