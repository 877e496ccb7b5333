//! Tells the user's own files from installed ones.

const SYSTEM_FOLDERS: [&str; 4] = ["/usr/lib", "/lib", "/usr/include/", "/rustc/"];

/// The path inside its installed package or the standard library, for a file that is not the user's own.
pub fn library_path(path: &str) -> Option<&str> {
    let after = |marker: &str| path.rsplit_once(marker).map(|(_, rest)| rest);
    let in_standard_library = || {
        let (version, rest) = after("/lib/python3.").or_else(|| after("/lib64/python3."))?.split_once('/')?;
        version.trim_end_matches('t').parse::<u8>().ok().map(|_| rest)
    };
    let frozen = path.starts_with("<frozen ").then_some(path);
    after("/site-packages/").or_else(|| after("/dist-packages/")).or_else(in_standard_library).or(frozen)
}

/// The name of a script that is installed as a command, such as `env/bin/pytest`.
pub fn command_name(path: &str) -> Option<&str> {
    let (folder, name) = path.rsplit_once('/')?;
    (folder.rsplit('/').next() == Some("bin") && !name.ends_with(".py")).then_some(name)
}

pub fn is_installed(path: &str) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
        || path.contains("/.cargo/registry/")
        || library_path(path).is_some()
}

/// The C library, the loader and the C++ runtime.
pub fn is_system_library(path: &str) -> bool {
    is_libc(path) || ["libstdc++", "libgcc_s", "libm.so"].iter().any(|prefix| has_name(path, prefix))
}

pub fn is_libc(path: &str) -> bool {
    ["libc.so", "libc-", "libpthread", "ld-"].iter().any(|prefix| has_name(path, prefix))
}

fn has_name(path: &str, prefix: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_relative_to_their_package() {
        assert_eq!(library_path("/v/lib/python3.12/site-packages/torch/nn/init.py"), Some("torch/nn/init.py"));
        assert_eq!(library_path("/usr/lib/python3.14t/json/decoder.py"), Some("json/decoder.py"));
        assert_eq!(library_path("/srv/lib/python3.x/app.py"), None);
    }
}
