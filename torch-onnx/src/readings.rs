//! Reads the tensors that a run waits for.

use std::pin::Pin;
use std::task::{Context, Poll};

use torch::{Read, Tensor};

use crate::element::Number;
use crate::progress::Arrival;

pub(crate) fn numbers<N: Into<Number>>(elements: Vec<N>) -> Vec<Number> {
    elements.into_iter().map(Into::into).collect()
}

pub(crate) fn read_now(tensor: &Tensor) -> torch::Result<Vec<Number>> {
    match tensor.dtype().is_floating_point() {
        true => tensor.try_to_vec::<f64>().map(numbers),
        false => tensor.try_to_vec::<i64>().map(numbers),
    }
}

/// Elements on their way from the GPU.
#[derive(Default)]
pub(crate) struct Readings(Vec<Reading>);

enum Reading {
    Floats(Read<f64>),
    Ints(Read<i64>),
    Arrived(Vec<Number>),
}

impl Readings {
    /// Starts to read `tensors`, unless that has been done.
    pub(crate) fn start(&mut self, tensors: &[Tensor]) {
        let start = |tensor: &Tensor| match tensor.dtype().is_floating_point() {
            true => Reading::Floats(tensor.read()),
            false => Reading::Ints(tensor.read()),
        };
        self.0.extend(tensors[self.0.len()..].iter().map(start));
    }

    /// It is ready, and empty again, once all have arrived or one has failed.
    ///
    /// With no `task`, it is asked once a frame and wakes nobody.
    pub(crate) fn poll(
        &mut self,
        tensors: &[Tensor],
        mut task: Option<&mut Context>,
    ) -> Poll<Arrival> {
        fn ask<N: Into<Number>>(
            read: &mut Read<N>,
            task: &mut Option<&mut Context>,
        ) -> Poll<torch::Result<Vec<Number>>> {
            let polled = match task {
                Some(task) => Pin::new(read).poll(task),
                None => read.try_take().map_or(Poll::Pending, Poll::Ready),
            };
            polled.map_ok(numbers)
        }
        self.start(tensors);
        for reading in &mut self.0 {
            let polled = match reading {
                Reading::Floats(read) => ask(read, &mut task),
                Reading::Ints(read) => ask(read, &mut task),
                Reading::Arrived(_) => continue,
            };
            match std::task::ready!(polled) {
                Ok(numbers) => *reading = Reading::Arrived(numbers),
                Err(error) => {
                    self.0.clear();
                    return Poll::Ready(Err(error));
                }
            }
        }
        let arrived =
            |reading| if let Reading::Arrived(numbers) = reading { Some(numbers) } else { None };
        Poll::Ready(Ok(self.0.drain(..).filter_map(arrived).collect()))
    }
}
