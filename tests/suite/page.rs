//! A profile's page, in a narrow window of a browser. `page.js` and `page_in_a_frame.js` play the reader.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use torch::DeviceOptions;
use torch::prelude::*;
use torch::profiler::{Profile, Profiler, profile};

use crate::reports::{HOSTILE, model};
use crate::support::{alone, assert_says, open};

/// Opens `html` in a browser, and gives the JSON that its script leaves in the page.
fn browse(html: &str, flags: &[&str]) -> Value {
    let directory = tempfile::tempdir().unwrap();
    let page = directory.path().join("profile.html");
    std::fs::write(&page, html).unwrap();

    let mut browser =
        Command::new(std::env::var("CHROMIUM").unwrap_or_else(|_| "chromium".to_owned()));
    browser.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--window-size=600,700",
        "--dump-dom",
    ]);
    browser.args(flags);
    // Chromium refuses to start as root with its sandbox on.
    if Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout == b"0\n") {
        browser.arg("--no-sandbox");
    }
    browser
        .arg(format!("--user-data-dir={}", directory.path().join("browser").display()))
        .arg(&page);
    let dom = String::from_utf8(browser.output().unwrap().stdout).unwrap();
    let bytes = dom
        .rsplit("SEEN")
        .nth(1)
        .unwrap()
        .split(',')
        .map(|byte| byte.parse().expect("the reader finished"));
    serde_json::from_slice(&bytes.collect::<Vec<u8>>()).unwrap()
}

/// What the reader saw. It fails on what must hold of every page.
fn read(profile: &Profile) -> Value {
    let reader = format!("<script>{}</script><h1>", include_str!("page.js"));
    let seen =
        browse(&profile.to_html().replacen("<h1>", &reader, 1), &["--virtual-time-budget=1000"]);
    let [window, page, time_column] = [0, 1, 2].map(|at| seen["width"][at].as_f64().unwrap());
    assert!(window <= 600.0 && page <= window && time_column <= window, "{}", seen["width"]);
    let expected = json!({
        "errors": [], "title": "torch-scope profile", "images": 0, "wheelScrolls": true, "ticksOverlap": false,
        "restored": [0, "No row matches the filter"],
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&seen[key], value, "{key}"));
    assert_ne!(seen["zoomed"], seen["whole"]);
    let ticks = seen["ticks"].as_array().unwrap();
    assert!(ticks.len() > 2 && ticks.windows(2).all(|pair| pair[0] != pair[1]), "{ticks:?}");
    seen
}

#[test]
#[ignore = "needs Chromium; .ci/run runs it"]
fn in_a_browser_with_100_000_events_and_hostile_labels() {
    let x = alone(|| torch::ones([16, 16]));
    let (_, mut profile) = x.device().with(|| profile(|| model(&x)));
    profile.kernels = profile.kernels.iter().cycle().take(100_000).cloned().collect();
    for (at, kernel) in (0..).zip(&mut profile.kernels) {
        kernel.gpu = Some(Duration::from_micros(100 * at)..Duration::from_micros(100 * at + 80));
    }
    let seen = read(&profile);
    assert_says(&seen["summary"].to_string(), &["4 spans and 100000 timed kernels"]);
    assert_eq!(seen["byName"], json!([HOSTILE, "layer 2", "layer 10", "model"]));
    assert_eq!(seen["filtered"], json!(["layer 2", "layer 10"]));
    assert_says(&seen["tips"][0].to_string(), &["80.0 us, from"]);
    assert_ne!(seen["tips"][0], seen["tips"][1]);
    assert_says(&seen["ticks"][0].to_string(), &["9.", " s"]);
    let painted = seen["painted"].as_array().unwrap();
    assert!(painted.len() == 3 && painted.iter().all(|it| it.as_u64() > Some(3)), "{painted:?}");
}

#[scoped]
#[profiled]
fn step(x: &Tensor) -> Tensor {
    let y = x.matmul(x);
    let turned = y.flip(0).narrow(0, 0, 1) + y;
    escape!((0..30).fold(turned.matmul(x).narrow(0, 0, 39), |rows, _| rows.matmul(x)))
}

#[test]
#[ignore = "needs Chromium; .ci/run runs it"]
fn in_a_browser_with_a_leak_and_several_threads_and_arenas() {
    let profile = alone(|| {
        let (x, device) = (torch::eye(64), torch::Device::current().unwrap());
        let (_large, profiler) = (torch::ones([1 << 20]), Profiler::start());
        let leaked: Vec<_> = (0..20).map(|_| step(&x)).collect();
        std::thread::scope(|threads| {
            threads.spawn(|| device.with(|| drop(model(&x)))).join().unwrap()
        });
        let profile = profiler.stop();
        drop(leaked);
        profile
    });
    let seen = read(&profile);
    // Twenty results of 39 × 64 floats.
    assert_says(&seen["change"].to_string(), &["from 4.02 MB to 4.21 MB: +195.00 KB"]);
    assert_says(&seen["memory"][1].to_string(), &["active 4.", "bytes", "pooled", "peak"]);
    assert_says(&seen["magnified"][0].to_string(), &["4.0"]);
    assert_says(&seen["lanes"].to_string(), &["CPU 0", "CPU 1", "GPU", "kernels"]);
    let arenas = seen["arenas"].as_array().unwrap();
    assert_eq!((arenas.len(), arenas[0]["listed"].as_array().unwrap().len()), (2, 20));
    assert_eq!(arenas[0]["listed"][0], json!(["y", "16.00 KB"]));
    assert_ne!(arenas[0]["labels"][0], arenas[0]["labels"][1]);
    assert_says(&arenas[0]["labels"][0].to_string(), &["kernel 0"]);
}

#[test]
#[ignore = "needs Chromium; .ci/run runs it"]
fn in_a_browser_with_dropped_events_and_no_timestamps() {
    let profile = open(DeviceOptions::default().timestamps(false)).with(|| {
        let (x, profiler) = (torch::ones([16, 16]), Profiler::start_with_capacity(8));
        (0..4).for_each(|_| drop(model(&x)));
        profiler.stop()
    });
    let seen = read(&profile);
    assert_says(
        &seen["summary"].to_string(),
        &["0 timed kernels", "8 kernels have no GPU time", "were dropped"],
    );
    assert_eq!(seen["firstColumn"], json!(["GPU total", "unavailable"]));
}

const LONG_NAME: &str =
    "a_span_whose_name_is_far_too_long_for_the_box_that_it_gets_on_the_timeline";

/// Its arena has a block of 4 MB, and above that one of a few bytes.
#[scoped]
fn lopsided(x: &Tensor) -> Tensor {
    profile_span!("{LONG_NAME}");
    let wide = x.matmul(x.t());
    let tiny = wide.narrow(0, 0, 2).sum_dim(1, true);
    escape!(tiny.matmul(tiny.t()).sum() + wide.matmul(x).sum())
}

#[test]
#[ignore = "needs Chromium; .ci/run runs it"]
fn in_a_browser_inside_a_frame_that_starts_hidden_and_turns_dark() {
    let (_leaked, mut profile) = alone(|| {
        let x = torch::ones([1024, 4]);
        drop(lopsided(&x));
        profile(|| {
            let leaked = [(); 4].map(|()| lopsided(&x));
            (0..30).for_each(|row| drop(torch::labelled(&format!("row {row}").into(), || x.sum())));
            leaked
        })
    });
    // Each step takes 100 ms on the CPU, where it holds its arena, and the GPU is a step behind.
    let step = |count: usize| Duration::from_millis(100) * count as u32;
    profile.spans.retain(|span| span.name == LONG_NAME);
    for (at, span) in profile.spans.iter_mut().enumerate() {
        (span.start, span.cpu_time) = (step(at), Some(step(1)));
    }
    for kernel in &mut profile.kernels {
        kernel.gpu = kernel.span.map(|at| step(at + 1)..step(at + 2));
    }
    profile.memory.drain(1 + 2 * 4..profile.memory.len() - 1);
    for (at, sample) in profile.memory.iter_mut().enumerate() {
        sample.time = step(at / 2);
    }

    let page = json!(profile.to_html()).to_string().replace('<', "\\u003c");
    let script = include_str!("page_in_a_frame.js");
    let seen = browse(
        &format!("<meta charset=utf-8><body><script>const PAGE = {page};{script}</script>"),
        &[],
    );
    assert_eq!(seen["errors"], json!([]));
    assert_eq!(seen["ink"], json!(["#000000", "#ffffff"]));
    for lane in ["cpu", "gpu"] {
        let names: Vec<String> = serde_json::from_value(seen[lane].clone()).unwrap();
        let cut: Vec<_> = names.iter().map(|name| name.split_once('…').unwrap()).collect();
        assert!(cut.iter().all(|(start, _)| LONG_NAME.starts_with(start)), "{names:?}");
        assert_eq!(Vec::from_iter(cut.iter().map(|it| it.1)), [" #1", " #2", " #3", " #4"]);
    }
    assert_says(&seen["kernelTip"].to_string(), &[&format!("in {LONG_NAME} #1")]);
    assert_says(&seen["changeAtTheEnd"].to_string(), &[": +"]);
    assert_says(&seen["arenaTips"].to_string(), &["wide", "tiny"]);
    assert_eq!((&seen["trimmed"], &seen["scroll"]), (&json!(["row 29"]), &json!([100, 0])));
}
