//! Real workers of joblib, Dask and Celery.

use crate::support::*;
use tempfile::TempDir;

#[test]
#[ignore = "needs scripts/test"]
fn a_finding_names_its_worker_by_role_and_pid() {
    for library in ["joblib", "Dask", "Celery"] {
        let folder = TempDir::new().unwrap();
        let pid =
            run(in_folder("3.12", folder.path(), &["workers.py"]).args(["workers.py", library]).arg(folder.path()));
        let capture = Capture::read(String::new(), folder);
        let findings = capture.summary["findings"].as_array().unwrap();
        let line = line_of("package/workers.py", "# keeps");
        let finding = findings.iter().find(|it| it["site"]["line"] == line).unwrap_or_else(|| panic!("{findings:#?}"));
        assert!(
            finding["message"].to_string().contains(&format!("({library} worker, pid {})", pid.trim())),
            "{finding:#}"
        );
        assert!(finding["site"]["source"].to_string().contains("# keeps"), "{finding:#}");
        assert_eq!(finding["holder"], "builtins._features", "{finding:#}");
    }
}
