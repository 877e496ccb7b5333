//! The heaps of jemalloc, mimalloc and tcmalloc, against what each says of itself and what it gives back.

use crate::support::*;
use std::ffi::OsStr;
use std::process::Command;

fn check_heap(built: &Built, library: impl AsRef<OsStr>, name: &str) {
    let mut command = Command::new(&built.path);
    // Otherwise what is free would depend on the clock.
    command.envs([("MIMALLOC_PURGE_DELAY", "600000"), ("MIMALLOC_DECOMMIT_DELAY", "600000")]);
    command.env("MALLOC_CONF", "dirty_decay_ms:600000");
    let mut program = Program::start(command.env("LD_PRELOAD", &library));
    let in_use: f64 = program.ask("").parse().unwrap();
    let before = program.size("smaps_rollup", "Anonymous");
    let core = built.folder.path().join("core");
    let capture = inspect(&program, &["--save-core", core.to_str().unwrap()]);
    let what = |figure: &str| format!("{figure} under {:?}: {}", library.as_ref(), capture.text);
    assert_eq!(capture.entry("allocators", "name", name)["not_understood"].as_f64().map(|it| it < MIB), Some(true));
    assert_within(0.01, capture.figure("allocators/0/in_use"), in_use, &what("in use"));
    let elsewhere = capture.figure("allocators/0/metadata") + capture.figure("account/static_data");
    assert_within(0.05, capture.figure("account/allocator_free"), before - in_use - elsewhere, &what("free"));
    assert_eq!(capture.warnings(), "[]");
    assert!(capture.findings("retained")[0]["message"].to_string().contains(name), "{}", capture.text);

    let of_core = Capture::of(memattach().arg("core").arg(&core));
    assert_eq!(of_core.figure("allocators/0/in_use"), capture.figure("allocators/0/in_use"), "{}", of_core.text);
    std::fs::remove_file(core).unwrap();
    program.ask("release");
    let given_back = before - program.size("smaps_rollup", "Anonymous");
    assert_within(0.15, capture.figure("allocators/0/releasable"), given_back, &what("the gain"));
}

#[test]
#[ignore = "needs scripts/test"]
fn a_preloaded_allocators_heap_is_what_it_says_and_gives_back_what_was_promised() {
    let built = compile("size_classes.c", &[]);
    check_heap(&built, "libjemalloc.so.2", "jemalloc");
    check_heap(&built, "libmimalloc.so.2", "mimalloc");
    check_heap(&built, "libtcmalloc_minimal.so.4", "tcmalloc");
}

#[test]
#[ignore = "needs scripts/test"]
fn a_damaged_heap_is_said_not_to_be_understood() {
    let built = compile("size_classes.c", &[]);
    let mut program = Program::start(Command::new(&built.path).env("LD_PRELOAD", "libmimalloc.so.2"));
    program.ask("damage");
    let capture = inspect(&program, &[]);
    assert!(
        capture.warnings().contains("not understood") && capture.findings("retained").is_empty(),
        "{}",
        capture.text
    );
    let known = capture.process()["account"]["malloc_live"].as_f64().unwrap_or(0.0);
    let anonymous = program.size("smaps_rollup", "Anonymous");
    assert_within(0.05, capture.figure("account/other_allocator") + known, anonymous, "its total");
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn other_releases_heaps_are_what_they_say() {
        let built = compile("size_classes.c", &[]);
        check_heap(&built, installed("allocators-old/lib/libjemalloc.so.2"), "jemalloc");
        check_heap(&built, installed("allocators-old/lib/libmimalloc.so"), "mimalloc");
        check_heap(&built, installed("allocators-new/lib/libmimalloc.so"), "mimalloc");
        check_heap(&built, installed("allocators-new/lib/libtcmalloc_minimal.so"), "tcmalloc");
    }
}
