//! Each kind of kernel that raises a fault.

use torch::Error;
use torch::prelude::*;

use super::Checks;

pub(super) async fn run(checks: &mut Checks) {
    type Op = fn(&Tensor) -> Tensor;
    // Each op is given the integers 1 and 2, and then 1 and this.
    let ops: [(&str, i32, Op); 9] = [
        ("embedding", 3, |at| at.embedding(torch::ones([3, 8]))),
        ("scatter", -1, |at| torch::ones([3]).scatter(0, at, 0)),
        ("scatter_add", 3, |at| torch::ones([3]).scatter_add(0, at, 1)),
        ("one_hot", 3, |at| at.one_hot(3)),
        ("cross_entropy", 3, |at| torch::ones([2, 3]).cross_entropy(at, Reduction::Mean)),
        ("floor_divide", 0, |by| torch::full([2], 7).floor_divide(by)),
        ("sum", i32::MAX, Tensor::sum),
        ("cumsum", i32::MAX, |x| x.cumsum(0)),
        ("multinomial", -1, |weights| weights.to_dtype(DType::F32).multinomial(1, true)),
    ];
    for (name, bad, op) in ops {
        let check = async {
            let read = |second: i32| {
                op(&torch::tensor(&[1, second], [2])).to_dtype(DType::F32).read::<f32>()
            };
            let (wrong, right) = (read(bad), read(2));
            right.await?;
            match wrong.await {
                Err(Error::Fault(fault)) if fault.op == name => Ok(()),
                other => Err(format!("it gives {other:?}").into()),
            }
        };
        checks.run(&format!("a fault in {name}"), check).await;
    }

    let unread = async {
        let device = torch::Device::current()?;
        drop(torch::ones([3]).gather(0, torch::tensor(&[7], [1])));
        let mut values = Vec::new();
        for _ in 0..10 {
            values.extend(device.take_faults().iter().map(|fault| fault.value));
            torch::ones([1]).read::<f32>().await?;
        }
        (values == [7.0]).then_some(()).ok_or(format!("it reports {values:?}").into())
    };
    checks.run("a fault that is never read", unread).await;
}
