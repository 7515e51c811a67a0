//! What a file declares of its inputs and outputs.

use std::fmt;

use super::proto;
use crate::ElementType;

/// An input or an output, as its file declares it. An output's declaration is only a hint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The type of its elements. Every input of a model has one.
    pub element: Option<ElementType>,
    /// Its dimensions.
    pub axes: Option<Vec<Axis>>,
    /// Whether it is a sequence of tensors. The type and the dimensions are then those of each item.
    pub is_sequence: bool,
    /// Whether it is an output that no node makes. To read that, or anything computed from it, is an error.
    pub is_unmade: bool,
}

/// One dimension of a [`Port`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Axis {
    /// It has this size.
    Fixed(usize),
    /// Its size may vary, and has this name, such as `batch`.
    Named(String),
    /// Its size may vary.
    Unnamed,
}

impl Port {
    pub(super) fn undeclared(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            element: None,
            axes: None,
            is_sequence: false,
            is_unmade: false,
        }
    }

    pub(super) fn of(info: &proto::ValueInfo) -> Self {
        let tensor = info.tensor_type();
        let axis = |dim: &proto::Dimension| match (dim.dim_value, &dim.dim_param) {
            (Some(size @ 1..), _) => Axis::Fixed(usize::try_from(size).unwrap_or(usize::MAX)),
            (_, Some(name)) if !name.is_empty() => Axis::Named(name.clone()),
            _ => Axis::Unnamed,
        };
        Self {
            name: info.name.clone(),
            element: tensor.and_then(|it| ElementType::from_code(it.elem_type.into()).ok()),
            axes: tensor.and_then(|it| Some(it.shape.as_ref()?.dim.iter().map(axis).collect())),
            is_sequence: info.is_sequence(),
            is_unmade: false,
        }
    }

    /// As in `float32[batch, 26]`.
    pub(crate) fn signature(&self) -> String {
        let axis = |axis: &Axis| match axis {
            Axis::Fixed(size) => size.to_string(),
            Axis::Named(name) => name.escape_debug().to_string(),
            Axis::Unnamed => "?".to_owned(),
        };
        let axes = self.axes.as_ref().map(|axes| axes.iter().map(axis).collect::<Vec<_>>());
        let element = self.element.map(|element| element.to_string()).unwrap_or_default();
        format!("{element}[{}]", axes.map_or("..".to_owned(), |axes| axes.join(", ")))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let remark = if self.is_unmade { ", which no node makes" } else { "" };
        let many = if self.is_sequence { "a sequence of " } else { "" };
        write!(f, "{}: {many}{}{remark}", self.name.escape_debug(), self.signature())
    }
}
