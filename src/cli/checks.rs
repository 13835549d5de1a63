//! The checks behind `doctor`. Each looks for a usual cause of trouble and gives the remedy, but fixes nothing.

mod clients;
#[cfg(target_os = "linux")]
mod mounting;
#[cfg(not(target_os = "linux"))]
mod no_mounting;
mod reach;
mod storage;

use std::path::Path;

use serde::Serialize;

use crate::store::runs::Run;
pub use mounting::store_at;
#[cfg(not(target_os = "linux"))]
use no_mounting as mounting;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// The setup works, but could work better.
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    /// What the check found. For a warning or a problem, this is the cause and then the remedy.
    pub message: String,
}

type Verdict = (Level, String);

struct Mounting {
    /// Whether the wrapper will work with no mount.
    is_alone: bool,
    checks: Vec<(&'static str, Verdict)>,
}

fn fine(message: impl Into<String>) -> Verdict {
    (Level::Ok, message.into())
}

/// Runs every check on a store and a mount point. Both paths must already be resolved.
pub fn examine(store: &Path, point: &Path, runs: &[Run]) -> anyhow::Result<Vec<Finding>> {
    let Mounting { is_alone, mut checks } = mounting::examine(point)?;
    if is_alone {
        checks.push(("cache-dir", clients::plain_cache()));
    }
    let mut verdicts: Vec<(&str, Vec<Verdict>)> = checks.into_iter().map(|(name, one)| (name, vec![one])).collect();
    verdicts.extend([
        ("wrapper", reach::wrappers(runs)),
        ("mirror", clients::mirrors(point)),
        ("credentials", Vec::from_iter(clients::credentials(point))),
        ("mirror", clients::rebuilt_providers(store)),
        ("terragrunt", vec![clients::terragrunt(point)]),
        ("store", vec![storage::store_filesystem(store)]),
        ("disk", vec![storage::disk(store)]),
        ("packages", storage::packages(store)),
        ("modules", vec![storage::module_cache(store, point)]),
        ("clients", clients::architectures()),
    ]);
    let findings = verdicts
        .into_iter()
        .flat_map(|(check, all)| all.into_iter().map(move |(level, message)| Finding { check, level, message }));
    Ok(findings.collect())
}

/// Returns the faults, or one `Ok` verdict with `message` if there are none.
fn or_fine(faults: impl IntoIterator<Item = Verdict>, message: &str) -> Vec<Verdict> {
    Some(faults.into_iter().collect::<Vec<Verdict>>())
        .filter(|faults| !faults.is_empty())
        .unwrap_or_else(|| vec![fine(message)])
}
