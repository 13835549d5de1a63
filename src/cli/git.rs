//! This program when a client starts it as `git`.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use super::output;
use crate::modules::{self, GitFailure};

/// Acts as the module cache's stand-in if this program was started as `git`, and otherwise returns `None`.
pub fn act_as_git() -> Option<ExitCode> {
    let words: Vec<OsString> = std::env::args_os().collect();
    let (invoked_as, arguments) = words.split_first()?;
    if Path::new(invoked_as).file_name()? != "git" {
        return None;
    }
    Some(match modules::run_as_git(arguments) {
        Ok(answer) => output::print(answer).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
        Err(GitFailure { code, message }) => {
            let _the_client_may_have_ended = std::io::stderr().write_all(message.as_bytes());
            u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from)
        }
    })
}
