//! Rewrites a kernel for matrix units as plain WGSL, so that its addressing can be tested on any adapter.
//!
//! Each 32 threads stand for a subgroup, and meet at the workgroup's barriers. So all subgroups of a kernel
//! must reach the same subgroup operations.

use crate::template::Vars;
use crate::wgsl;

/// The source with a function call in place of each operation on fragments or subgroups.
pub(crate) fn without_matrix_units(source: &str) -> String {
    let (mut rewritten, mut arrays, mut rest) = (String::new(), Vec::new(), source);
    // `coopLoadT<coop_mat16x16<f16, A>>(&array[at], pitch)` becomes `fragment_A(0u, true, at, pitch)`.
    while let Some((before, call)) = rest.split_once("coopLoad") {
        let (head, array, at, after) = split_at_pointer(call);
        let role = head.trim_end_matches(['>', '(']).chars().last().expect("it names a role");
        let number = arrays.iter().position(|&known| known == array).unwrap_or_else(|| {
            arrays.push(array);
            arrays.len() - 1
        });
        let by_rows = head.starts_with('T');
        rewritten += &format!("{before}fragment_{role}({number}u, {by_rows}, {at}");
        rest = after;
    }
    let loaded = rewritten + rest;
    let (mut rewritten, mut rest) = (String::new(), loaded.as_str());
    while let Some((before, call)) = rest.split_once("coopStore") {
        let (head, array, at, after) = split_at_pointer(call);
        let (pitch, after) = after[1..].split_once(");").expect("the call ends");
        let (by_rows, sums) = (head.starts_with('T'), head.trim_matches(['T', '(', ',', ' ']));
        rewritten += &format!(
            "{before}{{ let line = own_line({sums}, {by_rows}); let at = own_start({at}, {pitch}); \
             {array}[at] = line[0]; {array}[at + 1u] = line[1]; }}"
        );
        rest = after;
    }
    rewritten += rest;

    let cases = arrays.iter().enumerate().map(|(number, array)| {
        format!("    if source == {number}u {{ quad = vec4f({array}[at]); }}\n")
    });
    let functions =
        Vars::default().set("CASES", cases.collect::<String>()).render(wgsl::common::EMULATION);
    let (before, main) = rewritten.split_once("fn main(").expect("it is a kernel");
    let main = main
        .replace("@builtin(subgroup_invocation_id) lane: u32,", "")
        .replace("@builtin(subgroup_id) subgroup", "@builtin(local_invocation_index) invocation")
        .replacen(") {", ") {\n    own_thread = invocation; let subgroup = invocation / 32u; let lane = own_lane();", 1);
    [
        ("coop_mat16x16<f32, C>", "mat2x4f"),
        ("coopMultiplyAdd", "multiply_add"),
        ("subgroupShuffleXor", "shuffle_xor"),
        ("subgroupAny", "any_thread"),
    ]
    .into_iter()
    .fold(format!("{functions}{before}fn main({main}"), |all, (from, to)| all.replace(from, to))
}

/// Splits `head&array[index]tail`.
fn split_at_pointer(call: &str) -> (&str, &str, &str, &str) {
    let (head, pointer) = call.split_once('&').expect("the call takes a pointer");
    let (array, rest) = pointer.split_once('[').expect("it points into an array");
    let (index, tail) = rest.split_once(']').expect("the index has no brackets of its own");
    (head, array, index, tail)
}
