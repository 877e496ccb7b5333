//! What the job's cgroup is charged for, in `summary.json`.

use crate::recording::CgroupUsage;
use crate::report::messages::cgroup::part_names;
use serde_json::{Value, json};

pub fn describe(usage: &CgroupUsage) -> Value {
    json!({
        "name": usage.name,
        "limit": usage.limit,
        "bytes": usage.total,
        "working_set": usage.working_set(),
        "parts": usage.parts().into_iter().map(|(part, size)| (part_names(part).0, size)).collect::<Value>(),
    })
}
