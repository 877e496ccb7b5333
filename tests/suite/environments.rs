//! Wherever and however real jobs run.

use crate::python_stacks::check_interpreter;
use crate::support::*;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

const HELD: f64 = 68.0 * MIB;

#[track_caller]
fn assert_hold_is_blamed(capture: &Capture) {
    let top = &capture.summary["processes"][0]["live"]["sites"][0];
    assert_eq!(top["site"]["line"], line_of("orders.py", "# 68 MiB"), "{}", capture.text);
    assert_near(top, HELD, "what `hold` holds");
}

fn hold(program: &mut Program, recorder: &mut Command) -> Capture {
    let recorder = Recorder::start(recorder);
    program.order("hold()");
    let capture = recorder.interrupt();
    assert_hold_is_blamed(&capture);
    capture
}

fn only_child(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap().trim().to_owned()
}

#[test]
#[ignore = "needs scripts/test"]
fn other_namespaces_from_outside_and_inside() {
    let folder = tempfile::tempdir().unwrap();
    // The script exists only in there.
    let script = r#"mount -t tmpfs tmpfs "$1" && cp "$2" "$1" && exec "$0" "$1/orders.py""#;
    let mut command = Command::new("unshare");
    command.args(["-Urmpf", "--mount-proc", "--kill-child", "sh", "-c", script]).arg(python("3.12"));
    let mut program = Program::start(command.arg(folder.path()).arg(fixture("orders.py")));
    let outer_pid = only_child(program.child.id());
    assert!(hold(&mut program, memattach().arg(&outer_pid)).summary.to_string().contains("# 68 MiB"));

    let mut inside = Command::new("nsenter");
    inside.args(["--target", &outer_pid, "-U", "-m", "-p", "--preserve-credentials"]).arg(memattach().get_program());
    let recorder = Recorder::start(inside.arg("1"));
    program.order("hold()");
    // nsenter has forked, and does not pass the signal on.
    run(Command::new("kill").args(["-INT", &only_child(recorder.pid() as u32)]));
    assert_hold_is_blamed(&recorder.finish());
}

#[test]
#[ignore = "needs scripts/test"]
fn a_chroot() {
    let built = compile("allocators.c", &["-static", "-DSTATIC"]);
    let mut program =
        Program::start(Command::new("unshare").arg("-Ur").arg("--root").arg(built.folder.path()).arg("/allocators"));
    let capture = record(&mut program, |program| program.order("by_calloc"));
    assert_near(capture.live().measure("by_calloc"), 64.0 * MIB, "in the chroot");
    // The source file is outside, where the program could not read it.
    assert_eq!(capture.summary["processes"][0]["live"]["sites"][0]["site"].get("source"), None);
}

/// A folder with a package and its command, as `pip install --target` leaves them.
fn install_loader() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let make_wheel = r"import zipfile
with zipfile.ZipFile('loader-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('loader/__init__.py', 'def load():\n    return bytes([1]) * (64 << 20)')
    wheel.writestr('loader/cli.py', 'def main():\n    main.data = bytes([1]) * (64 << 20)')
    wheel.writestr('loader-1.dist-info/entry_points.txt', '[console_scripts]\nload = loader.cli:main')
    wheel.writestr('loader-1.dist-info/METADATA', 'Metadata-Version: 2.1\nName: loader\nVersion: 1')
    wheel.writestr('loader-1.dist-info/WHEEL', 'Wheel-Version: 1.0\nRoot-Is-Purelib: true')
    wheel.writestr('loader-1.dist-info/RECORD', '')";
    let install = ["-m", "pip", "install", "--no-index", "--target", ".", "loader-1-py3-none-any.whl"];
    for arguments in [&["-c", make_wheel][..], &install] {
        run(Command::new(python_with_torch()).args(arguments).current_dir(&folder));
    }
    folder
}

#[test]
#[ignore = "needs scripts/test"]
fn the_launcher_of_a_packages_command_is_not_blamed() {
    let folder = install_loader();
    let mut command = memattach();
    command.args(["run", "-o"]).arg(folder.path().join("capture")).arg("--").arg(python("3.12"));
    command.arg(folder.path().join("bin/load")).env("PYTHONPATH", folder.path());
    let text = String::from_utf8(command.output().unwrap().stderr).unwrap();
    let capture = Capture::read(text, folder);
    let sites = &capture.process()["peak"]["sites"];
    assert!(sites[0]["site"]["function"] == "main" && !sites.to_string().contains("sys.exit"), "{sites:#}");
}

#[test]
#[ignore = "needs scripts/test"]
fn a_library_that_pip_has_installed_beside_the_users_code_is_not_blamed() {
    let folder = install_loader();
    fs::write(folder.path().join("handler.py"), "import loader\ndef handle():\n    return loader.load()").unwrap();
    let mut program =
        Program::start(Command::new(python("3.12")).arg(fixture("orders.py")).env("PYTHONPATH", folder.path()));
    program.order("import handler");
    let capture =
        record(&mut program, |program| program.order("handler.result = handler.loader.cached = handler.handle()"));
    let first = &capture.summary["findings"][0];
    assert!(first["site"]["function"] == "handle" && first["holder"] == "handler.result", "{}", capture.text);
}

#[test]
fn whichever_python_is_first_on_the_path() {
    check_interpreter(python3());
}

#[test]
#[ignore = "needs scripts/test"]
fn a_greenlet() {
    let mut program = Program::python(python_with_torch(), "orders.py");
    let capture = record(&mut program, |program| program.order("in_greenlet()"));
    assert_hold_is_blamed(&capture);
    assert_near(capture.live().measure("in_greenlet.<locals>.task"), HELD, "under the greenlet's function");
}

#[test]
fn generated_code_and_very_deep_stacks_are_kept_and_marked() {
    let built = compile("generated.c", &[]);
    for (order, outermost) in [
        ("framed", "_start"),
        ("bare", "[outer frames unknown: code without"),
        ("deep", "[outer frames unknown: stack cut"),
    ] {
        let live = record(&mut Program::native(&built.path), |program| program.order(order)).live();
        let stack = live.largest_in("allocate");
        assert!(stack[0].starts_with(outermost), "{order}: {stack:#?}");
        assert!(if order == "deep" { stack.len() > 2000 } else { stack.contains(&"[generated code]".into()) });
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn root_reads_nothing_that_the_target_could_not_and_gives_the_output_away() {
    if !is_privileged() {
        return skip("this needs to be root");
    }
    const NOBODY: u32 = 65534;
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let (script, secret) = (folder.path().join("orders.py"), folder.path().join("secret"));
    fs::copy(fixture("orders.py"), &script).unwrap();
    fs::write(&secret, "swordfish\n").unwrap();
    fs::set_permissions(&secret, fs::Permissions::from_mode(0o640)).unwrap();
    let mut program =
        Program::start(Command::new("/usr/bin/python3").arg(&script).uid(NOBODY).gid(NOBODY).current_dir("/"));

    let recorder =
        Recorder::start(memattach().arg(program.pid.to_string()).envs([("SUDO_UID", "1234"), ("SUDO_GID", "1234")]));
    program.order(&format!("hold(); exec(compile('kept.append(b\"x\" * (9 << 20))', {secret:?}, 'exec'))"));
    let capture = recorder.interrupt();
    let summary = capture.summary.to_string();
    assert!(summary.contains("# 68 MiB") && summary.contains("/secret") && !summary.contains("swordfish"), "{summary}");
    for path in fs::read_dir(&capture.path).unwrap().map(|entry| entry.unwrap().path()).chain([capture.path.clone()]) {
        assert_eq!(path.metadata().map(|file| (file.uid(), file.mode() & 0o077)).unwrap(), (1234, 0), "{path:?}");
    }
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn files_deleted_or_replaced_under_odd_paths() {
        let library = installed("python3.12/lib");
        let flags =
            ["-lpython3.12".into(), format!("-L{}", library.display()), format!("-DHOME=\"{}/..\"", library.display())];
        // Without these capabilities, a deleted library can only be read from the target's memory.
        let weak = is_privileged().then_some("--bounding-set=-sys_admin,-checkpoint_restore");
        for capabilities in [None, weak] {
            let built = compile("shared_python.c", &flags.each_ref().map(String::as_str));
            let odd = built.folder.path().join(OsStr::from_bytes(b"my \xff libs"));
            let copy = odd.join("libpython3.12.so.1.0");
            fs::create_dir(&odd).unwrap();
            fs::copy(library.join("libpython3.12.so.1.0"), &copy).unwrap();
            let limited = |program: &OsStr, argument: &OsStr| {
                let mut command = Command::new("setpriv");
                command.args(capabilities).args([program, argument]).env("LD_LIBRARY_PATH", &odd);
                command
            };
            let mut program = Program::start(&mut limited(built.path.as_ref(), fixture("orders.py").as_ref()));
            let recorder = || limited(memattach().get_program(), program.pid.to_string().as_ref());
            let (mut before, mut after) = (recorder(), recorder());
            hold(&mut program, &mut before);

            fs::remove_file(&built.path).unwrap();
            fs::remove_file(&copy).unwrap();
            fs::copy(installed("python3.9/lib/libpython3.9.so.1.0"), &copy).unwrap();
            assert_eq!(hold(&mut program, &mut after).summary["sampling"]["whole_stacks"], 1.0);
        }
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn a_second_libpython_and_a_second_mapping_of_the_first() {
        let mut program = Program::python(python("3.12"), "orders.py");
        let other = installed("python3.9/lib/libpython3.9.so.1.0");
        program.order(&format!("import ctypes, mmap; other = ctypes.CDLL({other:?})"));
        for file in ["sys.executable", "[line.split()[-1] for line in open('/proc/self/maps') if 'libc.so' in line][0]"]
        {
            for protection in ["mmap.PROT_READ", "mmap.PROT_READ | mmap.PROT_EXEC"] {
                program.order(&format!(
                    "kept.append(mmap.mmap(os.open({file}, os.O_RDONLY), 0, mmap.MAP_PRIVATE, {protection}))"
                ));
            }
        }
        program.order("copies = [bytes(copy) for copy in kept]");
        let pid = program.pid.to_string();
        let recorder = Recorder::start(memattach().arg(pid));
        program.order("hold(); assert all(bytes(copy) == before for copy, before in zip(kept, copies))");
        let capture = recorder.interrupt();
        assert_hold_is_blamed(&capture);
        assert_eq!(capture.warnings(), "[]");
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn a_program_frozen_with_pyinstaller() {
        let folder = tempfile::tempdir().unwrap();
        let mut freeze = Command::new(installed("tools/bin/pyinstaller"));
        freeze.args(["gevent", "pyarrow", "polars"].map(|module| format!("--exclude-module={module}")));
        run(freeze.args(["--onefile", "--log-level=ERROR"]).arg(fixture("orders.py")).current_dir(folder.path()));
        let mut program = Program::start(Command::new(folder.path().join("dist/orders")).env("TMPDIR", folder.path()));
        // This is the PID that the user sees: the unpacker's, whose child is the job.
        let unpacker = program.child.id().to_string();
        assert_eq!(hold(&mut program, memattach().arg(unpacker)).summary["processes"][0]["pid"], program.pid);
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn free_threaded_interpreters() {
        check_interpreter(&python("3.13t"));
        check_interpreter(&python("3.14t"));
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn a_subinterpreter() {
        let mut program = Program::python(python("3.14"), "orders.py");
        let live = record(&mut program, |program| program.order("in_subinterpreter()")).live();
        assert_near(live.measure("inner"), HELD, "in the subinterpreter");
        let position = |name: &str| live.largest_in("inner").iter().position(|frame| frame.starts_with(name)).unwrap();
        assert!(position("in_subinterpreter (") < position("inner ("));
    }
}
