//! Everything that is particular to Linux, and the only `unsafe` code.

#![allow(unsafe_code)]

pub mod child;
pub mod daemon;
pub mod files;
pub mod fuse;
pub mod mounts;
pub mod process;
