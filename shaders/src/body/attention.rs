//! The attention bodies, which never store a score.

use std::fmt;

use super::{THREADS, epilogue, params};
use crate::template::Vars;
use crate::{Addressing, DType, Features, Program};

params! {
    /// The sizes of a [`Body::Attention`](super::Body::Attention).
    #[allow(missing_docs)]
    AttentionParams {
        /// The number of heads in all samples together.
        batch,
        /// Those in one sample.
        heads,
        queries,
        /// The distances between rows, which are multiples of four.
        query_stride, key_stride, value_stride,
        mask_query_stride, mask_key_stride,
    }
}

/// One operand of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    /// Its binding.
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
    /// and how many there are.
    pub args: u16,
    /// The quads in a head.
    pub quads: u32,
    /// How the work is divided.
    pub form: Form,
}

/// How an attention kernel divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// A workgroup for each query.
    Decode,
    /// A workgroup for each `4 * bands` queries, which takes `16 * keys_each` keys at a time.
    #[allow(missing_docs)]
    Prefill { bands: u32, keys_each: u32 },
    /// The same for halves, on matrix units: `shares` subgroups of 32 for each band of 16 queries.
    #[allow(missing_docs)]
    Cooperative { bands: u32, shares: u32, keys: u32 },
}

impl Form {
    /// The most queries that get a workgroup each.
    pub const DECODE_QUERIES: u32 = 8;

    /// The forms for heads of `quads` quads that the device can hold, from the likeliest to be
    /// quickest. `cooperative` says that matrix units can take the operands.
    pub fn ranked(
        queries: u32,
        quads: u32,
        workgroup_bytes: u32,
        cooperative: bool,
    ) -> impl Iterator<Item = Self> {
        const FORMS: [Form; 13] = [
            Form::Decode,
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
            Self::Decode | Self::Prefill { .. } => true,
            Self::Cooperative { shares, .. } => cooperative && quads.is_multiple_of(4 * shares),
        })
    }

    /// The workgroup memory for its tiles of queries, keys and scores.
    pub(super) fn tile_bytes(self, quads: u32) -> u32 {
        match self {
            Self::Decode => 0,
            Self::Prefill { bands, keys_each } => {
                let keys = 16 * keys_each;
                16 * ((4 * bands + keys) * (quads | 1) + bands * (keys + 17))
            }
            Self::Cooperative { bands, keys, .. } => {
                16 * keys * (quads + 2) + 16 * bands * (24 * quads.max(keys / 4) + 32)
            }
        }
    }

    /// The workgroups for one head.
    pub fn workgroups(self, queries: u32) -> u32 {
        match self {
            Self::Decode => queries,
            Self::Cooperative { bands, .. } => queries.div_ceil(16 * bands),
            Self::Prefill { bands, .. } => queries.div_ceil(4 * bands),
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
    features: Features,
) -> String {
    let Attention { operands: [query, key, value], mask, args, quads, form } = *attention;
    let vars = vars
        .set("QUADS", quads)
        .set_both(["SCALE", "POSITION"], [args, args + 1])
        .set("KEY_COUNT", args + 2)
        .set("QUERY", query.binding)
        .set_both(["KEY", "VALUE"], [key.binding, value.binding])
        .set("QUERY_ORIGIN", query.origin.wgsl("head"))
        .set_both(
            ["KEY_ORIGIN", "VALUE_ORIGIN"],
            [key, value].map(|heads| heads.origin.wgsl("head")),
        )
        .set("MASKED", mask.is_some_and(|(_, dtype)| dtype != DType::I32))
        .set("POSITIONED", mask.is_some_and(|(_, dtype)| dtype == DType::I32))
        .set("MASK", mask.map_or(0, |(mask, _)| mask.binding))
        .set("MASK_ORIGIN", mask.map_or("0u".to_owned(), |(mask, _)| mask.origin.wgsl("head")))
        .set("BOOLEAN", mask.is_some_and(|(_, dtype)| dtype == DType::Bool));
    let shared = epilogue(program) + &vars.clone().render(include_str!("../wgsl/attention.wgsl"));
    shared
        + &match form {
            Form::Decode => {
                let lanes = quads.next_power_of_two().max(16);
                vars.set("THREADS", THREADS)
                    .set("LANES", lanes)
                    .set("BANDS", THREADS / lanes)
                    .set("KEYS_EACH", 64 / lanes)
                    .set("SHARE_QUADS", quads.div_ceil(4))
                    .render(include_str!("../wgsl/attention_decode.wgsl"))
            }
            Form::Cooperative { bands, shares, keys } => vars
                .set("THREADS", 32 * bands * shares)
                .set_both(["BANDS", "SHARES"], [bands, shares])
                .set("SIDE_BITS", (2 * shares).ilog2())
                .set("KEYS", keys)
                .set("WIDEST", quads.max(keys / 4))
                .set_both(["HEAD_BLOCKS", "KEY_BLOCKS"], [quads / 4, keys / 16])
                .set("HEAD_BLOCKS_EACH", quads / 4 / shares)
                .set("KEY_BLOCKS_EACH", keys / 16 / shares)
                .set_both(["QUADS_EACH", "KEY_QUADS_EACH"], [quads / 2 / shares, keys / 8 / shares])
                .set("FETCHES", (keys * quads).div_ceil(32 * bands * shares))
                .render(include_str!("../wgsl/attention_cooperative.wgsl")),
            Form::Prefill { bands, keys_each } => vars
                .set("THREADS", 16 * bands)
                .set("BANDS", bands)
                .set("KEYS_EACH", keys_each)
                // Whether the next keys or values are on their way into registers meanwhile.
                .set("AHEAD", !features.lean && !features.rolled_loops)
                .set("QUADS_EACH", quads.div_ceil(16))
                .set("FETCHES", (keys_each * quads).div_ceil(bands))
                .render(include_str!("../wgsl/attention_prefill.wgsl")),
        }
}
