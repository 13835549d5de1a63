//! Doing a few slow things, such as downloads, at the same time.

use std::collections::BTreeMap;

use parking_lot::Mutex;

const AT_ONCE: usize = 6;

/// Runs `work` on up to [`AT_ONCE`] items at a time. The results are in the order of the items.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let queue = Mutex::new(items.iter().enumerate());
    let results: Mutex<BTreeMap<usize, R>> = Mutex::default();
    let next = || queue.lock().next();
    let drain = || {
        while let Some((index, item)) = next() {
            let result: R = work(item);
            results.lock().insert(index, result);
        }
    };
    std::thread::scope(|scope| {
        // The calling thread works too, so a failed spawn only costs time.
        (1..items.len().min(AT_ONCE)).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, drain)));
        drain();
    });
    results.into_inner().into_values().collect()
}
