//! A bound on nesting, checked before parsing: `hcl-edit` takes twice as long for each unclosed brace.

use super::Problem;

/// A lock file needs two levels.
const MAX_DEPTH: usize = 6;

/// Fails on deep nesting, and on templates and heredocs, which nest in their own ways and are invalid in a lock file.
pub(super) fn check(text: &str) -> Result<(), Problem> {
    let (mut rest, mut depth, mut is_quoted): (&[u8], usize, bool) = (text.as_bytes(), 0, false);
    loop {
        let refuse = |cause: &str| Err((text.len() - rest.len(), cause.to_owned()));
        let through = |from: usize, end: &[u8]| {
            let found: Option<usize> = rest.windows(end.len()).skip(from).position(|window| window == end);
            found.map_or(rest.len(), |index| from + index + end.len())
        };
        let length: usize = match (is_quoted, rest) {
            (_, []) => return Ok(()),
            (true, [b'\\', _, ..]) => 2,
            (true, [b'$', b'$', b'{', ..] | [b'%', b'%', b'{', ..]) => 3,
            (false, [b'<', b'<', b'<', ..]) => {
                return refuse("expected a block or an argument, not a merge conflict's marker");
            }
            (true, [b'$' | b'%', b'{', ..]) | (false, [b'<', b'<', ..]) => {
                return refuse("a value must be a quoted string, not a template");
            }
            (_, [b'"', ..]) => {
                is_quoted = !is_quoted;
                1
            }
            (false, [b'#', ..] | [b'/', b'/', ..]) => through(1, b"\n"),
            (false, [b'/', b'*', ..]) => through(2, b"*/"),
            (false, [b'{' | b'[' | b'(', ..]) if depth == MAX_DEPTH => {
                return refuse("brackets are nested too deeply; close those before this one");
            }
            (false, [b'{' | b'[' | b'(', ..]) => {
                depth += 1;
                1
            }
            (false, [b'}' | b']' | b')', ..]) => {
                depth = depth.saturating_sub(1);
                1
            }
            _ => 1,
        };
        rest = rest.get(length..).unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_brackets_count() {
        let deep = "{".repeat(7);
        for fine in [format!("# {deep}\n"), format!("/*/{deep}*/"), format!("\"\\\"$${deep}\""), "{[]}".repeat(9)] {
            assert_eq!(check(&fine), Ok(()), "{fine}");
        }
        for refused in [deep, "{\"}\"".repeat(7), "{/*}*/".repeat(7), "\"${a}\"".into(), "a = <<B\nB\n".into()] {
            assert!(check(&refused).is_err(), "{refused}");
        }
        assert!(super::super::parse(&format!("a = {}", "{ 1 - ".repeat(60))).is_err());
    }
}
