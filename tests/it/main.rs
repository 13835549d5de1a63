//! The integration tests: the real binary, on real mounts, under real clients.
//!
//! `tests/run` sets up what they need. `support::harness` says how each one is isolated.

#[macro_use]
mod support;

mod clients;
mod commands;
mod fetch;
mod fetch_config;
mod fetch_faults;
mod fetch_locks;
mod immutability;
mod import;
mod installs;
mod layers;
mod lifecycle;
mod reading;
mod storms;

fn main() -> std::process::ExitCode {
    support::harness::main(&[
        clients::TESTS,
        commands::TESTS,
        fetch::TESTS,
        fetch_config::TESTS,
        fetch_faults::TESTS,
        fetch_locks::TESTS,
        immutability::TESTS,
        import::TESTS,
        installs::TESTS,
        layers::TESTS,
        lifecycle::TESTS,
        reading::TESTS,
        storms::TESTS,
    ])
}
