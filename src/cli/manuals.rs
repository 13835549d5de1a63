//! `completions` and `man`, both made from the definitions of the commands.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::output;

/// Print a completion script for your shell
#[derive(clap::Args)]
pub struct Completions {
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, mut command: clap::Command) -> Result<()> {
        let mut script: Vec<u8> = Vec::new();
        clap_complete::generate(self.shell, &mut command, "providerfs", &mut script);
        output::print(script)
    }
}

/// Write the manual pages to a directory
#[derive(clap::Args)]
pub struct Man {
    /// Such as /usr/local/share/man/man1; made if it does not exist
    dir: PathBuf,
}

impl Man {
    pub fn run(self, command: clap::Command) -> Result<()> {
        let written = std::fs::create_dir_all(&self.dir).and_then(|()| clap_mangen::generate_to(command, &self.dir));
        written.with_context(|| format!("cannot write the pages; give another directory than {}", self.dir.display()))
    }
}
