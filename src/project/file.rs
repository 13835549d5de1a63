//! The files of a configuration. HCL is turned into the shape that JSON gives it, so that one reader does for both.

use std::path::{Path, PathBuf};

use hcl_edit::expr::{Expression, ObjectKey};
use hcl_edit::structure::{Body, Structure};

use super::{Dialect, ProjectError};
use crate::config::syntax::{self, Entry, Value};
use crate::text;

const MAX_SIZE: u64 = 64 << 20;

pub fn configuration_files(directory: &Path, dialect: Dialect) -> Result<Vec<PathBuf>, ProjectError> {
    files(directory, dialect, &[(".tf", ".tofu"), (".tf.json", ".tofu.json")])
}

pub fn test_files(directory: &Path, dialect: Dialect) -> Result<Vec<PathBuf>, ProjectError> {
    files(directory, dialect, &[(".tftest.hcl", ".tofutest.hcl"), (".tftest.json", ".tofutest.json")])
}

/// The files with these endings, by name. The second of each pair is OpenTofu's, and hides the first.
fn files(directory: &Path, dialect: Dialect, endings: &[(&str, &str)]) -> Result<Vec<PathBuf>, ProjectError> {
    let entries = directory.read_dir().map_err(|error| ProjectError::new(directory, error))?;
    let mut names: Vec<String> = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    let is_read = |name: &str| {
        endings.iter().any(|(usual, tofu)| match name.strip_suffix(usual) {
            Some(stem) => !(dialect.has_tofu_files && names.contains(&format!("{stem}{tofu}"))),
            None => dialect.has_tofu_files && name.ends_with(tofu),
        })
    };
    let paths = names.iter().filter(|name| !name.starts_with('.') && is_read(name)).map(|name| directory.join(name));
    Ok(paths.filter(|path| !path.is_dir()).collect())
}

/// An override file is applied after the others, and replaces what they say.
pub fn is_override(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem: &str = name.trim_end_matches(".json").rsplit_once('.').map_or("", |(stem, _)| stem);
    stem == "override" || stem.ends_with("_override")
}

pub fn parse(path: &Path) -> Result<Value, ProjectError> {
    let text: String = text::read_file(path, MAX_SIZE).map_err(|error| ProjectError::new(path, error))?;
    let at_line = |line: usize, cause: &str| ProjectError::new(path, format!("line {line}: {cause}"));
    if path.extension().is_some_and(|extension| extension == "json") {
        return syntax::parse(&text).map_err(|(offset, cause)| at_line(text::line_at(&text, offset), cause));
    }
    match hcl_edit::parser::parse_body(&text) {
        Ok(body) => Ok(from_body(&body)),
        Err(error) => Err(at_line(error.location().line(), error.message())),
    }
}

fn entry(key: &str, value: Value) -> Entry {
    Entry { key: key.to_owned(), offset: 0, value }
}

fn from_body(body: &Body) -> Value {
    let convert = |structure: &Structure| match structure {
        Structure::Attribute(attribute) => entry(attribute.key.as_str(), from_expression(&attribute.value)),
        Structure::Block(block) => {
            let mut value: Value = from_body(&block.body);
            for label in block.labels.iter().rev() {
                value = Value::Object(vec![entry(label.as_str(), value)]);
            }
            entry(block.ident.as_str(), value)
        }
    };
    Value::Object(body.iter().map(convert).collect())
}

/// A reference such as `aws.west` becomes its first name, and whatever must be computed an empty list.
fn from_expression(expression: &Expression) -> Value {
    match expression {
        Expression::String(text) => Value::Text(text.value().clone()),
        Expression::Number(number) => Value::Text(number.value().to_string()),
        Expression::Variable(name) => Value::Text(name.as_str().to_owned()),
        Expression::Traversal(traversal) => from_expression(&traversal.expr),
        Expression::Parenthesis(inner) => from_expression(inner.inner()),
        Expression::Object(object) => {
            let entries = object.iter().filter_map(|(key, value)| {
                let key: &str = match key {
                    ObjectKey::Ident(name) => name.as_str(),
                    ObjectKey::Expression(key) => key.as_str()?,
                };
                Some(entry(key, from_expression(value.expr())))
            });
            Value::Object(entries.collect())
        }
        _ => Value::List(Vec::new()),
    }
}
