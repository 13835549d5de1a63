//! Writing a whole lock file, byte for byte as the clients do.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::io::{self, Write};
use std::path::Path;

use super::Locked;

/// Returns the text of a lock file. `program` is the client's command, which the header names.
pub fn render(program: &str, providers: &[Locked]) -> String {
    let mut text: String = format!(
        "# This file is maintained automatically by \"{program} init\".\n# Manual edits may be lost in future updates.\n"
    );
    let mut sorted: Vec<&Locked> = providers.iter().collect();
    sorted.sort_by_key(|locked| &locked.address);
    for Locked { address, version, constraints, hashes, unknown_hashes } in sorted {
        text += &format!("\nprovider \"{address}\" {{\n");
        text += &match constraints.to_string().as_str() {
            "" => format!("  version = \"{version}\"\n"),
            constraints => format!("  version     = \"{version}\"\n  constraints = \"{constraints}\"\n"),
        };
        let hashes: BTreeSet<&String> = hashes.iter().chain(unknown_hashes).collect();
        if !hashes.is_empty() {
            let lines: String = hashes.into_iter().map(|hash| format!("    {},\n", quoted(hash))).collect();
            text += &format!("  hashes = [\n{lines}  ]\n");
        }
        text += "}\n";
    }
    text
}

/// Quotes and escapes a hash, since one that was read from a file can hold any character.
fn quoted(hash: &str) -> String {
    hcl_edit::expr::Expression::from(hash).to_string()
}

const TEMPORARY_PREFIX: &str = ".providerfs-lock-";

/// Deletes the temporary files of a killed [`replace`]. The caller must ensure that no other `replace` is running.
pub fn sweep(project: &Path) {
    let entries = project.read_dir().into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX)) {
        let _ = std::fs::remove_file(entry.path());
    }
}

/// Replaces the file in one step, so that a reader or a crash finds the old text or the new.
pub fn replace(path: &Path, contents: &[u8], permissions: Permissions) -> io::Result<()> {
    let directory: &Path = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(directory)?;
    file.write_all(contents)?;
    file.as_file().set_permissions(permissions)?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}
