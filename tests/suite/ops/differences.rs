//! Where the sweep lets us differ from PyTorch. `docs/ops.md` gives each title with its reason.

/// One element of a result or a gradient.
pub(super) struct Element<'a> {
    pub(super) name: &'a str,
    pub(super) label: &'a str,
    pub(super) dtype: &'a str,
    pub(super) is_gradient: bool,
    /// What it is computed from, if the op is elementwise.
    pub(super) operands: Vec<f64>,
    pub(super) actual: f64,
    pub(super) expected: Vec<f64>,
}

impl Element<'_> {
    /// Whether its case's name starts with one of these.
    fn is_of(&self, families: &[&str]) -> bool {
        families.iter().any(|family| self.name.starts_with(family))
    }

    fn has_input(&self, kinds: &[&str]) -> bool {
        kinds.iter().any(|kind| self.label.starts_with(kind))
    }

    fn has_operand(&self, test: impl Fn(f64) -> bool) -> bool {
        self.operands.iter().copied().any(test)
    }

    fn has_nan(&self) -> bool {
        self.actual.is_nan() || self.expected[0].is_nan()
    }
}

type Covers = fn(&Element) -> bool;

pub(super) const DIFFERENCES: &[(&str, Covers)] = &[
    ("A gradient at a NaN", |it| {
        let elementwise =
            it.is_of(&["relu6", "hard", "clamp_tensors"]) && it.has_operand(f64::is_nan);
        it.is_gradient
            && (elementwise
                || (["max", "min", "norm_inf"].contains(&it.name) && it.has_input(&["nan"])))
    }),
    ("Zero times an infinity or a NaN", |it| {
        let has_zeros =
            it.is_of(&["attention_", "cumprod", "prod_dim", "scatter_reduce_prod", "grid_sample_"])
                || (it.is_of(&["conv"]) && !it.label.ends_with("in 0"));
        has_zeros && it.has_input(&["nan", "inf", "-inf"]) && it.has_nan()
    }),
    ("A spectrum of what is not finite", |it| {
        it.is_of(&["fft"]) && it.has_input(&["nan", "inf", "-inf"]) && it.has_nan()
    }),
    ("Infinity less infinity", |it| {
        let is_spiked =
            it.is_of(&["var", "group_norm", "einsum_of_three"]) && it.has_input(&["inf", "-inf"]);
        (is_spiked || (it.name == "gelu_tanh" && it.has_operand(f64::is_infinite))) && it.has_nan()
    }),
    ("Steps that overflow", |it| {
        let squares = ["std", "norm", "layer_norm", "group_norm", "batch_norm", "attention_"];
        let sums = [
            "conv2d_many_channels",
            "cross_entropy_smoothed_probabilities",
            "einsum_of_three",
            "fft",
            "grid_sample_bicubic",
            "interpolate_bicubic",
            "rnn_relu",
        ];
        let has_overflowed = it.is_of(&squares) || (it.is_of(&sums) && !it.actual.is_finite());
        it.dtype == "f32" && it.has_input(&["largest"]) && has_overflowed
    }),
    ("A float past an integer's range", |it| {
        it.name == "to_int" && it.has_operand(|x| x.is_nan() || x >= 2f64.powi(31))
    }),
    ("Equal bounds", |it| {
        it.name == "clamp_tensors"
            && it.is_gradient
            && it.operands.get(1) == it.operands.get(2)
            && it.label == "edges"
    }),
    ("Ties in `topk`", |it| it.is_of(&["topk"]) && it.has_input(&["zeros", "ties", "smallest"])),
    ("A bias of halves", |it| {
        (it.name, it.dtype) == ("linear", "f16") && (it.actual - it.expected[0]).abs() < 4e-3
    }),
];
