//! Only whole and right files enter the cache.

use std::io::ErrorKind;
use std::{fs, thread};

use super::World;
use super::hub::{FIRST, Fault, SECOND, contents, etag};

#[test]
fn those_who_ask_at_once_share_one_download() {
    let world = World::new();
    world.fetch("a/b", &["config.json"]).unwrap();
    world.hub.state().body_faults.push_back(Fault::Held);
    thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| world.assert_gives("a/b", FIRST));
        }
        let asks = |it: &&String| it.starts_with("head") && it.contains("weights.bin");
        world.hub.wait_until(|state| state.requests.iter().filter(asks).count() == 4);
        world.hub.release();
    });
    assert_eq!(world.hub.state().bodies_sent, 2);
}

#[test]
fn a_body_that_ends_or_stalls_goes_on_where_it_stopped() {
    let mut world = World::new();
    world.set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    world.fetch("a/b", &["config.json"]).unwrap();
    let busy = Fault::Answer("500 Oops");
    world.hub.state().body_faults.extend([Fault::EndsAfter(100), busy, Fault::StallsAfter(50)]);
    world.assert_gives("a/b", FIRST);
    assert!(world.hub.state().requests.last().unwrap().contains("range: bytes=150-"));
}

#[test]
fn a_later_run_resumes_or_starts_again_as_the_server_can() {
    for fault in [None, Some(Fault::IgnoresRange), Some(Fault::Answer("416 No"))] {
        let world = World::new();
        let faults = [100, 0, 0, 0, 0, 0, 0].map(Fault::EndsAfter);
        world.hub.state().body_faults.extend(faults);
        world.assert_fails("a/b", "weights.bin", ErrorKind::Other, "ended after 100 of");
        assert!(!world.cached("snapshots").exists());

        world.hub.state().requests.clear();
        world.hub.state().body_faults.extend(fault);
        world.assert_gives("a/b", FIRST);
        assert_eq!(world.requests_with("range: bytes=100-"), 2, "of the Hub, and of its storage");
    }
}

#[test]
fn wrong_bytes_are_fetched_again_or_refused() {
    for file in ["config.json", "weights.bin"] {
        let world = World::new();
        world.hub.state().body_faults.extend([Fault::Zeros, Fault::Zeros]);
        world.assert_fails("a/b", file, ErrorKind::InvalidData, "checksum");
        assert_eq!(fs::read_dir(world.cached("blobs")).unwrap().count(), 0);

        world.hub.state().body_faults.push_back(Fault::Answer("200 OK\ncontent-type: text/html"));
        world.assert_fails("a/b", file, ErrorKind::InvalidData, "a web page");

        world.plant(&format!("blobs/{}.incomplete", etag(FIRST, file)), "damage");
        world.assert_gives("a/b", FIRST);
    }
}

#[test]
fn a_body_that_nothing_can_check_is_refused() {
    let world = World::new();
    world.hub.state().head_faults.push_back(Fault::Answer("200 OK"));
    world.hub.state().body_faults.push_back(Fault::EndsAfter(5));
    world.assert_fails("a/b", "config.json", ErrorKind::InvalidData, "no size or checksum");
}

/// Version 0.1 wrote plain files, which it had not checked, and took any 404 for the Hub's.
#[test]
#[cfg(unix)]
fn an_older_cache_is_kept_where_it_is_right_and_mended_where_it_is_not() {
    let world = World::new();
    let weights = contents(FIRST, "weights.bin").unwrap();
    world.plant("refs/main", FIRST);
    world
        .plant(&format!("snapshots/{FIRST}/config.json"), &contents(FIRST, "config.json").unwrap());
    world.plant(&format!("snapshots/{FIRST}/weights.bin"), &"\0".repeat(weights.len()));
    world.plant(&format!(".no_exist/{FIRST}/onnx/same.txt"), "");
    world.assert_gives("a/b", FIRST);
    assert_eq!(world.hub.state().bodies_sent, 1);
    world.fetch("a/b", &["onnx/same.txt"]).unwrap();
    assert!(!world.cached(&format!(".no_exist/{FIRST}/onnx/same.txt")).exists());
}

#[test]
#[cfg(unix)]
fn two_commits_share_a_blob() {
    let world = World::new();
    for commit in [FIRST, SECOND] {
        let path = world
            .fetch(&format!("a/b@{commit}"), &["onnx/same.txt"])
            .unwrap()
            .join("onnx/same.txt");
        // From `git hash-object`.
        assert_eq!(
            fs::read_link(&path).unwrap().to_str(),
            Some("../../../blobs/3e59388a0da5bd191788de18032c1ab7e4bb3a4b")
        );
        assert_eq!(fs::read_to_string(path).unwrap(), "the same in both");
    }
    assert_eq!(world.hub.state().bodies_sent, 1);
}

#[test]
fn without_links_a_file_is_kept_once() {
    let mut world = World::new();
    world.set("HF_HUB_DISABLE_SYMLINKS", "1");
    (0..2).for_each(|_| world.assert_gives("a/b", FIRST));
    assert!(!world.cached(&format!("snapshots/{FIRST}/weights.bin")).is_symlink());
    assert_eq!(fs::read_dir(world.cached("blobs")).unwrap().count(), 0);
    assert_eq!(world.hub.state().bodies_sent, 2);
}
