//! One mistake a file, and the message that it gets.
//!
//! The snapshots belong to the toolchain in `rust-toolchain.toml`. After a change, run this with
//! `TRYBUILD=overwrite` and read each new message as a newcomer would.

#[test]
fn each_mistake_gets_its_message() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
