//! Tables, arrays, engines' threads and the peaks of batch jobs.

use crate::support::*;
use serde_json::{Value, json};
use std::process::Command;

fn start() -> Program {
    // The pool then keeps what it has until it is asked, however slow this machine is.
    let mut command = Command::new(python_with_torch());
    Program::start(command.arg(fixture("data_stack.py")).env("MIMALLOC_PURGE_DELAY", "600000"))
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn column<'a>(table: &'a Value, name: &str) -> &'a Value {
    table["columns"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == name)
        .unwrap_or_else(|| panic!("{name}: {table}"))
}

#[test]
#[ignore = "needs scripts/test"]
fn tables_have_their_columns_and_engines_have_their_variables() {
    let mut program = start();
    program
        .order("frame, table, polar, head = with_pandas(), with_arrow(), with_polars(), first_rows(); with_duckdb()");
    program.order("same = table.select(['price'])");
    let capture = inspect(&program, &[]);
    capture.assert_fits_the_schema();
    for (name, rows, sizes) in [
        ("frame", 300_000, "{name: int(size) for name, size in frame.memory_usage(deep=True, index=False).items()}"),
        ("table", 1_000_000, "{name: table[name].nbytes for name in table.column_names}"),
    ] {
        let found = capture.entry("tables", "name", &format!("__main__.{name}"));
        assert_eq!(found["rows"], rows);
        for (name, size) in program.evaluate(sizes).as_object().unwrap() {
            assert_within(0.05, number(&column(found, name)["bytes"]), number(size), name);
        }
    }
    let frame = capture.entry("tables", "name", "__main__.frame");
    for (name, smaller) in [("city", "category"), ("user", "string[pyarrow]")] {
        let advised = &column(frame, name)["smaller_as"];
        assert_eq!(advised["type"], smaller);
        let size = program.evaluate(&format!("int(frame['{name}'].astype('{smaller}').memory_usage(deep=True))"));
        assert_within(0.15, number(&advised["bytes"]), number(&size), smaller);
    }
    let same = capture.entry("tables", "name", "__main__.same");
    assert_eq!(same["bytes"], 0);
    assert_within(0.05, number(&same["shared"]), 8e6, "a shared column");
    assert_within(0.05, number(&capture.entry("holders", "path", "__main__.head")["pinned_by_views"]), 32e6, "a slice");

    // All that is live in an engine's own heap belongs to its one variable.
    for (variable, library) in [("polar", "polars"), ("connection", "duckdb")] {
        let heaps = capture.process()["allocators"].as_array().unwrap();
        let heap = heaps.iter().find(|it| it["owner"] == library).unwrap();
        let held = number(&capture.entry("holders", "path", &format!("__main__.{variable}"))["bytes"]);
        assert_within(0.15, held, number(&heap["live"]), variable);
    }
    let unknown =
        ["unexplained", "other_allocator", "library_mappings"].map(|it| capture.process()["account"][it].as_f64());
    assert!(unknown.into_iter().flatten().sum::<f64>() <= 0.05 * capture.figure("rss/end"), "{}", capture.text);
    assert!(!capture.summary.to_string().contains("swordfish"));
}

fn check_polars(python: impl AsRef<std::ffi::OsStr>) {
    let mut program = Program::start(Command::new(python).arg(fixture("polars_frames.py")));
    let capture = inspect(&program, &[]);
    let frame = capture.entry("tables", "name", "__main__.frame");
    assert_eq!(frame["rows"], 400_000);
    // A constant is stored once, until something asks for its column.
    assert_eq!(
        [&column(frame, "constant")["dtype"], &column(frame, "constant")["bytes"]],
        [&json!("Int16"), &json!(0)]
    );
    for (name, expected) in program.evaluate("{it: described(it) for it in frame.columns[:-1]}").as_object().unwrap() {
        assert_eq!(column(frame, name)["dtype"], expected[0], "{name}");
        assert_within(0.05, number(&column(frame, name)["bytes"]), number(&expected[1]), name);
    }
    assert_within(0.05, number(&capture.entry("holders", "path", "__main__.head")["pinned_by_views"]), 32e6, "a slice");
    assert!(!capture.summary.to_string().contains("swordfish"));
}

#[test]
#[ignore = "needs scripts/test"]
fn a_polars_frame_has_its_columns() {
    check_polars(python_with_torch());
}

/// The listed array must be as the program itself describes it.
fn assert_is_listed(capture: &Capture, program: &mut Program, name: &str) {
    let found = capture.entry("arrays", "name", &format!("__main__.{name}"));
    let expected = program.evaluate(&format!("[list({name}.shape), str({name}.dtype), {name}.nbytes]"));
    assert_eq!(json!([found["shape"], found["dtype"], found["bytes"]]), expected);
}

#[test]
#[ignore = "needs scripts/test"]
fn large_arrays_have_their_shapes_and_types() {
    let mut program = start();
    program.order("images, grid = np.ones((300, 512, 512), 'float32'), np.arange(1 << 20).reshape(256, -1)");
    program.order("masks, half, frame = {'sky': np.ones(3 << 20, bool)}, images[:150], with_pandas()");
    let capture = inspect(&program, &[]);
    capture.assert_fits_the_schema();
    for name in ["images", "grid", "masks['sky']"] {
        assert_is_listed(&capture, &mut program, name);
    }
    assert_eq!(capture.process()["arrays"].as_array().unwrap().len(), 3, "{}", capture.process()["arrays"]);
    assert!(capture.summary["findings"][0]["message"].to_string().contains("[300, 512, 512]"), "{}", capture.text);
}

#[test]
#[ignore = "needs scripts/test"]
fn what_arrows_pool_keeps_is_named_with_its_remedy() {
    let mut program = start();
    program.order("tables = [with_arrow() for _ in range(3)]");
    let in_use = number(&program.evaluate("pa.total_allocated_bytes()"));
    program.order("del tables");
    let capture = inspect(&program, &[]);
    let is_of_arrow = |finding: &&&Value| finding["message"].to_string().contains("Arrow's memory pool");
    let findings = capture.findings("retained");
    let finding = findings.iter().find(is_of_arrow).unwrap_or_else(|| panic!("{}", capture.text));
    assert!(
        finding["advice"].to_string().contains("release_unused()") && number(&finding["bytes"]) > in_use,
        "{finding}"
    );
    let before = program.size("smaps_rollup", "Anonymous");
    program.order("pa.default_memory_pool().release_unused()");
    let releasable = number(&capture.entry("allocators", "name", "mimalloc")["releasable"]);
    assert_within(0.15, releasable, before - program.size("smaps_rollup", "Anonymous"), "the gain");
}

#[test]
#[ignore = "needs scripts/test"]
fn an_engines_threads_are_charged_to_the_line_that_waits_for_them() {
    let mut program = start();
    // The first call of each imports modules and starts threads.
    program.order("with_polars(), with_arrow(), with_executor()");
    for function in ["with_polars", "with_arrow", "with_duckdb", "with_executor"] {
        let capture = record(&mut program, |program| program.order(&format!("kept = {function}()")));
        let stacks = capture.stacks(&["--view", "allocated"]);
        assert!(stacks.total() > 32.0 * MIB && stacks.bytes_in(function) >= 0.9 * stacks.total(), "{}", capture.text);
        let is_marked = |stack: &Stack| stack.frames.iter().any(|frame| frame.starts_with("[on another thread"));
        assert!(stacks.all.iter().any(is_marked), "{function}");
    }
    let capture = record(&mut program, |program| program.order("sleep_beside_arrow()"));
    let stacks = capture.stacks(&["--view", "allocated"]);
    assert!(stacks.total() > 32.0 * MIB && stacks.bytes_in("sleep_beside_arrow") < MIB, "{}", capture.text);
}

#[test]
#[ignore = "needs scripts/test"]
fn a_batch_job_leads_with_its_peak_and_the_lines_that_were_alive_then() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = memattach();
    command.args(["run", "-o"]).arg(folder.path().join("capture")).arg("--").arg(python_with_torch());
    let capture = Capture::read(run(command.arg(fixture("pipeline.py"))), folder);
    let first = &capture.summary["findings"][0];
    assert!(first["kind"] == "spike" && capture.summary["verdict"].to_string().contains("peaked at"), "{first}");
    assert_within(0.1, number(&first["bytes"]), 320.0 * MIB, "what was freed after the peak");
    for (mark, variable) in [("# loads", "raw"), ("# scales", "scaled")] {
        assert!(
            first["message"]
                .to_string()
                .contains(&format!("pipeline.py:{}, which assigns {variable}", line_of("pipeline.py", mark))),
            "{first}"
        );
    }
    assert!(capture.findings("churn").is_empty());
}

#[test]
#[ignore = "needs scripts/test"]
fn what_an_engines_allocator_keeps_is_not_needed_at_the_end_of_a_job() {
    let folder = tempfile::tempdir().unwrap();
    let script = "import duckdb\n\
        connection = duckdb.connect(config={'allocator_bulk_deallocation_flush_threshold': '9GB', 'threads': 1})\n\
        connection.sql('create table numbers as select hash(range) from range(30000000)')\n\
        connection.sql('drop table numbers')";
    let mut command = memattach();
    command.args(["run", "-o"]).arg(folder.path().join("capture")).arg("--").arg(python_with_torch());
    let capture = Capture::read(run(command.args(["-c", script])), folder);
    let first = &capture.summary["findings"][0];
    assert!(first["kind"] == "spike" && number(&first["bytes"]) > 0.9 * 8.0 * 30e6, "{}", capture.text);
    assert!(capture.findings("held").is_empty() && capture.findings("retained").len() == 1, "{}", capture.text);
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn a_frame_of_an_old_polars_has_its_columns() {
        check_polars(installed("engines/bin/python"));
    }

    fn start_engines() -> Program {
        Program::start(Command::new(installed("engines/bin/python")).arg(fixture("engines.py")))
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn jax_arrays_have_their_data_shapes_and_types() {
        let mut program = start_engines();
        program.order("table = with_jax(100_000, 'bfloat16')");
        program.order("history.extend(with_jax(4096, 'float32') for _ in range(50))");
        let capture = inspect(&program, &[]);
        assert_is_listed(&capture, &mut program, "table");
        for index in 0..50 {
            assert_is_listed(&capture, &mut program, &format!("history[{index}]"));
        }
        // The arrays also lead to their client, which has the compiled programs.
        assert_within(0.1, number(&capture.entry("holders", "path", "__main__.history")["bytes"]), 200.0 * MIB, "all");
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_arena_of_onnx_runtime_is_a_pool_that_its_option_removes() {
        let (mut program, mut remedied) = (start_engines(), start_engines());
        program.order("session = with_onnx(True)");
        remedied.order("session = with_onnx(False)");
        let capture = inspect(&program, &[]);
        let first = &capture.summary["findings"][0];
        let advises = first["advice"].to_string().contains("enable_cpu_mem_arena");
        assert!(first["kind"] == "retained" && advises && capture.findings("held").is_empty(), "{}", capture.text);
        let saved = program.size("smaps_rollup", "Anonymous") - remedied.size("smaps_rollup", "Anonymous");
        assert_within(0.1, number(&first["bytes"]), saved, "the arena");
    }
}
