//! The run-time side of `#[shape(…)]` and `expect_shape!`.

use crate::shape::Shape;

/// What a contract asks of one dimension.
#[derive(Clone, Copy, Debug)]
pub enum ShapeEntry {
    /// `_`, or a name's first use.
    Any,
    /// `..`.
    Rest,
    /// A literal.
    Size(usize),
    /// A name, its value, and where a contract bound it. That is empty for a variable or a constant of the user's.
    Named(&'static str, usize, &'static str),
    /// A name whose first use is the entry at this position.
    Again(&'static str, usize),
}

/// Gives the size at each entry, or panics. Messages quote `subject` and `contract`.
#[track_caller]
#[inline]
pub fn check_shape<const N: usize>(
    subject: &str,
    contract: &str,
    shape: &[usize],
    entries: [ShapeEntry; N],
) -> [usize; N] {
    let mut sizes = [0; N];
    if let Err(reason) = match_entries(subject, shape, &entries, &mut sizes) {
        panic!("`{subject}` has the shape {}, not {contract}: {reason}", Shape::from(shape));
    }
    sizes
}

fn match_entries(
    subject: &str,
    shape: &[usize],
    entries: &[ShapeEntry],
    sizes: &mut [usize],
) -> Result<(), String> {
    let rest = entries.iter().position(|entry| matches!(entry, ShapeEntry::Rest));
    match rest {
        Some(_) if shape.len() + 1 < entries.len() => {
            return Err(format!("it needs at least {} dimensions", entries.len() - 1));
        }
        None if shape.len() != entries.len() => {
            return Err(format!("it needs {} dimensions", entries.len()));
        }
        _ => {}
    }
    let axis_of = |at: usize| {
        if rest.is_some_and(|rest| at > rest) { at + shape.len() - entries.len() } else { at }
    };
    for (at, &entry) in entries.iter().enumerate().filter(|&(at, _)| Some(at) != rest) {
        let (axis, size) = (axis_of(at), shape[axis_of(at)]);
        sizes[at] = size;
        let wanted = match entry {
            ShapeEntry::Size(wanted) if wanted != size => format!("not {wanted}"),
            ShapeEntry::Named(name, wanted, "") if wanted != size => {
                format!("but `{name}` is {wanted}")
            }
            ShapeEntry::Named(name, wanted, origin) if wanted != size => {
                format!("but `{name}` is {wanted}, from {origin}")
            }
            ShapeEntry::Again(name, first) if sizes[first] != size => {
                format!(
                    "but `{name}` is {}, from axis {} of `{subject}`",
                    sizes[first],
                    axis_of(first)
                )
            }
            _ => continue,
        };
        return Err(format!("axis {axis} is {size}, {wanted}"));
    }
    Ok(())
}
