//! providerfs: Terraform's plugin cache as an immutable view of content-addressed blobs.
//!
//! The only public item is the command's [`main`]. A module imports only from lower layers; `tests/it/layers.rs` reads this table.
//! `fs`, `fuse`, `holders`, `mirror_reader`, `mount`, `status` and `workers` are built only for Linux, and `csi` only with its feature.
//!
//! ```text
//! 13 fuzz
//! 12 cli
//! 11 csi doctor
//! 10 mount
//! 9 fuse
//! 8 fs
//! 7 holders relock status wrapper
//! 6 export fetch inbox
//! 5 import remote
//! 4 live_mount project remembered store
//! 3 blocks
//! 2 config lockfile package
//! 1 address mirror_reader mount_options
//! 0 digest executable go_json log_queue parallel progress sys text units workers
//! ```

// A panic in the server would fail somebody's apply.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]
#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, unused_imports, reason = "much of the lower layers serves only the mount")
)]

mod address;
mod blocks;
mod cli;
mod config;
#[cfg(all(target_os = "linux", feature = "csi"))]
mod csi;
mod digest;
mod doctor;
mod executable;
mod export;
mod fetch;
#[cfg(target_os = "linux")]
mod fs;
#[cfg(target_os = "linux")]
mod fuse;
#[cfg(all(target_os = "linux", any(test, fuzzing)))]
pub mod fuzz;
mod go_json;
#[cfg(target_os = "linux")]
mod holders;
mod import;
mod inbox;
mod live_mount;
mod lockfile;
mod log_queue;
#[cfg(target_os = "linux")]
mod mirror_reader;
#[cfg(target_os = "linux")]
mod mount;
mod mount_options;
mod package;
mod parallel;
mod progress;
mod project;
mod relock;
mod remembered;
mod remote;
#[cfg(target_os = "linux")]
mod status;
mod store;
mod sys;
mod text;
mod units;
#[cfg(target_os = "linux")]
mod workers;
mod wrapper;

pub use cli::main;
