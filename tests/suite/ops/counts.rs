//! Counts that stay on the GPU: compaction, and users' kernels whose grid is such a count.

use std::time::Duration;

use proptest::prelude::*;
use torch::prelude::*;
use torch::{Device, Error, Kernel, LateCompilePolicy, wgpu};

use crate::limits::least::on_downlevel;
use crate::support::{Rng, alone, assert_says, counted, on_both_paths, panic_of, seeded};

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn compaction_keeps_the_order(
        len in prop_oneof![0..9usize, 60_000..90_000usize],
        one_in in prop::sample::select(vec![1, 2, 100]),
        capacity in 0..2000usize,
        seed: u64,
    ) {
        let rng = &mut Rng::new(seed);
        let mask: Vec<_> = (0..len).map(|_| rng.below(one_in) == 0).collect();
        let mut expected: Vec<_> = (0..len as i32).filter(|&at| mask[at as usize]).collect();
        let live = expected.len();
        expected.resize(capacity, -1);
        on_both_paths(|| {
            let (positions, count) = torch::tensor(&mask, [len]).compact_or_skip(capacity);
            assert_eq!(positions.to_vec::<i32>(), expected);
            assert_eq!(count.item::<usize>(), live.min(capacity));
        });
    }
}

#[track_caller]
fn assert_faults(result: &Tensor, says: &str) {
    let outcome = result.to_dtype(DType::F32).try_to_vec::<f32>();
    let Err(Error::Fault(fault)) = outcome else { panic!("{outcome:?}") };
    assert_says(&fault.to_string(), &[says]);
}

#[test]
fn a_count_past_the_capacity_is_a_fault() {
    alone(|| {
        assert_eq!(torch::ones([3]).compact(3).1.item::<i32>(), 3);
        let (positions, count) = torch::ones([3]).compact(2);
        for result in [positions, count] {
            assert_faults(&result, "more nonzero elements than the capacity: 3");
        }
    });
}

/// It ages the live rows, and counts its own threads. The barrier keeps its inputs read-only.
const AGE: &str = "
@group(0) @binding(0) var<storage> alive: array<i32>;
@group(0) @binding(1) var<storage, read_write> ages: array<i32>;
@group(0) @binding(2) var<storage, read_write> threads: atomic<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    atomicAdd(&threads, 1u);
    // BARRIER
    if id.x < arrayLength(&alive) && alive[id.x] >= 0 { ages[alive[id.x]] += 1; }
}";

const AGENTS: usize = 1000;

/// The ages, and the threads that ran.
#[scoped]
fn age(kernel: &Kernel, ages: &Tensor) -> [Tensor; 2] {
    let (alive, count) = ages.compact(AGENTS);
    let call = kernel.on(ages.scope()).input("alive", alive).update("ages", ages);
    escape!(call.output("threads", []).run_indirect(count, AGENTS))
}

/// Agents of which the last `live` have the age 5, and the rest 0.
fn agents(live: usize) -> Tensor {
    torch::tensor(&ages(live, 5), [AGENTS])
}

fn ages(live: usize, age: i32) -> Vec<i32> {
    (0..AGENTS).map(|at| if at + live >= AGENTS { age } else { 0 }).collect()
}

#[track_caller]
fn assert_aged(results: &[Tensor], live: usize) {
    assert_eq!(results[0].to_vec::<i32>(), ages(live, 6));
    assert_eq!(results[1].item::<usize>(), live.next_multiple_of(64));
}

#[test]
fn an_indirect_kernel_runs_only_the_live_threads_and_waits_for_nothing() {
    let test = || {
        for source in [AGE, &AGE.replace("// BARRIER", "workgroupBarrier();")] {
            let kernel = Kernel::new("age", source).unwrap();
            assert_aged(&age(&kernel, &agents(10)), 10);
            for live in [0, 64, 65, AGENTS] {
                let (agents, mut results) = (agents(live), None);
                let costs = counted(|| results = Some(age(&kernel, &agents)));
                assert_eq!((costs.submits, costs.plans_built, costs.pipelines_compiled), (1, 0, 0));
                assert_aged(&results.unwrap(), live);
            }
        }
    };
    alone(test);
    on_downlevel(test);
}

#[test]
fn indirect_kernels_follow_their_counts_in_captures_and_encoders() {
    alone(|| {
        let (kernel, device) = (Kernel::new("age", AGE).unwrap(), Device::current().unwrap());
        let mut step =
            torch::capture(&[("ages", &agents(1))], |inputs| age(&kernel, &inputs[0])).unwrap();
        device.set_late_compile_policy(LateCompilePolicy::Forbid);
        assert_aged(step.replay(&[&agents(700)]).unwrap(), 700);

        let (few, many) = (agents(3), agents(130));
        let descriptor = wgpu::CommandEncoderDescriptor::default();
        let mut encoder = device.wgpu_device().create_command_encoder(&descriptor);
        let (plain, replayed) = device
            .record(&mut encoder, || (age(&kernel, &few), step.replay(&[&many]).unwrap().to_vec()));
        device.wgpu_queue().submit([encoder.finish()]);
        assert_aged(&plain, 3);
        assert_aged(&replayed, 130);
    });
}

#[test]
fn an_indirect_kernel_compiles_nothing_after_a_warm_up_from_a_file() {
    let run = |file: &[u8]| {
        alone(|| {
            let (kernel, device) = (Kernel::new("age", AGE).unwrap(), Device::current().unwrap());
            device.load_kernels_from_bytes(file).finish().unwrap();
            let costs = counted(|| assert_aged(&age(&kernel, &agents(10)), 10));
            (costs.pipelines_compiled, device.kernels_to_bytes().unwrap())
        })
    };
    let (cold, file) = run(&[]);
    assert_eq!((cold > 0, run(&file).0), (true, 0));
}

/// The host cannot tell how long it will take.
#[test]
fn an_indirect_kernel_has_a_slice_of_its_job_to_itself() {
    alone(|| {
        let (kernel, agents) = (Kernel::new("age", AGE).unwrap(), agents(100));
        let work = || {
            let [ages, threads] = age(&kernel, &agents);
            [ages + 0, threads]
        };
        let (mut job, mut slices) = (torch::job(work).unwrap(), Vec::new());
        let mut results = None;
        while results.is_none() {
            let advance = || results = job.advance(Duration::from_secs(100)).unwrap();
            slices.push(counted(advance).dispatches);
        }
        assert_eq!(slices[1..], [1, 1]);
        assert_aged(&results.unwrap(), 100);
    });
}

#[test]
fn an_indirect_count_is_checked() {
    alone(|| {
        let (kernel, agents) = (Kernel::new("age", AGE).unwrap(), agents(0));
        let run = |count: &Tensor, most| -> [Tensor; 2] {
            scope!(<agents> {
                let call = kernel.on(agents.scope()).input("alive", agents - 1).update("ages", agents);
                escape!(call.output("threads", []).run_indirect(count, most))
            })
        };
        for count in [-1, 101, i32::MAX] {
            let says = format!("negative, or past its most: {count}");
            assert_faults(&run(&torch::scalar(count), 100)[1], &says);
        }
        assert_faults(&run(&torch::scalar(1), 0)[1], "past its most: 1");
        assert_eq!(run(&torch::scalar(100), 100)[1].item::<u32>(), 128);
        assert_says(&panic_of(|| run(&torch::ones([1]), 9)), &["one integer, not f32[1]"]);
        assert_says(&panic_of(|| run(&agents, 9)), &["one integer, not i32[1000]"]);
        assert_says(&panic_of(|| run(&torch::scalar(1), 1 << 40)), &["this device allows"]);
    });
}
