//! HCL 1 and JSON, the two forms of a CLI configuration, read by one lenient parser.
//!
//! The HCL crates read HCL 2, which rejects what is usual here, such as a quoted attribute name.
//! `a "b" { … }` is read as `a = { b = { … } }`, which is how JSON writes it.

const MAX_DEPTH: usize = 32;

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
    /// JSON may write a block as a list of objects.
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

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entries().filter(|entry| entry.key == key).last().map(|entry| &entry.value)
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

    pub fn texts(&self, key: &str) -> Result<Vec<String>, String> {
        let items: &[Self] = self.get(key).map_or(&[], Self::bodies);
        let texts: Option<Vec<String>> = items.iter().map(|item| item.as_text().map(str::to_owned)).collect();
        texts.ok_or_else(|| format!("{key} must be a list of strings"))
    }
}

/// An offset and a cause.
type Problem = (usize, &'static str);

pub fn parse(text: &str) -> Result<Value, Problem> {
    let mut parser: Parser<'_> = Parser { length: text.len(), rest: text };
    parser.skip_blanks()?;
    let document: Value = if parser.rest.starts_with('{') { parser.value(0)? } else { parser.object(0, false)? };
    parser.skip_blanks()?;
    if parser.rest.is_empty() { Ok(document) } else { parser.fail("there is text after the end") }
}

struct Parser<'a> {
    length: usize,
    rest: &'a str,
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
                self.rest.split_once('\n').map_or("", |(_, rest)| rest)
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
            let end: Option<usize> = self.rest.find(|c: char| !c.is_alphanumeric() && !"_-.".contains(c));
            let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
            self.rest = rest;
            return if word.is_empty() {
                self.fail("expected a name, a quoted string, = or {")
            } else {
                Ok(word.to_owned())
            };
        }
        let mut escaped: bool = true;
        let is_end = |c: char| {
            let was_escaped: bool = escaped;
            escaped = !was_escaped && c == '\\';
            c == '\n' || (c == '"' && !was_escaped)
        };
        let (literal, rest) = self.rest.split_at(self.rest.find(is_end).map_or(0, |end| end + 1));
        let text: String = serde_json::from_str(&literal.replace('\t', "\\t"))
            .or_else(|_| self.fail("this string is not closed, or has a backslash that must be doubled"))?;
        self.rest = rest;
        Ok(text)
    }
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
