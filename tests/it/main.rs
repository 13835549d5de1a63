//! The integration tests: the real binary, on real mounts, under real clients.
//!
//! `tests/run` sets up what they need. `support::harness` says how each one is isolated.

// These need Linux's namespaces.
#![cfg_attr(not(target_os = "linux"), no_main)]
#![cfg(target_os = "linux")]

#[macro_use]
mod support;

mod alone;
mod atlantis;
mod blocking;
mod clients;
mod collection;
mod commands;
mod compatibility;
mod crashes;
mod csi;
mod doctor;
mod endurance;
mod everyday;
mod export;
mod fetch;
mod fetch_config;
mod fetch_faults;
mod fetch_locks;
mod fetch_parity;
mod guides;
mod healing;
mod history;
mod hosts;
mod identity;
mod immutability;
mod import;
mod installs;
mod layers;
mod lifecycle;
mod limits;
mod links;
mod load;
mod local_builds;
mod lock;
mod modules;
mod monitoring;
mod moving;
mod oci;
mod reading;
mod recovery;
mod restarts;
mod scans;
mod stats;
mod storms;
mod takeover;
mod tidiness;
mod upgrade;
mod verify;
mod wrapper;

fn main() -> std::process::ExitCode {
    support::harness::main(&[
        alone::choosing::TESTS,
        alone::copies::TESTS,
        alone::faults::TESTS,
        alone::tflint::TESTS,
        atlantis::TESTS,
        blocking::TESTS,
        clients::TESTS,
        collection::TESTS,
        commands::TESTS,
        compatibility::TESTS,
        crashes::TESTS,
        csi::TESTS,
        doctor::TESTS,
        endurance::TESTS,
        everyday::TESTS,
        export::TESTS,
        fetch::TESTS,
        fetch_config::TESTS,
        fetch_faults::TESTS,
        fetch_locks::TESTS,
        fetch_parity::TESTS,
        guides::TESTS,
        healing::TESTS,
        history::TESTS,
        hosts::TESTS,
        identity::TESTS,
        immutability::TESTS,
        import::TESTS,
        installs::TESTS,
        layers::TESTS,
        lifecycle::TESTS,
        limits::TESTS,
        links::TESTS,
        load::TESTS,
        local_builds::TESTS,
        lock::TESTS,
        modules::credentials::TESTS,
        modules::faults::TESTS,
        modules::housekeeping::TESTS,
        modules::parity::TESTS,
        modules::sharing::TESTS,
        monitoring::TESTS,
        moving::TESTS,
        oci::mocked::TESTS,
        oci::real::TESTS,
        reading::TESTS,
        recovery::TESTS,
        restarts::TESTS,
        takeover::TESTS,
        scans::TESTS,
        stats::TESTS,
        storms::TESTS,
        tidiness::TESTS,
        upgrade::TESTS,
        verify::TESTS,
        wrapper::faults::TESTS,
        wrapper::in_place::TESTS,
        wrapper::inputs::TESTS,
        wrapper::later::TESTS,
        wrapper::managers::TESTS,
        wrapper::parity::TESTS,
        wrapper::placing::TESTS,
        wrapper::privacy::TESTS,
        wrapper::process::TESTS,
        wrapper::savings::TESTS,
        wrapper::traces::TESTS,
        wrapper::trust::TESTS,
        wrapper::users::TESTS,
        wrapper::waiting::TESTS,
    ])
}
