//! What sources have lately told this user's wrappers, so that a storm of them asks once.
//!
//! Each answer is a file that only this user can read or change. None holds a token or a zip's URL. Any fault here only costs a request.

use std::fs::{DirBuilder, DirEntry, File};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::address::Address;
use crate::digest::Digest;
use crate::sys;

/// How long another process that is asking the same is waited for.
const PATIENCE: Duration = Duration::from_secs(30);
const SWEEP_AFTER: Duration = Duration::from_secs(24 * 3600);

pub struct Memory {
    pub directory: PathBuf,
    pub lifetime: Duration,
}

fn prefix_of(address: &Address) -> String {
    format!("{:016x}-", Digest::of(address.to_string().as_bytes()).prefix())
}

impl Memory {
    /// `question` must name everything that the answer depends on. A failure is not kept.
    pub fn recall<T: Serialize + DeserializeOwned, E>(
        &self,
        address: &Address,
        question: &str,
        ask: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let _ = DirBuilder::new().mode(0o700).create(&self.directory);
        let name: String = format!("{}{}", prefix_of(address), Digest::of(question.as_bytes()));
        let opened =
            File::options().read(true).write(true).create(true).truncate(false).open(self.directory.join(name));
        let Ok(mut file) = opened else { return ask() };
        let must_wait: bool = file.try_lock().is_err();
        if must_wait && sys::files::lock_within(&file, PATIENCE, || {}).is_err() {
            return ask();
        }
        let age: Option<Duration> =
            file.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
        let mut bytes: Vec<u8> = Vec::new();
        if age.is_some_and(|age| age < self.lifetime)
            && file.read_to_end(&mut bytes).is_ok()
            && let Ok(answer) = serde_json::from_slice(&bytes)
        {
            return Ok(answer);
        }
        // The other process has failed. If the source is down, those that have waited must not find that out one after another.
        if must_wait {
            drop(file);
            return ask();
        }
        let answer: T = ask()?;
        // A file that is cut short does not parse.
        let _ = file.set_len(0).and_then(|()| file.write_all_at(&serde_json::to_vec(&answer)?, 0));
        let is_old = |time: std::time::SystemTime| time.elapsed().is_ok_and(|age| age > SWEEP_AFTER.max(self.lifetime));
        self.delete(|entry| entry.metadata().and_then(|file| file.modified()).is_ok_and(is_old));
        Ok(answer)
    }

    pub fn forget(&self, address: &Address) {
        let prefix: String = prefix_of(address);
        self.delete(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    }

    fn delete(&self, is_due: impl Fn(&DirEntry) -> bool) {
        for entry in self.directory.read_dir().into_iter().flatten().flatten().filter(is_due) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}
