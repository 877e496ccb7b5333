//! Keeps text from the target as text.

/// Spells out what would steer a terminal, reorder its neighbours, or is forbidden in XML.
pub fn printable(text: &str) -> String {
    let steers = |c: char| {
        c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\t' => plain.push(' '),
            _ if steers(character) => plain.extend(character.escape_default()),
            _ => plain.push(character),
        }
    }
    plain
}

/// For the content or a quoted attribute of HTML and SVG.
pub fn markup(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_steers_or_opens_a_tag() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}漢"), "a\\u{1b}[2J\\n\\u{202e}漢");
        assert_eq!(markup("</script>\"&"), "&lt;/script&gt;&quot;&amp;");
    }
}
