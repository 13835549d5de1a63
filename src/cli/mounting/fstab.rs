//! The hidden command behind `mount.providerfs`, which turns mount(8)'s arguments into those of `providerfs mount`.

use std::ffi::OsString;
use std::path::PathBuf;

/// Options to ignore: they are meant for mount(8) or systemd, or are true of every providerfs mount.
const IGNORED: [&str; 17] = [
    "defaults", "rw", "auto", "noauto", "nofail", "_netdev", "user", "users", "nouser", "owner", "group", "nosuid",
    "nodev", "exec", "noatime", "relatime", "async",
];

#[derive(clap::Args)]
pub struct Fstab {
    source: PathBuf,
    dir: PathBuf,
    #[arg(short, value_delimiter = ',')]
    options: Vec<String>,
    /// Check the options, and mount nothing
    #[arg(short)]
    pub fake: bool,
    /// Ignore unknown options
    #[arg(short)]
    sloppy: bool,
    #[arg(short)]
    no_mtab: bool,
    #[arg(short)]
    verbose: bool,
    #[arg(short = 't')]
    kind: Option<String>,
}

impl Fstab {
    /// Returns the equivalent `providerfs mount` command line. `is_flag` says whether `mount` has a given long flag.
    pub fn arguments(&self, is_flag: impl Fn(&str) -> bool) -> Result<Vec<OsString>, String> {
        let mut arguments: Vec<OsString> =
            vec!["providerfs".into(), "--store".into(), self.source.clone().into(), "mount".into()];
        for option in self.options.iter().filter(|option| !option.is_empty()) {
            let (name, value): (&str, Option<&str>) =
                option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
            let flag: String = if name == "ro" { "read-only".to_owned() } else { name.replace('_', "-") };
            match value {
                _ if IGNORED.contains(&name) || name == "comment" || name.to_lowercase().starts_with("x-") => {}
                _ if name == "noexec" => {
                    return Err("providers cannot run from a noexec mount; add the option exec".to_owned());
                }
                _ if flag == "foreground" || !is_flag(&flag) => {
                    if !self.sloppy {
                        return Err(format!(
                            "{name:?} is not a mount option; use the flags of `providerfs mount`, as in max_size=5G"
                        ));
                    }
                }
                // In fstab the uids are separated by colons, because a comma would end the option.
                Some(uids) if flag == "allow-install" => {
                    arguments.push(format!("--{flag}={}", uids.replace(':', ",")).into())
                }
                Some(value) => arguments.push(format!("--{flag}={value}").into()),
                None => arguments.push(format!("--{flag}").into()),
            }
        }
        arguments.extend(["--".into(), self.dir.clone().into()]);
        Ok(arguments)
    }
}
