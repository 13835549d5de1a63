//! Every input of `on_lookup` and `on_open`, chained as the kernel chains them in one system call.

use super::*;

const KINDS: [Kind; 5] = [Kind::Private, Kind::InUse, Kind::Shared, Kind::Contended, Kind::Retired];
const RETRIES: [Retry; 4] = [Retry::Unused, Retry::ToShared, Retry::ToPrivate, Retry::Unknown];
const ACCESSES: [Access; 3] = [Access::Read, Access::Run, Access::Write];

fn flags(count: u32) -> impl Iterator<Item = impl Fn(u32) -> bool> {
    (0..1 << count).map(|bits: u32| move |index| bits >> index & 1 == 1)
}

fn every_lookup() -> Vec<Lookup> {
    let with = |retry| {
        flags(4).map(move |is| Lookup {
            retry,
            is_read_only: is(0),
            is_contended: is(1),
            is_scan: is(3),
            has_retired_inode: is(2),
        })
    };
    RETRIES.into_iter().flat_map(with).collect()
}

fn every_open() -> Vec<Open> {
    let mut all = Vec::new();
    for (kind, access) in KINDS.into_iter().flat_map(|kind| ACCESSES.map(|access| (kind, access))) {
        for retry in RETRIES {
            all.extend(flags(2).map(|is| Open { kind, access, retry, has_passthrough: is(0), is_withdrawn: is(1) }));
        }
    }
    all
}

/// Whether a retry's state can change like this between two requests, by a timeout, a failed lookup or a restart.
fn can_become(before: Retry, after: Retry) -> bool {
    after == before || after == Retry::Unknown || (before, after) == (Retry::ToShared, Retry::ToPrivate)
}

/// Every open that a walk in this state can come to. On a read-only mount the kernel refuses writers by itself.
fn opens_after_walk(retry: Retry, access: Access) -> Vec<Open> {
    let mut opens = Vec::new();
    for lookup in every_lookup() {
        if can_become(retry, lookup.retry) && !(lookup.is_read_only && access == Access::Write) {
            let follows = |open: &Open| {
                (open.kind == on_lookup(lookup) || (on_lookup(lookup), open.kind) == (Kind::Contended, Kind::Retired))
                    && open.access == access
                    && can_become(lookup.retry, open.retry)
            };
            opens.extend(every_open().into_iter().filter(follows));
        }
    }
    opens
}

#[test]
fn no_caller_gets_estale_twice_and_no_writer_gets_an_inode_that_can_be_running() {
    assert_eq!((every_lookup().len(), every_open().len()), (64, 240));
    let mut first_tries: Vec<(Access, Stale)> = ACCESSES.map(|access| (access, on_unknown_inode())).into();
    for first in every_open() {
        let Action::Redirect(stale) = on_open(first) else { continue };
        first_tries.push((first.access, stale));
        // A caller with no path comes back to the same inode. A restart in between is not promised.
        for second in every_open() {
            let is_same_call = (second.kind, second.access) == (first.kind, first.access);
            if is_same_call && can_become(stale.retry(), second.retry) && second.retry != Retry::Unknown {
                assert!(!matches!(on_open(second), Action::Redirect(_)), "{first:?}, then {second:?}");
            }
        }
    }
    assert!(first_tries.len() > 40);
    for (access, stale) in first_tries {
        for second in opens_after_walk(stale.retry(), access) {
            assert!(!matches!(on_open(second), Action::Redirect(_)), "{stale:?}, then {second:?}");
            assert!(access != Access::Write || on_open(second) == Action::Rewrite, "{stale:?}, then {second:?}");
        }
    }

    // A private inode has only one caller. Any other kind on which an exec is served directly can be running.
    let starts = every_open().into_iter().filter(|open| open.access == Access::Run && on_open(*open) == Action::Serve);
    let can_be_running: Vec<Kind> = starts.map(|open| open.kind).filter(|kind| *kind != Kind::Private).collect();
    assert!(can_be_running.contains(&Kind::Shared));
    for lookup in every_lookup() {
        let is_open_to_writers = !lookup.is_read_only && lookup.retry != Retry::ToShared;
        assert!(!(is_open_to_writers && can_be_running.contains(&on_lookup(lookup))), "{lookup:?}");
        // A contended inode runs only once it is retired, and then no lookup gets it.
        assert!(!(lookup.has_retired_inode && on_lookup(lookup) == Kind::Contended), "{lookup:?}");
        assert!(!matches!(on_lookup(lookup), Kind::InUse | Kind::Retired), "{lookup:?}");
    }
    for open in every_open().into_iter().filter(|open| open.access == Access::Write) {
        match on_open(open) {
            Action::Rewrite => assert_eq!(open.kind, Kind::Private),
            Action::Redirect(stale) => assert_eq!(stale.retry(), Retry::ToPrivate, "{open:?}"),
            action => assert_eq!(action, Action::Refuse, "{open:?}"),
        }
    }
}
