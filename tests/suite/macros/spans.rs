//! What `#[profiled]` and `profile_span!` are called, and what they hold.

use std::future::{Future, poll_fn};
use std::task::{Context, Poll, Waker};

use torch::Device;
use torch::prelude::*;
use torch::profiler::{Profile, profile};

/// Each kernel with the spans around it, as `outer/inner/kernel`.
fn paths(profile: &Profile) -> Vec<String> {
    let path = |kernel: &torch::profiler::KernelEvent| {
        let spans = std::iter::successors(kernel.span, |&at| profile.spans[at].parent);
        spans.fold(kernel.name.clone(), |path, at| format!("{}/{path}", profile.spans[at].name))
    };
    profile.kernels.iter().map(path).collect()
}

struct Model<T>(T);

#[profiled]
impl<T: Clone> Model<T> {
    const fn new(value: T) -> Self {
        Self(value)
    }

    #[scoped]
    fn r#loop(&self, x: &Tensor) -> (Tensor, T) {
        let mut x = x;
        for i in 0..2 {
            profile_span!("round {i}");
            x = x.matmul(x);
        }
        (escape!(x), self.0.clone())
    }

    #[profiled(name = "own name")]
    fn renamed(x: &Tensor) -> Tensor {
        x.exp()
    }
}

#[test]
fn impl_blocks_and_loop_bodies() {
    Device::new().unwrap().with(|| {
        let x = torch::eye(2);
        let (_, profile) = profile(|| (Model::new(1).r#loop(&x), Model::<u8>::renamed(&x)));
        assert_eq!(
            paths(&profile),
            ["Model::loop/round 0/matmul", "Model::loop/round 1/matmul", "own name/exp"]
        );
        assert_eq!(profile.spans.len(), 4);
    });
}

async fn pause() {
    let mut paused = false;
    poll_fn(|_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

#[profiled]
async fn leaf(
    x: &Tensor,
) -> Result<Box<dyn Fn() -> usize + Send>, Box<dyn std::error::Error + Send + Sync>> {
    pause().await;
    let count = x.abs().try_to_vec::<f32>()?.len();
    Ok(Box::new(move || count))
}

#[profiled]
async fn left(x: &Tensor) -> impl Sized {
    drop(x.exp());
    assert_eq!(leaf(x).await.unwrap()(), 2);
}

#[profiled]
async fn right(mut x: Tensor) {
    x = x.sin();
    pause().await;
    drop(x.cos());
}

#[test]
fn futures_that_interleave_and_change_threads_keep_their_own_spans() {
    let device = Device::new().unwrap();
    let step = |future: std::pin::Pin<&mut (dyn Future<Output = ()> + Send)>| {
        device.with(|| future.poll(&mut Context::from_waker(Waker::noop())).is_ready())
    };
    device.with(|| {
        let x = torch::ones([2]);
        let ((), profile) = profile(|| {
            let (mut first, mut second) =
                (Box::pin(async { drop(left(&x).await) }), Box::pin(right(x.clone())));
            assert!(!step(first.as_mut()) && !step(second.as_mut()));
            drop(x.tanh());
            assert!(
                std::thread::scope(|threads| threads.spawn(|| step(first.as_mut())).join())
                    .unwrap()
            );
            assert!(step(second.as_mut()));
        });
        assert_eq!(
            paths(&profile),
            ["left/exp", "right/sin", "tanh", "left/leaf/abs", "right/cos"]
        );
        assert!(profile.spans.iter().all(|span| span.cpu_time.is_some()));
    });
}
