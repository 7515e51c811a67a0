//! Einstein sums, as a chain of matrix products from left to right.
//!
//! In `"bij,bjk->bik"`, `b` is the product's batch, `i` its rows, `k` its columns, and `j` is summed.

use std::collections::BTreeMap;

use torch_shaders::DType;

use super::Joinable;
use super::join::join;
use super::join::sealed::Joining;
use crate::autocast::Autocast;
use crate::error::{Error, Result};
use crate::scope::Call;
use crate::shape::{MAX_RANK, Shape, product};
use crate::tensor::operand::{Arg, promote};
use crate::tensor::{Scope, Temp, misuse};

const MAX_OPERANDS: usize = 64;

/// Multiplies tensors, and sums over the letters that the result leaves out.
///
/// Without `->`, the result has the letters that come once, in the order of the alphabet. `...` stands
/// for dimensions that broadcast, and a letter that comes twice in one operand takes a diagonal.
///
/// ```
/// let (points, turn) = (torch::ones([5, 3]), torch::ones([2, 3]));
/// assert_eq!(torch::einsum("nj,ij->ni", &[&points, &turn]).shape(), [5, 2]);
/// ```
#[track_caller]
#[must_use]
pub fn einsum<T: Joinable>(equation: &str, operands: &[T]) -> T::Joined {
    let _call = Call::enter("einsum");
    join(operands, Joining::Einsum(equation))
}

/// The shape that [`einsum`] would give, for an equation that comes from a file or a user.
///
/// # Errors
/// [`Error::Equation`], where `einsum` would panic.
pub fn einsum_shape(equation: &str, shapes: &[Shape]) -> Result<Shape> {
    let parsed = Equation::parse(equation, shapes).map_err(|reason| Error::Equation { reason })?;
    Ok(parsed.shape_of(&parsed.result))
}

/// A letter for each dimension. Digits stand for those of an ellipsis, counted from its end.
type Letters = Vec<char>;

struct Equation {
    operands: Vec<Letters>,
    /// How each operand after the first is multiplied into the product so far.
    products: Vec<Product>,
    result: Letters,
    sizes: BTreeMap<char, usize>,
}

struct Product {
    batch: Letters,
    rows: Letters,
    summed: Letters,
    columns: Letters,
}

/// The letters of `text`, where an ellipsis has `dotted` dimensions.
fn letters(text: &str, dotted: usize) -> Letters {
    text.replacen("...", &"76543210"[MAX_RANK - dotted..], 1).chars().collect()
}

/// The first of each letter that passes the test.
fn those(letters: &[char], test: impl Fn(&char) -> bool) -> Letters {
    let firsts = letters.iter().enumerate().filter(|&(at, it)| !letters[..at].contains(it));
    firsts.map(|(_, &it)| it).filter(test).collect()
}

impl Equation {
    fn parse(text: &str, shapes: &[Shape]) -> Result<Self, String> {
        let text = text.replace(' ', "");
        let (left, right) = text.split_once("->").map_or((&*text, None), |(a, b)| (a, Some(b)));
        if shapes.len() > MAX_OPERANDS {
            return Err(format!("{} operands are past the limit of {MAX_OPERANDS}", shapes.len()));
        }
        if left.split(',').count() != shapes.len() {
            return Err(format!("{text:?} is not for {} operands", shapes.len()));
        }
        let (mut operands, mut sizes) = (Vec::new(), BTreeMap::new());
        for (term, shape) in left.split(',').zip(shapes) {
            let named = letters(term, 0);
            let own = letters(term, shape.len().saturating_sub(named.len()));
            let first = |letter| own.iter().position(|it| it == letter).unwrap_or_default();
            let fits = own.len() == shape.len()
                && named.iter().all(char::is_ascii_alphabetic)
                && own.iter().zip(&shape[..]).all(|(letter, &size)| shape[first(letter)] == size);
            if !fits {
                return Err(format!("{term:?} does not fit the shape {shape}"));
            }
            for (&letter, &size) in own.iter().zip(&shape[..]) {
                match sizes.entry(letter).or_insert(size) {
                    known @ 1 => *known = size,
                    known if size == 1 || size == *known => {}
                    known => {
                        let name =
                            if letter.is_ascii_digit() { "...".into() } else { letter.to_string() };
                        return Err(format!("in {text:?}, {name} is both {known} and {size}"));
                    }
                }
            }
            operands.push(own);
        }

        let is_single = |it: &&char| it.is_ascii_alphabetic() && left.matches(**it).count() == 1;
        let implied = format!("...{}", sizes.keys().filter(is_single).collect::<String>());
        let (right, dotted) = (right.unwrap_or(&implied), sizes.range('0'..='9').count());
        let result = letters(right, dotted);
        let is_named = letters(right, 0).iter().all(char::is_ascii_alphabetic);
        if !is_named || those(&result, |it| sizes.contains_key(it)) != result {
            return Err(format!(
                "the result of {text:?} has a letter twice, or one that no operand has"
            ));
        }

        let (mut products, mut so_far) = (Vec::new(), operands[0].clone());
        for (at, next) in operands.iter().enumerate().skip(1) {
            let later = &operands[at + 1..];
            let is_kept =
                |it: &char| result.contains(it) || later.iter().any(|own| own.contains(it));
            let product = Product {
                batch: those(&so_far, |it| next.contains(it) && is_kept(it)),
                rows: those(&so_far, |it| !next.contains(it) && is_kept(it)),
                summed: those(&so_far, |it| next.contains(it) && !is_kept(it)),
                columns: those(next, |it| !so_far.contains(it) && is_kept(it)),
            };
            so_far = product.letters();
            if so_far.len() > MAX_RANK {
                return Err(format!("a product in {text:?} has more than {MAX_RANK} dimensions"));
            }
            products.push(product);
        }
        Ok(Self { operands, products, result, sizes })
    }

    fn shape_of(&self, letters: &[char]) -> Shape {
        letters.iter().map(|letter| self.sizes[letter]).collect::<Vec<_>>().into()
    }

    /// Sums `x` over the letters that are in none of `groups`, and makes each group one dimension.
    #[track_caller]
    fn arranged<'s>(&self, x: Temp<'s>, letters: &[char], groups: &[&[char]]) -> Temp<'s> {
        let (mut x, mut letters) = (x.expand(self.shape_of(letters)), letters.to_vec());
        let wanted = groups.concat();
        for axis in (0..letters.len()).rev() {
            if let Some(first) = letters[..axis].iter().position(|&it| it == letters[axis]) {
                x = x.positions(first).eq(x.positions(axis)).where_cond(x, 0);
            } else if wanted.contains(&letters[axis]) {
                continue;
            }
            x = x.sum_dim(axis, false);
            letters.remove(axis);
        }
        let order = wanted.iter().filter_map(|letter| letters.iter().position(|it| it == letter));
        let sizes = groups.iter().map(|group| product(group.iter().map(|it| self.sizes[it])));
        x.permute(order.collect::<Vec<_>>()).reshape(sizes.collect::<Vec<_>>())
    }
}

impl Product {
    fn letters(&self) -> Letters {
        [&self.batch[..], &self.rows, &self.columns].concat()
    }
}

impl<'s> Scope<'s> {
    #[track_caller]
    pub(super) fn einsum(self, text: &str, args: &[Arg]) -> Temp<'s> {
        let shapes: Vec<_> = args.iter().map(|arg| arg.describe().0).collect();
        let equation = match Equation::parse(text, &shapes) {
            Ok(equation) => equation,
            Err(reason) => misuse!("{reason}"),
        };
        let Equation { operands, products, result, .. } = &equation;
        let dtype = match (promote(args), Autocast::of("einsum")) {
            (DType::F32, Some(_)) => DType::F16,
            (dtype, _) => dtype,
        };
        // Halves are rounded once, so they stay halves only if one product is all that there is.
        let is_one_product = matches!((&operands[..], &products[..]), ([a, b], [it])
            if a.len() + b.len() == result.len() + it.batch.len() + 2 * it.summed.len());
        let wide = match dtype {
            DType::F16 if !is_one_product => DType::F32,
            dtype => dtype,
        };

        let (mut x, mut letters) = (self.bring(args[0]).to_dtype(wide), operands[0].clone());
        for ((product, own), &arg) in products.iter().zip(&operands[1..]).zip(&args[1..]) {
            let Product { batch, rows, summed, columns } = product;
            let left = equation.arranged(x, &letters, &[batch, rows, summed]);
            let right = self.bring(arg).to_dtype(wide);
            let right = equation.arranged(right, own, &[batch, summed, columns]);
            x = match summed.is_empty() {
                true => left * right,
                false if wide.is_floating_point() => left.matmul(right),
                false => (left.unsqueeze(3) * right.unsqueeze(1)).sum_dim(2, false),
            };
            letters = product.letters();
            x = x.reshape(equation.shape_of(&letters));
        }
        equation.arranged(x, &letters, &result.chunks(1).collect::<Vec<_>>()).to_dtype(dtype)
    }
}
