//! Every call that the standard library lacks, and the only `unsafe` code.
//!
//! `unix` holds what is the same everywhere. Each system has a module with the functions that are exported
//! from `os` below. Linux's also has what only a mount needs.

#![allow(unsafe_code)]

mod linux;
mod unix;

use linux as os;
pub use linux::{daemon, fuse, mounts, process};
pub use os::{
    die_with_this_process, filesystem_of, running_programs, start_write_back, use_built_in_name_services,
    wait_for_input,
};
pub use unix::{child, files, user};
