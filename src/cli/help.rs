//! The top-level `--help`, with the commands grouped by task. clap itself has only one heading for all of them.

use clap::builder::Styles;

/// Each heading with its commands, the everyday ones first. A command that this build lacks is left out.
const GROUPS: [(&str, &[&str]); 7] = [
    ("Start and stop", &["run", "env", "mount", "unmount"]),
    ("See what it does", &["stats", "status", "list", "doctor"]),
    ("Free disk space", &["gc", "originals", "remove", "pin", "unpin"]),
    ("Fill the cache, and complete lock files", &["fetch", "lock", "import", "export"]),
    ("Deal with a bad provider", &["block", "unblock", "users", "ps", "verify"]),
    ("Undo a change", &["generations", "diff", "rollback"]),
    ("Set up hosts and containers", &["wrap", "reload", "hold", "csi", "completions", "man"]),
];

pub fn with_groups(command: clap::Command) -> clap::Command {
    let styles: &Styles = command.get_styles();
    let (header, literal) = (styles.get_header(), styles.get_literal());
    let mut template: String = "{about-with-newline}\n{usage-heading} {usage}\n".to_owned();
    for (heading, names) in GROUPS {
        template += &format!("\n{header}{heading}:{header:#}\n");
        for member in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let (name, about) = (member.get_name(), member.get_about().unwrap_or_default());
            template += &format!("  {literal}{name:11}{literal:#}  {about}\n");
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}");
    command.help_template(template)
}

#[cfg(test)]
mod tests {
    use super::GROUPS;

    #[test]
    fn each_command_is_in_one_group() {
        let command: clap::Command = <crate::cli::Arguments as clap::CommandFactory>::command();
        let shown = command.get_subcommands().filter(|member| !member.is_hide_set());
        let mut commands: Vec<&str> = shown.map(clap::Command::get_name).collect();
        let mut grouped: Vec<&str> = GROUPS.iter().flat_map(|(_, names)| names.iter().copied()).collect();
        grouped.retain(|name| *name != "csi" || cfg!(all(feature = "csi", target_os = "linux")));
        commands.sort();
        grouped.sort();
        assert_eq!(grouped, commands);
    }
}
