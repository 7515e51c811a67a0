//! Ranks the ways to divide attention among workgroups.

use std::fmt;

use torch_shaders::Form;

use crate::{FastPath, Target};

/// The most queries of a short sequence.
const SHORT: u32 = 384;

/// What decides how attention is divided.
#[derive(Clone, Copy)]
pub(super) struct Work {
    /// The heads of all samples.
    pub(super) heads: u32,
    pub(super) queries: u32,
    /// The size of a head.
    pub(super) size: u32,
    /// Whether matrix units can take the operands.
    pub(super) cooperative: bool,
    /// Whether there are keys enough to split among workgroups, and a binding for what those give.
    pub(super) may_split: bool,
}

/// A form, and the parts that the keys are split into among workgroups. A second dispatch joins those.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Division {
    pub(super) form: Form,
    pub(super) parts: u32,
}

impl Work {
    /// The divisions that the device can run, from the likeliest to be quickest.
    pub(super) fn divisions(self, target: &Target) -> Vec<Division> {
        let Self { queries, size, cooperative, .. } = self;
        let mut forms: Vec<_> =
            Form::ranked(queries, size / 4, target.workgroup_bytes(), cooperative).collect();
        forms.retain(|&form| fits(form, size, target));
        if target.has(FastPath::ManyRegisters)
            && target.has(FastPath::UnrolledLoops)
            && queries > Form::DECODE_QUERIES
        {
            let on_matrix_units = forms.partition_point(|it| it.is_cooperative());
            let at = if queries > SHORT { on_matrix_units } else { forms.len() };
            forms.splice(at..at, Form::held(size / 4, target.workgroup_bytes()));
        }
        prefer_small_tiles_if_short(&mut forms, queries, size);
        let divide = |&form: &Form| Division { form, parts: self.parts(form, target) };
        let mut all: Vec<_> = forms.iter().map(divide).collect();
        if !target.forces_matrix_units {
            // Divisions that would leave many cores idle come last, with the most workgroups first.
            let on_matrix_units = all.partition_point(|it| it.form.is_cooperative());
            all[..on_matrix_units].sort_by_key(|&it| self.shortfall(it, target));
            self.prefer_slices_if_few(&mut all, target);
        }
        let split = all.iter().filter(|it| it.parts > 1);
        let whole: Vec<_> = split.map(|&it| Division { parts: 1, ..it }).collect();
        [all, whole].concat()
    }

    fn workgroups(self, Division { form, parts }: Division) -> u32 {
        self.heads * form.workgroups(self.queries) * parts
    }

    /// The parts that best fill whole waves of workgroups, for a form of which a core holds two.
    fn parts(self, form: Form, target: &Target) -> u32 {
        let (wave, whole) =
            (2 * target.profile.cores, self.workgroups(Division { form, parts: 1 }));
        let most = Form::MAX_PREFILL_PARTS;
        match form {
            _ if !self.may_split => 1,
            // Under a causal mask a single wave lasts as long as its last queries do, so even a nearly full one is split.
            Form::Resident { each: 2.., .. } if whole <= wave => (wave / whole).clamp(2, most),
            // Each part adds about a twentieth to the time.
            Form::Held { .. } if whole < 2 * wave => {
                let time =
                    |&parts: &u32| (whole * parts).div_ceil(wave) * (19 + parts) * 12 / parts;
                (1..=most).min_by_key(time).unwrap_or(1)
            }
            _ => 1,
        }
    }

    /// How many more workgroups would keep nearly every core busy. Subgroups with two bands are quick only where a core
    /// has two workgroups.
    fn shortfall(self, division: Division, target: &Target) -> u32 {
        match (division.form, self.workgroups(division)) {
            (Form::Resident { each: 2.., .. }, count) if 5 * count < 7 * target.profile.cores => {
                u32::MAX
            }
            (_, count) => target.profile.shortfall(count),
        }
    }

    /// Where all queries fit on the GPU at once, the time is that of one subgroup. Slices then halve it, and the fewest
    /// bands that leave no workgroup waiting share each core least. Parts do better still.
    fn prefer_slices_if_few(self, all: &mut [Division], target: &Target) {
        let bands_at_once = |(at, &division): (usize, &Division)| {
            let Form::Resident { bands, slices: 2.., .. } = division.form else { return None };
            let resident = target.workgroup_bytes() / division.form.tile_bytes(self.size / 4);
            (self.workgroups(division) <= target.profile.cores * resident).then_some((bands, at))
        };
        // With fewer queries than this, the forms that share a band among more subgroups are quicker still.
        let is_enough = self.heads * self.queries > 56 * target.profile.cores;
        let best = all.iter().enumerate().filter_map(bands_at_once).min();
        if let Some((_, at)) = best.filter(|_| is_enough && all[0].parts == 1) {
            all[..=at].rotate_right(1);
        }
    }
}

impl fmt::Display for Division {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.form.fmt(f)?;
        if self.parts > 1 { write!(f, "-parts{}", self.parts) } else { Ok(()) }
    }
}

/// A short sequence spends most of its time in the first round. Small tiles put more workgroups on a core, which
/// overlaps those rounds.
pub(super) fn prefer_small_tiles_if_short(forms: &mut [Form], queries: u32, size: u32) {
    if queries <= SHORT {
        forms.sort_by_key(|form| (!form.is_cooperative(), !form.suits_short_sequences(size / 4)));
    }
}

/// Whether the device has the threads and the registers for a form, with heads of this `size`.
pub(super) fn fits(form: Form, size: u32, target: &Target) -> bool {
    let blocks = size / 16;
    let (subgroups, fragments) = match form {
        Form::Cooperative { bands, shares, .. } => {
            (bands * shares, [2 * blocks / shares, 2 + blocks])
        }
        Form::Resident { bands, each, slices, .. } => (bands * slices, [each * (2 + blocks); 2]),
        Form::ResidentGradient { bands } => (bands, [2 + 2 * blocks; 2]),
        _ => return true,
    };
    32 * subgroups <= target.max_threads && target.takes_fragments(subgroups, fragments)
}
