//! `wasm-bindgen --target web MODULE --out-dir DIR`. Sharing the page's lock file keeps the tool at
//! the exact version of the library.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [module, directory] = &arguments[..] else { return Err("usage: bind MODULE DIR".into()) };
    let mut bindgen = wasm_bindgen_cli_support::Bindgen::new();
    Ok(bindgen.input_path(module).web(true)?.omit_default_module_path(false).generate(directory)?)
}
