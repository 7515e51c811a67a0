use torch::prelude::*;

fn on_worker(job: impl FnOnce() + Send) {
    std::thread::scope(|threads| drop(threads.spawn(job)));
}

#[scoped]
fn report(x: &Tensor) {
    on_worker(move || println!("{x}"));
}

fn main() {}
