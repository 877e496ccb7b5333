//! Fetches debug files by build ID, with elfutils' own client. It knows the servers, the cache and the user's limits.

use crate::remote::modules::elf::{self, Elf};
use object::Object;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::time::Duration;

const POLLING: Duration = Duration::from_millis(10);

/// Whether the user has named a server.
pub fn is_wanted() -> bool {
    std::env::var_os("DEBUGINFOD_URLS").is_some_and(|urls| !urls.as_bytes().trim_ascii().is_empty())
}

/// `None` if no server has it. The error is `TimedOut` once `gives_up` says so.
pub fn fetch(build_id: &[u8], gives_up: impl Fn() -> bool) -> io::Result<Option<Elf>> {
    let mut command = Command::new("debuginfod-find");
    command.args(["debuginfo", &elf::hexadecimal(build_id)]);
    let mut client = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    while client.try_wait()?.is_none() {
        if gives_up() {
            let _ = (client.kill(), client.wait());
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(POLLING);
    }
    let path = client.wait_with_output()?.stdout;
    let file = File::open(OsStr::from_bytes(path.trim_ascii_end())).ok();
    let is_the_one = |debug: &Elf| debug.sections().is_some_and(|it| it.build_id().ok().flatten() == Some(build_id));
    Ok(file.and_then(|file| Elf::map(&file)).filter(is_the_one))
}
