//! What the main kernels take of a GPU, by its driver's statistics. `scripts/registers` runs this on
//! drivers that compile and run nothing, under the layer in `statistics.c`.

use std::collections::HashMap;

use torch::prelude::*;
use torch::{Device, DeviceOptions};

type Work = Box<dyn Fn()>;

fn workloads() -> Vec<(String, Work)> {
    let mut all = Vec::<(String, Work)>::new();
    for dtype in [DType::F32, DType::F16] {
        let ones = move |shape: &[usize]| torch::ones(shape).to_dtype(dtype);
        for [m, k, n] in [
            [1, 4096, 4096],
            [4, 4096, 4096],
            [64, 64, 64],
            [128, 768, 768],
            [512, 768, 3072],
            [1024, 1024, 1024],
            [2048, 2048, 2048],
            [4096, 4096, 4096],
            [3001, 3001, 3001],
        ] {
            let product = move || drop(ones(&[m, k]).matmul(ones(&[k, n])));
            all.push((format!("matmul {dtype} {m}x{k}x{n}"), Box::new(product)));
            let linear = move || {
                let (x, weight) = (ones(&[m, k]), ones(&[n, k]));
                drop(scope!(<x, weight> { escape!(x.matmul(weight.t()).gelu()) }));
            };
            all.push((format!("linear {dtype} {m}x{k}x{n}"), Box::new(linear)));
        }
        let layers = move || {
            let (x, weight) = (ones(&[8192, 64]), ones(&[64, 64]));
            drop(scope!(<x, weight> { escape!(x.linear(weight).relu().linear(weight)) }));
        };
        all.push((format!("narrow layers {dtype}"), Box::new(layers)));
        for size in [32, 64, 128] {
            let train = move || {
                let x = ones(&[8, 1024, size]);
                drop(scope!(<x> {
                    let x = x.with_grad();
                    let mixed = x.scaled_dot_product_attention(x, x, Attention::causal());
                    escape!(torch::autograd::grad(mixed.sum(), [x])[0])
                }));
            };
            all.push((format!("attention's gradient {dtype}, head {size}"), Box::new(train)));
        }
        for rows in [1, 8] {
            let product = move || {
                let weight = torch::Quantized::zeros(torch::BlockFormat::Q4K, [8192, 4096]);
                drop(ones(&[rows, 4096]).linear(weight.unwrap()));
            };
            all.push((format!("quantised linear {dtype} {rows} rows"), Box::new(product)));
        }
        for [inputs, outputs, side, window, stride] in [
            [3, 16, 1024, 3, 1],
            [3, 64, 224, 7, 2],
            [16, 16, 512, 3, 1],
            [16, 4, 512, 5, 1],
            [16, 32, 512, 3, 2],
            [32, 3, 512, 1, 1],
            [64, 64, 256, 3, 1],
            [256, 256, 64, 3, 1],
        ] {
            let convolve = move || {
                let (x, weight) =
                    (ones(&[1, inputs, side, side]), ones(&[outputs, inputs, window, window]));
                drop(x.conv2d(&weight, Conv::default().stride(stride).padding(window / 2)));
            };
            let name =
                format!("conv2d {dtype} {inputs}->{outputs} {window}x{window}/{stride} at {side}");
            all.push((name, Box::new(convolve)));
        }
        for (queries, size) in [1, 1024]
            .into_iter()
            .flat_map(|queries| [32, 64, 80, 96, 128].map(|size| (queries, size)))
        {
            let attend = move || {
                let (query, key, value) =
                    (ones(&[8, queries, size]), ones(&[8, 1024, size]), ones(&[8, 1024, size]));
                drop(query.scaled_dot_product_attention(&key, &value, Attention::default()));
            };
            all.push((
                format!("attention {dtype} {queries} queries, head {size}"),
                Box::new(attend),
            ));
        }
    }
    all
}

/// The statistics that a driver has for a kernel's registers, spills and occupancy.
struct Columns {
    registers: &'static str,
    spills: &'static [&'static str],
    occupancy: &'static str,
    may_spill: bool,
}

fn columns(driver: &str) -> Columns {
    match driver {
        "radv" => Columns {
            registers: "VGPRs",
            spills: &["Spilled VGPRs", "Scratch size"],
            occupancy: "Subgroups per SIMD",
            may_spill: false,
        },
        // Its registers have 16 bits.
        "Honeykrisp" => Columns {
            registers: "GPRs",
            spills: &["Spills", "Scratch"],
            occupancy: "Threads",
            may_spill: false,
        },
        // Its registers have four lanes, and it spills by storing to private memory.
        "turnip Mesa driver" => Columns {
            registers: "Registers used",
            spills: &["STP Count"],
            occupancy: "Max Waves Per Core",
            may_spill: true,
        },
        other => panic!("the statistics of {other} are not known"),
    }
}

#[test]
#[ignore = "scripts/registers runs it"]
fn the_default_variants_do_not_spill() {
    let path =
        std::env::var_os("TORCH_SCOPE_STATISTICS").expect("scripts/registers names this file");
    let adapter = crate::embedding::adapter();
    let info = adapter.get_info();
    // Tuning would turn these on, but nothing runs here.
    let has_matrix_units = adapter.cooperative_matrix_properties().iter().any(|it| it.m_size == 16);
    let Columns { registers, spills, occupancy, may_spill } = columns(&info.driver);
    println!("{:<44}{registers:>16}{:>16}{occupancy:>20}", info.name, spills[0]);
    let mut spilling = Vec::new();
    for (name, work) in workloads()
        .into_iter()
        .filter(|it| !has_matrix_units || it.0.contains(&DType::F16.to_string()))
    {
        let options = DeviceOptions::default().force_matrix_units(has_matrix_units);
        let device = Device::with_options(options).unwrap();
        std::fs::write(&path, "").unwrap();
        device.with(|| torch::dry_run(work).compile()).unwrap();
        assert_eq!(device.fast_paths().contains(&torch::FastPath::MatrixUnits), has_matrix_units);
        let text = std::fs::read_to_string(&path).unwrap();
        let kernels = text.lines().map(|line| {
            let pairs = line.split('\t').filter_map(|pair| pair.split_once('='));
            pairs.map(|(name, value)| (name, value.parse().unwrap())).collect::<HashMap<_, i64>>()
        });
        // The inputs are made by kernels too, which are small.
        let spilled = |kernel: &HashMap<_, i64>| spills.iter().any(|name| kernel[name] > 0);
        let largest = kernels.max_by_key(|kernel| (spilled(kernel), kernel[registers])).unwrap();
        let [used, lost, resident] = [registers, spills[0], occupancy].map(|name| largest[name]);
        println!("{name:<44}{used:>16}{lost:>16}{resident:>20}");
        spilling.extend(spilled(&largest).then_some(name));
    }
    assert!(may_spill || spilling.is_empty(), "these spill: {spilling:?}");
}
