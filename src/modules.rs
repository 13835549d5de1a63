//! The module cache: a stand-in for `git`, which a client finds on `PATH` during a wrapped `init` or `get`.
//!
//! A client installs a git module with `clone`, then `rev-parse` and `checkout` if there is a `ref`, and last
//! `submodule update`. The stand-in has the real git make the same clone, but with the history from a mirror in the
//! store. Every other command goes to the real git untouched. `docs/modules.md` has the reasons.

mod anonymous;
mod arrivals;
mod cloning;
mod git;
mod installs;
mod refs;
mod stand_in;
mod urls;

pub use arrivals::Arrivals;
pub use git::{GitFailure, find as find_git};
pub use installs::{Installs, OFF_VARIABLE, is_turned_off};
pub use stand_in::run as run_as_git;
