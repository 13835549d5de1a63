//! What is the same on Linux and macOS.

pub mod child;
pub mod files;
pub mod user;
