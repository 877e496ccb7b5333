//! `memattach core`, against a live inspection, pystack and gdb.

use crate::support::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn open(core: &Path, options: &[&str]) -> Capture {
    Capture::of(memattach().arg("core").arg(core).args(options))
}

fn gcore(program: &Program, folder: &Path) -> PathBuf {
    run(Command::new("gcore").arg("-o").arg(folder.join("core")).arg(program.pid.to_string()));
    folder.join(format!("core.{}", program.pid))
}

fn functions(thread: &Value, only_python: bool) -> Vec<String> {
    let frames = thread["frames"].as_array().unwrap().iter().filter(|frame| !only_python || frame["python"] == true);
    frames.map(|frame| frame["function"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn assert_agrees(core: &Capture, live: &Capture) {
    for figure in ["malloc/live", "object_totals/blocks", "object_totals/tracked", "object_totals/live_bytes"] {
        assert_exact(core.figure(figure), live.figure(figure), figure);
    }
    let names = |capture: &Capture| {
        let mut names: Vec<_> = capture.process()["tensors"].as_array().unwrap().iter().map(Value::to_string).collect();
        names.sort();
        names
    };
    assert_eq!((names(core), core.warnings()), (names(live), "[]".into()));
    assert_eq!(core.process()["command"], live.process()["command"]);
}

#[test]
fn our_core_agrees_with_the_live_process() {
    let (program, folder) = (Program::python(python3(), "holders.py"), tempfile::tempdir().unwrap());
    let path = folder.path().join("core");
    let live = inspect(&program, &["--save-core", path.to_str().unwrap()]);
    drop(program);
    assert_agrees(&open(&path, &[]), &live);
}

#[test]
#[ignore = "needs scripts/test"]
fn our_core_of_pytorch_agrees_with_the_live_process_with_pystack_and_with_gdb() {
    let (mut program, folder) = (Program::python(python_with_torch(), "adam_step.py"), tempfile::tempdir().unwrap());
    program.order("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()");
    let path = folder.path().join("core");
    let live = inspect(&program, &["--save-core", path.to_str().unwrap()]);
    drop(program);
    let core = open(&path, &[]);
    assert_agrees(&core, &live);
    assert!(core.text.contains("cannot tell what was resident"));

    let mut ours: Vec<Vec<String>> = Vec::new();
    for frames in
        core.process()["threads"].as_array().unwrap().iter().map(|thread| thread["frames"].as_array().unwrap())
    {
        let place = |frame: &Value| format!("File {}, line {}", frame["file"], frame["line"]);
        ours.push(frames.iter().filter(|frame| frame["python"] == true).map(place).collect());
    }
    let said = run(Command::new(installed("tools/bin/pystack"))
        .arg("core")
        .arg(&path)
        .arg(python_with_torch())
        .arg("--no-color"));
    let places = |thread: &str| {
        thread
            .lines()
            .filter_map(|line| Some(line.split_once("(Python) ")?.1.rsplit_once(", in ")?.0.to_owned()))
            .collect()
    };
    let mut theirs: Vec<Vec<String>> = said.split("Traceback for thread").map(places).collect();
    for stacks in [&mut ours, &mut theirs] {
        stacks.retain(|frames| !frames.is_empty());
        stacks.sort();
    }
    assert!(ours == theirs && ours.len() == 2, "{ours:#?} {said}");
    // Reading PyTorch's symbols would take it most of a minute.
    let mut gdb = Command::new("gdb");
    gdb.args(["-batch", "-nx", "-iex", "set auto-solib-add off", "-ex", "sharedlibrary libc.so", "-ex", "bt"]);
    let backtrace = run(gdb.arg(python_with_torch()).arg(&path));
    assert!(
        backtrace.contains("Py_BytesMain")
            && functions(&core.process()["threads"][0], false).contains(&"Py_BytesMain".into()),
        "{backtrace}"
    );
}

fn check_gdbs_core(python: &Path, packers: &[&str]) {
    let (mut program, folder) = (Program::python(python, "orders.py"), tempfile::tempdir().unwrap());
    program.order("kept.extend(map(str, range(100_000)))");
    let (live, path) = (inspect(&program, &[]), gcore(&program, folder.path()));
    assert_agrees(&open(&path, &[]), &live);
    for packer in packers {
        let packed = folder.path().join("packed");
        run(Command::new("sh")
            .args(["-c", packer])
            .stdin(File::open(&path).unwrap())
            .stdout(File::create(&packed).unwrap()));
        assert_agrees(&open(&packed, &[]), &live);
    }
    let mut piped = Command::new("sh");
    assert_agrees(
        &Capture::of(
            piped.args(["-c", "cat \"$0\" | \"$@\""]).arg(&path).arg(memattach().get_program()).args(["core", "-"]),
        ),
        &live,
    );
}

#[test]
#[ignore = "needs scripts/test"]
fn gdbs_core_opens_however_it_is_packed() {
    let apport =
        "printf 'ProblemType: Crash\\nCoreDump: base64\\n'; gzip -1 | base64 -w 4096 | sed 's/^/ /'; echo Signal: 6";
    check_gdbs_core(&python("3.12"), &["zstd", "lz4", "xz -0", "gzip -1", apport]);
}

#[test]
#[ignore = "needs scripts/test"]
fn another_build_is_never_used_and_the_right_one_can_be_given() {
    let built = compile("allocators.c", &[]);
    let folder = built.folder.path();
    let path = gcore(&Program::native(&built.path), folder);
    let has_main = |capture: &Capture| functions(&capture.process()["threads"][0], false).contains(&"main".into());
    let (moved, sysroot) = (folder.join("moved"), folder.join("sysroot"));
    let copy = "mkdir \"$0\" && cp -L --parents \"$1\" /usr/lib/$HOSTTYPE-linux-gnu/{libc.so.6,ld-linux-*} \"$0\"";
    run(Command::new("bash").args(["-c", copy]).arg(&sysroot).arg(&built.path));
    fs::rename(&built.path, &moved).unwrap();
    assert!(open(&path, &[]).warnings().contains("were not found"));
    fs::copy(&compile("allocators.c", &["-O1"]).path, &built.path).unwrap();
    let wrong = open(&path, &[]);
    assert!(wrong.warnings().contains("other builds") && !has_main(&wrong), "{}", wrong.text);
    for options in [["--exe", moved.to_str().unwrap()], ["--sysroot", sysroot.to_str().unwrap()]] {
        let right = open(&path, &options);
        assert!(right.warnings() == "[]" && has_main(&right), "{}", right.text);
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn a_thread_inside_a_probe_is_unwound_through_it() {
    let built = compile("allocators.c", &[]);
    let mut program = Program::native(&built.path);
    let _recorder = Recorder::attach(program.pid);
    let path = built.folder.path().join("core");
    // Only the probes ask for a thread's ID.
    let orders = ["catch syscall gettid", "echo READY 0\\n", "continue", &format!("gcore {}", path.display())];
    let mut gdb = Command::new("sh");
    gdb.args(["-c", "gdb \"$@\" | grep --line-buffered ^READY", "sh", "-batch", "-nx", "-p", &program.pid.to_string()]);
    let mut gdb = Program::start(gdb.args(orders.iter().flat_map(|order| ["-ex", order])));
    program.order("by_calloc");
    gdb.child.wait().unwrap();
    let core = open(&path, &[]);
    let stack = functions(&core.process()["threads"][0], false);
    assert!(
        stack[0] == "_start"
            && stack.ends_with(&["by_calloc".into(), "[memattach's probe]".into()])
            && core.warnings() == "[]",
        "{}",
        core.text
    );
}

#[test]
fn what_is_no_core_of_ours_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let refused = |path: &Path| refusal(memattach().arg("core").arg(path).current_dir(&folder), 1);
    assert!(refused(Path::new("/dev/zero")).contains("it is not a core dump"));
    assert!(refused(Path::new("/bin/sh")).contains("--exe"));
    assert!(refused(Path::new("/usr")).contains("/usr is a folder"));
    assert!(refused(Path::new("missing")).contains("cannot open missing"));
    let mut header = fs::read("/bin/sh").unwrap();
    header[16..20].copy_from_slice(&[4, 0, 40, 0]);
    fs::write(folder.path().join("arm"), header).unwrap();
    assert!(refused(Path::new("arm")).contains("32-bit Arm"));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

fn save_core(program: &Program, folder: &Path) -> PathBuf {
    let path = folder.join("core");
    inspect(program, &["--save-core", path.to_str().unwrap()]);
    path
}

fn blind_spots(capture: &Capture) -> Vec<&str> {
    capture.summary["blind_spots"].as_array().unwrap().iter().map(|spot| spot["kind"].as_str().unwrap()).collect()
}

/// A shell in `folder`, in which `$0` is memattach.
fn shell(folder: &Path, script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", script]).arg(memattach().get_program()).current_dir(folder).env("TMPDIR", folder);
    command
}

#[test]
#[ignore = "needs scripts/test"]
fn a_packed_core_is_unpacked_as_far_as_its_headers_reach_and_refused_past_a_limit() {
    let built = compile("allocators.c", &[]);
    let folder = built.folder.path();
    let path = save_core(&Program::native(&built.path), folder);
    let endless = Capture::of(&mut shell(folder, r#"ulimit -f 100000; cat core /dev/zero | zstd | "$0" core - "$@""#));
    assert!(endless.warnings() == "[]" && endless.figure("rss/end") > 0.0, "{}", endless.text);

    let limited = refusal(&mut shell(folder, r#"ulimit -f 16; cat core | "$0" core -"#), 1);
    assert!(limited.contains("16.0 KiB here (ulimit -f)\nRaise that limit"), "{limited}");
    let mut small_disk = Command::new("unshare");
    let script = r#"mount -t tmpfs -o size=16k tmpfs /mnt && cat core | TMPDIR=/mnt "$0" core -"#;
    small_disk.args(["-Urm", "sh", "-c", script]).arg(memattach().get_program()).current_dir(folder);
    assert!(refusal(&mut small_disk, 1).contains("are free in /mnt\nMake room, set TMPDIR"));

    let mut bytes = fs::read(&path).unwrap();
    let size_of_second_segment = 64 + 56 + 32;
    bytes[size_of_second_segment..][..8].copy_from_slice(&(5u64 << 40).to_le_bytes());
    fs::write(&path, bytes).unwrap();
    let huge = refusal(&mut shell(folder, r#"cat core /dev/zero | zstd | "$0" core -"#), 1);
    assert!(huge.contains("unpacks at most") && huge.contains("sparse file"), "{huge}");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 2);
}

#[test]
#[ignore = "needs scripts/test"]
fn unpacking_shows_progress_and_ctrl_c_leaves_nothing() {
    let built = compile("allocators.c", &[]);
    let core = fs::read(save_core(&Program::native(&built.path), built.folder.path())).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("env");
    command.arg("--default-signal=INT").arg(memattach().get_program()).args(["core", "-", "-o", "a/b"]);
    command.current_dir(&folder).env("TMPDIR", folder.path());
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    input.write_all(&core[..core.len() / 2]).unwrap();
    let said = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.starts_with("Unpacking the core"), "{said}");
    kill(Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::SIGINT as i32));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
#[ignore = "needs scripts/test"]
fn a_core_without_its_list_of_files_denies_nothing() {
    let (program, folder) = (Program::python(python("3.12"), "orders.py"), tempfile::tempdir().unwrap());
    let path = save_core(&program, folder.path());
    assert!(blind_spots(&open(&path, &[])).is_empty());
    let mut bytes = fs::read(&path).unwrap();
    let note_type = bytes.windows(8).position(|header| header == b"ELIFCORE").unwrap();
    bytes[note_type] = 0;
    fs::write(&path, bytes).unwrap();
    let core = open(&path, &[]);
    assert!(!core.text.contains("Nothing stands out") && core.warnings().contains("NT_FILE"), "{}", core.text);
    assert!(blind_spots(&core).contains(&"objects"));
    core.assert_fits_the_schema();
}

#[test]
#[ignore = "needs scripts/test"]
fn what_a_core_leaves_out_is_named_and_what_is_marked_is_not_dumped() {
    let (mut program, folder) = (Program::python(python("3.12"), "orders.py"), tempfile::tempdir().unwrap());
    let table = folder.path().join("table.bin");
    program.order(&format!("import mmap; file = open({table:?}, 'w+b'); file.truncate(8 << 20)"));
    program.order("table = mmap.mmap(file.fileno(), 0); table.write(bytes([1]) * (8 << 20))");
    program.order("vault = mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE); vault.madvise(mmap.MADV_DONTDUMP)");
    // Byte by byte, so that the key lies nowhere else.
    program.order("vault.write(bytes(4 << 20)); [vault.__setitem__(at, 7 * at + 130) for at in range(16)]");
    let key: Vec<u8> = (0..16).map(|at| 7 * at + 130).collect();
    let ours = save_core(&program, folder.path());
    assert!(!fs::read(&ours).unwrap().windows(key.len()).any(|bytes| bytes == key));
    let core = open(&ours, &[]);
    assert!(core.warnings().contains("4.00 MiB that the process had marked"), "{}", core.text);
    for (core, remedy) in [(core, "counts them"), (open(&gcore(&program, folder.path()), &[]), "coredump_filter")] {
        let warnings = core.warnings();
        assert!(warnings.contains("table.bin") && warnings.contains(remedy), "{}", core.text);
        assert_eq!(blind_spots(&core), ["memory"]);
    }
    fs::write(format!("/proc/{}/coredump_filter", program.pid), "0x3f").unwrap();
    assert!(!open(&gcore(&program, folder.path()), &[]).warnings().contains("table.bin"));
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_kernels_core_of_a_script_gives_its_signal_and_a_cut_one_what_is_left() {
        let folder = tempfile::tempdir().unwrap();
        let script = "#!/usr/bin/python3\nimport os\nkept = b'x' * (40 << 20)\ndef crash():\n    os.abort()\ncrash()\n";
        fs::write(folder.path().join("job.py"), script).unwrap();
        // Where cores go is a setting of the whole machine, so it is the guest's kernel that writes this one.
        let order = "cp job.py /var/tmp && cd /var/tmp && chmod +x job.py && ulimit -c unlimited; ./job.py; gzip -1 <core >$OLDPWD/core.gz";
        run(furnish_guest(folder.path(), &[]).args(["bash", "-c", order]));
        let whole = open(&folder.path().join("core.gz"), &[]);
        assert!(
            whole.process()["signal"] == "SIGABRT"
                && whole.text.contains("It died of SIGABRT")
                && whole.warnings() == "[]",
            "{}",
            whole.text
        );
        assert_eq!(functions(&whole.process()["threads"][0], true), ["<module>", "crash"]);
        whole.assert_fits_the_schema();
        assert_eq!(whole.summary["findings"][0]["holder"], "__main__.kept");

        run(Command::new("sh").args(["-c", "gunzip core.gz && truncate -s 30M core"]).current_dir(&folder));
        let cut = open(&folder.path().join("core"), &[]);
        assert!(
            cut.warnings().contains("The core is cut off")
                && cut.process()["signal"] == "SIGABRT"
                && cut.figure("rss/end") > 20.0 * MIB,
            "{}",
            cut.text
        );
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn gdbs_core_of_an_older_python_opens() {
        check_gdbs_core(&python("3.9"), &[]);
    }
}
