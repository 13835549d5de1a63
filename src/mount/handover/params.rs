//! The mount parameters, which all servers of one mount share. The reader may be a later release than the writer, so
//! fields may only be added. `tests/handovers` has a sample.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::control::mount_options::MountOptions;
use crate::mount::fuse::InitParams;
use crate::sys;

/// The format's version. Raise it only when an earlier release could not serve the mount safely.
pub const VERSION: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub struct MountParams {
    pub version: u32,
    #[serde(rename = "params")]
    pub init: InitParams,
    /// The mount's `major:minor`.
    pub device: String,
    pub mountpoint: PathBuf,
    pub store: PathBuf,
    /// The flags of `mount` that cannot change, because the kernel has been told them or its caches rely on them.
    pub flags: Vec<String>,
    /// The PID namespace in which the kernel numbers the callers.
    pub pid_namespace: Option<u64>,
    /// The key of the hashed inode numbers.
    pub seed: u64,
    /// The time of mounting, since boot.
    pub mounted: Duration,
}

impl MountParams {
    /// The parameters of a mount that this process has just made.
    pub fn new(init: InitParams, device: String, mountpoint: PathBuf, store: PathBuf, options: &MountOptions) -> Self {
        Self {
            version: VERSION,
            init,
            device,
            mountpoint,
            store,
            flags: options.lasting_arguments(),
            pid_namespace: sys::process::pid_namespace(),
            seed: RandomState::new().hash_one(()),
            mounted: sys::process::time_since_boot(),
        }
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(json).context("the handover is damaged")?;
        let version: u64 = value.get("version").and_then(serde_json::Value::as_u64).unwrap_or(1);
        ensure!(
            version <= VERSION.into(),
            "the mount's handover has version {version}, which is newer than this build's {VERSION}; use the later providerfs"
        );
        serde_json::from_value(value).context("the handover is damaged")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn sample(version: u32) -> Vec<u8> {
        std::fs::read(format!("{}/tests/handovers/terms-{version}.json", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    #[test]
    fn this_version_is_written_as_its_sample() {
        let written = serde_json::to_value(MountParams::parse(&sample(VERSION)).unwrap()).unwrap();
        assert_eq!(written, serde_json::from_slice::<Value>(&sample(VERSION)).unwrap());
    }

    #[test]
    fn a_later_version_is_refused() {
        let error = MountParams::parse(br#"{"version": 99}"#).err().unwrap().to_string();
        assert!(error.contains("version 99") && error.contains("later providerfs"), "{error}");
    }
}
