//! A quick look at a Terraform configuration, for the providers that it names and their constraints.
//!
//! The result is only a hint, which never selects a version. The wrapper uses it to fill a cold store and to update a
//! lock file's `constraints`. Reading never fails: what cannot be read makes the hint incomplete.

mod module;
pub mod scanner;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::terraform::address::{Address, Constraint};
use crate::text;
use module::Module;

/// The most module calls followed, and the most names kept for one module, to bound time and memory.
const MAX_NAMES: usize = 10_000;
/// The longest module key. A module that calls itself would otherwise get ever longer keys.
const MAX_KEY: usize = 4096;
const MAX_MANIFEST: u64 = 16 << 20;

/// What differs between the clients' readings of a configuration.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub default_host: &'static str,
    /// Whether `NAME.tofu` is read, in place of `NAME.tf`.
    pub has_tofu_files: bool,
    /// Whether the modules that test files run count too.
    pub has_tests: bool,
}

pub struct Project<'a> {
    pub directory: &'a Path,
    /// `.terraform`, or what `TF_DATA_DIR` says.
    pub data_directory: &'a Path,
    /// Relative to `directory`.
    pub test_directory: &'a Path,
    pub dialect: Dialect,
}

#[derive(Debug, Default)]
pub struct Hint {
    pub providers: BTreeMap<Address, Constraint>,
    /// Whether there is any file of configuration.
    pub has_files: bool,
    /// Whether every module could be read, and every source and constraint was a literal.
    pub is_complete: bool,
    /// Whether the project calls any module, local or remote.
    pub has_modules: bool,
    /// Whether any module is one that the client downloads. Only its installed copy is read, which may be out of date.
    pub has_remote_modules: bool,
    /// Whether a provider keeps the state, and so runs during `init`.
    pub has_state_store: bool,
}

/// The client's `modules.json`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Manifest {
    modules: Vec<Installed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Installed {
    /// The names of the module calls that lead to this module, joined by dots.
    pub key: String,
    #[serde(default)]
    pub source: String,
    /// Empty unless the module is from a registry.
    #[serde(default)]
    pub version: String,
    dir: PathBuf,
}

/// The modules that the client has recorded. None if that record cannot be read.
pub fn installed_modules(data_directory: &Path) -> Vec<Installed> {
    let text: String = text::read_file(&data_directory.join("modules/modules.json"), MAX_MANIFEST).unwrap_or_default();
    serde_json::from_str::<Manifest>(&text).unwrap_or_default().modules
}

/// Takes one module out of the record in `directory`, which holds the installed modules. The rest stays as it is.
pub fn forget_module(directory: &Path, key: &str) -> std::io::Result<()> {
    let path: PathBuf = directory.join("modules.json");
    let mut manifest: Value =
        serde_json::from_str(&text::read_file(&path, MAX_MANIFEST).unwrap_or_default()).unwrap_or_default();
    let Some(modules) = manifest.get_mut("Modules").and_then(Value::as_array_mut) else { return Ok(()) };
    if modules.extract_if(.., |module| module.get("Key").is_some_and(|own| own == key)).count() == 0 {
        return Ok(());
    }
    // In place, as the client writes it. The client reads an empty file as having no modules.
    std::fs::write(path, manifest.to_string())
}

impl Project<'_> {
    pub fn hint(&self) -> Hint {
        let place = |module: Installed| (module.key, self.directory.join(module.dir));
        let installed: HashMap<String, PathBuf> =
            installed_modules(self.data_directory).into_iter().map(place).collect();
        let mut hint = Hint { is_complete: true, ..Hint::default() };
        // Many calls can share one module, which is read once.
        let mut calls_in: HashMap<PathBuf, BTreeMap<String, Option<String>>> = HashMap::new();
        let mut pending: Vec<(String, PathBuf)> = vec![(String::new(), self.directory.to_owned())];
        let mut followed: usize = 0;
        while let Some((key, directory)) = pending.pop() {
            let directory: PathBuf = directory.canonicalize().unwrap_or(directory);
            let read = || self.read_module(&directory, key.is_empty(), &mut hint);
            for (name, source) in calls_in.entry(directory.clone()).or_insert_with(read) {
                let child: String = if key.is_empty() { name.clone() } else { format!("{key}.{name}") };
                followed += 1;
                hint.has_modules = true;
                if followed > MAX_NAMES || child.len() > MAX_KEY {
                    return Hint { is_complete: false, ..hint };
                }
                let local = source.as_ref().filter(|source| source.starts_with("./") || source.starts_with("../"));
                hint.has_remote_modules |= local.is_none();
                match local.map(|path| directory.join(path)).or_else(|| installed.get(&child).cloned()) {
                    Some(place) => pending.push((child, place)),
                    None => hint.is_complete = false,
                }
            }
        }
        hint
    }

    /// Adds a module's providers to the hint, and returns its calls.
    fn read_module(&self, directory: &Path, is_root: bool, hint: &mut Hint) -> BTreeMap<String, Option<String>> {
        let mut module: Module = Module::read(directory, self.dialect);
        if is_root && self.dialect.has_tests {
            module.add_tests(directory, Path::new(""), self.dialect);
            module.add_tests(directory, self.test_directory, self.dialect);
        }
        module.add_to(hint, self.dialect);
        module.calls
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The providers with their constraints, and `?` if the hint is incomplete.
    fn hint(files: &[(&str, &str)]) -> String {
        let scratch = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = scratch.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let dialect = Dialect { default_host: "h.io", has_tofu_files: true, has_tests: true };
        let data_directory = &scratch.path().join(".terraform");
        let hint =
            Project { directory: scratch.path(), data_directory, test_directory: "tests".as_ref(), dialect }.hint();
        let words = hint.providers.iter().map(|(address, constraint)| format!("{}{constraint}", address.name));
        words.chain((!hint.is_complete).then(|| "?".to_owned())).collect::<Vec<_>>().join("; ")
    }

    #[test]
    fn hints() {
        let a = "terraform {\nrequired_providers {\nx = { source = \"n/a\", version = \"> 1\" }\n}\n}\n";
        let old_form = "terraform {\nrequired_providers {\na = \"< 3\"\n}\n}\n";
        let json = r#"{"provider": {"//": {}, "a": [{"version": "\u003e 1"}, {"alias": "b", "version": "< 3"}]}}"#;
        let remote = "module \"r\" { source = \"n/r/p\" }";
        let manifest = (".terraform/modules/modules.json", r#"{"Modules": [{"Key": "r", "Dir": "there"}]}"#);
        let table: &[(&[(&str, &str)], &str)] = &[
            (&[("a.tf", a), ("b.tf", "resource \"x_y\" \"z\" {}\ndata b_c d {}")], "b; a> 1.0.0"),
            (&[("a.tf", "resource a_b c {\nprovider = d.e\n}\ncheck c {\ndata f_g h {}\n}")], "d; f"),
            (&[("a.tf", "data terraform_remote_state a {}"), (".hidden.tf", a)], ""),
            (&[("a.tf.json", json)], "a> 1.0.0, < 3.0.0"),
            (&[("z.tf", a), ("a_override.tf", &a.replace("> 1", "2.0.0"))], "a2.0.0"),
            (&[("a.tf", a), ("a.tofu", old_form)], "a< 3.0.0"),
            (&[("a.tf", &a.replace("\"> 1\"", "var.v"))], "a; ?"),
            (&[("a.tf", "module m { source = \"./m\" }"), ("m/a.tf", a)], "a> 1.0.0"),
            (&[("a.tf", "module m { source = \"./\" }\nmodule n { source = \"./\" }")], "?"),
            (&[("a.tf", remote)], "?"),
            (&[("a.tf", remote), manifest, ("there/a.tf", a)], "a> 1.0.0"),
            (&[("tests/t.tftest.hcl", "run r {\nmodule { source = \"./m\" }\n}"), ("m/a.tf", a)], "a> 1.0.0"),
            (&[("a.tf", a), ("t.tftest.hcl", "provider x { version = \"~> 1.0\" }")], "a> 1.0.0; ?"),
        ];
        for (files, expected) in table {
            assert_eq!(hint(files), *expected, "{files:?}");
        }
    }
}
