use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use super::places::StorePlace;
use super::progress::Bars;
use super::{Reported, arrival, output};
use crate::store::import::{self, Given, ImportError, Mode, Naming, Report, Source};
use crate::store::{Cause, Store};
use crate::terraform::address::Platform;
use crate::text;

/// Add packages from zips, mirrors or another cache
///
/// They arrive all at once. A package that cannot be imported is reported, the others still
/// arrive, and the exit status is 1.
#[derive(clap::Args)]
pub struct Import {
    /// A zip, a packed or unpacked mirror, a cache, a TFLint plugin directory, or any part of one
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// The name for a single zip, directory or plugin: [HOST/]NAMESPACE/TYPE[@VERSION]
    ///
    /// Without it, a zip that is in no mirror is taken for registry.terraform.io/hashicorp/TYPE.
    #[arg(long = "as", value_name = "PACKAGE")]
    given: Option<Given>,

    /// The platform of a single package, or the only one to take from a mirror
    #[arg(long, value_name = "OS_ARCH")]
    platform: Option<Platform>,

    /// Replace a version that the store holds with other contents
    #[arg(long)]
    replace: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Import {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        let naming: Naming = Naming { given: self.given, platform: self.platform };
        let mut errors: Vec<Value> = Vec::new();
        let mut fail = |path: &Path, error: ImportError| {
            tracing::error!("cannot import {}: {error}", path.display());
            errors.push(json!({ "source": path.to_string_lossy(), "error": error.to_string() }));
        };
        let mut sources: Vec<Source> = Vec::new();
        for path in &self.paths {
            match import::discover(path, &naming) {
                Ok(found) => sources.extend(found),
                Err(error) => fail(path, error),
            }
        }
        let mode: Mode = if self.replace { Mode::Replace } else { Mode::Add };
        let report: Report = import::import(&store, &sources, mode, Cause::command(reason(&self.paths)), &Bars)?;
        let mut packages: Vec<Value> = Vec::new();
        for (source, result) in sources.iter().zip(report.results) {
            match result {
                Ok((package, outcome)) => packages.push(arrival::announce(&store, &package, &outcome)),
                // Only warn: plain caches are full of links to mirrors that no longer exist.
                Err(error @ ImportError::Dangling(_)) => tracing::warn!("skipping {}: {error}", source.id),
                Err(error) => fail(&source.path, error),
            }
        }
        if self.json {
            output::json(&json!({ "generation": report.generation.number, "packages": packages, "errors": errors }))?;
        }
        // Skip the drop: the process is about to exit, which frees a large generation faster.
        std::mem::forget(report.generation);
        if errors.is_empty() { Ok(()) } else { Err(Reported.into()) }
    }
}

fn reason(paths: &[PathBuf]) -> String {
    match paths {
        [path] => format!("import {}", path.display()),
        _ => format!("import {}", text::count(paths.len(), "path")),
    }
}
