//! Terraform projects, and the clients that run them.

use super::*;

pub const CLIENTS: [&str; 5] = ["terraform-1.15.5", "terraform-1.5.7", "terraform-1.3.9", "tofu-1.11.5", "tofu-1.9.1"];
pub const LOCK_FILE: &str = ".terraform.lock.hcl";

pub fn terraform() -> &'static str {
    tool(CLIENTS[0])
}

pub fn tofu() -> &'static str {
    tool(CLIENTS[3])
}

/// A project that runs the `null` and `random` providers.
pub fn project(directory: &str) {
    write(
        format!("{directory}/main.tf"),
        "resource \"null_resource\" \"a\" {}\nresource \"random_id\" \"b\" {\n  byte_length = 4\n}\n",
    );
}

/// A project that only installs these.
pub fn project_of(directory: &str, packages: &[&Package]) {
    let requirement = |(index, package): (usize, &&Package)| {
        format!("    p{index} = {{ source = {:?}, version = {:?} }}\n", package.address, package.version)
    };
    let requirements: String = packages.iter().enumerate().map(requirement).collect();
    write(format!("{directory}/main.tf"), format!("terraform {{\n  required_providers {{\n{requirements}  }}\n}}\n"));
}

/// Makes the projects `NAME/0`, `NAME/1` and so on.
pub fn projects(name: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{name}/{index}")).inspect(|directory| project(directory)).collect()
}

/// The lock files that people have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockKind {
    /// What `init` wrote on this platform.
    Full,
    /// What it wrote on a Mac: every `zh:`, but another platform's `h1:`.
    Mac,
    Missing,
}

pub const LOCK_KINDS: [LockKind; 3] = [LockKind::Full, LockKind::Mac, LockKind::Missing];

impl LockKind {
    /// Has the client give a project this kind of lock file, and returns the file.
    pub fn make(self, client: &str, directory: &str) -> Option<String> {
        let path = format!("{directory}/{LOCK_FILE}");
        let _ = fs::remove_file(&path);
        let platform = match self {
            Self::Full => PLATFORM,
            Self::Mac => MAC,
            Self::Missing => return None,
        };
        sh(format!("unset TF_PLUGIN_CACHE_DIR; cd {directory} && {client} providers lock -platform={platform}")).ok();
        Some(read(path))
    }
}

/// Runs the bare client's `init` with no cache, and returns the lock file that it leaves.
pub fn bare_lock_file(client: &str, directory: &str) -> String {
    sh(format!("unset TF_PLUGIN_CACHE_DIR; {}", init(client, directory))).ok();
    read(format!("{directory}/{LOCK_FILE}"))
}

/// A script that runs `script` with the wrapper in front of the clients.
pub fn wrapped(script: &str) -> String {
    format!("exec providerfs run -- sh -c {}", shlex::try_quote(script).unwrap())
}

pub fn init(client: &str, directory: &str) -> String {
    format!("cd {directory} && exec {client} init")
}

pub fn init_and_plan(client: &str, directory: &str) -> String {
    format!("cd {directory} && {client} init && {client} plan")
}

/// Atlantis's default pool has 15 workers.
pub fn storm(directories: &[String]) -> Vec<Run> {
    in_parallel(15, directories.iter().map(|directory| init_and_plan(terraform(), directory)))
}

/// In full, the size of the storm that was reported against Atlantis.
pub fn storm_size() -> usize {
    harness::size("PROJECTS", 4, 108)
}

/// Sets the only ways in which clients may install.
pub fn install_from(methods: &str) {
    write("home/.terraformrc", format!("provider_installation {{\n{methods}\n}}\n"));
}

pub fn install_from_directory(path: &str) {
    install_from(&format!("filesystem_mirror {{\n  path = {path:?}\n}}"));
}

/// Starts an apply, and returns once it is in the middle: the `null` provider runs, and has a second
/// resource to create when the file `go` appears in the project.
pub fn paused_apply(directory: &str) -> Background {
    let wait = "provisioner \"local-exec\" {\ncommand = \"touch paused; until [ -e go ]; do sleep 0.05; done\"\n}";
    project(directory);
    write(
        format!("{directory}/pause.tf"),
        format!(
            "resource \"null_resource\" \"pause\" {{\ndepends_on = [random_id.b]\n{wait}\n}}\n\
             resource \"null_resource\" \"last\" {{\ndepends_on = [null_resource.pause]\n}}\n"
        ),
    );
    sh(init(terraform(), directory)).ok();
    let apply = background(format!("cd {directory} && exec {} apply -auto-approve", terraform()));
    wait_until("the apply pauses", || std::fs::exists(format!("{directory}/paused")).unwrap());
    apply
}

/// The pid of a `null` provider whose Terraform has been killed.
pub fn orphaned_provider(directory: &str) -> u32 {
    let apply = paused_apply(directory);
    let is_ours = |pid: &u32| process_field(*pid, "PPid") == Some(apply.pid().to_string());
    let children = || processes("terraform-provi").into_iter().filter(is_ours).collect::<Vec<_>>();
    wait_until("only the null provider runs", || children().len() == 1);
    let provider = children()[0];
    signal(apply.pid(), Signal::SIGKILL);
    write(format!("{directory}/go"), "");
    assert_eq!(apply.wait().code, 137);
    provider
}

/// A lock file for one package, as a client writes it.
pub fn lock_text(package: &Package, hashes: &[&str]) -> String {
    let hashes: String = hashes.iter().map(|hash| format!("    {hash:?},\n")).collect();
    let hashes = if hashes.is_empty() { hashes } else { format!("  hashes = [\n{hashes}  ]\n") };
    format!("provider {:?} {{\n  version = {:?}\n{hashes}}}\n", package.address, package.version)
}

/// Makes a project with a TFLint plugin, and returns a script that installs the plugin into `cache` and runs it.
pub fn lint(source: &str, directory: &str) -> String {
    let tflint = tool("tflint-0.62.1");
    write(format!("{directory}/main.tf"), "");
    let plugin = format!("enabled = true\nversion = \"0.1.0\"\nsource = {source:?}\nsignature = \"none\"");
    let bundled = "plugin \"terraform\" {\nenabled = false\n}";
    write(format!("{directory}/.tflint.hcl"), format!("plugin \"demo\" {{\n{plugin}\n}}\n{bundled}\n"));
    format!(
        "cd {directory} && export TFLINT_PLUGIN_DIR=/tmp/cache && {tflint} --init && {tflint} --version && {tflint} --force"
    )
}
