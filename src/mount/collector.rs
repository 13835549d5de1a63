//! `mount --max-size`: collects when the store grows past the limit, and retries while it stays too large.

use std::time::{Duration, Instant, SystemTime};

use crate::fs::Fs;
use crate::store::{Cause, Collection, Limits, Store, StoreError};
use crate::text;
use crate::text::units;

const POLL: Duration = Duration::from_secs(1);

/// Keeps the store within `max_size`. Never returns.
pub fn keep_within(store: &Store, fs: &Fs, max_size: u64, min_idle: Option<Duration>) {
    let limits: Limits = Limits::of_size(max_size, min_idle);
    let timeout: Duration = (limits.min_idle / 4).clamp(POLL, Duration::from_secs(60));
    let (mut seen, mut tried): (Option<u64>, Instant) = (None, Instant::now());
    let (mut trouble, mut mirrors_seen): (Option<String>, Option<SystemTime>) = (None, None);
    loop {
        let number: Option<u64> = store.current_number().ok();
        let earlier: Option<u64> = std::mem::replace(&mut seen, number);
        // A collection blocks installs, so a store within its limit gets one only per batch of generations.
        let batch = |number: Option<u64>| number.map(|number| number / Limits::GENERATIONS);
        let has_many_generations: bool = batch(number) != batch(earlier);
        let mirrors: Option<SystemTime> = store.git_mirrors_changed();
        let has_changed: bool = std::mem::replace(&mut mirrors_seen, mirrors) != mirrors || number != earlier;
        let is_too_large = || has_changed && store.size().is_ok_and(|size| size > max_size);
        if has_many_generations || is_too_large() || (trouble.is_some() && tried.elapsed() >= timeout) {
            tried = Instant::now();
            let now: Option<String> =
                collect(store, fs, &limits, max_size).unwrap_or_else(|error| Some(format!("cannot collect: {error}")));
            // Log only the first of a run of failures.
            if let (Some(message), None) = (&now, &trouble) {
                tracing::warn!("{message}");
            }
            trouble = now;
        }
        std::thread::sleep(POLL);
    }
}

/// Collects once. Returns what holds the space if the store is still too large.
fn collect(store: &Store, fs: &Fs, limits: &Limits, max_size: u64) -> Result<Option<String>, StoreError> {
    let collection: Collection =
        store.collect(limits, false, Cause::command(format!("mount --max-size {}", units::write_size(max_size))))?;
    for package in &collection.withdrawn {
        tracing::info!("collected {}, {}", package.id, text::size(package.size()));
    }
    for (url, size) in &collection.mirrors {
        tracing::info!("collected the git mirror of {url}, {}", text::size(*size));
    }
    fs.count_collected(collection.withdrawn.len());
    Ok(collection.shortfall(max_size))
}
