//! Every call that the standard library lacks, the only `unsafe` code, and pools of threads.
//!
//! `unix` holds the portable code. `linux` and `macos` each define the functions that are exported from `os` below, and
//! `linux` also has what only a mount needs.

#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(target_os = "linux")]
pub mod mirror_reader;
pub mod parallel;
mod unix;
#[cfg(target_os = "linux")]
pub mod workers;

#[cfg(target_os = "linux")]
use linux as os;
#[cfg(all(target_os = "linux", feature = "csi"))]
pub use linux::binds;
#[cfg(target_os = "linux")]
pub use linux::{arrivals, buffers, daemon, fuse, mounts, passing, process, volumes};
#[cfg(target_os = "macos")]
use macos as os;
pub use os::{
    die_with_this_process, filesystem_of, mounts_of, running_programs, start_write_back, use_built_in_name_services,
};
pub use unix::{child, files, user};
