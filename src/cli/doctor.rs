use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::output;
use super::places::{Directory, StorePlace};
use crate::cli::checks::{self, Finding, Level};
use crate::{sys, text};

/// Check your setup, and say how to fix what is wrong
///
/// The exit status is 1 if there is a problem. Warnings do not count.
#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    directory: Directory,

    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let point: PathBuf = sys::files::resolve(&self.directory.path()?)?;
        let (_, runs) = super::stats::gather(store, &point);
        let mounted: Option<PathBuf> = checks::store_at(&point)?.filter(|_| !store.is_explicit());
        let store: PathBuf = sys::files::resolve(&mounted.map_or_else(|| store.path_to_mount(&point), Ok)?)?;
        let findings: Vec<Finding> = checks::examine(&store, &point, &runs)?;
        let problems: usize = findings.iter().filter(|finding| finding.level == Level::Problem).count();
        if self.json {
            output::json(&findings)?;
        } else {
            let row = |Finding { check, level, message }: Finding| {
                [check.to_owned(), format!("{level:?}").to_lowercase(), message]
            };
            output::table(["CHECK", "RESULT", "DETAILS"], findings.into_iter().map(row))?;
        }
        ensure!(problems == 0, "found {}", text::count(problems, "problem"));
        Ok(())
    }
}
