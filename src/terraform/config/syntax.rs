//! HCL 1 and JSON, the two forms of a CLI configuration, read by one lenient parser.
//!
//! The HCL crates read HCL 2, which rejects what is usual here, such as a quoted attribute name.
//! `a "b" { … }` is read as `a = { b = { … } }`, which is how JSON writes it.

use std::str::Chars;

const MAX_DEPTH: usize = 32;
const BAD_STRING: &str = "this string is not closed, or has a backslash that must be doubled";

#[derive(Debug, PartialEq)]
pub enum Value {
    /// A string, a number or a boolean.
    Text(String),
    List(Vec<Value>),
    /// In the order of the file, and with repeated keys.
    Object(Vec<Entry>),
}

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub key: String,
    pub offset: usize,
    pub value: Value,
}

impl Value {
    /// The bodies of a block: the items of a list, as JSON may write a block, or else the value itself.
    pub fn bodies(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            one => std::slice::from_ref(one),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.bodies().iter().flat_map(|body| match body {
            Self::Object(entries) => entries.as_slice(),
            _ => &[],
        })
    }

    /// Every value of the setting `name`, matched in any case, as the clients do.
    fn all(&self, name: &str) -> impl Iterator<Item = &Self> {
        self.entries().filter(move |entry| entry.key.eq_ignore_ascii_case(name)).map(|entry| &entry.value)
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        self.all(name).last()
    }

    /// The text under a map's key, which is case-sensitive.
    pub fn text_at(&self, key: &str) -> Option<&str> {
        self.entries().filter(|entry| entry.key == key).last()?.value.as_text()
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_text()
    }

    /// The strings of every list named `key`, concatenated.
    pub fn texts(&self, key: &str) -> Result<Vec<String>, String> {
        let items = self.all(key).flat_map(Self::bodies);
        let texts: Option<Vec<String>> = items.map(|item| item.as_text().map(str::to_owned)).collect();
        let texts: Option<Vec<String>> = texts.filter(|_| self.all(key).all(|value| matches!(value, Self::List(_))));
        texts.ok_or_else(|| format!("{key} must be a list of strings"))
    }
}

/// An offset and a cause.
type Problem = (usize, &'static str);

pub fn parse(text: &str) -> Result<Value, Problem> {
    let mut parser: Parser<'_> = Parser { length: text.len(), rest: text, is_json: false };
    parser.skip_blanks()?;
    parser.is_json = parser.rest.starts_with('{');
    let document: Value = if parser.is_json { parser.value(0)? } else { parser.object(0, false)? };
    parser.skip_blanks()?;
    if parser.rest.is_empty() { Ok(document) } else { parser.fail("there is text after the end") }
}

struct Parser<'a> {
    length: usize,
    rest: &'a str,
    is_json: bool,
}

impl Parser<'_> {
    fn offset(&self) -> usize {
        self.length - self.rest.len()
    }

    fn fail<T>(&self, cause: &'static str) -> Result<T, Problem> {
        Err((self.offset(), cause))
    }

    fn skip_blanks(&mut self) -> Result<(), Problem> {
        loop {
            self.rest = self.rest.trim_start();
            self.rest = if self.rest.starts_with('#') || self.rest.starts_with("//") {
                self.rest.split_once(['\n', '\r']).map_or("", |(_, rest)| rest)
            } else if let Some(comment) = self.rest.strip_prefix("/*") {
                comment.split_once("*/").ok_or((self.offset(), "this comment is not closed"))?.1
            } else {
                return Ok(());
            };
        }
    }

    fn take(&mut self, mark: char) -> Result<bool, Problem> {
        self.skip_blanks()?;
        Ok(self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some())
    }

    fn object(&mut self, depth: usize, is_braced: bool) -> Result<Value, Problem> {
        let start: usize = self.offset();
        let mut entries: Vec<Entry> = Vec::new();
        loop {
            self.skip_blanks()?;
            match (self.rest.is_empty(), is_braced) {
                (true, true) => return Err((start, "this block is not closed")),
                (true, false) => return Ok(Value::Object(entries)),
                (false, true) if self.take('}')? => return Ok(Value::Object(entries)),
                (false, _) => entries.push(self.entry(depth)?),
            }
            self.take(',')?;
        }
    }

    fn entry(&mut self, depth: usize) -> Result<Entry, Problem> {
        if depth > MAX_DEPTH {
            return self.fail("this is nested too deeply");
        }
        let (offset, key): (usize, String) = (self.offset(), self.word()?);
        let value: Value = if self.take('=')? || self.take(':')? || self.rest.starts_with('{') {
            self.value(depth)?
        } else {
            Value::Object(vec![self.entry(depth + 1)?])
        };
        Ok(Entry { key, offset, value })
    }

    fn value(&mut self, depth: usize) -> Result<Value, Problem> {
        if depth > MAX_DEPTH {
            return self.fail("this is nested too deeply");
        }
        if self.take('{')? {
            return self.object(depth + 1, true);
        }
        if self.take('[')? {
            let mut items: Vec<Value> = Vec::new();
            while !self.take(']')? {
                if self.take(',')? {
                    continue;
                }
                items.push(self.value(depth + 1)?);
                if !self.take(',')? && !self.rest.starts_with(']') {
                    return self.fail("expected a comma or the end of the list");
                }
            }
            return Ok(Value::List(items));
        }
        if self.rest.starts_with("<<") {
            return self.heredoc().map(Value::Text);
        }
        let (start, is_quoted): (usize, bool) = (self.offset(), self.rest.starts_with('"'));
        match self.word()? {
            word if is_quoted || word == "true" || word == "false" || word.parse::<f64>().is_ok() => {
                Ok(Value::Text(word))
            }
            word if word.to_ascii_lowercase().starts_with("0x") => {
                let number = u64::from_str_radix(word.get(2..).unwrap_or_default(), 16);
                number
                    .map(|number| Value::Text(number.to_string()))
                    .map_err(|_| (start, "this is no hexadecimal number"))
            }
            word if word == "null" => Ok(Value::List(Vec::new())),
            _ => Err((start, "a string must be in double quotes")),
        }
    }

    fn heredoc(&mut self) -> Result<String, Problem> {
        let mut lines = self.rest.split_inclusive('\n');
        let opening: &str = lines.next().unwrap_or_default();
        let marker: &str = opening.trim().trim_start_matches(['<', '-']);
        let mut text: String = String::new();
        for line in lines {
            if line.trim() == marker {
                self.rest = self.rest.get(opening.len() + text.len() + line.len()..).unwrap_or_default();
                return Ok(text);
            }
            text.push_str(line);
        }
        self.fail("this heredoc is not closed")
    }

    /// A quoted string or a bare name.
    fn word(&mut self) -> Result<String, Problem> {
        if !self.rest.starts_with('"') {
            let end: Option<usize> = self.rest.find(|c: char| !c.is_alphanumeric() && !"_-.+".contains(c));
            let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
            self.rest = rest;
            return if word.is_empty() {
                self.fail("expected a name, a quoted string, = or {")
            } else {
                Ok(word.to_owned())
            };
        }
        if !self.is_json {
            let (text, rest) = unquote(self.rest).ok_or((self.offset(), BAD_STRING))?;
            self.rest = rest;
            return Ok(text);
        }
        let mut escaped: bool = true;
        let is_end = |c: char| {
            let was_escaped: bool = escaped;
            escaped = !was_escaped && c == '\\';
            c == '\n' || (c == '"' && !was_escaped)
        };
        let (literal, rest) = self.rest.split_at(self.rest.find(is_end).map_or(0, |end| end + 1));
        let text: String = serde_json::from_str(&literal.replace('\t', "\\t")).or_else(|_| self.fail(BAD_STRING))?;
        self.rest = rest;
        Ok(text)
    }
}

/// Unquotes the HCL 1 string that `text` starts with, and also returns what follows it. Within `${…}` everything stays
/// as written, and neither a quote nor a newline ends the string.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut rest, mut bytes, mut braces): (Chars<'_>, Vec<u8>, usize) = (text.get(1..)?.chars(), Vec::new(), 0);
    loop {
        let character: char = rest.next()?;
        match (character, braces) {
            ('"', 0) => return Some((String::from_utf8_lossy(&bytes).into_owned(), rest.as_str())),
            ('\n', 0) => return None,
            ('\\', 0) => {
                bytes.extend(unescape(&mut rest)?);
                continue;
            }
            ('$', 0) if rest.as_str().starts_with('{') => {
                bytes.extend(b"${");
                (_, braces) = (rest.next(), 1);
                continue;
            }
            ('{', 1..) => braces += 1,
            ('}', 1..) => braces -= 1,
            _ => {}
        }
        bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
    }
}

/// Reads what follows a backslash. The escapes are Go's.
fn unescape(rest: &mut Chars<'_>) -> Option<Vec<u8>> {
    let number = |rest: &mut Chars<'_>, digits: usize, radix: u32| -> Option<u32> {
        (0..digits).try_fold(0, |number: u32, _| Some(number * radix + rest.next()?.to_digit(radix)?))
    };
    if rest.as_str().starts_with(|first: char| first.is_digit(8)) {
        return Some(vec![number(rest, 3, 8)?.try_into().ok()?]);
    }
    Some(match rest.next()? {
        'x' => vec![number(rest, 2, 16)? as u8],
        'u' => char::from_u32(number(rest, 4, 16)?)?.to_string().into_bytes(),
        'U' => char::from_u32(number(rest, 8, 16)?)?.to_string().into_bytes(),
        letter => vec![*b"\x07\x08\x0c\n\r\t\x0b\\\"".get("abfnrtv\\\"".find(letter)?)?],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_read_alike() {
        let native =
            "# a\r\nhost \"h\" { /* b */ services = { \"p.v1\" = \"x\\\\\\\"\", } } // c\nn = 1\nl = [\"a\",]\n";
        let json = r#"{"host": [{"h": {"services": {"p.v1": "x\\\""}}}], "n": 1, "l": ["a"]}"#;
        for text in [native, json] {
            let document = parse(text).unwrap();
            let services = document.get("host").unwrap().get("h").unwrap().get("services").unwrap();
            assert_eq!((services.text("p.v1"), document.text("n")), (Some("x\\\""), Some("1")));
            assert_eq!(document.texts("l").unwrap(), ["a"]);
        }
        assert_eq!(parse("a = <<END\nb\nEND\nc = 1").unwrap().text("a"), Some("b\n"));
    }

    #[test]
    fn strings_and_numbers_are_those_of_hcl_1() {
        for (written, read) in [
            (r#""\x41\101\u00e9\xc3\xa9\U0001F600\v""#, "AAéé😀\x0b"),
            (r#""a${ {"}" = "{"}["\n"] }b""#, r#"a${ {"}" = "{"}["\n"] }b"#),
            (r#""$a {""#, "$a {"),
            ("0X1f", "31"),
            ("1e+3", "1e+3"),
        ] {
            let document = parse(&format!("A = {written} b = [,\"c\",,] B = [\"d\"]")).unwrap();
            assert_eq!((document.text("a"), document.texts("b").unwrap().concat()), (Some(read), "cd".to_owned()));
        }
        for text in [r#"a = "\400""#, r#"a = "\q""#, r#"a = "\x4""#, r#"a = "${""#, "a = 0x"] {
            assert_eq!(parse(text).unwrap_err().0, 4, "{text}");
        }
    }

    #[test]
    fn faults_have_a_place() {
        for (text, offset) in [("a = b", 4), ("a {\n", 3), ("a = \"b\nc\"", 4), ("a = [1 2]", 7), ("{} x", 3), ("a", 1)]
        {
            assert_eq!(parse(text).unwrap_err().0, offset, "{text}");
        }
        for deep in [format!("a = {}", "[".repeat(100_000)), "a ".repeat(100_000)] {
            assert_eq!(parse(&deep).unwrap_err().1, "this is nested too deeply");
        }
    }
}
