//! Which conflicts are errors, and which names are new. `tests/suite/macros/contracts.rs` runs such programs.

use quote::ToTokens;

use super::Contracts;
use crate::errors::Errors;
use crate::function::Function;
use crate::library::Library;

/// The errors in a function with this body, and the body as it is passed on, without spaces.
fn follow(body: &str) -> (String, String) {
    let body = body.replace("CONFLICT", "x.select(1, 3)");
    let source = format!("fn f(#[shape(n, 3)] x: &Tensor, #[shape(n, 3)] p: &Param) {{ {body} }}");
    let (mut function, mut errors) =
        (syn::parse_str::<Function>(&source).unwrap(), Errors::default());
    syn::parse2::<syn::Block>(function.body.to_token_stream()).expect(&body);
    Contracts::take(&mut function, &Library::new(None, None), &mut errors);
    (errors.into_token_stream().to_string(), function.body.to_string().replace(' ', ""))
}

#[test]
fn a_conflict_that_a_call_may_skip_is_no_error() {
    for body in [
        "expect_shape!(x, [_, channels]); if channels == 4 { CONFLICT; }",
        "if HAS_ALPHA { CONFLICT; }",
        "if !HAS_ALPHA {} else { CONFLICT; }",
        "if has_alpha(x) && CONFLICT.any().item() {}",
        "match format { Format::Rgba => CONFLICT, _ => x }",
        "match format { Format::Rgba if CONFLICT.any().item() => 1, _ => 0 }",
        "for _ in 3..CHANNELS { CONFLICT; }",
        "for _ in 3..3 { CONFLICT; }",
        "for at in 0..4 { if at < 4 { continue; } CONFLICT; }",
        "while more() { CONFLICT; }",
        "loop { if done() { break; } CONFLICT; }",
        "'outer: loop { loop { break 'outer; } CONFLICT; }",
        "'found: { for _ in all { break 'found; } CONFLICT; }",
        "HAS_ALPHA.then(|| CONFLICT);",
        "let later = async { CONFLICT };",
        "let Some(_) = always else { CONFLICT; panic!() };",
        "let Some(_) = alpha else { return }; CONFLICT;",
        "if !HAS_ALPHA { return; } CONFLICT;",
        "for _ in all { return; } CONFLICT;",
        "alpha?; CONFLICT;",
        "ensure!(HAS_ALPHA); CONFLICT;",
        "let a = or_return!(alpha); CONFLICT;",
        "println!(\"{}\", alpha?); CONFLICT;",
        "vec![alpha?; 2]; CONFLICT;",
        "scope!({ if !HAS_ALPHA { return; } }); CONFLICT;",
        "scope!(budget = room()?, { CONFLICT; });",
        "scope!(<mut x> { x = wider(x); CONFLICT; });",
        "scope!({ let x = wider(x); CONFLICT; });",
        "assert!(true, \"{:?}\", CONFLICT);",
        "debug_assert!(CONFLICT.any().item());",
        "#[cfg(alpha)] CONFLICT;",
        "#[cfg(alpha)] let a = CONFLICT;",
        "#[cfg(not(alpha))] return; CONFLICT;",
        "Pixel { #[cfg(alpha)] a: CONFLICT };",
        "f(#[cfg(alpha)] CONFLICT);",
        "if HAS_ALPHA { expect_shape!(x, [_, 4]); }",
        "let y = f(x); if a { expect_shape!(y, [_, 3]); } y.select(1, 3);",
        "let y = f(x); #[cfg(a)] expect_shape!(y, [_, 3]); y.select(1, 3);",
        "let y = Image::new(x); expect_shape!(y, [_, 3]); y.select(1, 3);",
    ] {
        assert_eq!(follow(body).0, "", "{body}");
    }
}

#[test]
fn a_conflict_that_every_call_reaches_is_an_error() {
    for body in [
        "CONFLICT;",
        "let rows = x.size(0); if rows > 1 { f(); } CONFLICT;",
        "return escape!(CONFLICT);",
        "Ok((1, Pixel { a: escape!(CONFLICT) }))",
        "self.alpha = escape!(CONFLICT);",
        "f(CONFLICT)?;",
        "if CONFLICT.any().item() {}",
        "match CONFLICT.dim() { _ => {} }",
        "while CONFLICT.any().item() {}",
        "for _ in 0..4 { CONFLICT; }",
        "loop { CONFLICT; break; }",
        "for _ in all { if a { break; } else { continue; } } CONFLICT;",
        "'outer: loop { loop { break 'outer; } } CONFLICT;",
        "let f = || { a?; return 1; }; CONFLICT;",
        "assert!(n > 0); log::debug!(\"{}\", config.hidden); CONFLICT;",
        "if n == 0 { panic!(\"no rows\"); } CONFLICT;",
        "scope!({ CONFLICT; });",
        "try_scope!(budget = 1 << 20, <p> { p.select(1, 3); });",
        "let y = layer.forward(x); expect_shape!(y, [_, 3]); y.select(1, 3);",
    ] {
        assert!(follow(body).0.contains("do not fit in the 3"), "{body}");
    }
}

#[test]
fn a_name_is_new_unless_a_variable_has_it() {
    const NEW: &str = "[lethidden]";
    const KNOWN: &str = "[hidden]";
    const DOUBTFUL: &str = "[?hidden]";
    for (body, entry) in [
        ("log::debug!(\"{}\", config.hidden); EXPECT;", NEW),
        ("use crate::hidden::Layer; EXPECT;", NEW),
        ("fn hidden() {} EXPECT;", NEW),
        ("note!(hidden(x)); EXPECT;", NEW),
        ("match a { 0 => EXPECT, _ => {} }", NEW),
        ("match a { Some(hidden) => {} None => { EXPECT; } }", NEW),
        ("{ let hidden = 1; } EXPECT;", NEW),
        ("all.for_each(|x| EXPECT);", NEW),
        ("scope!({ EXPECT; });", NEW),
        ("scope!(EXPECT; f());", NEW),
        ("let a = escape!(try_scope!(device = d, <x> { EXPECT; }));", NEW),
        ("vec![{ EXPECT; x }; 2];", NEW),
        ("#[allow(unused)] { EXPECT; }", NEW),
        ("#[cfg(a)] EXPECT;", NEW),
        ("let hidden = 1; note!(hidden); scope!({ EXPECT; });", KNOWN),
        ("for hidden in all { EXPECT }", KNOWN),
        ("match a { Some(hidden) => EXPECT, None => {} }", KNOWN),
        ("let hidden = 1; #[cfg(a)] let hidden = 2; EXPECT;", KNOWN),
        ("note!(hidden = 1); EXPECT;", DOUBTFUL),
        ("#[cfg(a)] let hidden = 1; EXPECT;", DOUBTFUL),
        ("repeat!(i in all => { EXPECT; });", DOUBTFUL),
        ("choose!(a => EXPECT);", DOUBTFUL),
    ] {
        let (errors, output) = follow(&body.replace("EXPECT", "expect_shape!(f(x), [hidden])"));
        assert!(errors.is_empty() && output.contains(entry), "{body} became {output}{errors}");
    }
}

/// Each such macro once doubled the list of names.
#[test]
fn many_unknown_macros_are_followed() {
    let (_, output) = follow(&("note!(a, n); ".repeat(200) + "expect_shape!(x, [n, width]);"));
    assert!(output.contains("letwidth"), "{output}");
}
