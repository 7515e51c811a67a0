//! A program is told of a late compile, or forbids it.

use std::time::Duration;

use torch::prelude::*;
use torch::{Device, Error, LateCompilePolicy};

use crate::backends::NOTICES;
use crate::support::{alone, assert_says, counted};

const LINE_OF_PRODUCT: u32 = line!() + 4;

#[scoped(try)]
fn layer(x: &Tensor) -> torch::Result<Tensor> {
    Ok(escape!(x.matmul(x).relu()))
}

fn square() -> Tensor {
    torch::tensor(&[1.0f32; 64], [8, 8])
}

#[test]
fn a_late_compile_has_the_profilers_name_and_the_users_line() {
    alone(|| {
        let (device, x) = (Device::current().unwrap(), square());
        let call = || torch::labelled(&"trunk".into(), || layer(&x).unwrap());
        let (_, profile) = torch::profiler::profile(call);
        call();
        let [late] = &device.late_compiles()[..] else { panic!("{:?}", device.late_compiles()) };
        assert_eq!((&*late.kernel, &*profile.kernels[0].name), ("matmul+relu", "matmul+relu"));
        assert_eq!((late.location.file(), late.location.line()), (file!(), LINE_OF_PRODUCT));
        assert_eq!((late.number, late.label.as_deref()), (0, Some("trunk")));

        device.clear_late_compiles();
        drop(x.exp());
        let numbers: Vec<_> = device.late_compiles().iter().map(|late| late.number).collect();
        assert_eq!((numbers, torch::counters().late_compiles), (vec![1], 2));
    });
}

#[test]
fn a_forbidden_compile_fails_its_scope_and_changes_nothing() {
    alone(|| {
        let (device, x, mut state) = (Device::current().unwrap(), square(), square());
        let paths = device.fast_paths();
        let mut step = || try_scope!(<x> { state.assign(x.matmul(x) + x.sum()) });
        device.set_late_compile_policy(LateCompilePolicy::Forbid);
        let counts = counted(|| {
            assert!(matches!(step(), Err(Error::LateCompile { .. })));
            let line = format!("{}:{LINE_OF_PRODUCT}", file!());
            assert_says(&layer(&x).unwrap_err().to_string(), &["matmul+relu", &line, "warm up"]);
        });
        assert_eq!((counts.pipelines_compiled, counts.dispatches), (0, 0));
        assert_eq!((state.to_vec::<f32>(), device.fast_paths()), (vec![1.0; 64], paths));

        device.set_late_compile_policy(LateCompilePolicy::Allow);
        assert_eq!(layer(&x).unwrap().to_vec::<f32>(), [8.0; 64]);
    });
}

#[test]
fn a_jobs_kernel_can_be_late() {
    alone(|| {
        let x = square();
        let mut job = torch::job(|| layer(&x).unwrap()).unwrap();
        while job.advance(Duration::from_secs(1)).unwrap().is_none() {}
        assert_eq!(torch::counters().late_compiles, 1);
    });
}

#[test]
fn what_a_loading_screen_compiles_is_never_late() {
    alone(|| {
        let (device, x) = (Device::current().unwrap(), square());
        device.set_late_compile_policy(LateCompilePolicy::Forbid);
        torch::dry_run(|| layer(&x)).compile().unwrap();
        layer(&x).unwrap();
        let mut capture = torch::capture(&[("x", &x)], |inputs| [inputs[0].exp()]).unwrap();
        capture.replay(&[&x]).unwrap();
        device.tune(|| x.softmax(1)).unwrap();
        assert!(torch::counters().pipelines_compiled >= 3 && device.late_compiles().is_empty());
    });
}

#[test]
fn a_late_compile_is_logged_on_request() {
    alone(|| {
        let (device, x) = (Device::current().unwrap(), square());
        let notices = || {
            let all = NOTICES.lock().unwrap().clone();
            Vec::from_iter(all.into_iter().filter(|notice| notice.contains("`watched`")))
        };
        torch::labelled(&"watched".into(), || {
            drop(x.exp());
            assert!(notices().is_empty());
            device.set_late_compile_policy(LateCompilePolicy::Warn);
            layer(&x).unwrap();
        });
        let [notice] = &notices()[..] else { panic!("{:?}", notices()) };
        assert_says(notice, &["matmul+relu", "compiled late", file!()]);
    });
}
