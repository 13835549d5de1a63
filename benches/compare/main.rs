//! providerfs beside its peers, on real clients and providers. `benches/run` starts this.
//!
//! Each comparison is isolated as a test is, and prints its samples as a line of JSON. `--report DIR`
//! turns the log of those into a table and a chart.

// These need Linux's namespaces.
#![cfg_attr(not(target_os = "linux"), no_main)]
#![cfg(target_os = "linux")]

#[macro_use]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;

mod bare;
mod measure;
mod modules;
mod report;
mod repository;
mod wrapper;

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().collect();
    match arguments.iter().skip_while(|argument| *argument != "--report").nth(1) {
        Some(directory) => report::write_all(directory),
        None => return support::harness::main(&[wrapper::TESTS, modules::TESTS, bare::TESTS]),
    }
    ExitCode::SUCCESS
}
