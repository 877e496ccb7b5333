//! What an account costs memattach itself.

use super::{Samples, take_account};
use crate::pyframes::test_interpreter::TestInterpreter;
use crate::recording::{Account, Unseen};
use crate::remote::procfs::status::Status;
use std::io;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const MIB: u64 = 1 << 20;
/// Few enough objects for a small room, but many references, and pages that lie apart.
const SCRIPT: &str = "import mmap, sys
words = [str(number) for number in range(100_000)]
table = words * 30
scattered = mmap.mmap(-1, SCATTERED, mmap.MAP_PRIVATE)
scattered.madvise(mmap.MADV_NOHUGEPAGE)
scattered[::8192] = bytes(SCATTERED // 8192)
print('READY', flush=True)
sys.stdin.read()";

fn start(scattered: u64) -> TestInterpreter {
    TestInterpreter::start("python3", &SCRIPT.replace("SCATTERED", &scattered.to_string()))
}

fn account(
    python: &TestInterpreter,
    room: Option<u64>,
    is_cancelled: &(dyn Fn() -> bool + Sync),
) -> io::Result<Account> {
    take_account(&python.modules, Some(&python.runtime), &Samples::default(), room, false, is_cancelled)
        .map(|(account, _)| account)
}

#[test]
fn an_account_ends_at_the_first_yes_at_any_stage() {
    let interpreter = start(8192);
    let ask_until = |last: u64| {
        let questions = AtomicU64::new(0);
        let result = account(&interpreter, Some(u64::MAX), &|| questions.fetch_add(1, Relaxed) + 1 >= last);
        (result, questions.into_inner())
    };
    let (whole, all_questions) = ask_until(u64::MAX);
    assert!(whole.unwrap().objects.is_some() && all_questions > 1);
    for last in (0..8).map(|eighths| 1 + all_questions * eighths / 8) {
        // The questions go by the clock, so a quicker run may end before that one.
        match ask_until(last) {
            (Ok(_), questions) => assert!(questions < last),
            (Err(error), questions) => assert_eq!((error.kind(), questions), (io::ErrorKind::Interrupted, last)),
        }
    }
}

#[test]
fn an_account_keeps_within_its_room() {
    // Other tests take memory too, so it is measured in a process of its own.
    if std::env::var_os("MEMATTACH_TEST_ALONE").is_none() {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "heap::tests::an_account_keeps_within_its_room", "--nocapture"]);
        let output = command.env("MEMATTACH_TEST_ALONE", "1").output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        return assert!(said.contains("1 passed"), "{said}");
    }
    let interpreter = start(800 * MIB);
    let own = || Status::read("/proc/self").unwrap().bytes("RssAnon");
    let rss = Status::read(format!("/proc/{}", interpreter.child.id())).unwrap().bytes("VmRSS");
    let before = own();
    for (room, has_objects) in
        [(None, false), (Some(16 * MIB), false), (Some(40 * MIB), false), (Some(100 * MIB), true)]
    {
        let peak = AtomicU64::new(before);
        let watch = || {
            peak.fetch_max(own(), Relaxed);
            false
        };
        let account = account(&interpreter, room, &watch).unwrap();
        let taken = peak.into_inner() - before;
        assert!(taken <= room.unwrap_or(8 * MIB), "{room:?}: {taken}");
        assert!(account.total().abs_diff(rss) < 2 * MIB && account.heap.is_some(), "{room:?}: {:?}", account.parts);
        let is_blind = account.blind_spots.iter().any(|spot| spot.unseen == Unseen::Objects);
        assert_eq!((account.objects.is_some(), is_blind), (has_objects, room.is_some() && !has_objects), "{room:?}");
    }
}
