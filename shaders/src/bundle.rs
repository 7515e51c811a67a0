//! Several small kernels as one, each on a range of its workgroups.
//!
//! Each kernel keeps its own source, with its top-level names, its arguments and its bindings renamed.

use std::collections::{BTreeMap, HashMap};

use crate::binding::FetchTypes;
use crate::template::is_word;
use crate::{KernelSpec, LAST_ARGS};

/// A kernel in a [`Body::Bundle`](crate::Body::Bundle). Its argument words follow those of the previous kernel: the
/// number of its workgroups, and then its own but for [`LAST_ARGS`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bundled {
    /// The kernel. All kernels of a bundle have the same workgroup size.
    pub kernel: KernelSpec,
    /// Where each of the kernel's bindings is among the bundle's.
    pub bindings: Vec<u8>,
}

/// What `binding.wgsl` declares for bodies and programs, each with a binding's number after it.
const ACCESSORS: [&str; 13] = [
    "place",
    "raw",
    "fetch",
    "pick",
    "fetch4",
    "gather",
    "load",
    "load4",
    "scatter",
    "scatter_add",
    "store",
    "store4",
    "widen",
];

pub(crate) fn wgsl(parts: &[Bundled], types: &[FetchTypes]) -> String {
    let (mut source, mut calls, mut builtins) = (String::new(), String::new(), BTreeMap::new());
    let (mut first_word, mut start) = (0, "0u".to_owned());
    for (number, Bundled { kernel, bindings }) in parts.iter().enumerate() {
        let own_types: Vec<_> = bindings.iter().map(|&at| types[usize::from(at)].clone()).collect();
        let text = kernel.body.wgsl(&kernel.programs, &own_types, kernel.features);
        let (mut text, inputs) = without_attributes(&text);

        let declared = text.lines().filter_map(declared_name).chain(["workgroup_index"]);
        let mut names: HashMap<_, _> =
            declared.map(|name| (name.to_owned(), format!("{name}_of{number}"))).collect();
        let owner = owner_of_memory(parts, number);
        if owner != number {
            let (variables, rest): (Vec<_>, Vec<_>) =
                text.split_inclusive('\n').partition(|line| line.starts_with("var<workgroup>"));
            let shared = variables.into_iter().filter_map(declared_name);
            names.extend(shared.map(|name| (name.to_owned(), format!("{name}_of{owner}"))));
            text = rest.concat();
        }
        for (own, shared) in bindings.iter().enumerate() {
            names.insert(format!("page{own}_0"), format!("page{shared}_0"));
            names.extend(
                ACCESSORS.map(|name| (format!("{name}_{own}"), format!("{name}_{shared}"))),
            );
        }
        let words = kernel.arg_names();
        let words = &words[..words.len() - LAST_ARGS.len()];
        let args = words
            .iter()
            .zip(first_word + 1..)
            .map(|(name, at)| (format!("args.{name}"), format!("a{at}")));
        names.extend(args);
        source += &renamed(&text, &names);
        source += &format!(
            "fn workgroup_index_of{number}(id: vec3u, groups: vec3u) -> u32 {{\n    \
             return workgroup_index(id, groups) - ({start});\n}}\n"
        );

        start += &format!(" + args.a{first_word}");
        first_word += 1 + words.len();
        let arguments: Vec<_> = inputs.iter().map(|(builtin, _)| builtin.as_str()).collect();
        calls += &format!(
            "if workgroup < {start} {{ main_of{number}({}); }} else ",
            arguments.join(", ")
        );
        builtins.extend(inputs);
    }
    let inputs: String =
        builtins.iter().map(|(name, ty)| format!("    @builtin({name}) {name}: {ty},\n")).collect();
    format!(
        "{source}@compute @workgroup_size({})\nfn main(\n{inputs}) {{\n    \
         let workgroup = workgroup_index(workgroup_id, num_workgroups);\n    {calls}{{}}\n}}\n",
        parts[0].kernel.body.threads()
    )
}

/// The part whose workgroup memory the part `at` uses.
pub(crate) fn owner_of_memory(parts: &[Bundled], at: usize) -> usize {
    let body = |at: usize| &parts[at].kernel.body;
    let alike = (0..parts.len()).filter(|&other| body(other).has_memory_like(body(at)));
    alike.max_by_key(|&other| body(other).tile_bytes()).unwrap_or(at)
}

/// The source with `main` as a plain function, and the built-in value and the type of each of its parameters.
fn without_attributes(text: &str) -> (String, Vec<(String, String)>) {
    let (mut plain, mut inputs) = (String::new(), Vec::new());
    for mut line in text.lines().filter(|line| !line.starts_with("@compute")) {
        if let Some((builtin, parameter)) =
            line.trim().strip_prefix("@builtin(").and_then(|it| it.split_once(") "))
        {
            let (_, ty) = parameter.split_once(": ").expect("a parameter has a type");
            inputs.push((builtin.to_owned(), ty.trim_end_matches(',').to_owned()));
            line = parameter;
        }
        plain += line;
        plain.push('\n');
    }
    (plain, inputs)
}

fn declared_name(line: &str) -> Option<&str> {
    let mut rests = ["fn ", "const ", "struct ", "alias ", "var<private> ", "var<workgroup> "]
        .into_iter()
        .filter_map(|it| line.strip_prefix(it));
    rests.next()?.split(|c| !is_word(c)).next()
}

/// Replaces whole words. A field of the arguments is looked up as `args.NAME`.
fn renamed(text: &str, names: &HashMap<String, String>) -> String {
    let mut out = String::new();
    for piece in text.split_inclusive(|c| !is_word(c)) {
        let word = piece.trim_end_matches(|c| !is_word(c));
        let key = if out.ends_with("args.") { format!("args.{word}") } else { word.to_owned() };
        out += names.get(&key).map_or(word, String::as_str);
        out += &piece[word.len()..];
    }
    out
}
