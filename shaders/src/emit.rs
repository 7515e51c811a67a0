//! Turns a program's values and stores into WGSL statements.

use std::collections::HashSet;

use crate::math::Imports;
use crate::op::rounded;
use crate::{
    Addressing, Destination, Expr, Indexed, Level, Program, QuadLayout, Store, ValueId, Width,
};

const LANES: [&str; 4] = ["x", "y", "z", "w"];

/// Writes statements, computing each value once and only when something needs it.
///
/// The body provides the index of item `n` as `i{n}` and its column as `col{n}`; for row values,
/// `row` and `team`.
pub(crate) struct Emitter<'a> {
    program: &'a Program,
    done: HashSet<(ValueId, u32)>,
    text: String,
    pub(crate) imports: Imports,
}

impl<'a> Emitter<'a> {
    pub(crate) fn new(program: &'a Program) -> Self {
        Self { program, done: HashSet::new(), text: String::new(), imports: Imports::default() }
    }

    /// The statements that were not taken, after the imports of all.
    pub(crate) fn finish(self) -> String {
        self.imports.line() + &self.text
    }

    /// Gives the statements so far. Those that follow still use their values.
    pub(crate) fn take(&mut self) -> String {
        std::mem::take(&mut self.text)
    }

    /// Starts every load of these items now, if they fit in registers, so that the thread waits
    /// for memory once.
    pub(crate) fn loads_ahead(&mut self, items: u32) {
        const REGISTERS: u32 = 64;
        let program = self.program;
        let loads = (0..).zip(&program.values).filter(|(_, value)| {
            value.level == Level::Element
                && matches!(value.expr, Expr::Load(..) | Expr::LoadByColumn(..))
        });
        if loads.clone().count() as u32 * items * program.width.elements() <= REGISTERS {
            for (id, _) in loads {
                (0..items).for_each(|item| drop(self.lanes(id, item, Level::Element)));
            }
        }
    }

    pub(crate) fn line(&mut self, statement: impl AsRef<str>) {
        self.text += "    ";
        self.text += statement.as_ref();
        self.text.push('\n');
    }

    /// Forgets the element values, whose block has ended.
    pub(crate) fn forget_elements(&mut self) {
        let values = &self.program.values;
        self.done.retain(|&(id, _)| values[usize::from(id)].level == Level::Row);
    }

    fn is_wide(&self, level: Level) -> bool {
        level == Level::Element && self.program.width == Width::Quad
    }

    /// Computes a value if need be, and gives an expression for each of its lanes at `level`.
    pub(crate) fn lanes(&mut self, id: ValueId, item: u32, level: Level) -> Vec<String> {
        let value = &self.program.values[usize::from(id)];
        let count = if self.is_wide(level) { 4 } else { 1 };
        if let Expr::Arg(at) = value.expr {
            let word = format!("bitcast<{}>(args.a{at})", value.dtype.register());
            return vec![word; count];
        }
        let item = if value.level == Level::Row { 0 } else { item };
        let name = format!("v{id}_{item}");
        if self.done.insert((id, item)) {
            let expression = self.expression(id, item);
            self.line(format!("let {name} = {expression};"));
        }
        if self.is_wide(value.level) {
            LANES.iter().map(|lane| format!("{name}.{lane}")).collect()
        } else {
            vec![name; count]
        }
    }

    fn expression(&mut self, id: ValueId, item: u32) -> String {
        let values = &self.program.values;
        let value = &values[usize::from(id)];
        let wide = self.is_wide(value.level);
        let index = match value.level {
            _ if matches!(value.expr, Expr::LoadByColumn(..)) => format!("col{item}"),
            Level::Element => format!("i{item}"),
            Level::Row => "row".to_owned(),
        };
        let lanes = match &value.expr {
            Expr::Arg(_) => unreachable!("arguments are used in place"),
            Expr::Reduce(..) => {
                vec![rounded(value.dtype, format!("reduced{id}"), &mut self.imports)]
            }
            Expr::Product | Expr::Partner => {
                let name = if value.expr == Expr::Product { "product" } else { "partner" };
                let lanes = match wide {
                    true => LANES.map(|lane| format!("{name}{item}.{lane}")).into(),
                    false => vec![format!("{name}{item}")],
                };
                lanes.into_iter().map(|it| rounded(value.dtype, it, &mut self.imports)).collect()
            }
            Expr::Address(access) => {
                let typed = |address| format!("{}({address})", value.dtype.register());
                addresses(*access, &index, wide).into_iter().map(typed).collect()
            }
            Expr::Load(binding, access) | Expr::LoadByColumn(binding, access) => {
                if wide && access.run() == QuadLayout::Contiguous {
                    return format!("load4_{binding}({})", access.wgsl(&index));
                }
                let load = |address| format!("load_{binding}({address})");
                addresses(*access, &index, wide).into_iter().map(load).collect()
            }
            Expr::Gather(binding, at) => {
                let places = self.indexed(*at, &index, item, value.level);
                places.iter().map(|place| format!("gather_{binding}({place})")).collect()
            }
            Expr::Apply(op, operands) => {
                let from = values[usize::from(operands[0])].dtype;
                let operands: Vec<_> = operands
                    .iter()
                    .map(|&operand| self.lanes(operand, item, value.level))
                    .collect();
                let lane = |lane: usize| {
                    let scalars: Vec<_> = operands.iter().map(|all| all[lane].clone()).collect();
                    op.wgsl(from, value.dtype, &scalars, &mut self.imports)
                };
                (0..operands[0].len()).map(lane).collect()
            }
        };
        if wide { quad(&lanes) } else { lanes.concat() }
    }

    /// Makes the stores of one level, for item 0, where `condition` holds.
    pub(crate) fn stores(&mut self, level: Level, condition: &str) {
        let statement = self.guarded_stores(0, condition, &|store| store.level == level);
        self.line(statement);
    }

    /// Makes the element stores of each item `n` for which `inside{n}` holds.
    pub(crate) fn stores_of_items(&mut self, items: u32) {
        self.some_stores_of_items(items, &|_| true);
    }

    /// Like [`Self::stores_of_items`], for the stores that are `chosen`, if there are any.
    pub(crate) fn some_stores_of_items(&mut self, items: u32, chosen: &dyn Fn(&Store) -> bool) {
        let chosen = |store: &Store| store.level == Level::Element && chosen(store);
        let is_fault = |store: &Store| matches!(store.to, Destination::Fault { .. });
        let (program, mut statements) = (self.program, Vec::new());
        if program.stores.iter().any(|store| chosen(store) && !is_fault(store)) {
            let is_plain = |store: &Store| chosen(store) && !is_fault(store);
            let guarded = |item| self.guarded_stores(item, &format!("inside{item}"), &is_plain);
            statements.extend((0..items).map(guarded));
        }
        // All items share one branch, which is never taken in a sound program.
        for store in program.stores.iter().filter(|store| chosen(store) && is_fault(store)) {
            let places = (0..items).map(|item| (item, format!("i{item}"), format!("inside{item}")));
            statements.insert(0, self.fault(store, &places.collect::<Vec<_>>()));
        }
        statements.iter().for_each(|statement| self.line(statement));
    }

    /// Computes the values, and gives the statement that stores them. That comes after all values,
    /// since a store may overwrite what another one loads, and no load can be moved ahead of it.
    fn guarded_stores(
        &mut self,
        item: u32,
        condition: &str,
        chosen: &dyn Fn(&Store) -> bool,
    ) -> String {
        let program = self.program;
        let stores = program.stores.iter().filter(|store| chosen(store));
        let statements: Vec<_> = stores.flat_map(|store| self.store(store, item)).collect();
        format!("if {condition} {{ {} }}", statements.join(" "))
    }

    fn store(&mut self, store: &Store, item: u32) -> Vec<String> {
        let Store { binding, to, value, level } = *store;
        let lanes = self.lanes(value, item, level);
        let wide = self.is_wide(level);
        let index = match level {
            Level::Element => format!("i{item}"),
            Level::Row => "team".to_owned(),
        };
        let (function, places) = match to {
            Destination::Own(access) if wide && access.run() == QuadLayout::Contiguous => {
                return vec![format!(
                    "store4_{binding}({}, {});",
                    access.wgsl(&index),
                    quad(&lanes)
                )];
            }
            Destination::Own(access) => ("store", addresses(access, &index, wide)),
            Destination::Range { access, args } => {
                let guarded = |(at, lane): (usize, &String)| {
                    let within = format!("{index} + {at}u - args.a{args}");
                    let store = format!("store_{binding}({}, {lane});", access.wgsl(&within));
                    format!("if {within} < args.a{} {{ {store} }}", args + 1)
                };
                return lanes.iter().enumerate().map(guarded).collect();
            }
            Destination::Fault { .. } => {
                return vec![self.fault(store, &[(item, index, "true".to_owned())])];
            }
            Destination::Scatter(at) => ("scatter", self.indexed(at, &index, item, level)),
            Destination::ScatterAdd(at) => ("scatter_add", self.indexed(at, &index, item, level)),
        };
        places
            .iter()
            .zip(lanes)
            .map(|(place, lane)| format!("{function}_{binding}({place}, {lane});"))
            .collect()
    }

    /// The statement that raises a fault for some items, each with its index and the condition that it exists.
    fn fault(&mut self, store: &Store, items: &[(u32, String, String)]) -> String {
        let Store { binding, to: Destination::Fault { condition, args }, value, level } = *store
        else {
            unreachable!("the store is a fault's")
        };
        let [count, entry, stamp] = [0, 1, 2].map(|at| format!("args.a{}", args + at));
        let (mut conditions, mut tests) = (Vec::new(), String::new());
        for (item, index, exists) in items {
            let (own, lanes) =
                (self.lanes(condition, *item, level), self.lanes(value, *item, level));
            // The lanes of a last, partial quad hold whatever was in the padding.
            for (at, (condition, lane)) in own.iter().zip(lanes).enumerate() {
                let is_wrong =
                    format!("({condition} != 0u) & {exists} & ({index} + {at}u < {count})");
                tests +=
                    &format!("found = select(found, vec2(1u, bitcast<u32>({lane})), {is_wrong}); ");
            }
            conditions.push(format!("({})", own.join(" | ")));
        }
        format!(
            "if ({}) != 0u {{ var found = vec2u(); {tests}if found.x != 0u {{ \
             store_{binding}(2u * {entry}, {stamp}); store_{binding}(2u * {entry} + 1u, found.y); }} }}",
            conditions.join(" | "),
        )
    }

    /// For each lane, the arguments that name an indexed address.
    fn indexed(&mut self, at: Indexed, flat: &str, item: u32, level: Level) -> Vec<String> {
        let (size, stride) = (at.args, at.args + 1);
        let lanes = addresses(at.base, flat, self.is_wide(level))
            .into_iter()
            .zip(self.lanes(at.index, item, level));
        lanes
            .map(|(base, index)| format!("{base}, u32({index}), args.a{size}, args.a{stride}"))
            .collect()
    }
}

impl Program {
    /// The program's last value, which is a float, as a WGSL function of one [`Expr::Product`] and its column.
    pub fn function(&self, name: &str) -> String {
        let mut emitter = Emitter::new(self);
        let result = emitter.lanes(self.values.len() as ValueId - 1, 0, Level::Element).concat();
        format!(
            "fn {name}(product0: f32, col0: u32) -> f32 {{\n{}    return {result};\n}}\n",
            emitter.finish()
        )
    }
}

fn quad(lanes: &[String]) -> String {
    format!("vec4({})", lanes.join(", "))
}

/// The address of each lane.
fn addresses(access: Addressing, index: &str, wide: bool) -> Vec<String> {
    let lane = |lane: u32| match access.run() {
        _ if lane == 0 => access.wgsl(index),
        QuadLayout::Repeated => access.wgsl(index),
        QuadLayout::Contiguous => format!("{} + {lane}u", access.wgsl(index)),
        QuadLayout::Scattered => access.wgsl(&format!("{index} + {lane}u")),
    };
    (0..if wide { 4 } else { 1 }).map(lane).collect()
}
