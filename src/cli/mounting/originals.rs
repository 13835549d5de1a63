use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::cli::output;
use crate::cli::places::{Directory, StorePlace};
use crate::cli::progress::Bars;
use crate::mount::{MountPoint, Original, Underneath};
use crate::store::{Generation, Store};
use crate::text;

/// Show or delete your old cache, which the mount hides
///
/// The first mount copied those packages into the store, and left the originals as they were.
#[derive(clap::Args)]
pub struct Originals {
    #[command(flatten)]
    directory: Directory,

    /// Delete each original whose bytes the store has, after hashing both
    #[arg(long)]
    delete: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn describe(originals: &[Original]) -> String {
    let size: u64 = originals.iter().map(|original| original.size).sum();
    format!("{} in {}", text::size(size), text::count(originals.len(), "original"))
}

impl Originals {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let point: MountPoint = MountPoint::new(&self.directory.path()?)?;
        let (underneath, word): (Underneath, String) = (Underneath::open(&point)?, text::shell_path(point.path()));
        let (mut left, mut deleted): (Vec<Original>, Vec<Original>) = (underneath.originals()?, Vec::new());
        if self.delete {
            let store: Store = store.open_at(&point.entry()?.context("it has just been unmounted")?.source)?;
            let generation: Arc<Generation> = store.current()?;
            for original in std::mem::take(&mut left) {
                match underneath.free(&store, &generation, &original.source, &Bars)? {
                    Some(why) => tracing::warn!("keeping {}: {why}", left.push_mut(original).source.id),
                    None => deleted.push(original),
                }
            }
            tracing::info!(
                "freed {}; to stop using providerfs, run `providerfs unmount --keep-packages {word}`",
                describe(&deleted)
            );
        }
        if self.json {
            let rows = |all: &[Original]| -> Vec<Value> {
                all.iter().map(|one| json!({ "path": one.source.id, "size": one.size })).collect()
            };
            return output::json(&json!({ "originals": rows(&left), "deleted": rows(&deleted) }));
        }
        let advice: String = match (left.is_empty(), self.delete) {
            (true, _) => {
                return output::print(format!("no package is hidden under {}\n", text::printable(&point.to_string())));
            }
            (false, false) => format!("`providerfs originals --delete {word}` frees what the store has too"),
            (false, true) => "to delete those too, unmount first".to_owned(),
        };
        output::print(format!("{}\n", text::printable(&format!("{point} hides {}; {advice}", describe(&left)))))
    }
}
