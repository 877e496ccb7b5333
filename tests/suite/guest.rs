//! Yama, other users and an older kernel, in a throw-away guest.

use crate::support::*;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

#[test]
fn refusals_under_yama_name_their_cause_and_the_demo_still_works() {
    let built = compile("silent_growth.c", &[]);
    let folder = built.folder.path();
    run(Command::new("strip").arg("-g").arg(memattach().get_program()).arg("-o").arg(folder.join("memattach")));
    fs::copy(fixture("guest.sh"), folder.join("guest.sh")).unwrap();
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
    let output = run(Command::new(root().join("scripts/vm-run")).args(["bash", "guest.sh"]).current_dir(folder));
    let output = output.split_whitespace().collect::<Vec<_>>().join(" ");

    for (case, expected) in [
        ("own process", &["Recording", "first-touch", "status 0"][..]),
        ("no perf", &["limited Page faults", "perf_event_paranoid=2", "status 0"]),
        ("other user", &["belongs to another user (uid 0)", "sudo memattach", "status 1"]),
        ("not dumpable", &["non-dumpable", "sudo memattach", "status 1"]),
        ("container root", &["lacks CAP_SYS_PTRACE", "--cap-add SYS_PTRACE", "kubectl debug", "status 1"]),
        (
            "scope 1",
            &["ptrace_scope is 1", "Nothing was changed.", "sudo sysctl kernel.yama.ptrace_scope=0", "status 1"],
        ),
        ("scope 1 doctor", &["BLOCKED Attaching", "ptrace_scope is 1", "status 1"]),
        ("scope 1 demo", &["Recording", "Report:", "status 0"]),
        ("scope 2 root", &["Recording", "status 0"]),
        ("scope 3", &["ptrace_scope is 3", "status 1"]),
    ] {
        let part = output.split("CASE ").find_map(|part| part.strip_prefix(&format!("{case}:"))).expect(&output);
        assert!(expected.iter().all(|text| part.contains(text)) && !part.contains("No probes"), "{case}: {part}");
    }
}
