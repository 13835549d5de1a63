//! What the files of one directory say about providers and other modules.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Dialect, ProjectError, file};
use crate::address::{Address, Constraint, Invalid};
use crate::config::syntax::Value;

/// The blocks whose first label, such as `aws_vpc`, implies a provider.
const RESOURCE_KINDS: [&str; 4] = ["resource", "data", "ephemeral", "action"];

pub struct Module {
    pub providers: Vec<(Address, Constraint)>,
    /// Each call's name, with its source if that is written out.
    pub calls: BTreeMap<String, Option<String>>,
}

/// The declarations so far. Providers go by their local names here.
#[derive(Default)]
struct Declarations {
    /// From `required_providers`: the source and the version of each name.
    required: BTreeMap<String, (Option<String>, Option<String>)>,
    /// From `provider` blocks: the version of each name and alias.
    configured: BTreeMap<(String, Option<String>), Option<String>>,
    /// The provider of each resource.
    resources: BTreeMap<String, String>,
    calls: BTreeMap<String, Option<String>>,
    /// A provider whose source or version is an expression, which only the client can work out.
    computed: Option<String>,
}

/// The values under `key`, which may repeat.
fn all<'a>(value: &'a Value, key: &'a str) -> impl Iterator<Item = &'a Value> {
    value.entries().filter(move |entry| entry.key == key).map(|entry| &entry.value)
}

/// The label and the body of each block of this kind. JSON has comments under the key `//`.
fn labelled<'a>(value: &'a Value, kind: &'a str) -> impl Iterator<Item = (&'a str, &'a Value)> {
    let entries = all(value, kind).flat_map(Value::entries).filter(|entry| entry.key != "//");
    entries.flat_map(|entry| entry.value.bodies().iter().map(|body| (entry.key.as_str(), body)))
}

fn text(body: &Value, key: &str) -> Option<String> {
    body.text(key).map(str::to_owned)
}

fn is_computed(body: &Value, key: &str) -> bool {
    body.get(key).is_some_and(|value| value.as_text().is_none())
}

impl Declarations {
    /// What a file says replaces what earlier files said, which is how override files work.
    fn add(&mut self, file: &Value) {
        for (name, value) in all(file, "terraform").flat_map(|settings| labelled(settings, "required_providers")) {
            // The old form is a constraint alone.
            let version: Option<String> = value.as_text().map(str::to_owned).or_else(|| text(value, "version"));
            if is_computed(value, "source") || is_computed(value, "version") {
                self.computed = Some(name.to_owned());
            }
            self.required.insert(name.to_owned(), (text(value, "source"), version));
        }
        for (name, body) in labelled(file, "provider") {
            let version = self.configured.entry((name.to_owned(), text(body, "alias"))).or_default();
            if is_computed(body, "version") {
                self.computed = Some(name.to_owned());
            }
            *version = text(body, "version").or(version.take());
        }
        for (name, body) in labelled(file, "module") {
            let source = self.calls.entry(name.to_owned()).or_default();
            if body.get("source").is_some() {
                *source = text(body, "source");
            }
        }
        self.add_resources(file);
        for (_, check) in labelled(file, "check") {
            self.add_resources(check);
        }
    }

    fn add_resources(&mut self, scope: &Value) {
        let prefix = |text: &str, end: char| text.split(end).next().unwrap_or_default().to_owned();
        for kind in RESOURCE_KINDS {
            for (type_name, named) in labelled(scope, kind) {
                for resource in named.entries() {
                    let key: String = format!("{kind}.{type_name}.{}", resource.key);
                    let provider: &mut String = self.resources.entry(key).or_insert_with(|| prefix(type_name, '_'));
                    if let Some(reference) = resource.value.text("provider") {
                        *provider = prefix(reference, '.');
                    }
                }
            }
        }
    }

    fn providers(&self, dialect: Dialect) -> Result<Vec<(Address, Constraint)>, Invalid> {
        let required = self.required.iter().map(|(name, (_, version))| (name, version.as_ref()));
        let configured = self.configured.iter().map(|((name, _), version)| (name, version.as_ref()));
        let used = self.resources.values().map(|name| (name, None));
        let mut providers: Vec<(Address, Constraint)> = Vec::new();
        for (name, version) in required.chain(configured).chain(used) {
            let source: &str = self.required.get(name).and_then(|(source, _)| source.as_deref()).unwrap_or(name);
            if source == "terraform" || source.starts_with("terraform.io/builtin/") {
                continue;
            }
            let constraint: Constraint = match version.filter(|version| !version.is_empty()) {
                Some(version) => version.parse()?,
                None => Constraint::default(),
            };
            providers.push((Address::parse_on(dialect.default_host, source)?, constraint));
        }
        Ok(providers)
    }
}

impl Module {
    pub fn read(directory: &Path, dialect: Dialect) -> Result<Self, ProjectError> {
        let mut paths: Vec<PathBuf> = file::configuration_files(directory, dialect)?;
        paths.sort_by_key(|path| file::is_override(path));
        let mut declarations = Declarations::default();
        for path in paths {
            declarations.add(&file::parse(&path)?);
        }
        if let Some(name) = &declarations.computed {
            return Err(ProjectError::new(directory, format!("the provider {name} has a computed source or version")));
        }
        let providers = declarations.providers(dialect).map_err(|invalid| ProjectError::new(directory, invalid))?;
        Ok(Self { providers, calls: declarations.calls })
    }
}

/// The modules that the root module's tests run, under the names that `modules.json` gives them.
pub fn calls_in_tests(
    root: &Path,
    test_directory: &Path,
    dialect: Dialect,
) -> Result<BTreeMap<String, Option<String>>, ProjectError> {
    let mut paths: Vec<PathBuf> = file::test_files(root, dialect)?;
    if root.join(test_directory).is_dir() {
        paths.extend(file::test_files(&root.join(test_directory), dialect)?);
    }
    let mut calls: BTreeMap<String, Option<String>> = BTreeMap::new();
    for path in paths {
        let stem: PathBuf = path.strip_prefix(root).unwrap_or(&path).with_extension("").with_extension("");
        let file_key: String = stem.to_string_lossy().replace('/', ".");
        let file: Value = file::parse(&path)?;
        for (run, body) in labelled(&file, "run") {
            if let Some(module) = body.get("module") {
                calls.insert(format!("test.{file_key}.{run}"), text(module, "source"));
            }
        }
    }
    Ok(calls)
}
