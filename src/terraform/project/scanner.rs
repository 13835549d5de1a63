//! A scanner for HCL and JSON that reports blocks and literal attributes, and skips every expression.
//!
//! A full parser would refuse newer syntax, and would need many times a file's size in memory. This scanner knows only
//! what hides a bracket: strings, templates, heredocs and comments. It accepts files that the clients refuse, which
//! does no harm in a hint.

/// The deepest path of interest is `check.NAME.data.TYPE.NAME.provider`.
const MAX_PATH: usize = 6;
/// Blocks, lists and templates are read by recursion, up to this depth.
const MAX_NESTING: usize = 200;
/// The longest literal that is reported. No name, address or constraint is longer.
const MAX_LITERAL: usize = 4096;

/// What the scanner finds at a path of block types, labels and keys.
#[derive(Debug, PartialEq)]
pub enum Item<'a> {
    Text(String),
    /// A bare name, such as `aws.west`.
    Reference(&'a str),
    /// Any other expression.
    Computed,
    /// The end of a block or an object, after everything in it.
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Word(&'a str),
    /// A string with no template in it, with its quotes.
    Quoted(&'a str),
    Open(u8),
    Close,
    /// `=` or `:`.
    Assign,
    /// A comma, or in HCL the end of a line.
    Separator,
    Other,
    EndOfFile,
}

struct Scanner<'a, Visit> {
    rest: &'a [u8],
    is_json: bool,
    path: Vec<&'a str>,
    nesting: usize,
    is_too_deep: bool,
    visit: Visit,
}

/// Calls `visit` for each item. Returns `false` if the file is nested too deeply to be read to its end.
pub fn scan<'a>(bytes: &'a [u8], is_json: bool, visit: impl FnMut(&[&'a str], Item<'a>)) -> bool {
    let rest: &[u8] = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut scanner = Scanner { rest, is_json, path: Vec::new(), nesting: 0, is_too_deep: false, visit };
    if is_json {
        scanner.value()
    } else {
        scanner.body()
    }
    !scanner.is_too_deep
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'.' | 0x80..)
}

fn short_text(bytes: &[u8]) -> Option<&str> {
    if bytes.len() > MAX_LITERAL { None } else { str::from_utf8(bytes).ok() }
}

impl<'a, Visit: FnMut(&[&'a str], Item<'a>)> Scanner<'a, Visit> {
    /// Reads blocks and attributes, up to the closing bracket.
    fn body(&mut self) {
        let start: usize = self.path.len();
        loop {
            match self.token() {
                Token::Close | Token::EndOfFile => break,
                Token::Word(key) | Token::Quoted(key) if self.path.len() <= MAX_PATH => {
                    self.path.push(key.trim_matches('"'));
                    continue;
                }
                Token::Open(b'{') => self.block(),
                Token::Open(_) => self.skip_to_close(),
                Token::Assign => self.value(),
                _ => {}
            }
            self.path.truncate(start);
        }
        self.path.truncate(start);
    }

    fn block(&mut self) {
        if self.path.len() >= MAX_PATH {
            return self.skip_to_close();
        }
        self.nested(Self::body);
        (self.visit)(&self.path, Item::End);
    }

    /// Reads one expression, and leaves the separator or the bracket that ends it.
    fn value(&mut self) {
        let start: &[u8] = self.rest;
        let item: Item<'a> = match self.token() {
            Token::Open(b'{') => return self.block(),
            // JSON writes several blocks of one kind as a list.
            Token::Open(b'[') if self.is_json => return self.nested(Self::list),
            Token::Quoted(text) if self.is_at_end_of_value() => {
                serde_json::from_str(text).map_or(Item::Computed, Item::Text)
            }
            Token::Word(name) if self.is_at_end_of_value() => Item::Reference(name),
            _ => {
                self.rest = start;
                while !self.is_at_end_of_value() {
                    if let Token::Open(_) = self.token() {
                        self.skip_to_close();
                    }
                }
                Item::Computed
            }
        };
        (self.visit)(&self.path, item);
    }

    fn list(&mut self) {
        loop {
            if !self.is_at_end_of_value() {
                self.value();
            } else if self.token() != Token::Separator {
                return;
            }
        }
    }

    fn is_at_end_of_value(&mut self) -> bool {
        self.skip_blanks();
        matches!(self.rest, [] | [b'\n' | b',' | b'}' | b']' | b')', ..])
    }

    /// Skips past the bracket that closes the one just read.
    fn skip_to_close(&mut self) {
        let mut open: usize = 1;
        while open > 0 {
            match self.token() {
                Token::Open(_) => open += 1,
                Token::Close => open -= 1,
                Token::EndOfFile => return,
                _ => {}
            }
        }
    }

    fn nested(&mut self, read: fn(&mut Self)) {
        if self.nesting == MAX_NESTING {
            (self.rest, self.is_too_deep) = (&[], true);
            return;
        }
        self.nesting += 1;
        read(self);
        self.nesting -= 1;
    }

    fn advance(&mut self, length: usize) {
        self.rest = self.rest.get(length..).unwrap_or_default();
    }

    fn take_while(&mut self, is_taken: impl Fn(u8) -> bool) -> &'a [u8] {
        let length: usize = self.rest.iter().position(|byte| !is_taken(*byte)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    /// Skips spaces and comments. The end of a line is a token in HCL.
    fn skip_blanks(&mut self) {
        loop {
            match self.rest {
                [b' ' | b'\t' | b'\r', ..] => self.advance(1),
                [b'\n', ..] if self.is_json => self.advance(1),
                [b'#', ..] | [b'/', b'/', ..] => _ = self.take_while(|byte| byte != b'\n'),
                [b'/', b'*', comment @ ..] => {
                    self.advance(4 + comment.windows(2).position(|pair| pair == b"*/").unwrap_or(comment.len()));
                }
                _ => return,
            }
        }
    }

    fn token(&mut self) -> Token<'a> {
        self.skip_blanks();
        let token: Token<'a> = match self.rest {
            [] => return Token::EndOfFile,
            [b'"', ..] => return self.string(),
            [b'<', b'<', ..] => return self.heredoc(),
            [first, ..] if is_word_byte(*first) => {
                return short_text(self.take_while(is_word_byte)).map_or(Token::Other, Token::Word);
            }
            [bracket @ (b'{' | b'[' | b'('), ..] => Token::Open(*bracket),
            [b'}' | b']' | b')', ..] => Token::Close,
            [b'=' | b':', ..] => Token::Assign,
            [b',' | b'\n', ..] => Token::Separator,
            _ => Token::Other,
        };
        self.advance(1);
        token
    }

    fn string(&mut self) -> Token<'a> {
        let (start, mut is_literal): (&'a [u8], bool) = (self.rest, true);
        self.advance(1);
        loop {
            match self.rest {
                [] | [b'"', ..] => break,
                [b'\\', ..] => self.advance(2),
                _ if self.is_json => self.advance(1),
                _ => is_literal &= self.skip_template_part(),
            }
        }
        self.advance(1);
        let text: Option<&str> = start.get(..start.len() - self.rest.len()).and_then(short_text);
        text.filter(|_| is_literal).map_or(Token::Other, Token::Quoted)
    }

    /// Skips one byte of text, or a whole `${ }` or `%{ }`. Returns whether it was text.
    fn skip_template_part(&mut self) -> bool {
        match self.rest {
            [b'$', b'$', b'{', ..] | [b'%', b'%', b'{', ..] => self.advance(3),
            [b'$' | b'%', b'{', ..] => {
                self.advance(2);
                self.nested(Self::skip_to_close);
                return false;
            }
            _ => self.advance(1),
        }
        true
    }

    /// Skips from `<<MARKER` or `<<-MARKER` to the end of the line that has only the marker.
    fn heredoc(&mut self) -> Token<'a> {
        self.advance(if self.rest.starts_with(b"<<-") { 3 } else { 2 });
        let marker: &[u8] = self.take_while(is_word_byte);
        while let [first, after @ ..] = self.rest {
            if *first != b'\n' {
                self.skip_template_part();
                continue;
            }
            self.rest = after;
            self.take_while(|byte| matches!(byte, b' ' | b'\t'));
            let word: &[u8] = self.take_while(is_word_byte);
            self.take_while(|byte| matches!(byte, b' ' | b'\t' | b'\r'));
            if word == marker && matches!(self.rest, [] | [b'\n', ..]) {
                break;
            }
        }
        Token::Other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the scanner reports under `module`.
    fn modules(text: &str, is_json: bool) -> Vec<String> {
        let mut found = Vec::new();
        assert!(scan(text.as_bytes(), is_json, |path, item| {
            found.extend((path.first() == Some(&"module")).then(|| format!("{} {item:?}", path.join("."))));
        }));
        found
    }

    #[test]
    fn no_expression_hides_the_block_after_it() {
        let expressions = [
            "{ for k in x : k => c ? 1 :\n 2 }",
            "1e400",
            "<<-EOT\n  ${join(\n\"}\",\nx)} } \" $${ %%{\n  EOT and more\n  EOT",
            "<<A\n${<<A\n{\nA\n}\nA",
            "<<A\nmodule \"inner\" {}\nA",
            "\"${\"${f(\"}\")}\"} \\\" { $${\"",
            "\"%{ if a }{%{ endif }\"",
            "[ # ]\n /* ] */ 1, // }\n]",
            "provider::aws::f(a...)[*].b",
            "{ (k) = 1, \"é\" : { a = { b = { c = { d = { e = {} } } } } } }.k",
            "a ?? syntax |> of @ the ~ future",
        ];
        for expression in expressions {
            let text = format!("\u{feff}locals {{\n  a = {expression}\n}}\nmodule m {{ source = \"./m\" }}\n");
            for text in [text.replace('\n', "\r\n"), text] {
                assert_eq!(modules(&text, false), ["module.m.source Text(\"./m\")", "module.m End"], "{text}");
            }
        }
    }

    #[test]
    fn only_a_whole_literal_is_text() {
        for (value, item) in [
            ("\"\\u003e= 1\" # a comment", "Text(\">= 1\")"),
            ("aws.west", "Reference(\"aws.west\")"),
            ("\"a${b}\"", "Computed"),
            ("\"a\" == b ? c : d", "Computed"),
        ] {
            assert_eq!(modules(&format!("module = {value}\n"), false), [format!("module {item}")]);
        }
    }

    #[test]
    fn json_has_lists_of_blocks_and_no_templates() {
        let text = "{\"locals\": {\"a\": \"${ \\\" #\"},\n\"module\":\n[{\"m\": [{\"source\":\n\"x\"\n}, {}]}]}";
        let expected = ["module.m.source Text(\"x\")", "module.m End", "module.m End", "module End"];
        assert_eq!(modules(text, true), expected);
    }

    #[test]
    fn any_bytes_end_the_scan() {
        for (piece, is_json) in [("\"${", false), ("{", false), ("[", true), ("a = <<A\n${", false)] {
            assert!(!scan(piece.repeat(100_000).as_bytes(), is_json, |_, _| {}), "{piece}");
        }
        let pieces = ["{", "}", "[", ")", "\"", "${", "\\", "<<A", "\nA", "\n", "=", "a", ",", "/*", "#", "é"];
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..20_000 {
            let text: String = (0..random.usize(..30)).map(|_| random.choice(pieces).unwrap()).collect();
            assert!(scan(text.as_bytes(), round % 2 == 0, |path, _| assert!(path.len() <= MAX_PATH + 1)), "{text}");
        }
    }
}
