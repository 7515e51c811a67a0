//! Which commit opens, with the Hub and without it.

use std::fs;
use std::io::ErrorKind;

use super::World;
use super::hub::{FIRST, Fault, SECOND};

#[test]
fn a_branch_is_followed_and_a_tag_or_a_commit_stays() {
    let world = World::new();
    world.assert_gives("a/b", FIRST);
    world.hub.state().has_moved = true;
    world.assert_gives("a/b", SECOND);
    world.assert_gives("a/b@v1", FIRST);
    world.assert_gives("a/b@refs/pr/3", SECOND);
    world.assert_fails("a/b@v9", "config.json", ErrorKind::InvalidInput, "no such branch");
    assert_eq!(fs::read_to_string(world.cached("refs/main")).unwrap(), SECOND);

    world.hub.state().requests.clear();
    world.assert_gives(&format!("a/b@{FIRST}"), FIRST);
    assert_eq!(world.requests_with(""), 0);
}

#[test]
fn all_files_are_of_one_commit_even_under_an_old_name() {
    for name in ["a/b", "old/name"] {
        let world = World::new();
        let mut repository = world.open(name);
        let directory = repository.fetch(&["config.json"]).unwrap();
        world.hub.state().has_moved = true;
        assert_eq!(repository.fetch(&["weights.bin"]).unwrap(), directory);
        assert!(directory.ends_with(FIRST));
        assert!(fs::read_to_string(directory.join("weights.bin")).unwrap().starts_with("1:0 "));
    }
}

#[test]
fn an_update_that_breaks_off_leaves_the_older_commit_to_open() {
    let world = World::new();
    world.assert_gives("a/b", FIRST);
    world.hub.state().has_moved = true;
    let mut repository = world.open("a/b");
    repository.fetch(&["config.json"]).unwrap();
    world.hub.state().is_down = true;
    // The file may well exist, so the kind is neither of those that say that it does not.
    assert_eq!(repository.fetch(&["weights.bin"]).unwrap_err().kind(), ErrorKind::Other);
    drop(repository);
    world.assert_gives("a/b", FIRST);
}

#[test]
fn only_the_hubs_own_word_marks_a_file_absent() {
    let world = World::new();
    world.fetch("a/b", &["config.json"]).unwrap();
    world.hub.state().head_faults.push_back(Fault::Answer("404 Not Found"));
    world.assert_fails("a/b", "weights.bin", ErrorKind::NotFound, "no such file");
    world.hub.state().body_faults.push_back(Fault::Answer("404 Not Found"));
    world.assert_fails("a/b", "weights.bin", ErrorKind::Other, "404");
    assert!(!world.cached(".no_exist").exists());
    world.assert_gives("a/b", FIRST);

    world.assert_fails("a/b", "other.json", ErrorKind::NotFound, "no such file");
    world.hub.state().is_down = true;
    world.assert_fails("a/b", "other.json", ErrorKind::NotFound, "no such file");
}

#[test]
fn the_cache_answers_when_the_hub_does_not() {
    let world = World::new();
    world.assert_gives("a/b", FIRST);
    for answer in
        ["503 Busy", "429 Slow\nretry-after: 200", "404 No", "200 OK\ncontent-type: text/html"]
    {
        world.hub.state().head_faults.push_back(Fault::Answer(answer));
        world.assert_gives("a/b", FIRST);
    }
    // One failure does not keep the other files from being fetched.
    world.hub.state().head_faults.push_back(Fault::Answer("503 Busy"));
    world.fetch("a/b", &["config.json", "onnx/same.txt"]).unwrap();

    world.hub.state().is_down = true;
    for name in ["a/b", &format!("a/b@{FIRST}")] {
        world.assert_gives(name, FIRST);
        world.assert_fails(name, "other.json", ErrorKind::Unsupported, "the connection failed");
    }
    world.assert_fails("c/d", "config.json", ErrorKind::Other, "the connection failed");
}

#[test]
fn either_variable_forbids_requests() {
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        let mut world = World::new();
        world.assert_gives("a/b", FIRST);
        world.set(variable, "1");
        world.hub.state().requests.clear();
        world.assert_gives("a/b", FIRST);
        world.assert_fails("a/b", "other.json", ErrorKind::Unsupported, variable);
        world.assert_fails("a/b@v1", "config.json", ErrorKind::Unsupported, variable);
        assert_eq!(world.requests_with(""), 0);
    }
}

#[test]
fn a_plain_file_server_is_followed_too() {
    for lacks_links in ["0", "1"] {
        let mut world = World::new();
        world.set("HF_HUB_DISABLE_SYMLINKS", lacks_links);
        world.hub.state().is_plain = true;
        world.hub.state().body_faults.push_back(Fault::EndsAfter(5));
        (0..2).for_each(|_| world.assert_gives("a/b", FIRST));
        assert_eq!(world.hub.state().bodies_sent, 3);
        assert_eq!(fs::read_dir(world.cached("blobs")).unwrap().count(), 2);
        world.hub.state().has_moved = true;
        world.assert_gives("a/b", SECOND);
        world.hub.state().is_down = true;
        world.assert_gives("a/b", SECOND);
    }
}

#[test]
fn names_stay_inside_the_cache() {
    assert!(["a/b", "a/b@v1.0", "a/b@refs/pr/3"].into_iter().all(crate::is_name));
    assert!(!["a", "a/b/c", "../b", "a/b@", "a/b@../c", "a--b/c"].into_iter().any(crate::is_name));
    World::new().assert_fails("a/b", "../c", ErrorKind::InvalidInput, "no name");
}
