//! Native stacks, against gdb's.

use crate::support::*;
use serde_json::Value;
use std::path::Path;
use std::process::Command;

const STOCK: &str = "shop::Shelf<unsigned long>::stock(unsigned long)";

fn our_stack(program: &Path, order: &str) -> Vec<String> {
    let capture = record(&mut Program::native(program), |program| program.order(order));
    let stack = capture.live().all.into_iter().find(|stack| stack.bytes >= 48.0 * MIB).unwrap().frames;
    assert_eq!(capture.summary["sampling"]["whole_stacks"], 1.0, "{stack:#?}");
    assert_eq!(stack.last().unwrap(), "malloc");
    stack[..stack.len() - 1].to_vec()
}

fn gdb_stack(built: &Built, order: &str) -> Vec<Value> {
    let orders = built.folder.path().join("orders");
    std::fs::write(&orders, format!("{order}\n")).unwrap();
    let mut gdb = Command::new("gdb");
    let output =
        run(gdb.env("ORDERS", orders).args(["-batch", "-nx", "-x"]).arg(fixture("gdb_stack.py")).arg(&built.path));
    serde_json::from_str(output.lines().find_map(|line| line.strip_prefix("FRAMES ")).expect(&output)).unwrap()
}

#[test]
#[ignore = "needs scripts/test"]
fn stacks_equal_gdbs() {
    let protection = if cfg!(target_arch = "aarch64") { "-mbranch-protection=standard" } else { "-fcf-protection" };
    for flags in [&[][..], &["-O0"], &["-gdwarf-4", "-gz", protection]] {
        let built = compile("stacks.cpp", flags);
        for order in ["plain", "thread", "signal", "alternate"] {
            let (ours, gdbs) = (our_stack(&built.path, order), gdb_stack(&built, order));
            let both = format!("{order} {flags:?}\n{ours:#?}\n{gdbs:#?}");
            assert_eq!(ours.len(), gdbs.len(), "{both}");
            for (ours, gdbs) in ours.iter().zip(&gdbs) {
                assert_eq!(ours.ends_with("[inlined]"), gdbs["inlined"], "{both}");
                let line = gdbs["line"].as_str().unwrap_or_default();
                assert!(line.is_empty() || ours.contains(&format!("{line})")), "{line} in {both}");
                // A library's functions have several names each, so compare only the program's own.
                let name = gdbs["name"].as_str().unwrap().split('(').next().unwrap();
                assert!(!line.starts_with("stacks.cpp") || ours.starts_with(name), "{name} in {both}");
            }
        }
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn a_stack_unwinds_through_the_vdso() {
    let stack = our_stack(&compile("stacks.cpp", &[]).path, "vdso");
    let position = |part: &str| {
        stack.iter().position(|frame| frame.contains(part)).unwrap_or_else(|| panic!("{part} in {stack:#?}"))
    };
    assert!(["main", "watch_clock", "[vdso]", "on_timer", STOCK].map(position).is_sorted());
}

/// Strips a build after `keep` has saved its debug data, and returns the innermost frame.
fn innermost_after_stripping(keep: &str) -> String {
    let built = compile("stacks.cpp", &[]);
    let script = format!("objcopy --only-keep-debug stacks all.debug && strip stacks && {keep}");
    run(Command::new("sh").args(["-c", &script]).current_dir(built.folder.path()));
    our_stack(&built.path, "plain").pop().unwrap()
}

#[test]
#[ignore = "needs scripts/test"]
fn debug_data_is_found_where_it_was_put_aside() {
    let with_line = format!("stacks.cpp:{})", line_of("stacks.cpp", "static void stock"));
    let linked = innermost_after_stripping(
        "mkdir .debug && mv all.debug .debug && objcopy --add-gnu-debuglink=.debug/all.debug stacks",
    );
    assert!(linked.starts_with(STOCK) && linked.ends_with(&with_line), "{linked}");

    let mini = innermost_after_stripping(
        "strip -S all.debug && xz all.debug && objcopy --add-section .gnu_debugdata=all.debug.xz stacks",
    );
    assert!(mini.starts_with(STOCK) && mini.ends_with("/stacks)"), "{mini}");

    let foreign = innermost_after_stripping("objcopy --add-gnu-debuglink=all.debug stacks && cp /bin/sh all.debug");
    assert!(foreign.starts_with("stacks+0x"), "{foreign}");
}

#[test]
#[ignore = "needs scripts/test"]
fn debug_data_is_found_by_build_id() {
    let built = compile("stacks.cpp", &["-Wl,--build-id=0xabcdef01"]);
    // In a mount namespace of its own, the program has a /usr/lib/debug that only it sees.
    let script = "mkdir -p debug/.build-id/ab && objcopy --only-keep-debug stacks debug/.build-id/ab/cdef01.debug && \
                  strip stacks && mount --bind debug /usr/lib/debug && exec ./stacks";
    let mut command = Command::new("unshare");
    let mut program = Program::start(command.args(["-Urm", "sh", "-c", script]).current_dir(built.folder.path()));
    let capture = record(&mut program, |program| program.order("plain"));
    assert!(
        capture
            .live()
            .largest_in(STOCK)
            .iter()
            .any(|frame| frame.starts_with("shop::order") && frame.ends_with("[inlined]"))
    );
}

#[test]
fn rust_names_are_demangled_and_the_users_line_is_blamed() {
    for flags in [&[][..], &["-Csymbol-mangling-version=v0"]] {
        let built = compile("ledger.rs", flags);
        let capture = record(&mut Program::native(&built.path), |program| program.order("add"));
        let site = &capture.summary["processes"][0]["live"]["sites"][0]["site"];
        assert_eq!(site["line"], line_of("ledger.rs", "self.0.push"), "{site}");
        let function = site["function"].as_str().unwrap();
        assert!(function.contains("ledger::books::Ledger<") && function.ends_with("::add_page"), "{function}");
    }
}
