//! Beside `huggingface_hub`, in the `python3` on the path: `cargo test -p torch-hub -- --ignored`.

use std::process::Command;
use std::thread;

use super::World;
use super::hub::{FIRST, Fault, contents, etag};

fn python(world: &World, code: &str) -> String {
    let mut command = Command::new("python3");
    command
        .env_clear()
        .envs(std::env::vars().filter(|(name, _)| name == "PATH" || name == "SYSTEMROOT"));
    command.envs(world.variables.iter().rev().cloned()).env("HF_HUB_DOWNLOAD_TIMEOUT", "300");
    let output =
        command.args(["-c", &format!("import huggingface_hub as hub\n{code}")]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end_matches(['\r', '\n']).to_owned()
}

fn assert_python_gives_the_weights(world: &World) {
    let code = "hub.hf_hub_download('a/b', 'config.json')\nprint(open(hub.hf_hub_download('a/b', 'weights.bin')).read())";
    assert!(Some(python(world, code)) == contents(FIRST, "weights.bin"));
}

#[test]
#[ignore = "needs Python with huggingface_hub"]
fn each_opens_what_the_other_fetched() {
    let mut world = World::new();
    assert_python_gives_the_weights(&world);
    world.assert_gives("a/b", FIRST);
    world.hub.state().is_down = true;
    world.assert_gives("a/b", FIRST);
    assert_eq!(world.hub.state().bodies_sent, 2);

    world = World::new();
    world.assert_gives("a/b", FIRST);
    world.fetch("a/b", &["other.json"]).unwrap_err();
    world.set("HF_HUB_OFFLINE", "1");
    assert_python_gives_the_weights(&world);
    let code = "cache = hub.scan_cache_dir()\n(repo,) = cache.repos\n\
        absent = hub.try_to_load_from_cache('a/b', 'other.json') is hub._CACHED_NO_EXIST\n\
        print(cache.warnings, repo.nb_files, repo.refs['main'].commit_hash, absent)";
    assert_eq!(python(&world, code), format!("[] 2 {FIRST} True"));
}

#[test]
#[ignore = "needs Python with huggingface_hub"]
fn each_waits_for_the_others_download() {
    let ours: fn(&World) = |world| world.assert_gives("a/b", FIRST);
    for [first, second] in
        [[ours, assert_python_gives_the_weights], [assert_python_gives_the_weights, ours]]
    {
        let world = World::new();
        world.fetch("a/b", &["config.json"]).unwrap();
        world.hub.state().body_faults.push_back(Fault::Held);
        let lock = world
            .home
            .path()
            .join(format!("hub/.locks/models--a--b/{}.lock", etag(FIRST, "weights.bin")));
        thread::scope(|threads| {
            threads.spawn(|| first(&world));
            world.hub.wait_until(|state| state.bodies_sent == 2);
            threads.spawn(|| second(&world));
            let asks = |it: &&String| it.starts_with("head") && it.contains("weights.bin");
            world.hub.wait_until(|state| state.requests.iter().filter(asks).count() == 2);
            let code = format!(
                "import filelock\ntry: filelock.FileLock({lock:?}).acquire(timeout=1)\n\
                 except filelock.Timeout: print('held')"
            );
            let state = python(&world, &code);
            world.hub.release();
            assert_eq!(state, "held");
        });
        assert_eq!(world.hub.state().bodies_sent, 2);
    }
}
