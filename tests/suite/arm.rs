//! The Arm build, in its guest. `scripts/test-aarch64` runs more there than CI has the time for.

mod extended {
    use crate::support::*;
    use serde_json::Value;
    use std::fs;
    use std::path::Path;
    use std::process::Command;

    fn has_frame(process: &Value, function: &str) -> bool {
        let mut frames = process["threads"][0]["frames"].as_array().unwrap().iter();
        frames.any(|frame| frame["function"] == function)
    }

    /// A core of this machine, with a root folder that has the program's files.
    fn save_own_core(folder: &Path) {
        let built = compile("allocators.c", &["-static"]);
        inspect(&Program::native(&built.path), &["--save-core", folder.join("x86.core").to_str().unwrap()]);
        fs::create_dir(folder.join("x86")).unwrap();
        run(Command::new("cp").arg("--parents").arg(&built.path).arg(folder.join("x86")));
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_demo_and_guarded_code_are_recorded_and_cores_open_on_the_other_machine() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let protected = "-mbranch-protection=standard";
        for built in [
            compile_with("aarch64-linux-gnu-g++", "stacks.cpp", &[protected]),
            compile_with(
                "aarch64-linux-gnu-gcc",
                "guarded_allocator.c",
                &[protected, "-shared", "-fPIC", "-nostartfiles", "-fno-builtin"],
            ),
        ] {
            fs::copy(&built.path, folder.join(built.path.file_name().unwrap())).unwrap();
        }
        save_own_core(folder);
        let mut guest = Command::new(root().join("scripts/vm-run"));
        let said = run(guest.args(["--arch", "aarch64", "bash"]).arg(fixture("guest_arm.sh")).current_dir(folder));
        let summary = |name: &str| -> Value {
            serde_json::from_slice(&fs::read(folder.join(name).join("summary.json")).unwrap()).unwrap()
        };

        let unprobed = summary("unprobed");
        assert!(unprobed["warnings"].to_string().contains("--no-probes was given"), "{said}");
        assert!(unprobed["findings"][0]["site"]["function"].to_string().contains("ThumbnailService"), "{said}");

        let demo = summary("demo");
        let finding = &demo["findings"][0];
        assert!(finding["kind"] == "growth" && finding["site"]["function"] == "ThumbnailService.handle", "{said}");
        assert_eq!(demo["processes"][0]["provenance"]["architecture"], "aarch64");

        let guarded = summary("guarded");
        let site = &guarded["processes"].as_array().unwrap().last().unwrap()["allocated"]["sites"][0];
        assert_eq!(site["site"]["line"], line_of("stacks.cpp", "static void stock"), "{said}");
        assert!(guarded["sampling"]["whole_stacks"] == 1.0 && !said.contains("cannot be probed"), "{said}");

        assert!(has_frame(&summary("x86-core")["processes"][0], "main"), "{said}");
        let core = Capture::of(
            memattach().arg("core").arg(folder.join("arm.core")).arg("--sysroot").arg(installed("aarch64")),
        );
        assert!(["_start", "crash", "abort"].iter().all(|name| has_frame(core.process(), name)), "{}", core.text);
        assert!(core.text.contains("__main__.kept"), "{}", core.text);
    }
}
