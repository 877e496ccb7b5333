//! Shortens names and paths by rule, never by cutting.

/// A C++ or Rust name without its template arguments and parameter lists.
pub fn without_lists(name: &str) -> String {
    let original = name;
    // `<Vec<T> as Clone>::clone` is `Vec::clone`.
    let unwrapped = name.strip_prefix('<').filter(|inner| !inner.starts_with("<<<")).and_then(|inner| {
        let end = closing(inner)?;
        let own_type = without_lists(&inner[..end]);
        Some(format!("{}{}", own_type.split(" as ").next()?, &inner[end + 1..]))
    });
    let name = unwrapped.as_deref().unwrap_or(name).replace("(anonymous namespace)::", "");
    let (mut short, mut rest) = (String::new(), name.as_str());
    while let Some(character) = rest.chars().next() {
        let operator = ["()", "<<=", "<<", "<=>", "<=", "<"].into_iter().find(|operator| rest.starts_with(operator));
        let (kept, skipped) = match (character, operator) {
            (_, Some(operator)) if short.ends_with("operator") => (operator.len(), 0),
            ('<' | '(', _) => closing(&rest[1..]).map_or((1, 0), |end| (0, end + 2)),
            _ => (character.len_utf8(), 0),
        };
        short.push_str(&rest[..kept]);
        rest = &rest[kept + skipped..];
    }
    let short = short.replace(" const", "").replace("::::", "::");
    let short = short.trim_end_matches([' ', '&', ':']);
    // A lambda's call is named well enough by the lambda.
    let short = short.strip_suffix("::operator()").filter(|owner| owner.ends_with('}')).unwrap_or(short);
    if short.is_empty() { original.to_owned() } else { short.to_owned() }
}

/// Cython calls `pkg.mod.Class.method` something like `__pyx_pw_3pkg_3mod_5Class_11method`. Each part but the last
/// has its length, and the last may have a serial number.
pub fn cython_name(symbol: &str) -> Option<String> {
    let mut rest = ["__pyx_pw_", "__pyx_pf_", "__pyx_f_"].iter().find_map(|prefix| symbol.strip_prefix(prefix))?;
    let mut parts = Vec::new();
    loop {
        let name = rest.trim_start_matches(|character: char| character.is_ascii_digit());
        let length = rest[..rest.len() - name.len()].parse().ok();
        match length.and_then(|length| name.split_at_checked(length)) {
            Some((part, after)) if after.len() > 1 && after.starts_with('_') => {
                parts.push(part);
                rest = &after[1..];
            }
            _ if parts.is_empty() || name.is_empty() => return None,
            _ => return Some(format!("{}.{}", parts.join("."), without_lists(name))),
        }
    }
}

/// Where the bracket that was opened just before `text` closes.
fn closing(text: &str) -> Option<usize> {
    let (mut depth, bytes) = (0usize, text.as_bytes());
    (0..bytes.len()).find(|&index| {
        let is_operator = || index > 0 && (bytes[index - 1] == b'-' || bytes[..index].ends_with(b"operator"));
        match bytes[index] {
            b'<' | b'>' if is_operator() => {}
            b'<' | b'(' => depth += 1,
            b'>' | b')' if depth == 0 => return true,
            b'>' | b')' => depth -= 1,
            _ => {}
        }
        false
    })
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Relative to the first of `roots` that holds it; otherwise its last folder and its name.
pub fn project_path<'a>(path: &'a str, roots: &[&str]) -> &'a str {
    let inside = roots.iter().filter(|root| root.len() > 1).find_map(|root| path.strip_prefix(root)?.strip_prefix('/'));
    let last_two = || path.rmatch_indices('/').nth(1).map_or(path, |(slash, _)| &path[slash + 1..]);
    inside.unwrap_or_else(|| if path.starts_with('/') { last_two() } else { path }).trim_start_matches("./")
}

/// The function that has a comprehension or a lambda in it. Any other function is its own.
pub fn function_of_statement(mut name: &str) -> &str {
    const EXPRESSIONS: [&str; 5] = ["<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>", "<lambda>"];
    while let Some(outer) = EXPRESSIONS.iter().find_map(|expression| name.strip_suffix(expression)) {
        name = if outer.is_empty() { "<module>" } else { outer.trim_end_matches('.').trim_end_matches(".<locals>") };
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn lists_fold_away() {
        for (long, short) in [
            ("at::(anonymous namespace)::add<std::pair<int, int> >(at::Tensor const&) const", "at::add"),
            ("std::vector<int>::operator<<(int)", "std::vector::operator<<"),
            ("run(int)::{lambda(long)#1}::operator()(long) const", "run::{lambda#1}"),
            ("operator new(unsigned long)", "operator new"),
            ("<alloc::vec::Vec<T> as core::clone::Clone>::clone", "alloc::vec::Vec::clone"),
            ("alloc::vec::from_elem::<u8>", "alloc::vec::from_elem"),
        ] {
            assert_eq!(without_lists(long), short);
        }
    }

    #[test]
    fn cythons_functions_get_their_python_names() {
        for (symbol, name) in [
            ("__pyx_pw_4h5py_3h5p_8PropDCID_11get_fill_value", Some("h5py.h5p.PropDCID.get_fill_value")),
            ("__pyx_f_7pyarrow_3lib__sequence_to_array(_object*)", Some("pyarrow.lib._sequence_to_array")),
            ("__pyx_f_99x", None),
            ("malloc", None),
        ] {
            assert_eq!(cython_name(symbol).as_deref(), name);
        }
    }

    #[test]
    fn paths_are_relative_to_their_project() {
        assert_eq!(project_path("/srv/app/jobs/train.py", &["/", "/srv/app"]), "jobs/train.py");
        assert_eq!(project_path("/srv/application/x/y.py", &["/srv/app"]), "x/y.py");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_name_grows_or_vanishes(name in "(operator|[a<>():é -]){1,40}") {
            prop_assert!((1..=name.len()).contains(&without_lists(&name).len()));
        }
    }

    #[test]
    fn a_comprehension_belongs_to_the_function_around_it() {
        let names = ["A.f.<locals>.<listcomp>", "f.<locals>.<lambda>.<locals>.<genexpr>", "<dictcomp>", "f.<locals>.g"];
        assert_eq!(names.map(function_of_statement), ["A.f", "f", "<module>", "f.<locals>.g"]);
    }
}
