//! The two kinds of tensor that a model takes, and how a stage is recorded for each.

use torch::__private::in_open_scope;
use torch::{DType, Device, Escape, Shape, Temp, Tensor, escape, scope, try_scope};

use crate::feed::Form;
use crate::model::Loaded;
use crate::stage::Stage;
use crate::widening::Pass;
use crate::{Error, Feed, Result};

/// What a model takes: `Tensor`s, which give `Tensor`s, or `Temp`s, which give `Temp`s of their scope. A [`Feed`] has
/// either, or a value on the host.
pub trait Input: sealed::Input {}

pub(crate) mod sealed {
    use super::{DType, Device, Feed, Loaded, Pass, Result, Shape, Stage, Tensor};

    pub trait Input {
        type Value: Value;

        fn into_feed(self) -> Feed<Self::Value>;
    }

    /// Hides the crate's own types from the signatures of a public trait.
    pub struct Work<'a> {
        pub(crate) model: &'a Loaded,
        pub(crate) stage: &'a Stage,
        pub(crate) pass: Pass,
        /// Those of a cache.
        pub(crate) buffers: &'a mut [Tensor],
        /// Whether it is part of any scope that is open.
        pub(crate) joins: bool,
    }

    pub trait Value: Clone {
        fn describe(&self) -> (DType, Shape, Device);
        fn to_tensor(&self) -> Tensor;
        /// `anchor` is any input of the run.
        fn run(work: Work, anchor: Option<&Self>, taken: &[Self]) -> Result<Vec<Self>>;
    }
}
use sealed::{Value, Work};

macro_rules! inputs {
    ($($input:ty => $value:ty;)*) => {$(
        #[allow(clippy::extra_unused_lifetimes)]
        impl<'s> Input for $input {}
        #[allow(clippy::extra_unused_lifetimes)]
        impl<'s> sealed::Input for $input {
            type Value = $value;

            fn into_feed(self) -> Feed<$value> {
                Feed(Form::Tensor(<$value>::clone(&self)))
            }
        }
    )*};
}

inputs! {
    Tensor => Tensor;
    &Tensor => Tensor;
    Temp<'s> => Temp<'s>;
    &Temp<'s> => Temp<'s>;
}

impl<V: Value> Input for Feed<V> {}
impl<V: Value> sealed::Input for Feed<V> {
    type Value = V;

    fn into_feed(self) -> Self {
        self
    }
}

impl Value for Tensor {
    fn describe(&self) -> (DType, Shape, Device) {
        (self.dtype(), self.shape(), self.device())
    }

    fn to_tensor(&self) -> Tensor {
        self.clone()
    }

    fn run(mut work: Work, _: Option<&Self>, taken: &[Self]) -> Result<Vec<Self>> {
        fn record<'s>(work: &mut Work, scope: torch::Scope<'s>, taken: &[Tensor]) -> Vec<Temp<'s>> {
            let taken: Vec<_> = taken.iter().map(|tensor| scope.lift(tensor)).collect();
            work.stage.record(scope, &taken, work.buffers, work.pass)
        }
        let (model, work) = (work.model, &mut work);
        let device = &model.device;
        let joins = work.joins && device.is_in_scope();
        if joins
            && !model.params.is_empty()
            && let Some(results) = in_open_scope(device, |scope| record(work, scope, taken))
        {
            return Ok(results);
        }
        // A plain scope joins the one around it, which then reports any failure.
        torch::labelled(&model.name, || match (joins, model.fit) {
            (true, _) => Ok(scope!(device = device, {
                escape!(record(work, torch::zeros([]).scope(), taken))
            })),
            (false, Some(bytes)) => Ok(try_scope!(device = device, fit = bytes, {
                escape!(torch::no_grad(|| record(work, torch::zeros([]).scope(), taken)))
            })?),
            (false, None) => Ok(try_scope!(device = device, {
                escape!(torch::no_grad(|| record(work, torch::zeros([]).scope(), taken)))
            })?),
        })
    }
}

impl Value for Temp<'_> {
    fn describe(&self) -> (DType, Shape, Device) {
        (self.dtype(), self.shape(), self.device())
    }

    fn to_tensor(&self) -> Tensor {
        self.escape()
    }

    fn run(
        Work { model, stage, pass, buffers, .. }: Work,
        anchor: Option<&Self>,
        taken: &[Self],
    ) -> Result<Vec<Self>> {
        let reason =
            "it has no tensor among its inputs, so it cannot tell which scope to give `Temp`s of"
                .to_owned();
        let anchor = anchor.ok_or(Error::File { name: model.name.to_string(), reason })?;
        Ok(stage.record(anchor.scope(), taken, buffers, pass))
    }
}
