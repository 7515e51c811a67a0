//! Tokens, redirects, waits and proxies.

use std::io::ErrorKind;

use super::World;
use super::hub::{FIRST, Fault};
use crate::settings::Settings;

#[test]
fn the_token_follows_a_new_name_and_never_reaches_another_server() {
    for variable in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"] {
        let mut world = World::new();
        world.set(variable, "key\n");
        world.assert_gives("old/name", FIRST);
        assert_eq!(world.requests_with("get /bytes/"), 1);
        for request in &world.hub.state().requests {
            assert_eq!(request.contains("bearer key"), !request.contains("/bytes/"), "{request}");
        }
    }
}

#[test]
fn the_saved_token_is_sent_unless_that_is_forbidden() {
    let mut world = World::new();
    std::fs::write(world.home.path().join("token"), "\u{feff}key\r\n").unwrap();
    world.fetch("a/b", &["config.json"]).unwrap();
    world.set("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    world.fetch("a/b", &["weights.bin"]).unwrap();
    assert_eq!([world.requests_with("authorization"), world.requests_with("bearer key")], [2, 2]);
}

#[test]
fn a_busy_server_is_asked_again_five_times() {
    let world = World::new();
    let busy = || ["503 Busy", "429 Slow", "500 Oops", "502 Bad", "408 Late"].map(Fault::Answer);
    world.hub.state().head_faults.extend(busy());
    world.hub.state().body_faults.extend(busy());
    world.assert_gives("a/b", FIRST);

    world.hub.state().head_faults.extend(busy().into_iter().chain([Fault::Answer("504 Late")]));
    world.assert_fails("a/b", "onnx/same.txt", ErrorKind::Other, "504");
}

#[test]
fn a_wait_that_the_server_names_is_kept_or_refused_at_once() {
    let world = World::new();
    world.hub.state().head_faults.push_back(Fault::Answer("429 Slow\nretry-after: 1"));
    let start = std::time::Instant::now();
    world.assert_gives("a/b", FIRST);
    assert!(start.elapsed().as_secs() >= 1, "a sleep is never shorter than was asked");

    for (answer, words) in [
        ("429 Slow\nretry-after: 9000", "a wait of 9000 s"),
        ("429 Slow\nratelimit: \"resolvers\";r=0;t=8000", "a wait of 8000 s"),
        ("503 Busy\nretry-after: Fri, 31 Dec 2100 23:59:59 GMT", "a wait of"),
    ] {
        world.hub.state().head_faults.push_back(Fault::Answer(answer));
        world.assert_fails("a/b", "onnx/same.txt", ErrorKind::Other, words);
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let world = World::new();
    world.assert_fails("c/d", "config.json", ErrorKind::PermissionDenied, "check its name");
    world.hub.state().head_faults.push_back(Fault::Answer("403 No\nx-error-code: GatedRepo"));
    world.assert_fails("a/b", "config.json", ErrorKind::PermissionDenied, "terms");
    world
        .hub
        .state()
        .head_faults
        .extend([(); 20].map(|()| Fault::Answer("302 Found\nlocation: again")));
    world.assert_fails("a/b", "config.json", ErrorKind::InvalidData, "redirects more than");
}

#[test]
fn a_proxy_is_never_passed_by_unless_the_host_is_excepted() {
    let mut world = World::new();
    let address = world.hub.endpoint.replace("http://", "");
    world.set("HF_ENDPOINT", &format!("http://{}", address.replace("127.0.0.1", "localhost")));
    world.set("ALL_PROXY", &format!("gopher://user:secret@{address}"));
    world.assert_fails("a/b", "config.json", ErrorKind::InvalidInput, ": ALL_PROXY is not the URL");
    assert_eq!(world.requests_with(""), 0);

    world.set("ALL_PROXY", &format!("socks5://{address}"));
    world.fetch("a/b", &["config.json"]).unwrap();
    assert_eq!([world.requests_with(""), world.requests_with("socks: name")], [2, 2]);

    world.set("NO_PROXY", "example.com, localhost");
    world.fetch("a/b", &["onnx/same.txt"]).unwrap();
    assert_eq!([world.requests_with(""), world.requests_with("socks")], [4, 2]);
}

#[test]
fn a_tilde_is_the_users_home() {
    let settings = Settings::new(|name| (name == "HF_HOME").then(|| "~/models".to_owned()));
    assert_eq!(settings.cache, std::env::home_dir().unwrap().join("models/hub"));
}
