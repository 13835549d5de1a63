//! The commands that `env` prints for a shell.

use std::path::Path;

use crate::text;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Shell {
    #[value(alias = "bash", alias = "zsh")]
    Sh,
    Fish,
}

/// Only an interactive bash or zsh has a prompt hook, but every `sh` must parse this. The function keeps `$?` for the
/// prompt. `printf -v` fails quietly where an assignment to a read-only `PROMPT_COMMAND` would end the `eval`.
///
/// After its one run the function takes itself out of `PROMPT_COMMAND`, which may be exported to shells that lack it.
const SH_HOOK: &str = "\
    case $- in *i*) _providerfs_due=1; \
    _providerfs_hook() { set -- $?; [ -z \"$_providerfs_due\" ] || eval \"$(PROGRAM env --path-only)\"; \
    _providerfs_due=; case ${PROMPT_COMMAND-} in _providerfs_hook) set -- $1 '';; \
    *';_providerfs_hook') set -- $1 \"${PROMPT_COMMAND%;*}\";; \
    *'_providerfs_hook;'*) set -- $1 \"${PROMPT_COMMAND/_providerfs_hook;/}\";; esac; \
    [ $# = 1 ] || printf -v PROMPT_COMMAND %s \"$2\" 2>/dev/null; return $1; }; \
    case ${ZSH_VERSION:+zsh}${BASH_VERSION:+bash}:${PROMPT_COMMAND-}${precmd_functions-} in *_providerfs_hook*) ;; \
    zsh*) eval 'precmd_functions+=(_providerfs_hook)';; \
    bash*) printf -v PROMPT_COMMAND %s \"_providerfs_hook${PROMPT_COMMAND:+;$PROMPT_COMMAND}\" 2>/dev/null;; \
    esac;; esac;\n";
const FISH_HOOK: &str = "\
    function _providerfs_hook --on-event fish_prompt; functions --erase _providerfs_hook; \
    PROGRAM env --shell fish --path-only | source; end;\n";

impl Shell {
    fn quote(self, word: &str) -> String {
        match self {
            Self::Sh => text::shell_word(word),
            Self::Fish => format!("'{}'", word.replace('\\', "\\\\").replace('\'', "\\'")),
        }
    }

    pub fn export(self, name: &str, value: &str) -> String {
        match self {
            Self::Sh => format!("export {name}={}\n", self.quote(value)),
            Self::Fish => format!("set -gx {name} {};\n", self.quote(value)),
        }
    }

    /// Has the wrapper put first on `PATH` once more at the next prompt, since the rest of a profile may add clients.
    pub fn hook(self, providerfs: &Path) -> Option<String> {
        let hook: &str = match self {
            Self::Sh => SH_HOOK,
            Self::Fish => FISH_HOOK,
        };
        Some(hook.replace("PROGRAM", &self.quote(providerfs.to_str()?)))
    }
}
