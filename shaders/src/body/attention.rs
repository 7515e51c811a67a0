//! The attention bodies, which never store a score.

use std::fmt;

use super::{FetchTypes, THREADS, epilogue, params};
use crate::template::Vars;
use crate::{Addressing, DType, Features, Program, wgsl};

params! {
    /// The sizes of a [`Body::Attention`](super::Body::Attention).
    #[allow(missing_docs)]
    AttentionParams {
        /// The number of heads in all samples together.
        batch,
        /// The number of heads in one sample.
        heads,
        queries,
        /// The distances between rows, which are multiples of four.
        query_stride, key_stride, value_stride,
        mask_query_stride, mask_key_stride,
    }
}

/// An operand of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    /// The operand's binding.
    pub binding: u8,
    /// From a head's number to its first element.
    pub origin: Addressing,
}

/// An attention kernel's operands and form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// The queries, keys and values.
    pub operands: [Heads; 3],
    /// The mask, with its dtype. Truth values hide keys, and floats are added to the scores. Integers are each
    /// head's position, which only [`Form::Decode`] takes.
    pub mask: Option<(Heads, DType)>,
    /// The position of three argument words: the scale, how many keys come before the first query,
    /// and how many there are. With a window, its length is a fourth.
    pub args: u16,
    /// Whether each query sees only its latest keys.
    pub has_window: bool,
    /// The quads in a head.
    pub quads: u32,
    /// Whether keys and values are loaded eight halves at a time, which only [`Form::Resident`] does.
    pub in_octets: bool,
    /// How the work is divided.
    pub form: Form,
    /// What the kernel computes.
    pub role: Role,
}

/// What an attention kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The result.
    Whole,
    /// In [`Form::Decode`], [`Form::Held`] or [`Form::Resident`], with a workgroup for each part of the keys: unscaled results, in the binding
    /// `scratch`. `parts` is the position of an argument word. In decoding, a workgroup takes a `group` of up to 4 heads,
    /// which have one query each, and the same keys, values and position.
    #[allow(missing_docs)]
    Parts { scratch: u8, parts: u16, group: u32 },
    /// The result, joined from what [`Self::Parts`] has stored.
    #[allow(missing_docs)]
    Join { scratch: u8, parts: u16 },
    /// In [`Form::Gradient`]: the gradient of the queries, or those of the keys and values.
    Gradient {
        /// True for the keys and values, and false for the queries.
        of_keys: bool,
        /// The result's gradient, and the statistics of each query.
        operands: [Heads; 2],
        /// The position of two argument words: the distances between their rows.
        strides: u16,
    },
}

impl Attention {
    pub(super) fn quad_bindings(&self) -> Vec<u8> {
        let own = match self.role {
            Role::Whole => None,
            Role::Parts { scratch, .. } | Role::Join { scratch, .. } => Some(scratch),
            Role::Gradient { operands: [gradient, _], .. } => Some(gradient.binding),
        };
        self.operands.iter().map(|heads| heads.binding).chain(own).collect()
    }
}

/// How an attention kernel divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// A workgroup for each query.
    Decode,
    /// A workgroup for each `4 * bands` queries, which takes `16 * keys_each` keys at a time.
    #[allow(missing_docs)]
    Prefill { bands: u32, keys_each: u32 },
    /// Prefill in which `sharers` threads hold `each` queries in registers. A band of 32 threads has a copy for each of
    /// the `slices` of the keys, and takes `keys` of them at a time.
    #[allow(missing_docs)]
    Held { each: u32, sharers: u32, bands: u32, slices: u32, keys: u32 },
    /// Prefill for halves, on matrix units: `shares` subgroups of 32 for each band of 16 queries.
    #[allow(missing_docs)]
    Cooperative { bands: u32, shares: u32, keys: u32 },
    /// Prefill on matrix units whose results stay in fragments. A band of `16 * each` queries has a subgroup for each
    /// slice of the keys.
    #[allow(missing_docs)]
    Resident { bands: u32, each: u32, slices: u32, keys: u32 },
    /// A workgroup for each `4 * bands` queries or keys, which takes `16 * each` of the others at a time.
    #[allow(missing_docs)]
    Gradient { bands: u32, each: u32 },
    /// The gradients, where `sharers` threads hold two queries or keys in registers.
    #[allow(missing_docs)]
    HeldGradient { sharers: u32 },
    /// The gradients on matrix units, with a subgroup for each band of 16.
    #[allow(missing_docs)]
    ResidentGradient { bands: u32 },
}

impl Form {
    /// The threads of a [`Self::HeldGradient`], and the other rows that it stages at a time.
    const HELD_GRADIENT: [u32; 2] = [128, 16];

    /// The most queries that get a workgroup each.
    pub const DECODE_QUERIES: u32 = 8;

    /// The most parts that decoding splits its keys into.
    pub const MAX_PARTS: u32 = 64;

    /// The most parts that a form for many queries splits its keys into.
    pub const MAX_PREFILL_PARTS: u32 = 4;

    /// The forms for heads of `quads` quads that the device can hold, from the likeliest to be
    /// quickest. `cooperative` says that matrix units can take the operands.
    pub fn ranked(
        queries: u32,
        quads: u32,
        workgroup_bytes: u32,
        cooperative: bool,
    ) -> impl Iterator<Item = Self> {
        const FORMS: [Form; 21] = [
            Form::Decode,
            Form::Resident { bands: 4, each: 2, slices: 1, keys: 32 },
            Form::Resident { bands: 8, each: 1, slices: 1, keys: 64 },
            Form::Resident { bands: 8, each: 1, slices: 1, keys: 32 },
            Form::Resident { bands: 4, each: 1, slices: 1, keys: 64 },
            Form::Resident { bands: 4, each: 1, slices: 1, keys: 32 },
            Form::Resident { bands: 6, each: 1, slices: 2, keys: 64 },
            Form::Resident { bands: 5, each: 1, slices: 2, keys: 64 },
            Form::Resident { bands: 4, each: 1, slices: 2, keys: 64 },
            Form::Cooperative { bands: 4, shares: 2, keys: 64 },
            Form::Cooperative { bands: 2, shares: 4, keys: 64 },
            Form::Cooperative { bands: 2, shares: 2, keys: 64 },
            Form::Cooperative { bands: 2, shares: 2, keys: 32 },
            Form::Cooperative { bands: 4, shares: 1, keys: 64 },
            Form::Cooperative { bands: 2, shares: 1, keys: 64 },
            Form::Cooperative { bands: 2, shares: 1, keys: 32 },
            Form::Prefill { bands: 8, keys_each: 4 },
            Form::Prefill { bands: 8, keys_each: 2 },
            Form::Prefill { bands: 4, keys_each: 2 },
            Form::Prefill { bands: 4, keys_each: 1 },
            Form::Prefill { bands: 2, keys_each: 1 },
        ];
        FORMS.into_iter().filter(move |&form| match form {
            _ if quads > 64 || (form == Self::Decode) != (queries <= Self::DECODE_QUERIES) => false,
            _ if form.tile_bytes(quads) > workgroup_bytes => false,
            Self::Decode
            | Self::Prefill { .. }
            | Self::Held { .. }
            | Self::Gradient { .. }
            | Self::HeldGradient { .. }
            | Self::ResidentGradient { .. } => true,
            Self::Cooperative { shares, .. } => cooperative && quads.is_multiple_of(4 * shares),
            Self::Resident { each, .. } => {
                cooperative && quads.is_multiple_of(4) && each * quads <= 32
            }
        })
    }

    /// The forms that hold heads of `quads` quads in registers.
    pub fn held(quads: u32, workgroup_bytes: u32) -> impl Iterator<Item = Self> {
        /// The bands and the slices.
        const SHAPES: [[u32; 2]; 3] = [[1, 4], [2, 2], [4, 1]];
        // A thread has up to 8 quads of each of its two queries.
        let sharers = quads.div_ceil(8).next_power_of_two();
        let forms =
            SHAPES.map(|[bands, slices]| Self::Held { each: 2, sharers, bands, slices, keys: 4 });
        forms.into_iter().filter(move |form| {
            sharers <= 2
                && quads.is_multiple_of(sharers)
                && form.tile_bytes(quads) <= workgroup_bytes
        })
    }

    /// Like [`Self::ranked`], for the gradients' kernels.
    pub fn ranked_for_gradients(
        quads: u32,
        workgroup_bytes: u32,
        cooperative: bool,
    ) -> impl Iterator<Item = Self> {
        let fits = cooperative && quads.is_multiple_of(8) && quads <= 32;
        let resident =
            [4, 8].map(|bands| Self::ResidentGradient { bands }).into_iter().filter(move |_| fits);
        let forms = [(8, 2), (8, 4), (4, 2), (4, 1), (2, 1)];
        let forms = forms.into_iter().map(|(bands, each)| Self::Gradient { bands, each });
        resident
            .chain(forms)
            .filter(move |form| quads <= 64 && form.tile_bytes(quads) <= workgroup_bytes)
    }

    /// The form that holds heads of `quads` quads and their gradients in registers, which needs subgroups.
    pub fn held_for_gradients(quads: u32, workgroup_bytes: u32) -> Option<Self> {
        // A thread has up to 4 quads of each row.
        let sharers = quads.div_ceil(4).next_power_of_two();
        let form = Self::HeldGradient { sharers };
        (sharers <= 8 && quads.is_multiple_of(sharers) && form.tile_bytes(quads) <= workgroup_bytes)
            .then_some(form)
    }

    /// Whether this form was measured as the quickest of its kind for a few hundred queries.
    pub fn suits_short_sequences(self, quads: u32) -> bool {
        quads <= 16
            && matches!(
                self,
                Self::Resident { bands: 4, each: 1, slices: 1, keys: 32 }
                    | Self::Prefill { bands: 8, keys_each: 2 }
                    | Self::Gradient { bands: 4, each: 1 }
                    | Self::HeldGradient { .. }
            )
    }

    /// Whether this form runs on matrix units.
    pub fn is_cooperative(self) -> bool {
        matches!(
            self,
            Self::Cooperative { .. } | Self::Resident { .. } | Self::ResidentGradient { .. }
        )
    }

    /// The workgroup memory for this form's tiles of queries, keys and scores.
    pub fn tile_bytes(self, quads: u32) -> u32 {
        match self {
            Self::Decode => 0,
            Self::Prefill { bands, keys_each } => {
                let keys = 16 * keys_each;
                16 * ((4 * bands + keys) * (quads | 1) + bands * (keys + 17))
            }
            Self::Held { each, bands, slices, keys, .. } => {
                32 * keys * slices * (quads + 4 * bands * each)
            }
            Self::Gradient { bands, each } => {
                16 * ((8 * bands + 16 * each) * (quads | 1) + bands * (16 * each + 17))
            }
            Self::HeldGradient { .. } => {
                let [threads, others] = Self::HELD_GRADIENT;
                16 * others * (2 * quads + 1) + 8 * threads
            }
            Self::ResidentGradient { bands } => 512 * (quads + 3) + 3584 * bands,
            Self::Resident { bands, slices, keys, .. } => {
                16 * keys * (quads + 2) + 2048 * bands * slices
            }
            Self::Cooperative { bands, keys, .. } => {
                16 * keys * (quads + 2) + 16 * bands * (24 * quads.max(keys / 4) + 32)
            }
        }
    }

    /// The workgroups for one head with this many queries. For the keys' gradient, `queries` counts keys.
    pub fn workgroups(self, queries: u32) -> u32 {
        match self {
            Self::Decode => queries,
            Self::Held { each, sharers, bands, .. } => {
                queries.div_ceil(32 / sharers * each * bands)
            }
            Self::HeldGradient { sharers } => {
                queries.div_ceil(2 * Self::HELD_GRADIENT[0] / sharers)
            }
            Self::Resident { bands, each, .. } => queries.div_ceil(16 * bands * each),
            Self::Cooperative { bands, .. } | Self::ResidentGradient { bands } => {
                queries.div_ceil(16 * bands)
            }
            Self::Prefill { bands, .. } | Self::Gradient { bands, .. } => {
                queries.div_ceil(4 * bands)
            }
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decode => f.write_str("decode"),
            // Saved tuning files know these forms by this name.
            Self::Cooperative { bands, shares: 1, keys } => {
                write!(f, "subgroups{bands}-keys{keys}")
            }
            Self::Cooperative { bands, shares, keys } => {
                write!(f, "subgroups{bands}x{shares}-keys{keys}")
            }
            Self::Resident { bands, each: each @ 2.., keys, .. } => {
                write!(f, "resident{bands}by{each}-keys{keys}")
            }
            Self::Resident { bands, slices: 1, keys, .. } => {
                write!(f, "resident{bands}-keys{keys}")
            }
            Self::Resident { bands, slices, keys, .. } => {
                write!(f, "resident{bands}x{slices}-keys{keys}")
            }
            Self::Held { each, sharers, bands, slices, keys } => {
                write!(f, "held{each}by{sharers}-bands{bands}x{slices}-keys{keys}")
            }
            Self::HeldGradient { sharers } => write!(f, "held2by{sharers}"),
            Self::ResidentGradient { bands } => write!(f, "resident{bands}"),
            Self::Gradient { bands, each } => write!(f, "own{}-others{}", 4 * bands, 16 * each),
            Self::Prefill { bands, keys_each } => {
                write!(f, "queries{}-keys{}", 4 * bands, 16 * keys_each)
            }
        }
    }
}

pub(super) fn wgsl(
    vars: Vars,
    program: &Program,
    attention: &Attention,
    types: &[FetchTypes],
    features: Features,
) -> String {
    let Attention { operands, mask, args, has_window, quads, in_octets, form, role } = *attention;
    let [query, key, value] = operands;
    let is_positioned = mask.is_some_and(|(_, dtype)| dtype == DType::I32);
    let vars = vars
        .set("QUADS", quads)
        .set_each(["SCALE", "POSITION"], [args, args + 1])
        .set_each(["KEY_COUNT", "WINDOW"], [args + 2, args + 3])
        // Decoding starts at its window's first key, so it has none to hide.
        .set_each(["WINDOWED", "TESTS_WINDOW"], [has_window, has_window && form != Form::Decode])
        // Where a workgroup's keys start: as a value, and as the first term of a sum.
        .set_each(
            ["FIRST_KEY", "FROM_WINDOW"],
            match has_window {
                true => ["window_start(first_query)", "window_start(first_query) + "],
                false => ["0u", ""],
            },
        )
        .set("QUERY", query.binding)
        .set_each(["KEY", "VALUE"], [key.binding, value.binding])
        .set_each(
            ["FETCHED_KEY", "FETCHED_VALUE"],
            [key, value].map(|it| &types[usize::from(it.binding)].quad),
        )
        .set("QUERY_ORIGIN", query.origin.wgsl("head"))
        .set_each(
            ["KEY_ORIGIN", "VALUE_ORIGIN"],
            [key, value].map(|heads| heads.origin.wgsl("head")),
        )
        .set("MASKED", mask.is_some_and(|(_, dtype)| dtype != DType::I32))
        .set("POSITIONED", is_positioned)
        .set("MASK", mask.map_or(0, |(mask, _)| mask.binding))
        .set("MASK_ORIGIN", mask.map_or("0u".to_owned(), |(mask, _)| mask.origin.wgsl("head")))
        .set("BOOLEAN", mask.is_some_and(|(_, dtype)| dtype == DType::Bool));
    let vars = match role {
        Role::Whole => vars.set("IN_PARTS", false),
        Role::Parts { scratch, parts, .. } | Role::Join { scratch, parts } => {
            vars.set("IN_PARTS", true).set("SCRATCH", scratch).set("PARTS", parts)
        }
        Role::Gradient { of_keys, operands, strides } => vars
            .set("IN_PARTS", false)
            .set("OF_KEYS", of_keys)
            .set("SIDES", if of_keys { 2 } else { 1 })
            .set_each(["GRADIENT", "STATISTICS"], operands.map(|heads| heads.binding))
            .set_each(
                ["GRADIENT_ORIGIN", "STATISTICS_ORIGIN"],
                operands.map(|heads| heads.origin.wgsl("head")),
            )
            .set_each(["GRADIENT_STRIDE", "STATISTICS_STRIDE"], [strides, strides + 1]),
    };
    let shared = epilogue(program) + &vars.clone().render(wgsl::attention::SCORES);
    shared
        + &match form {
            Form::Gradient { bands, each } => {
                let hidden =
                    if features.rolled_loops || features.lean { " + args.zero" } else { "" };
                vars.set("THREADS", 16 * bands)
                    .set_each(["BANDS", "EACH"], [bands, each])
                    .set("QUADS_EACH", quads.div_ceil(16))
                    .set_each(
                        ["QUAD_BOUND", "OTHER_BOUND"],
                        ["QUADS", "OTHERS"].map(|it| it.to_owned() + hidden),
                    )
                    .render(wgsl::attention::GRADIENT)
            }
            Form::HeldGradient { sharers } => {
                let ([threads, others], own) = (Form::HELD_GRADIENT, quads / sharers);
                let of_keys = matches!(role, Role::Gradient { of_keys: true, .. });
                vars.set_each(
                    ["THREADS", "OTHERS", "FETCHES"],
                    [threads, others, (others * quads).div_ceil(threads)],
                )
                .set_each(["EACH", "AT_ONCE"], [2, 2])
                .set_each(["SHARERS", "SHARER_BITS"], [sharers, sharers.ilog2()])
                .set_each(
                    ["SHARE_QUADS", "RESULT_QUADS"],
                    [own, own + if of_keys { own } else { 1 }],
                )
                .render(wgsl::attention::HELD_GRADIENT)
            }
            Form::Decode => {
                // Most parts have nothing to load, where the position is early.
                let waits = [role == Role::Whole, role != Role::Whole]
                    .map(|it| it && is_positioned && !has_window);
                decode(vars.set_each(["LOADS_BLINDLY", "WAITS_FOR_POSITION"], waits), quads, role)
            }
            Form::ResidentGradient { bands } => vars
                .set_each(["THREADS", "BANDS"], [32 * bands, bands])
                .set_each(["PAIRS", "FETCHES"], [quads / 8, quads.div_ceil(bands)])
                .render(wgsl::attention::RESIDENT_GRADIENT),
            _ if matches!(role, Role::Join { .. }) => {
                vars.set("MOST_PARTS", Form::MAX_PREFILL_PARTS).render(wgsl::attention::JOIN_QUADS)
            }
            Form::Resident { bands, each, slices, keys } => {
                let (threads, run_quads) = (32 * bands * slices, 1 + u32::from(in_octets));
                vars.set_each(["THREADS", "UNITS", "SLICES"], [threads, bands, slices])
                    .set_each(["SLICED", "IN_OCTETS"], [slices > 1, in_octets])
                    .set_each(["KEYS", "STEPS"], [keys, keys / 32 / slices])
                    .set_each(["EACH", "BLOCKS"], [each, quads / 4])
                    .set("RUNS_OF", "key value")
                    .set("RUN_QUADS", run_quads)
                    .set("FETCHES", (keys * quads).div_ceil(run_quads * threads))
                    .render(wgsl::attention::RESIDENT)
            }
            Form::Cooperative { bands, shares, keys } => vars
                .set("THREADS", 32 * bands * shares)
                .set_each(["BANDS", "SHARES"], [bands, shares])
                .set("SIDE_BITS", (2 * shares).ilog2())
                .set("KEYS", keys)
                .set("WIDEST", quads.max(keys / 4))
                .set_each(["HEAD_BLOCKS", "KEY_BLOCKS"], [quads / 4, keys / 16])
                .set("HEAD_BLOCKS_EACH", quads / 4 / shares)
                .set("KEY_BLOCKS_EACH", keys / 16 / shares)
                .set_each(["QUADS_EACH", "KEY_QUADS_EACH"], [quads / 2 / shares, keys / 8 / shares])
                .set("FETCHES", (keys * quads).div_ceil(32 * bands * shares))
                .render(wgsl::attention::COOPERATIVE),
            Form::Held { each, sharers, bands, slices, keys } => vars
                .set_each(["THREADS", "BANDS", "SLICES"], [32 * bands * slices, bands, slices])
                .set_each(["EACH", "SHARERS", "SHARE_QUADS"], [each, sharers, quads / sharers])
                .set_each(["KEY_QUADS", "FETCHES"], [keys / 4, (keys * quads).div_ceil(32 * bands)])
                .render(wgsl::attention::HELD),
            Form::Prefill { bands, keys_each } => vars
                .set("THREADS", 16 * bands)
                .set("BANDS", bands)
                .set("KEYS_EACH", keys_each)
                // Whether the next keys or values are on their way into registers meanwhile.
                .set("AHEAD", !features.lean && !features.rolled_loops)
                .set("QUADS_EACH", quads.div_ceil(16))
                .set("FETCHES", (keys_each * quads).div_ceil(bands))
                .render(wgsl::attention::PREFILL),
        }
}

fn decode(vars: Vars, quads: u32, role: Role) -> String {
    let lanes = quads.next_power_of_two().max(16);
    let (bands, group) =
        (THREADS / lanes, if let Role::Parts { group, .. } = role { group } else { 1 });
    // A thread holds four quads of each query. More keys in a round would make code that takes longer to fetch.
    let (sharers, each) = (lanes / 4, if group > 1 { 4 } else { 8 });
    let vars = vars
        .set_each(["LANES", "BANDS"], [lanes, bands])
        .set_each(["GROUP", "EACH"], [group, each])
        .set("GROUPED", group > 1)
        .set("PER_HEAD", if group > 1 { format!("vec{group}f") } else { "f32".to_owned() })
        .set_each(["SHARERS", "SHARE_QUADS"], [sharers, quads.div_ceil(sharers)])
        .set("KEYS_EACH", each / 4)
        .set("PARTS_EACH", Form::MAX_PARTS / bands);
    vars.clone().render(wgsl::attention::BANDS)
        + &vars.render(match role {
            Role::Join { .. } => wgsl::attention::JOIN,
            _ => wgsl::attention::DECODE,
        })
}
