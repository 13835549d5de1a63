//! providerfs: Terraform's plugin cache as an immutable view of content-addressed blobs.
//!
//! The only public item is the command's [`main`]. `docs/architecture.md` says what each part is for. A part imports only from
//! lower layers; `tests/it/layers.rs` reads this table. `fs` and `mount` are built only for Linux, and `csi` only with its feature.
//!
//! ```text
//! 9 fuzz
//! 8 cli
//! 7 csi
//! 6 mount wrapper
//! 5 fetch fs modules
//! 4 control
//! 3 store
//! 2 package
//! 1 terraform
//! 0 sys text
//! ```

// A panic in the server would fail somebody's apply.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]
#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, unused_imports, reason = "much of the lower layers serves only the mount")
)]

mod cli;
mod control;
#[cfg(all(target_os = "linux", feature = "csi"))]
mod csi;
mod fetch;
#[cfg(target_os = "linux")]
mod fs;
#[cfg(all(target_os = "linux", any(test, fuzzing)))]
pub mod fuzz;
mod modules;
#[cfg(target_os = "linux")]
mod mount;
mod package;
mod store;
mod sys;
mod terraform;
mod text;
mod wrapper;

pub use cli::main;
