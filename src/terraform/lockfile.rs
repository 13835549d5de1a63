//! Terraform's dependency lock files: finding them, reading them as strictly as the clients do, and writing them.

mod editing;
mod nesting;
mod writing;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use hcl_edit::Span;
use hcl_edit::expr::Expression;
use hcl_edit::structure::{Block, BlockLabel, Body, Structure};

use crate::terraform::address::{Address, Constraint, Version};
use crate::text;

pub use editing::add_hashes;
pub use writing::{render, replace, sweep};

pub const FILE_NAME: &str = ".terraform.lock.hcl";
/// Directories not searched for lock files. They hold only copies, or modules whose lock files the clients ignore.
const SKIPPED: [&str; 3] = [".terraform", ".terragrunt-cache", ".git"];
const MAX_SIZE: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locked {
    pub address: Address,
    pub version: Version,
    /// A note of what the configuration asked for. It plays no part in choosing a version.
    pub constraints: Constraint,
    /// The `h1:` and `zh:` hashes. They carry no platform: a package passes if any one matches.
    pub hashes: Vec<String>,
    /// Hashes with other schemes, which the clients ignore.
    pub unknown_hashes: Vec<String>,
}

pub struct LockFile {
    pub path: PathBuf,
    pub providers: Vec<Locked>,
}

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error("cannot read {}: {error}; check the path and its permissions", path.display())]
    Read { path: PathBuf, error: io::Error },
    #[error(
        "{}:{}: {}; fix the lock file, or delete it and run `terraform init`",
        path.display(), fault.line, fault.cause
    )]
    Invalid { path: PathBuf, fault: Fault },
}

impl LockError {
    pub fn path(&self) -> &Path {
        let (Self::Read { path, .. } | Self::Invalid { path, .. }) = self;
        path
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    pub line: usize,
    pub cause: String,
}

/// Reads each path that is a file, and every lock file under each that is a directory.
pub fn read_all(paths: &[PathBuf]) -> (Vec<LockFile>, Vec<LockError>) {
    let (mut files, mut errors): (Vec<LockFile>, Vec<LockError>) = Default::default();
    for found in paths.iter().flat_map(|path| find(path)) {
        match found.and_then(read) {
            Ok(file) => files.push(file),
            Err(error) => errors.push(error),
        }
    }
    (files, errors)
}

fn find(root: &Path) -> Vec<Result<PathBuf, LockError>> {
    if !root.is_dir() {
        return vec![Ok(root.to_owned())];
    }
    let walk = walkdir::WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter();
    let entries = walk.filter_entry(|entry| !SKIPPED.iter().any(|name| entry.file_name() == *name));
    let found = entries.filter_map(|entry| match entry {
        Ok(entry) => (entry.file_name() == FILE_NAME && entry.path().is_file()).then(|| Ok(entry.into_path())),
        Err(error) => {
            let path: PathBuf = error.path().unwrap_or(root).to_owned();
            let error: io::Error = error.into_io_error()?;
            // Other jobs make and delete directories in the same tree.
            (error.kind() != io::ErrorKind::NotFound).then_some(Err(LockError::Read { path, error }))
        }
    });
    found.collect()
}

pub fn read(path: PathBuf) -> Result<LockFile, LockError> {
    match text::read_file(&path, MAX_SIZE).map(|text| parse(&text)) {
        Ok(Ok(providers)) => Ok(LockFile { path, providers }),
        Ok(Err(fault)) => Err(LockError::Invalid { path, fault }),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            Err(LockError::Invalid { path, fault: Fault { line: 1, cause: error.to_string() } })
        }
        Err(error) => Err(LockError::Read { path, error }),
    }
}

/// A cause, with the offset in the text that it is about.
type Problem = (usize, String);

fn problem<T>(place: &impl Span, cause: impl ToString) -> Result<T, Problem> {
    Err((place.span().map_or(0, |span| span.start), cause.to_string()))
}

pub fn parse(text: &str) -> Result<Vec<Locked>, Fault> {
    if text.contains('\r') && !text.contains('\n') {
        return Err(Fault { line: 1, cause: "its lines end with CR alone, which the clients do not read".to_owned() });
    }
    let locate = |(offset, cause): Problem| Fault { line: text::line_at(text, offset), cause };
    nesting::check(text).map_err(locate)?;
    let body: Body = hcl_edit::parser::parse_body(text)
        .map_err(|error| Fault { line: error.location().line(), cause: error.message().to_owned() })?;
    providers(&body).map_err(locate)
}

fn providers(body: &Body) -> Result<Vec<Locked>, Problem> {
    let mut providers: Vec<Locked> = Vec::new();
    let mut seen: BTreeSet<Address> = BTreeSet::new();
    for structure in body {
        match structure {
            Structure::Block(block) if block.has_ident("provider") => {
                let address: Address = address(block)?;
                if !seen.insert(address.clone()) {
                    return problem(block, format!("{address} is locked twice"));
                }
                providers.push(provider(address, block)?);
            }
            // The clients reserve `module` blocks for later use, and only warn of them.
            Structure::Block(block) if block.has_ident("module") && block.labels.len() == 1 => {}
            _ => return problem(structure, "only `provider \"HOST/NAMESPACE/TYPE\" { }` blocks belong here"),
        }
    }
    Ok(providers)
}

fn address(block: &Block) -> Result<Address, Problem> {
    let [label]: &[BlockLabel] = block.labels.as_slice() else {
        return problem(block, "a provider block needs one label, its address");
    };
    match label.as_str().parse::<Address>() {
        Err(invalid) => problem(block, invalid),
        Ok(address) if address.to_string() != label.as_str() => {
            problem(block, format!("the address {:?} must be written as \"{address}\"", label.as_str()))
        }
        Ok(address) if label.as_str().starts_with("terraform.io/builtin/") => {
            problem(block, format!("{address} is built in, and cannot be locked"))
        }
        Ok(address) => Ok(address),
    }
}

fn provider(address: Address, block: &Block) -> Result<Locked, Problem> {
    let (mut version, mut constraints, mut hashes): (Option<Version>, Constraint, Vec<String>) = Default::default();
    for structure in &block.body {
        match structure.as_attribute().map(|attribute| (attribute.key.as_str(), &attribute.value)) {
            Some(("version", value)) => version = Some(normal(value, "version")?),
            Some(("constraints", value)) if value.is_null() || value.as_str() == Some("") => {}
            Some(("constraints", value)) => constraints = normal(value, "constraints")?,
            Some(("hashes", value)) => hashes = all_hashes(value)?,
            _ => return problem(structure, "a provider block holds only version, constraints and hashes"),
        }
    }
    let (hashes, unknown_hashes) =
        hashes.into_iter().partition(|hash| hash.starts_with("h1:") || hash.starts_with("zh:"));
    match version {
        Some(version) => Ok(Locked { address, version, constraints, hashes, unknown_hashes }),
        None => problem(block, format!("{address} has no version")),
    }
}

/// Parses a string attribute, and fails unless it is written in canonical form.
fn normal<T: std::str::FromStr<Err: ToString> + ToString>(value: &Expression, name: &str) -> Result<T, Problem> {
    let Some(text) = value.as_str() else {
        return problem(value, format!("{name} must be a quoted string"));
    };
    match text.parse::<T>() {
        Ok(parsed) if parsed.to_string() == text => Ok(parsed),
        Ok(parsed) => problem(value, format!("{name} {text:?} must be written as {:?}", parsed.to_string())),
        Err(invalid) => problem(value, invalid),
    }
}

fn all_hashes(value: &Expression) -> Result<Vec<String>, Problem> {
    let Some(items) = value.as_array().filter(|items| !items.is_empty()) else {
        return problem(value, "hashes must be a list of at least one hash, or be left out");
    };
    let mut hashes: Vec<String> = Vec::new();
    for item in items {
        match item.as_str().and_then(|hash| Some((hash, hash.split_once(':')?.0))) {
            Some((hash, scheme)) if !scheme.is_empty() => hashes.push(hash.to_owned()),
            _ => return problem(item, "a hash is a quoted string that starts with its scheme, as in \"h1:\""),
        }
    }
    Ok(hashes)
}
