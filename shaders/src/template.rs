//! The preprocessor of the `.wgsl` files.
//!
//! `$NAME` and `${NAME}` are replaced by a value, and `${A*b+c}` by that of three numbers. Whole lines `#if NAME` … `#else` … `#end`
//! choose text, and `#for i in COUNT` … `#end` repeats it, which keeps accumulators in registers
//! whatever a driver decides about unrolling. `#for i in COUNT turning NAME` counts down where
//! `NAME` is odd. `#loop i in COUNT` … `#end` does the same with each round in a block, or if `ROLLED`
//! is set, writes a loop whose bound no compiler knows.
//!
//! `#each NAME in LIST` … `#end` repeats text for each word of a value, whose position is `INDEX`. `#include folder/file`
//! fills in another template, and any words after that are its `ARRAYS`. `#import` names the functions of
//! `common/math.wgsl` that a template calls.

use crate::wgsl;

/// WGSL with an entry point `main`, and the values that it names.
///
/// The WGSL may call `workgroup_index`, each binding's `load_N` and `store_N`, and `finish` or `finish_quad`, which run
/// the kernel's program on its results.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Template {
    pub(crate) wgsl: &'static str,
    vars: Vars,
    pub(crate) params: Vec<&'static str>,
    pub(crate) quads: Vec<u8>,
    pub(crate) octets: Option<u8>,
    /// How many results `finish_all` takes, if the body calls it.
    pub(crate) batch: Option<u32>,
    /// The workgroup memory of a body that runs on matrix units.
    pub(crate) cooperative_bytes: Option<u32>,
    /// The threads in a workgroup, for a body on matrix units.
    pub(crate) threads: Option<u32>,
    /// The binding that such a body loads fragments from.
    pub(crate) fragments: Option<u8>,
}

impl Template {
    /// A body from one of the [templates](crate::wgsl). Other `vars` make another pipeline.
    pub fn new(wgsl: &'static str, vars: Vars) -> Self {
        let (params, quads, octets, batch, cooperative_bytes, threads, fragments) =
            Default::default();
        Self { wgsl, vars, params, quads, octets, batch, cooperative_bytes, threads, fragments }
    }

    /// Names the first argument words, which the body reads as `args.NAME`.
    pub fn with_params(self, params: Vec<&'static str>) -> Self {
        Self { params, ..self }
    }

    /// Names bindings whose aligned quads the body moves whole, with `load4_N` and `store4_N`. They have no `store_N`.
    /// `FETCHED` is the type that `fetch4_N` gives for the first of them.
    pub fn with_quads(mut self, bindings: &[u8]) -> Self {
        self.quads.extend(bindings);
        self
    }

    /// Names a binding of halves that the body only reads, and whose `raw_N` then gives eight at once.
    pub fn with_octets(self, octets: Option<u8>) -> Self {
        Self { octets, ..self }
    }

    /// Declares `finish_all`, which takes this many indices and as many results. If `WIDE` is set, those are quads.
    pub fn finishing(self, results: u32) -> Self {
        Self { batch: Some(results), ..self }
    }

    /// Says that the body uses cooperative matrices, in this many subgroups and with this much workgroup memory. It
    /// loads fragments from the binding `weights`.
    pub fn on_matrix_units(self, subgroups: u32, workgroup_bytes: u32, weights: u8) -> Self {
        let vars = self.vars.set("THREADS", 32 * subgroups);
        Self {
            vars,
            cooperative_bytes: Some(workgroup_bytes),
            threads: Some(32 * subgroups),
            fragments: Some(weights),
            ..self
        }
    }

    /// The body's WGSL. Its own values hide those of `common` that have the same name.
    pub(crate) fn render(&self, mut common: Vars) -> String {
        common.0.extend(self.vars.0.iter().cloned());
        common.render(self.wgsl)
    }
}

/// The values that a template may name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Vars(Vec<(&'static str, String)>);

impl Vars {
    /// Gives `$NAME` a value, in place of any that it had.
    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.0.push((name, value.to_string()));
        self
    }

    /// Sets several names whose values have one type.
    pub fn set_each<const N: usize>(
        self,
        names: [&'static str; N],
        values: [impl ToString; N],
    ) -> Self {
        names.into_iter().zip(values).fold(self, |vars, (name, value)| vars.set(name, value))
    }

    /// Fills a template in.
    pub fn render(mut self, template: &'static str) -> String {
        let mut out = String::new();
        self.expand(&template.lines().collect::<Vec<_>>(), &mut out);
        out
    }

    fn get(&self, name: &str) -> &str {
        match self.0.iter().rev().find(|(known, _)| *known == name) {
            Some((_, value)) => value,
            None => panic!("the template names `{name}`, which has no value"),
        }
    }

    /// A number, or the name of one.
    fn count(&self, word: &str) -> u32 {
        word.parse().or_else(|_| self.get(word).parse()).expect("a loop takes a number")
    }

    fn expand(&mut self, mut lines: &[&'static str], out: &mut String) {
        while let [line, rest @ ..] = lines {
            lines = rest;
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["#if", name] => {
                    let (then, otherwise) = take_block(&mut lines);
                    self.expand(if self.get(name) == "true" { then } else { otherwise }, out);
                }
                ["#for", name, "in", count, ref order @ ..] => {
                    let (body, _) = take_block(&mut lines);
                    let count = self.count(count);
                    let is_odd = |name| self.get(name).ends_with(['1', '3', '5', '7', '9']);
                    let down = matches!(order, ["turning", outer] if is_odd(outer));
                    for round in 0..count {
                        let round = if down { count - 1 - round } else { round };
                        self.0.push((name, round.to_string()));
                        self.expand(body, out);
                        self.0.pop();
                    }
                }
                ["#loop", name, "in", count] => {
                    let (body, _) = take_block(&mut lines);
                    let count = self.count(count);
                    let header =
                        format!("for (var {name} = 0u; {name} < {count}u + args.zero; {name}++) ");
                    let rounds = match self.get("ROLLED") == "true" && count > 1 {
                        true => vec![(header.as_str(), name.to_owned())],
                        false => (0..count).map(|round| ("", round.to_string())).collect(),
                    };
                    for (header, round) in rounds {
                        *out += &format!("{header}{{\n");
                        self.0.push((name, round));
                        self.expand(body, out);
                        self.0.pop();
                        *out += "}\n";
                    }
                }
                ["#each", name, "in", list] => {
                    let (body, _) = take_block(&mut lines);
                    for (index, word) in self.get(list).to_owned().split_whitespace().enumerate() {
                        self.0.extend([(name, word.to_owned()), ("INDEX", index.to_string())]);
                        self.expand(body, out);
                        self.0.truncate(self.0.len() - 2);
                    }
                }
                ["#include", path, ref arrays @ ..] => {
                    let found = wgsl::ALL.iter().find(|&&(known, _)| known == path);
                    let (_, template) = found.expect("an included template exists");
                    let mut names = String::new();
                    self.substitute(&arrays.join(" "), &mut names);
                    self.0.push(("ARRAYS", names.trim_end().to_owned()));
                    self.expand(&template.lines().collect::<Vec<_>>(), out);
                    self.0.pop();
                }
                [first, ..] if first.starts_with("//") => {}
                _ => self.substitute(line, out),
            }
        }
    }

    fn substitute(&self, mut line: &str, out: &mut String) {
        while let Some((before, after)) = line.split_once('$') {
            let (name, rest) = match after.strip_prefix('{') {
                Some(braced) => braced.split_once('}').expect("`${` is closed"),
                None => after.split_at(after.find(|c| !is_word(c)).unwrap_or(after.len())),
            };
            out.push_str(before);
            match name.split_once('*').and_then(|(a, rest)| Some((a, rest.split_once('+')?))) {
                Some((a, (b, c))) => {
                    *out += &(self.count(a) * self.count(b) + self.count(c)).to_string()
                }
                None => out.push_str(self.get(name)),
            }
            line = rest;
        }
        out.push_str(line);
        out.push('\n');
    }
}

pub(crate) fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Takes lines up to the matching `#end`, and gives those before and after its `#else`.
fn take_block<'a, T: AsRef<str>>(lines: &mut &'a [T]) -> (&'a [T], &'a [T]) {
    let all = *lines;
    let (mut depth, mut middle) = (0, None);
    for (at, line) in all.iter().enumerate() {
        match line.as_ref().split_whitespace().next() {
            Some("#if" | "#for" | "#each" | "#loop") => depth += 1,
            Some("#else") if depth == 0 => middle = Some(at),
            Some("#end") if depth > 0 => depth -= 1,
            Some("#end") => {
                *lines = &all[at + 1..];
                return match middle {
                    Some(middle) => (&all[..middle], &all[middle + 1..at]),
                    None => (&all[..at], &[]),
                };
            }
            _ => {}
        }
    }
    panic!("a template block has no `#end`")
}

#[cfg(test)]
mod tests {
    use super::Vars;

    #[test]
    fn blocks_nest_and_names_are_replaced() {
        let template = "#for i in N\n#if ON\n${X}_$i;\n#else\nnever\n#end\n#end\n// note\ndone";
        let text = Vars::default().set("N", 2).set("ON", true).set("X", "x").render(template);
        assert_eq!(text, "x_0;\nx_1;\ndone\n");
    }

    #[test]
    fn a_loop_is_rolled_only_on_request() {
        let vars = Vars::default().set("N", 2);
        let text = |rolled| vars.clone().set("ROLLED", rolled).render("#loop i in N\nf($i);\n#end");
        assert_eq!(text(false), "{\nf(0);\n}\n{\nf(1);\n}\n");
        assert_eq!(text(true), "for (var i = 0u; i < 2u + args.zero; i++) {\nf(i);\n}\n");
    }

    #[test]
    fn a_turning_loop_goes_back_and_forth() {
        let text = Vars::default().render("#for i in 3\n#for j in 2 turning i\n$i$j\n#end\n#end");
        assert_eq!(text, "00\n01\n11\n10\n20\n21\n");
    }
}
