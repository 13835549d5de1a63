//! One libFuzzer target for every check in `providerfs::fuzz`. The variable `CHECK` chooses.

#![no_main]

use std::sync::LazyLock;

static RUN: LazyLock<fn(&[u8]) -> bool> = LazyLock::new(|| {
    let wanted: String = std::env::var("CHECK").expect("CHECK is not set");
    providerfs::fuzz::CHECKS.iter().find(|check| check.name == wanted).expect("there is no such check").run
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    RUN(bytes);
});
