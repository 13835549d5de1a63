//! Looks for the usual causes of trouble, and gives the remedy for each. It changes nothing.

mod clients;
mod machine;

use std::path::Path;

use serde::Serialize;

use crate::mount::{MountPoint, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It works, but could work better.
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    /// Unless all is well, the cause and then the remedy.
    pub message: String,
}

type Verdict = (Level, String);

fn fine(message: impl Into<String>) -> Verdict {
    (Level::Ok, message.into())
}

pub fn examine(store: &Path, point: &MountPoint) -> anyhow::Result<Vec<Finding>> {
    let state: State = point.state()?;
    let mount: Verdict = match (&state, point.problem(&state)) {
        (State::Unmounted, Some(message)) => (Level::Warning, message),
        (_, Some(message)) => (Level::Problem, message),
        (_, None) => fine(format!("{point} serves")),
    };
    let verdicts: [(&str, Vec<Verdict>); 12] = [
        ("device", vec![machine::device(&state)]),
        ("fusermount", vec![machine::fusermount(&state)]),
        ("allow-other", vec![machine::allow_other()]),
        ("passthrough", vec![machine::passthrough(&state)]),
        ("mount", vec![mount]),
        ("cache-dir", vec![clients::cache_directory(point)]),
        ("mirror", clients::mirrors(point)),
        ("terragrunt", vec![clients::terragrunt(point)]),
        ("store", vec![machine::store_filesystem(store)]),
        ("disk", vec![machine::disk(store)]),
        ("packages", machine::packages(store)),
        ("clients", clients::architectures()),
    ];
    let findings = verdicts
        .into_iter()
        .flat_map(|(check, all)| all.into_iter().map(move |(level, message)| Finding { check, level, message }));
    Ok(findings.collect())
}

/// The faults, or else one verdict that all is well.
fn or_fine(faults: impl IntoIterator<Item = Verdict>, message: &str) -> Vec<Verdict> {
    Some(faults.into_iter().collect::<Vec<Verdict>>())
        .filter(|faults| !faults.is_empty())
        .unwrap_or_else(|| vec![fine(message)])
}
