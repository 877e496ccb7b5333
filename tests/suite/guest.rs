//! Yama, other users, kills for memory and an older kernel, in a throw-away guest.

mod extended {
    use crate::support::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn refusals_under_yama_name_their_cause_and_the_demo_still_works() {
        let built = compile("silent_growth.c", &[]);
        run(std::process::Command::new("cp")
            .arg("-r")
            .arg(root().join("python"))
            .arg(built.folder.path().join("package")));
        let output = run(furnish_guest(built.folder.path(), &["guest.sh"]).args(["bash", "guest.sh"]));
        let output = output.split_whitespace().collect::<Vec<_>>().join(" ");

        for (case, expected) in [
            ("own process", &["Recording", "found by polling", "fill_old", "status 0"][..]),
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
            ("scope 1 run", &["from its first instruction", "status 0"]),
            ("scope 1 package", &["30.0 MiB load", "status 0"]),
            ("scope 2 root", &["Recording", "status 0"]),
            ("scope 3", &["ptrace_scope is 3", "status 1"]),
        ] {
            let part = output.split("CASE ").find_map(|part| part.strip_prefix(&format!("{case}:"))).expect(&output);
            assert!(expected.iter().all(|text| part.contains(text)) && !part.contains("No probes"), "{case}: {part}");
        }
    }

    /// `KILLS=20` repeats each case, and then allows one miss in twenty.
    #[test]
    #[ignore = "needs scripts/test --all"]
    fn a_kill_for_memory_leaves_a_report_that_names_the_line() {
        let (folder, runs) =
            (tempfile::tempdir().unwrap(), std::env::var("KILLS").map_or(1, |runs| runs.parse().unwrap()));
        let mut guest = furnish_guest(folder.path(), &["guest_kills.sh", "glutton.py"]);
        let output =
            run(guest.args(["bash", "guest_kills.sh", &runs.to_string()]).env("VM_SECONDS", (600 * runs).to_string()));
        assert_eq!(output.matches("status 137").count(), runs, "{output}");
        let summary = |name: &str| -> serde_json::Value {
            serde_json::from_str(&run(memattach()
                .arg("report")
                .arg(folder.path().join(name))
                .args(["--format", "json"])))
            .unwrap()
        };
        for (case, habit) in
            [("slow", "slow"), ("fast", "fast"), ("huge", "huge"), ("child", "slow"), ("group", "slow")]
        {
            let is_wrong = |run: &usize| {
                let first = &summary(&format!("{case}-{run}"))["findings"][0];
                let names_limit =
                    first["message"].to_string().contains(&format!("200 MiB, the limit of cgroup /{case}-{run}."));
                let is_right = first["kind"] == "oom"
                    && first["site"]["line"] == line_of("glutton.py", &format!("# {habit}"))
                    && names_limit;
                if !is_right {
                    println!("{case}: {first:#}");
                }
                !is_right
            };
            let misses = (1..=runs).filter(is_wrong).count();
            println!("{case}: {} of {runs}", runs - misses);
            assert!(misses <= runs / 20, "{output}");
        }
        let late = summary("late");
        let has = |key: &str, text: &str| late["processes"][0][key].to_string().contains(text);
        assert!(
            late["findings"][0]["kind"] == "oom" && has("holders", "__main__.kept") && has("threads", "<module>"),
            "{late:#}"
        );
        assert!(output.contains("the cache has reached the limit"), "{output}");
        let cache = summary("cache");
        assert!(cache["processes"][0]["limit"]["used"].as_f64().unwrap() < 50.0 * MIB, "{cache:#}");
    }

    fn check_a_chosen_cgroup(version: &str) {
        let folder = tempfile::tempdir().unwrap();
        let mut guest = furnish_guest(folder.path(), &["guest_cgroup.sh", "glutton.py"]);
        let output = run(guest.args(["bash", "guest_cgroup.sh"]).env("VM_CGROUPS", version));
        assert!(output.contains("status 0"), "{output}");
        let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
        let summary =
            |name: &str| serde_json::from_str::<serde_json::Value>(&read(&format!("{name}/summary.json"))).unwrap();

        let look = summary("look");
        let parts = ["processes", "shared_memory", "page_cache", "kernel"]
            .map(|it| look["cgroup"]["parts"][it].as_f64().unwrap());
        assert_within(0.02, parts.iter().sum(), read("usage").trim().parse().unwrap(), "the cgroup's parts");
        assert!(look["verdict"].to_string().contains("170 MiB of tmpfs and shared memory"), "{}", look["verdict"]);
        assert!(look["findings"][0]["message"].to_string().contains("The files in /dev/shm take 170 MiB"), "{look:#}");
        validate(&folder.path().join("look/summary.json"), &root().join("docs/summary.schema.json"));

        let killed_by_hand = summary("capture");
        assert_eq!(killed_by_hand["processes"].as_array().unwrap().len(), 2);
        assert_eq!(killed_by_hand["findings"][0]["kind"], "mapped", "{:#}", killed_by_hand["findings"]);
        let first = &summary("capture/restart-1")["findings"][0];
        assert!(first["kind"] == "oom" && first["site"]["line"] == line_of("glutton.py", "# fast"), "{first:#}");
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn a_cgroup_is_one_job_whose_figure_is_explained_and_whose_restart_is_followed() {
        check_a_chosen_cgroup("2");
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_same_with_version_1_of_cgroups() {
        check_a_chosen_cgroup("1");
    }

    /// `CROWDS=20` repeats it.
    #[test]
    #[ignore = "needs scripts/test --all"]
    fn forty_workers_that_fit_their_limit_still_do_beside_memattach() {
        let (folder, runs) =
            (tempfile::tempdir().unwrap(), std::env::var("CROWDS").map_or(1, |runs| runs.parse().unwrap()));
        let mut guest = furnish_guest(folder.path(), &["guest_crowd.sh", "many_workers.py"]);
        let output =
            run(guest.args(["bash", "guest_crowd.sh", &runs.to_string()]).env("VM_SECONDS", (600 * runs).to_string()));
        println!("{output}");
        assert_eq!(output.matches("job finished {0}").count(), runs, "{output}");
        for (line, number) in output.lines().filter(|line| line.starts_with("status")).zip(1..) {
            let words: Vec<&str> = line.split_whitespace().collect();
            assert!(words[1] == "0" && words[3].parse::<f64>().unwrap() <= (40.0 + 0.5 * 40.0) * MIB, "{line}");
            let summary = std::fs::read(folder.path().join(format!("crowd-{number}/summary.json"))).unwrap();
            let summary: serde_json::Value = serde_json::from_slice(&summary).unwrap();
            assert_eq!(summary["processes"].as_array().unwrap().len(), 41, "{}", summary["warnings"]);
            assert!(summary["verdict"].to_string().contains("followed without probes"), "{}", summary["verdict"]);
        }
    }
}
