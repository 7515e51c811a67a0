//! Both attributes, everywhere that a function can be.

use std::fmt::Display;

use torch::prelude::*;

fn int(tensor: &Tensor) -> i32 {
    tensor.item()
}

struct Counter {
    count: Tensor,
    calls: u32,
}

trait Step {
    fn size(&self) -> i32;
    fn twice(&self, x: &Tensor) -> Tensor;

    #[profiled]
    #[scoped]
    fn step(&self, x: &Tensor) -> Tensor {
        escape!(x + self.size())
    }
}

#[profiled]
impl Step for Counter {
    fn size(&self) -> i32 {
        3
    }

    #[scoped]
    fn twice(&self, x: &Tensor) -> Tensor {
        escape!(x + lift!(self.count) * 2)
    }
}

impl Counter {
    #[scoped]
    #[profiled]
    fn bump(&mut self, by: Tensor) -> &mut u32 {
        self.count.assign(by + &self.count);
        &mut self.calls
    }

    #[profiled]
    #[scoped]
    fn calls(&mut self) -> &mut u32 {
        &mut self.calls
    }

    #[scoped]
    fn into_square(self) -> Tensor {
        escape!(lift!(self.count).square())
    }
}

#[test]
fn methods_and_traits() {
    let (mut counter, one) = (Counter { count: torch::scalar(4), calls: 0 }, torch::scalar(1));
    *counter.bump(one.clone()) += 1;
    *counter.calls() += 1;
    let object: &dyn Step = &counter;
    assert_eq!((int(&object.step(&one)), int(&object.twice(&one)), counter.calls), (4, 11, 2));
    assert_eq!(int(&counter.into_square()), 25);
}

#[scoped]
#[profiled]
fn generic<'a, T, const N: usize>(
    x: &torch::Tensor,
    steps: [T; N],
    label: &'a str,
) -> (Tensor, &'a str)
where
    T: Into<i32>,
{
    (escape!(steps.into_iter().fold(x, |sum, step| sum + step.into())), label)
}

#[profiled]
#[scoped(try)]
fn impl_traits(
    x: &Tensor,
    steps: impl Iterator<Item = i32>,
) -> torch::Result<impl Iterator<Item = Tensor>> {
    Ok(escape!(steps.map(|step| x + step).collect::<Vec<_>>()).into_iter())
}

#[scoped]
#[profiled]
fn fallible_impl(
    text: &str,
) -> Result<impl Iterator<Item = impl Display>, std::num::ParseIntError> {
    Ok(0..text.parse::<i32>()?)
}

#[test]
fn generics_and_impl_trait() {
    let one = torch::scalar(1);
    assert_eq!(int(&generic(&one, [2u8, 3], "label").0), 6);
    assert_eq!(impl_traits(&one, 1..3).unwrap().map(|t| int(&t)).collect::<Vec<_>>(), [2, 3]);
    assert_eq!((fallible_impl("2").unwrap().count(), fallible_impl("two").is_err()), (2, true));
}

#[profiled]
#[scoped]
fn boxed(x: &Tensor) -> Box<dyn Fn() -> i32> {
    let kept = escape!(x * 2);
    Box::new(move || kept.item())
}

#[scoped(try)]
#[profiled]
fn boxed_in_result(early: bool) -> Result<Box<dyn Fn() -> i32>, Box<dyn std::error::Error>> {
    if early {
        return Ok(Box::new(|| 1));
    }
    Ok(Box::new(|| 2))
}

#[scoped]
#[profiled]
fn collected(x: &Tensor) -> Vec<Tensor> {
    (0..2).map(|step| escape!(x + step)).collect()
}

#[profiled]
#[scoped]
fn converted(x: &Tensor, choice: u8) -> Option<Tensor> {
    fn give_up() -> ! {
        panic!("no such choice")
    }
    match choice {
        0 => escape!(x).into(),
        1 => Option::default(),
        2 => unimplemented!(),
        _ => give_up(),
    }
}

#[scoped(try)]
fn only_returns(x: &Tensor) -> torch::Result<Tensor> {
    let mut y = x;
    loop {
        y *= 2;
        if y.try_item::<i32>()? > 5 {
            return Ok(escape!(y));
        }
    }
}

#[test]
fn inference_and_coercions_are_untouched() {
    let one = torch::scalar(1);
    assert_eq!(
        [boxed(&one)(), boxed_in_result(true).unwrap()(), boxed_in_result(false).unwrap()()],
        [2, 1, 2]
    );
    assert_eq!(collected(&one).iter().map(int).collect::<Vec<_>>(), [1, 2]);
    assert_eq!(
        (converted(&one, 0).as_ref().map(int), converted(&one, 1).is_none()),
        (Some(1), true)
    );
    assert_eq!(int(&only_returns(&one).unwrap()), 8);
}

#[profiled]
#[scoped]
fn patterns(
    mut x: Tensor,
    (a, b): (i32, i32),
    [c, _]: &[Tensor; 2],
    _: &Tensor,
    mut extra: i32,
    out: &mut Tensor,
) {
    #![allow(clippy::many_single_char_names)]
    extra += a * b;
    x += c;
    out.assign(x + extra);
}

#[scoped]
#[profiled]
fn factorial(n: &Tensor, depth: u32) -> Tensor {
    if depth == 0 {
        return escape!(torch::scalar(1));
    }
    escape!(n * factorial(&escape!(n - 1), depth - 1))
}

#[test]
fn patterns_and_recursion() {
    let (one, mut out) = (torch::scalar(1), torch::scalar(0));
    patterns(one.clone(), (2, 3), &[one.clone(), one.clone()], &one, 10, &mut out);
    assert_eq!((int(&out), int(&factorial(&torch::scalar(5), 5))), (18, 120));
}

#[test]
#[allow(unsafe_code)]
fn unsafe_and_extern_functions() {
    /// # Safety
    /// `by` must be readable.
    #[profiled]
    #[scoped]
    unsafe fn add_from(x: &Tensor, by: *const i32) -> Tensor {
        // SAFETY: the caller's promise.
        escape!(x + unsafe { *by })
    }

    #[scoped]
    #[profiled]
    extern "C" fn square(n: i32) -> i32 {
        torch::scalar(n).square().item()
    }

    let by = square(3);
    // SAFETY: it points to a local.
    assert_eq!(int(&unsafe { add_from(&torch::scalar(1), &raw const by) }), 10);
}

macro_rules! define {
    ($name:ident, $step:expr) => {
        #[profiled]
        #[scoped]
        fn $name(x: &Tensor) -> Tensor {
            escape!(x + $step)
        }
    };
    ($(#[$attr:meta])* fn $name:ident($input:ident: $type:ty) -> $output:ty $body:block) => {
        $(#[$attr])*
        #[scoped]
        fn $name($input: $type) -> $output $body
    };
}

define!(plus_two, torch::scalar(2));
define!(
    #[profiled]
    fn cubed(x: &Tensor) -> Tensor {
        escape!(x * x * x)
    }
);

#[test]
fn functions_made_by_macros() {
    assert_eq!(int(&cubed(&plus_two(&torch::scalar(1)))), 27);
}

#[scoped]
#[profiled]
fn tail_temporary(x: &Tensor) -> usize {
    std::cell::RefCell::new(x).borrow().numel()
}

#[test]
fn a_tails_temporaries_may_hold_temps() {
    let x = torch::ones([3]);
    assert_eq!(
        (tail_temporary(&x), scope!(<x> { std::cell::RefCell::new(x).borrow().numel() })),
        (3, 3)
    );
}
