//! Counts a GPU's cores, which no API tells. Workgroups that each keep a core busy take no longer together than one
//! does alone, until there are more of them than cores.

use std::time::Duration;

use torch_plan::Profile;

use crate::custom::Kernel;
use crate::device::Device;
use crate::error::Result;
use crate::tensor::guard::Guard;
use crate::util::Instant;

const SPIN: &str = "
struct Work { rounds: u32 }
@group(0) @binding(0) var<uniform> work: Work;
@group(0) @binding(1) var<storage, read_write> sink: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32) {
    // The 16 sums of a product do not wait for each other, so a core's arithmetic is all that bounds this.
    let column = vec4(0.1, 0.2, 0.3, 0.4) + f32(thread);
    var chains = mat4x4f(column, column * column, 1.0 / column, sqrt(column));
    for (var round = 0u; round < work.rounds; round++) {
        chains = chains * chains * chains;
    }
    if chains[0][0] == 0.125 { sink[0] = determinant(chains); }
}";

/// One workgroup runs at least this long, beside which a submit takes no time.
const LONG_ENOUGH: Duration = Duration::from_millis(1);
const MAX_ROUNDS: u32 = 1 << 15;

/// `None` if the times show no step, as when other work has the GPU.
pub(crate) fn count(device: &Device) -> Result<Option<u32>> {
    let kernel = device.with(|| Kernel::new("count_cores", SPIN))?;
    let time = |workgroups: u32, rounds: u32| -> Result<Duration> {
        let once = || {
            let start = Instant::now();
            let guard = Guard::for_op(device.clone());
            let spin = kernel.on(guard.scope()).uniform("rounds", rounds).output("sink", [1]);
            let [sink] = spin.run_workgroups([workgroups as usize]);
            let _sink = guard.finish_op(sink);
            device.run_pending()?;
            device.executor().synchronize().map(|()| start.elapsed())
        };
        Ok(once()?.min(once()?).min(once()?))
    };
    let mut rounds = 1 << 8;
    while rounds < MAX_ROUNDS && time(1, rounds)? < LONG_ENOUGH {
        rounds *= 2;
    }
    last_before_the_step(|workgroups| time(workgroups, rounds))
}

/// The most workgroups that take about as long as one.
fn last_before_the_step(time: impl Fn(u32) -> Result<Duration>) -> Result<Option<u32>> {
    let is_past = |workgroups| Result::<_>::Ok(time(workgroups)? > time(1)? * 3 / 2);
    let mut past = 2;
    while !is_past(past)? {
        if past >= Profile::MAX_CORES {
            return Ok(None);
        }
        past *= 2;
    }
    let mut within = past / 2;
    while past - within > 1 {
        let middle = within.midpoint(past);
        *(if is_past(middle)? { &mut past } else { &mut within }) = middle;
    }
    // Other work on the GPU can feign a step. If this one is real, eight times the workgroups take about eight times as long.
    let ratio = time(8 * within)?.div_duration_f32(time(1)?);
    Ok((6.0..11.0).contains(&ratio).then_some(within))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether there is a count depends on what else has the adapter.
    #[test]
    fn its_kernel_runs() {
        count(&Device::new().unwrap()).unwrap();
    }

    #[test]
    fn a_delay_by_other_work_is_no_step() {
        for delayed in [2, 16, 64] {
            let time = |workgroups: u32| {
                Ok(Duration::from_millis(
                    u64::from(workgroups.div_ceil(132)) + 5 * u64::from(workgroups == delayed),
                ))
            };
            assert_eq!(last_before_the_step(time).unwrap(), None, "{delayed}");
        }
    }

    #[test]
    fn the_step_in_the_times_is_found() {
        for cores in [1, 2, 7, 46, 64, 132, 1000] {
            let time =
                |workgroups: u32| Ok(Duration::from_millis(workgroups.div_ceil(cores).into()));
            assert_eq!(last_before_the_step(time).unwrap(), Some(cores));
        }
        assert_eq!(last_before_the_step(|_| Ok(LONG_ENOUGH)).unwrap(), None);
    }
}
