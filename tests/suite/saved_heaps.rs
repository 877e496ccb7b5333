//! `--save-heap`, against the code behind DevTools' Memory panel.

use crate::support::*;
use serde_json::{Value, json};
use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const TOLERANCE: f64 = 0.02;
const BLOCK: f64 = 8.0 * MIB;

struct SavedHeap {
    capture: Capture,
    path: PathBuf,
    _folder: TempDir,
}

impl SavedHeap {
    fn by(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("saved.heapsnapshot");
        let capture = Capture::of(command.arg("--save-heap").arg(&path));
        assert!(capture.text.ends_with(&format!("Heap: {}\n", path.display())), "{}", capture.text);
        Self { capture, path, _folder: folder }
    }

    fn of(program: &Program) -> Self {
        Self::by(&mut inspection(program))
    }

    /// `read_heap.mjs` describes the paths and the answer.
    fn in_devtools(&self, paths: &[Vec<&str>], earlier: Option<&Self>) -> Value {
        let mut node = Command::new(installed("node/bin/node"));
        node.arg(fixture("read_heap.mjs"));
        node.arg(installed("node/lib/node_modules/chrome-devtools-mcp/out/Default/gen/src/third_party"));
        let output =
            node.arg(json!(paths).to_string()).arg(&self.path).args(earlier.map(|it| &it.path)).output().unwrap();
        // DevTools complains there of nodes that cannot be reached.
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        for (node, path) in answer["nodes"].as_array().unwrap().iter().zip(paths) {
            assert!(node.is_object(), "nothing is at {path:?}");
        }
        answer
    }
}

fn inspection(program: &Program) -> Command {
    let mut command = memattach();
    command.args(["inspect", &program.pid.to_string()]);
    command
}

fn global<'a>(steps: &[&'a str]) -> Vec<&'a str> {
    [&["__main__", "*", "__dict__"], steps].concat()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// For a heap of `holders.py`.
fn check_holders(heap: &SavedHeap) {
    let holders = [
        ("__main__.history", global(&["history"])),
        ("__main__.CACHE['users']", global(&["CACHE", "users"])),
        ("__main__.slotted.payload", global(&["slotted", "payload"])),
        ("__main__.service", global(&["service"])),
        ("__main__.queue", global(&["queue"])),
        ("__main__.closure", global(&["closure"])),
        ("serve.<locals>.in_frame", vec!["serve.<locals>", "in_frame"]),
    ];
    let mut paths: Vec<_> = holders.iter().map(|(_, path)| path.clone()).collect();
    paths.extend([global(&["CACHE"]), global(&["CACHE", "[<str>]", "149999"]), vec!["[unreachable cycles]"]]);
    let answer = heap.in_devtools(&paths, None);
    let own = |name| number(&heap.capture.entry("holders", "path", name)["exclusive"]);
    for (index, (name, _)) in holders.iter().enumerate() {
        let retained = number(&answer["nodes"][index]["retainedSize"]);
        assert_within(TOLERANCE, retained, BLOCK, name);
        assert_within(TOLERANCE, retained, own(name), name);
    }
    let [cache, last_string, garbage] = [0, 1, 2].map(|index| &answer["nodes"][holders.len() + index]);
    assert_within(TOLERANCE, number(&cache["retainedSize"]), own("__main__.CACHE"), "CACHE");
    assert_within(TOLERANCE, number(&garbage["retainedSize"]), own("[unreachable cycles]"), "the garbage");
    assert_eq!((&last_string["name"], &last_string["retainers"]), (&json!("str"), &json!(["149999 in list"])));
    for name in ["str", "list", "dict", "bytes"] {
        let (theirs, ours) = (&answer["classes"][name], heap.capture.entry("objects", "type", name));
        assert_eq!(theirs["count"], ours["count"], "{name}");
        assert_within(TOLERANCE, number(&theirs["bytes"]), number(&ours["bytes"]), name);
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn devtools_finds_the_retained_sizes_in_the_heap_of_a_process_and_of_its_core() {
    let (program, folder) = (Program::python(python("3.12"), "holders.py"), TempDir::new().unwrap());
    check_holders(&SavedHeap::of(&program));
    let core = folder.path().join("core");
    check_holders(&SavedHeap::by(inspection(&program).arg("--save-core").arg(&core)));
    drop(program);
    check_holders(&SavedHeap::by(memattach().arg("core").arg(&core)));
}

#[test]
#[ignore = "needs scripts/test"]
fn devtools_compares_two_saves_of_a_process() {
    let mut program = Program::python(python("3.12"), "holders.py");
    program.order("kept = [Slotted() for _ in range(5000)]; growing = bytearray(b'x' * (1 << 20))");
    let earlier = SavedHeap::of(&program);
    program.order("kept += [Slotted() for _ in range(300)]; del kept[:20]; growing += b'x' * (4 << 20)");
    let changes = &SavedHeap::of(&program).in_devtools(&[], Some(&earlier))["changes"];
    assert_eq!((&changes["Slotted"]["added"], &changes["Slotted"]["removed"]), (&json!(300), &json!(20)));
    assert_within(TOLERANCE, number(&changes["bytearray"]["bytes"]), 4.0 * MIB, "the bytearray's growth");
    assert!(changes["str"]["added"].as_u64().unwrap_or(0) < 100, "150,000 strings have stayed: {changes}");
}

#[test]
#[ignore = "needs scripts/test"]
fn a_shared_object_shows_both_its_holders_and_what_is_lost_has_a_root() {
    let mut program = Program::python(python("3.12"), "holders.py");
    program.order_each(&[
        "left = [block()]; right = {'twin': left[0]}",
        "import ctypes; libc = ctypes.CDLL(None); libc.calloc.restype = None",
        "for _ in range(500): libc.calloc(1, 2000)",
        "for _ in range(500): ctypes.pythonapi.Py_IncRef(ctypes.py_object(bytearray(4000)))",
    ]);
    let lost = ["[lost native blocks]", "[lost references to bytearray]", "[unreachable cycles]"];
    let mut paths = vec![global(&["left"]), global(&["left", "0"])];
    paths.extend(lost.map(|name| vec![name]));
    let heap = SavedHeap::of(&program);
    let nodes = &heap.in_devtools(&paths, None)["nodes"];
    assert!(number(&nodes[0]["retainedSize"]) < 1000.0, "{}", nodes[0]);
    let retainers: HashSet<_> = nodes[1]["retainers"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    assert_eq!(retainers, HashSet::from(["0 in list", "twin in dict"]));
    for (index, (name, known)) in lost.into_iter().zip([1e6, 2e6, BLOCK]).enumerate() {
        let retained = number(&nodes[2 + index]["retainedSize"]);
        assert_within(TOLERANCE, retained, number(&heap.capture.entry("holders", "path", name)["bytes"]), name);
        assert_within(0.1, retained, known, name);
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn tensors_have_their_shapes_and_keep_their_data() {
    let program = Program::python(python_with_torch(), "adam_step.py");
    let paths = [vec!["train.<locals>", "batch"], vec!["train.<locals>", "batch", "*"]];
    let heap = SavedHeap::of(&program);
    let answer = heap.in_devtools(&paths, None);
    assert_within(TOLERANCE, number(&answer["nodes"][0]["retainedSize"]), 2.0 * MIB, "batch");
    assert_eq!(answer["nodes"][1]["name"], "<tensor float32 [512, 1024] on cpu>");
    let data = number(&answer["classes"]["[tensor data]"]["bytes"]);
    assert_within(TOLERANCE, data, heap.capture.figure("account/tensor_data"), "all tensors");
}

/// That every ID is unique, and that every node can be reached without a weak edge.
fn check_structure(file: &Value) {
    let numbers = |key: &str| file[key].as_array().unwrap().iter().map(|it| it.as_u64().unwrap() as usize).collect();
    let (nodes, edges): (Vec<usize>, Vec<usize>) = (numbers("nodes"), numbers("edges"));
    let meta = &file["snapshot"]["meta"];
    let place = |list: &Value, name: &str| list.as_array().unwrap().iter().position(|it| it == name).unwrap();
    let [id, edge_count] = ["id", "edge_count"].map(|name| place(&meta["node_fields"], name));
    let (width, weak) = (meta["node_fields"].as_array().unwrap().len(), place(&meta["edge_types"][0], "weak"));
    assert_eq!(file["snapshot"]["node_count"], nodes.chunks(width).map(|node| node[id]).collect::<HashSet<_>>().len());
    assert_eq!(file["snapshot"]["edge_count"], edges.len() / 3);

    let mut rest = edges.chunks(3);
    let strong = |node: &[usize]| {
        rest.by_ref().take(node[edge_count]).filter(|edge| edge[0] != weak).map(|edge| edge[2] / width).collect()
    };
    let targets: Vec<Vec<usize>> = nodes.chunks(width).map(strong).collect();
    let (mut reached, mut pending) = (HashSet::from([0]), vec![0]);
    while let Some(node) = pending.pop() {
        pending.extend(targets[node].iter().filter(|&&to| reached.insert(to)));
    }
    assert_eq!((reached.len(), rest.len()), (targets.len(), 0));
}

#[test]
fn a_saved_heap_is_private_and_has_names_as_text_but_no_values() {
    let mut program = Program::python(python3(), "holders.py");
    program.order_each(&[
        "import types; settings = types.SimpleNamespace(password='swordfish_attribute')",
        "small = {'token': 'swordfish_value', 'swordfish_own_key': 'swordfish_own_key', 'swordfish' * 5: []}",
        "others = [{'swordfish_element'}, {('swordfish_in_tuple',): []}, {b'swordfish_bytes': []}]",
        "sessions = {f'swordfish{number}': [] for number in range(2000)}",
        r#"odd = {'"],\n\\\x1b</script>é': type('"]}\n', (), {})()}"#,
    ]);
    let heap = SavedHeap::of(&program);
    assert_eq!(heap.path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let text = fs::read_to_string(&heap.path).unwrap();
    assert!(!text.contains("swordfish") && !text.contains("far too long"));
    let file: Value = serde_json::from_str(&text).unwrap();
    for name in ["password", "token", "buffer", "<class Service>", "\"],\n\\\x1b</script>é", "\"]}\n"] {
        assert!(file["strings"].as_array().unwrap().contains(&json!(name)), "{name:?}");
    }
    check_structure(&file);
}

#[test]
#[ignore = "needs scripts/test"]
fn no_value_is_taken_for_the_key_whose_place_it_has_taken() {
    let heap = SavedHeap::of(&Program::python(python("3.12"), "reused_keys.py"));
    let text = fs::read_to_string(&heap.path).unwrap();
    assert!(text.contains("first_key_") && !text.contains("swordfish"));
    check_structure(&serde_json::from_str(&text).unwrap());
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = entries.collect();
    names.sort();
    names
}

#[test]
fn a_path_that_will_not_do_is_refused_before_any_work() {
    let (program, folder) = (Program::python(python3(), "holders.py"), TempDir::new().unwrap());
    fs::write(folder.path().join("old.heapsnapshot"), "old").unwrap();
    let pid = program.pid.to_string();
    // The second is no core, which would be noticed next.
    for command in [["inspect", &pid], ["core", "old.heapsnapshot"]] {
        for (path, cause, remedy) in [
            ("old.heapsnapshot", "exists already", "Give --save-heap a new file."),
            ("absent/new.heapsnapshot", "No such file or directory", "Give --save-heap a file in another folder."),
            ("new.json", "DevTools would not open", "ends in .heapsnapshot."),
        ] {
            let message = refusal(memattach().args(command).args(["--save-heap", path]).current_dir(&folder), 1);
            assert!(message.contains(cause) && message.contains(remedy), "{message}");
        }
    }
    let arguments = ["core", "old.heapsnapshot", "--no-objects", "--save-heap", "new.heapsnapshot"];
    assert!(refusal(memattach().args(arguments).current_dir(&folder), 2).contains("cannot be used with"));
    assert_eq!(names_in(folder.path()), ["old.heapsnapshot"]);
    assert_eq!(fs::read_to_string(folder.path().join("old.heapsnapshot")).unwrap(), "old");
}

#[test]
fn a_heap_that_cannot_be_saved_leaves_the_capture_and_no_other_file() {
    let built = compile("heap.c", &[]);
    for (program, limit, cause) in [
        (Program::python(python3(), "holders.py"), "2000", "(ulimit -f)\nRaise that limit."),
        (Program::native(&built.path), "unlimited", "Only a Python program's heap can be saved."),
    ] {
        let folder = TempDir::new().unwrap();
        let script =
            format!("ulimit -f {limit}; exec \"$0\" inspect {} -o capture --save-heap a.heapsnapshot", program.pid);
        let mut shell = Command::new("bash");
        let output = shell.args(["-c", &script]).arg(memattach().get_program()).current_dir(&folder).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{message}");
        assert!(message.contains(&format!("{cause} The rest of the capture is whole.")), "{message}");
        assert_eq!(names_in(folder.path()), ["capture"]);
        assert!(Capture::read(message, folder).figure("rss/end") > 0.0);
    }
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn devtools_finds_the_retained_sizes_on_every_python() {
        for version in ["3.8", "3.9", "3.10", "3.11", "3.13", "3.14", "3.14t", "3.15"] {
            check_holders(&SavedHeap::of(&Program::python(python(version), "holders.py")));
        }
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn a_block_that_outgrows_32_bits_keeps_its_size() {
        let mut program = Program::python(python("3.12"), "holders.py");
        program.order("huge = b'x' * (4200 << 20)");
        let answer = SavedHeap::of(&program).in_devtools(&[global(&["huge"])], None);
        assert_exact(number(&answer["nodes"][0]["retainedSize"]), 4200.0 * MIB, "huge");
    }
}
