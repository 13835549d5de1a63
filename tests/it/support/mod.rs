//! What the tests are written with. Every test has a `/tmp` of its own, which is also its working
//! directory: the mount point is `cache` and the store is `store`.

#[macro_use]
pub mod harness;
pub mod git;
pub mod https;
pub mod markdown;
pub mod mount;
pub mod packages;
pub mod projects;
pub mod proxies;
pub mod puppet;
pub mod registry;
pub mod shell;
pub mod traffic;
pub mod upstream;

pub use std::fs;

pub use git::{GIT_LOGIN, GitHost, in_repository, release_module};
pub use harness::{Test, need_root, tool};
pub use https::{Fault, Reply};
pub use mount::*;
pub use nix::sys::signal::Signal;
pub use packages::*;
pub use projects::*;
pub use puppet::Puppet;
pub use registry::{Key, Registry, Release};
pub use shell::*;
pub use traffic::cold_runs_beside;
pub use upstream::{RULESET_ZIP, Upstream};
