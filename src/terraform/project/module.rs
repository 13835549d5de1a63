//! What the files of one directory say about providers and other modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::scanner::{self, Item};
use super::{Dialect, Hint, MAX_NAMES};
use crate::terraform::address::{Address, Constraint};

/// The largest file that is scanned, since each is read into memory whole.
const MAX_FILE_SIZE: u64 = 64 << 20;
/// Each Terraform file extension, paired with the OpenTofu extension that takes precedence over it.
const CONFIGURATION: [(&str, &str); 2] = [(".tf", ".tofu"), (".tf.json", ".tofu.json")];
const TESTS: [(&str, &str); 2] = [(".tftest.hcl", ".tofutest.hcl"), (".tftest.json", ".tofutest.json")];

/// The literal attributes of the block that is being read.
#[derive(Default)]
struct Attributes {
    source: Option<String>,
    version: Option<String>,
    alias: Option<String>,
    provider: Option<String>,
}

/// What one module's files declare. Providers are keyed by their local names.
#[derive(Default)]
pub struct Module {
    /// From `required_providers`: the source and the version of each name.
    required: BTreeMap<String, (Option<String>, Option<String>)>,
    /// From `provider` blocks: the version of each name and alias.
    configured: BTreeMap<(String, Option<String>), Option<String>>,
    /// The providers of resources.
    used: BTreeSet<String>,
    /// Each call's name in `modules.json`, with its source if that is written out.
    pub calls: BTreeMap<String, Option<String>>,
    has_files: bool,
    has_state_store: bool,
    /// A file could not be read, or a provider's source or version is one that only the client can work out.
    has_gaps: bool,
    block: Attributes,
}

/// The names of the files with these endings, in order. `None` if the directory cannot be listed.
fn file_names(directory: &Path, dialect: Dialect, endings: [(&str, &str); 2]) -> Option<Vec<String>> {
    let entries = directory.read_dir().ok()?.flatten();
    let names: BTreeSet<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let is_read = |name: &str| {
        endings.iter().any(|(usual, tofu)| match name.strip_suffix(usual) {
            Some(stem) => !(dialect.has_tofu_files && names.contains(&format!("{stem}{tofu}"))),
            None => dialect.has_tofu_files && name.ends_with(tofu),
        })
    };
    Some(names.iter().filter(|name| !name.starts_with('.') && is_read(name)).cloned().collect())
}

/// Whether `name` is an override file, which is applied after the others and replaces what they say.
fn is_override(name: &str) -> bool {
    let stem: &str = name.trim_end_matches(".json").rsplit_once('.').map_or("", |(stem, _)| stem);
    stem == "override" || stem.ends_with("_override")
}

fn text(item: Item<'_>) -> Option<String> {
    if let Item::Text(text) = item { Some(text) } else { None }
}

fn before(text: &str, end: char) -> String {
    text.split(end).next().unwrap_or_default().to_owned()
}

impl Module {
    pub fn read(directory: &Path, dialect: Dialect) -> Self {
        let names: Option<Vec<String>> = file_names(directory, dialect, CONFIGURATION);
        let mut module = Self { has_gaps: names.is_none(), ..Self::default() };
        let mut names: Vec<String> = names.unwrap_or_default();
        module.has_files = !names.is_empty();
        names.sort_by_key(|name| is_override(name));
        for name in names {
            let is_override: bool = is_override(&name);
            module.scan(&directory.join(name), |module, path, item| match path {
                // A resource in an override file need not repeat its `provider`.
                ["resource" | "data" | "ephemeral" | "action", ..] if is_override => {}
                ["resource" | "data" | "ephemeral" | "action", rest @ ..] | ["check", _, "data", rest @ ..] => {
                    module.add_resource(rest, item);
                }
                _ => module.add(path, item),
            });
        }
        module
    }

    /// Adds the modules that the test files in `root/subdirectory` run.
    pub fn add_tests(&mut self, root: &Path, subdirectory: &Path, dialect: Dialect) {
        for name in file_names(&root.join(subdirectory), dialect, TESTS).unwrap_or_default() {
            let file: &Path = &subdirectory.join(name);
            let key: String = file.with_extension("").with_extension("").to_string_lossy().replace('/', ".");
            self.scan(&root.join(file), |module, path, item| match path {
                ["run", run, "module", "source"] => _ = module.calls.insert(format!("test.{key}.{run}"), text(item)),
                // Only some clients count a test file's constraint, so the hint is incomplete.
                ["provider", _, "version"] => module.has_gaps = true,
                _ => {}
            });
        }
    }

    fn scan(&mut self, file: &Path, add: impl Fn(&mut Self, &[&str], Item<'_>)) {
        // A pipe or a device is for the client alone to read.
        let is_readable: bool = file.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_FILE_SIZE);
        let Some(Ok(bytes)) = is_readable.then(|| std::fs::read(file)) else {
            self.has_gaps |= !file.is_dir();
            return;
        };
        let is_json: bool = file.extension().is_some_and(|extension| extension == "json");
        let is_whole: bool = scanner::scan(&bytes, is_json, |path, item| {
            if self.required.len() + self.configured.len() + self.used.len() + self.calls.len() >= MAX_NAMES {
                self.has_gaps = true;
            // JSON has comments under this key.
            } else if !path.contains(&"//") {
                add(self, path, item);
            }
        });
        self.has_gaps |= !is_whole;
    }

    fn add(&mut self, path: &[&str], item: Item<'_>) {
        match (path, item) {
            (["terraform", "required_providers", _, "source"], Item::Text(text)) => self.block.source = Some(text),
            (["terraform", "required_providers", _, "version"] | ["provider", _, "version"], Item::Text(text)) => {
                self.block.version = Some(text);
            }
            (["terraform", "required_providers", name], Item::End) => {
                let Attributes { source, version, .. } = std::mem::take(&mut self.block);
                self.required.insert(name.to_string(), (source, version));
            }
            // The old form is a constraint alone.
            (["terraform", "required_providers", name], Item::Text(version)) => {
                self.required.insert(name.to_string(), (None, Some(version)));
            }
            (["terraform", "required_providers", _] | ["provider", _, "version"], _)
            | (["terraform", "required_providers", _, "source" | "version"], _) => self.has_gaps = true,
            (["terraform", "state_store", ..], _) => self.has_state_store = true,
            (["provider", _, "alias"], item) => self.block.alias = text(item),
            (["provider", name], Item::End) => {
                let Attributes { alias, version, .. } = std::mem::take(&mut self.block);
                let known: &mut Option<String> = self.configured.entry((name.to_string(), alias)).or_default();
                *known = version.or(known.take());
            }
            (["module", name, "source"], item) => _ = self.calls.insert(name.to_string(), text(item)),
            _ => {}
        }
    }

    /// Records a resource's provider. `path` starts at its type, such as `aws_vpc`, whose first word is the default.
    fn add_resource(&mut self, path: &[&str], item: Item<'_>) {
        match (path, item) {
            ([_, _, "provider"], Item::Reference(name)) => self.block.provider = Some(before(name, '.')),
            ([_, _, "provider"], Item::Text(name)) => self.block.provider = Some(before(&name, '.')),
            // A `provider` block already names `aws` in `aws.x[each.key]`, so record the built-in, which is skipped.
            ([_, _, "provider"], _) => self.block.provider = Some("terraform".to_owned()),
            ([kind, _], Item::End) => {
                _ = self.used.insert(self.block.provider.take().unwrap_or_else(|| before(kind, '_')));
            }
            _ => {}
        }
    }

    pub fn add_to(&self, hint: &mut Hint, dialect: Dialect) {
        hint.is_complete &= !self.has_gaps;
        hint.has_files |= self.has_files;
        hint.has_state_store |= self.has_state_store;
        let required = self.required.iter().map(|(name, (_, version))| (name, version.as_deref()));
        let configured = self.configured.iter().map(|((name, _), version)| (name, version.as_deref()));
        let used = self.used.iter().map(|name| (name, None));
        for (name, version) in required.chain(configured).chain(used) {
            let source: &str = self.required.get(name).and_then(|(source, _)| source.as_deref()).unwrap_or(name);
            if source == "terraform" || source.starts_with("terraform.io/builtin/") {
                continue;
            }
            let constraint = version.filter(|text| !text.is_empty()).map_or(Ok(Constraint::default()), str::parse);
            match (Address::parse_on(dialect.default_host, source), constraint) {
                (Ok(address), Ok(constraint)) => hint.providers.entry(address).or_default().add(constraint),
                _ => hint.is_complete = false,
            }
        }
    }
}
