//! Checks a node's attributes, so that none is ignored: each must be known to its op, and be of the right kind.

use super::Op;
use crate::file::{Attribute, Node};

/// The names of the attributes of each kind. All others are integers.
const KINDS: &[(&str, &str)] = &[
    (
        "a float",
        "activation_gamma alpha beta bias clip cubic_coeff_a epsilon extrapolation_value gamma high k_norm_epsilon \
         lambd low mask_filter_value max mean min momentum q_norm_epsilon qk_norm_epsilon ratio scale seed softcap \
         spatial_scale value",
    ),
    (
        "text",
        "activation approximate auto_pad coordinate_transformation_mode direction equation k_quant_type \
         keep_aspect_ratio_policy mode nearest_mode padding_mode reduction round_mode v_quant_type",
    ),
    (
        "a list of integers",
        "axes dilations ends kernel_shape output_padding output_shape pads perm qkv_hidden_sizes scan_input_axes \
         scan_input_directions scan_output_axes scan_output_directions shape split starts strides",
    ),
    ("a list of floats", "activation_alpha activation_beta activation_params scales"),
    ("a list of texts", "activations"),
    ("a graph", "body else_branch then_branch"),
    ("a type", "type"),
];

/// The kind that the attribute `name` of `op` has, in words.
pub(crate) fn kind_of(op: &str, name: &str) -> &'static str {
    match (op.trim_start_matches("com.microsoft."), name) {
        ("ConstantOfShape", "value") => "a tensor",
        ("Dropout", "seed") | ("GroupNorm" | "SkipGroupNorm", "activation") => "an integer",
        ("FusedGemm", "activation_alpha" | "activation_beta") => "a float",
        _ => {
            let found = KINDS.iter().find(|(_, names)| names.split(' ').any(|it| it == name));
            found.map_or("an integer", |&(kind, _)| kind)
        }
    }
}

/// Gives what is unsupported, to follow the op's name.
pub(super) fn check(op: &Op, node: &Node) -> Result<(), String> {
    for (at, (name, value)) in node.attributes.iter().enumerate() {
        let Some((_, only)) = op.attributes().find(|(known, _)| known == name) else {
            return Err(format!("with the attribute {name}"));
        };
        let (kind, text) = match value {
            Attribute::Int(int) => ("an integer", int.to_string()),
            Attribute::Float(float) => ("a float", float.to_string()),
            Attribute::Text(text) => ("text", text.clone()),
            Attribute::Ints(_) => ("a list of integers", String::new()),
            Attribute::Floats(_) => ("a list of floats", String::new()),
            Attribute::Texts(_) => ("a list of texts", String::new()),
            Attribute::Tensor(_) => ("a tensor", String::new()),
            Attribute::Graph(_) => ("a graph", String::new()),
            Attribute::Other => ("a type", String::new()),
        };
        let wanted = kind_of(op.name, name);
        if kind != wanted {
            return Err(format!("with an attribute {name} that is not {wanted}"));
        } else if only.is_some_and(|only| only != text) {
            return Err(format!("with {name}={text}"));
        } else if node.attributes[..at].iter().any(|(other, _)| other == name) {
            return Err(format!("with the attribute {name} twice"));
        }
    }
    Ok(())
}
