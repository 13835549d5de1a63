//! The clients' own formats: provider addresses and versions, the CLI configuration, lock files and `.tf` files.
//!
//! The CLI configuration (HCL 1) and the lock file (HCL 2, edited in place) each have their own parser.

pub mod address;
pub mod config;
pub mod go_json;
pub mod lockfile;
pub mod programs;
pub mod project;
