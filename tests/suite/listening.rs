//! `--listen`, with plain clients and with the real readers.

use crate::support::*;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;
use tempfile::TempDir;

const LIMIT: f64 = 2000.0 * MIB;
const LEAKED_PER_SECOND: f64 = 5.0 * MIB;

/// A server's address on the loopback interface.
pub struct Address(String);

impl Address {
    pub fn announced_in(line: &str) -> Self {
        let address = line.strip_prefix("Serving http://").and_then(|rest| rest.split('/').next()).expect(line);
        assert!(address.starts_with("127.0.0.1:"), "{line}");
        Self(address.into())
    }

    fn send(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.0).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        // The server may hang up on what it has seen so far.
        let _ = stream.write_all(bytes);
        stream
    }

    /// The status and the body.
    fn ask(&self, method: &str, path: &str) -> (u16, Vec<u8>) {
        let mut answer = Vec::new();
        self.send(format!("{method} {path} HTTP/1.0\r\n\r\n").as_bytes()).read_to_end(&mut answer).unwrap();
        let body = answer.split_off(answer.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4);
        (String::from_utf8_lossy(&answer[9..12]).parse().unwrap(), body)
    }

    fn text(&self, path: &str) -> String {
        String::from_utf8(self.ask("GET", path).1).unwrap()
    }

    /// The first metrics that have such a series.
    pub fn await_series(&self, name: &str, labels: &str) -> String {
        let mut metrics = String::new();
        await_that(&format!("{name} with {labels}"), || {
            metrics = self.text("/metrics");
            value(&metrics, name, labels).is_some()
        });
        metrics
    }
}

fn value(metrics: &str, name: &str, labels: &str) -> Option<f64> {
    let is_it = |line: &&str| line.split(['{', ' ']).next() == Some(name) && line.contains(labels);
    Some(metrics.lines().find(is_it)?.rsplit(' ').next()?.parse().unwrap())
}

fn watch(mut memattach: Command, program: &Program) -> (Recorder, Address) {
    let mut recorder = Recorder::start(memattach.args(["watch", &program.pid.to_string(), "--listen", "0"]));
    let address = Address::announced_in(&recorder.await_log("Serving"));
    (recorder, address)
}

/// It leaks under `ulimit -v`, and ends by itself long before that.
fn leaking_program() -> (Program, String) {
    let mut command = Command::new("prlimit");
    command.arg(format!("--as={LIMIT}")).arg(python3()).arg(fixture("late_leak.py")).args(["0", "90"]);
    (Program::start(&mut command), format!("late_leak.py:{}", line_of("late_leak.py", "# leaks")))
}

#[test]
fn a_leak_has_a_line_a_holder_and_a_time_to_the_limit() {
    let (program, site) = leaking_program();
    let (recorder, address) = watch(memattach(), &program);
    address.await_series("memattach_holder_bytes", "\"__main__.cache\"");
    let truth = || (LIMIT - program.size("status", "VmSize")) / LEAKED_PER_SECOND;
    let mut metrics = String::new();
    await_that("a time that is within a fifth of the true one", || {
        metrics = address.text("/metrics");
        value(&metrics, "memattach_time_to_limit_seconds", &site).is_some_and(|it| (it / truth() - 1.0).abs() < 0.2)
    });
    assert_eq!(value(&metrics, "memattach_limit_bytes", "ulimit -v"), Some(LIMIT));
    assert!(value(&metrics, "memattach_site_bytes", &site) > Some(MIB), "{metrics}");
    assert!(value(&metrics, "memattach_account_bytes", "python_objects") > Some(10.0 * MIB), "{metrics}");
    assert!(value(&metrics, "memattach_own_memory_bytes", "") > Some(MIB), "{metrics}");

    let (status, packed) = address.ask("GET", "/debug/pprof/allocs");
    let mut profile = Vec::new();
    flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut profile).unwrap();
    let profile = String::from_utf8_lossy(&profile);
    assert!(status == 200 && profile.contains("remember"));
    assert!(!profile.contains("sessions.append") && !metrics.contains("sessions.append"), "source text is served");

    let capture = recorder.interrupt();
    let (finding, limit) = (&capture.summary["findings"][0], &capture.process()["limit"]);
    assert!(finding["message"].to_string().contains("(ulimit -v), 1.95 GiB, is reached in about"), "{finding:#}");
    let left = (LIMIT - limit["used"].as_f64().unwrap()) / finding["bytes_per_second"].as_f64().unwrap();
    assert!((finding["seconds_to_limit"].as_f64().unwrap() - left).abs() < 2.0, "{finding:#}");
}

#[test]
fn idle_and_malformed_requests_keep_nobody_out_and_are_dropped() {
    let mut program = Program::python(python3(), "orders.py");
    let (recorder, address) = watch(memattach(), &program);
    let idle: Vec<_> =
        [&b""[..], b"GET /metrics HTTP/1.1\r\nSlow: "].repeat(100).iter().map(|it| address.send(it)).collect();
    assert_eq!(address.ask("GET", "/metrics").0, 200);
    let links = fs::read_dir(format!("/proc/{}/fd", recorder.pid())).unwrap().flat_map(|it| fs::read_link(it?.path()));
    let sockets = links.filter(|link| link.to_string_lossy().starts_with("socket:")).count();
    assert!(sockets < 140, "{sockets}");

    let endless = [&b"GET /metrics HTTP/1.1\r\nLong: "[..], &[b'x'; 20_000]].concat();
    for (request, expected) in [(&b"\x16\x03\x01 hello\r\n\r\n"[..], "HTTP/1.1 400"), (&endless, "HTTP/1.1 431")] {
        let mut status = [0; 12];
        address.send(request).read_exact(&mut status).unwrap();
        assert_eq!(String::from_utf8_lossy(&status), expected);
    }
    assert_eq!(address.ask("POST", "/metrics").0, 405);
    assert_eq!(address.ask("GET", "/summary.json").0, 404);
    assert_eq!(address.ask("HEAD", "/metrics?a=b"), (200, Vec::new()));

    program.order("hold()");
    let metrics = address.await_series("memattach_site_bytes", "function=\"hold");
    assert_eq!(value(&metrics, "memattach_time_to_limit_seconds", ""), None, "one step is no leak");
    for mut stream in idle {
        let outcome = stream.read_to_end(&mut Vec::new());
        assert!(outcome.is_ok() || outcome.is_err_and(|it| it.kind() == std::io::ErrorKind::ConnectionReset));
    }
    assert!(recorder.interrupt().figure("live/bytes") > 40.0 * MIB);
}

#[test]
fn a_port_in_use_is_refused_before_anything_is_touched() {
    let (taken, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
    let (port, program) = (taken.local_addr().unwrap().port().to_string(), Program::python(python3(), "orders.py"));
    let pid = program.pid.to_string();
    for words in [&["watch", "--listen", &port, &pid][..], &["run", "--watch", "--listen", &port, "touch", "ran"]] {
        let expected = format!(
            "memattach: cannot listen on 127.0.0.1:{port}: the port is in use\n\
             Nothing was changed. Give --listen another port, or 0 for any free one.\n"
        );
        assert_eq!(refusal(memattach().args(words).current_dir(folder.path()), 1), expected);
    }
    assert!(program.was_never_touched() && fs::read_dir(folder.path()).unwrap().next().is_none());
}

#[test]
fn a_job_that_is_run_is_served_and_inherits_no_socket() {
    let (folder, mut command) = (TempDir::new().unwrap(), memattach());
    command.args(["run", "--watch", "--listen", "0", "-o"]).arg(folder.path().join("capture"));
    let mut job = Program::start(command.arg(python3()).arg(fixture("orders.py")).stderr(Stdio::piped()));
    let mut said = BufReader::new(job.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address = Address::announced_in(&said.next().unwrap());
    job.order("hold()");
    let metrics = address.await_series("memattach_site_bytes", "function=\"hold");
    assert!(value(&metrics, "memattach_rss_bytes", &format!("pid=\"{}\"", job.pid)).is_some(), "{metrics}");
    let mut links = fs::read_dir(format!("/proc/{}/fd", job.pid)).unwrap().flat_map(|it| fs::read_link(it?.path()));
    assert!(!links.any(|link| link.to_string_lossy().starts_with("socket:")));
    drop(job.child.stdin.take());
    assert!(said.any(|line| line.starts_with("Report: ")) && job.child.wait().unwrap().success());
}

#[test]
#[ignore = "needs scripts/test"]
fn without_room_under_its_limit_it_serves_the_last_metrics_and_says_so() {
    let program = Program::start(Command::new("unshare").arg("-Urm").arg(python("3.12")).arg(fixture("orders.py")));
    let folder = TempDir::new().unwrap();
    let set = |name: &str, value: String| {
        fs::write(folder.path().join("new"), value).unwrap();
        fs::rename(folder.path().join("new"), folder.path().join(name)).unwrap();
    };
    let set_use = |mebibytes: u64| set("box/memory.current", (mebibytes << 20).to_string());
    fs::create_dir(folder.path().join("box")).unwrap();
    set("cgroup", "0::/box\n".into());
    set("mountinfo", format!("9 1 0:9 / {} rw - cgroup2 none rw\n", folder.path().display()));
    set("box/memory.max", (800 << 20).to_string());
    set("box/memory.swap.max", "0".into());
    set_use(100);
    // These mock files put memattach itself into that cgroup.
    let script = r#"for file in cgroup mountinfo; do mount --bind "$0/$file" /proc/$$/$file || exit; done; exec "$@""#;
    let mut confined = Command::new("nsenter");
    confined.args(["--target", &program.pid.to_string(), "-U", "-m", "--preserve-credentials", "sh", "-c", script]);
    confined.arg(folder.path()).arg(memattach().get_program());
    let (_recorder, address) = watch(confined, &program);
    address.await_series("memattach_rss_bytes", "orders.py");

    set_use(797);
    let metrics = address.await_series("memattach_paused", " 1");
    assert!(value(&metrics, "memattach_rss_bytes", "orders.py").is_some(), "{metrics}");
    assert_eq!(address.ask("GET", "/debug/pprof/heap").0, 503);
    set_use(100);
    address.await_series("memattach_paused", " 0");
}

mod extended {
    use super::*;

    struct Prometheus(std::process::Child);

    impl Drop for Prometheus {
        fn drop(&mut self) {
            let _ = (self.0.kill(), self.0.wait());
        }
    }

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn prometheus_scrapes_it_the_alerts_fire_and_pprof_reads_it() {
        let (program, site) = leaking_program();
        let (recorder, address) = watch(memattach(), &program);
        let (folder, shipped) = (TempDir::new().unwrap(), root().join("deploy/alerts.yml"));
        let tool = |name: &str| Command::new(installed(&format!("prometheus/usr/bin/{name}")));
        run(tool("promtool").args(["check", "rules"]).arg(&shipped));

        // The rules are the shipped ones, but for how long they wait.
        let hurried =
            |line: &str| if line.trim().starts_with("for:") { "        for: 2s".into() } else { line.to_owned() };
        let rules: Vec<String> = fs::read_to_string(shipped).unwrap().lines().map(hurried).collect();
        fs::write(folder.path().join("alerts.yml"), rules.join("\n")).unwrap();
        let configuration = serde_json::json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["alerts.yml"],
            "scrape_configs": [{"job_name": "leaky", "static_configs": [{"targets": [address.0]}]}],
        });
        fs::write(folder.path().join("prometheus.yml"), configuration.to_string()).unwrap();
        let log = folder.path().join("log");
        let mut command = tool("prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]);
        let _prometheus =
            Prometheus(command.current_dir(folder.path()).stderr(fs::File::create(&log).unwrap()).spawn().unwrap());
        let said = || fs::read_to_string(&log).unwrap();
        await_that("Prometheus to be ready", || said().contains("Server is ready to receive web requests"));
        let api = Address(said().split("\"Listening on\" address=").nth(1).unwrap().lines().next().unwrap().into());

        let mut firing = Vec::new();
        await_that("both alerts on leaks to fire", || {
            let answer: serde_json::Value = serde_json::from_str(&api.text("/api/v1/alerts")).unwrap();
            firing = answer["data"]["alerts"].as_array().unwrap().clone();
            firing.retain(|alert| alert["state"] == "firing" && alert["annotations"].to_string().contains(&site));
            firing.len() == 2
        });
        let mut names: Vec<_> = firing.iter().map(|alert| alert["labels"]["alertname"].as_str().unwrap()).collect();
        names.sort();
        assert_eq!(names, ["MemoryLeak", "MemoryLeakNearsLimit"]);
        assert!(api.text("/api/v1/targets").contains(r#""health":"up""#));

        let metrics = folder.path().join("metrics");
        fs::write(&metrics, address.await_series("memattach_holder_bytes", "__main__.sessions")).unwrap();
        run(tool("promtool").args(["check", "metrics"]).stdin(fs::File::open(metrics).unwrap()));

        let pprof = |option| {
            let url = format!("http://{}/debug/pprof/heap", address.0);
            run(Command::new("go").args(["tool", "pprof", option, &url]).env("PPROF_TMPDIR", folder.path()))
        };
        let (raw, top) = (pprof("-raw"), pprof("-top"));
        let labels = format!("pid:[{}] program:[late_leak.py]", program.pid);
        for expected in ["PeriodType: space bytes", "\nTime: 20", "[FN][FL][LN]", &labels, &site] {
            assert!(raw.contains(expected), "no {expected} in {raw}");
        }
        assert!(!raw.contains("Duration:") && top.contains(" remember") && top.contains("inuse_space"), "{top}");
        let locations = raw.split("\nLocations\n").nth(1).unwrap().split("\nMappings\n").next().unwrap().lines();
        let addresses: Vec<&str> = locations.map(|line| line.split_whitespace().nth(1).unwrap()).collect();
        assert_eq!(
            std::collections::BTreeSet::from_iter(&addresses).len(),
            addresses.len(),
            "Alloy needs them to differ"
        );

        let capture = recorder.interrupt();
        assert!(capture.summary["findings"][0]["seconds_to_limit"].is_u64(), "{}", capture.text);
        capture.assert_fits_the_schema();
    }
}
