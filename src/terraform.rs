//! The clients' own formats: provider addresses and versions, the CLI configuration, lock files and `.tf` files.
//!
//! The configuration and the lock file have a parser each, because one is HCL 1, and the other is HCL 2 and is edited in place.

pub mod address;
pub mod config;
pub mod go_json;
pub mod lockfile;
pub mod programs;
pub mod project;
