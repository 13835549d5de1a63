//! Logins for OCI registries: from OpenTofu's blocks, from Docker's and Podman's files, and from Docker's helpers.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use base64::Engine as _;
use serde::Deserialize;

use super::OciRepository;
use crate::terraform::config::syntax::Value;
use crate::terraform::config::{MAX_SIZE, Secret, helper, home, is_true, path_variable};
use crate::terraform::go_json;
use crate::text;

#[derive(Clone)]
pub enum OciLogin {
    /// `user:password`.
    Password(Secret),
    Tokens {
        access: Secret,
        refresh: Secret,
    },
}

#[derive(Clone)]
enum Source {
    Known(OciLogin),
    /// The `NAME` of `docker-credential-NAME`.
    Helper(String),
}

/// `HOST[/PATH]`, or nothing for every host, and where the login for that comes from.
type Rule = (Option<String>, Source);

#[derive(Default)]
pub struct OciCredentials {
    blocks: Vec<Rule>,
    has_defaults: bool,
    /// The Docker-style files to read in place of the usual ones, if configured.
    files: Option<Vec<PathBuf>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DockerFile {
    auths: BTreeMap<String, Option<DockerAuth>>,
    credhelpers: BTreeMap<String, String>,
    credsstore: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DockerAuth {
    auth: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HelperAnswer {
    username: String,
    secret: String,
}

fn helper_named(name: &str) -> Result<Source, String> {
    let is_name: bool = !name.is_empty() && !name.contains('/');
    is_name
        .then(|| Source::Helper(name.to_owned()))
        .ok_or_else(|| "a Docker credential helper's name may have no slash".to_owned())
}

impl OciCredentials {
    /// Adds an `oci_credentials` block.
    pub fn add_block(&mut self, prefix: &str, body: &Value) -> Result<(), String> {
        let names = ["username", "password", "access_token", "refresh_token", "docker_credentials_helper"];
        let source: Source = match names.map(|name| body.text(name)) {
            [Some(user), Some(password), None, None, None] => {
                Source::Known(OciLogin::Password(Secret::new(&format!("{user}:{password}"))))
            }
            [None, None, Some(access), Some(refresh), None] => {
                Source::Known(OciLogin::Tokens { access: Secret::new(access), refresh: Secret::new(refresh) })
            }
            [None, None, None, None, Some(name)] if !prefix.contains('/') => helper_named(name)?,
            _ => {
                return Err(
                    "oci_credentials needs username and password, or access_token and refresh_token, or for a whole \
                            host docker_credentials_helper"
                        .to_owned(),
                );
            }
        };
        if prefix.contains("://") {
            return Err("the label of oci_credentials must be HOST[/PATH], with no scheme".to_owned());
        }
        self.blocks.push((Some(prefix.to_owned()), source));
        Ok(())
    }

    /// Applies an `oci_default_credentials` block, whose paths are relative to `file`.
    pub fn set_defaults(&mut self, body: &Value, file: &Path) -> Result<(), String> {
        if std::mem::replace(&mut self.has_defaults, true) {
            return Err("only one oci_default_credentials block is allowed".to_owned());
        }
        if body.text("discover_ambient_credentials").is_some_and(|value| !is_true(value)) {
            self.files = Some(Vec::new());
        } else if body.get("docker_style_config_files").is_some() {
            // If the list is faulty, no file is read.
            let files: &mut Vec<PathBuf> = self.files.insert(Vec::new());
            files
                .extend(body.texts("docker_style_config_files")?.iter().map(|name| file.with_file_name("").join(name)));
        }
        let helper: Option<Source> = body.text("docker_credentials_helper").map(helper_named).transpose()?;
        self.blocks.extend(helper.map(|helper| (None, helper)));
        Ok(())
    }

    pub fn has_block_for(&self, host: &str) -> bool {
        self.blocks.iter().any(|(prefix, _)| prefix.as_deref() == Some(host))
    }

    /// Finds the repository's login. The rule with the longest prefix wins, and the first one wins a tie.
    pub fn login(&self, repository: &OciRepository) -> Result<Option<OciLogin>, String> {
        let mut rules: Vec<Rule> = self.blocks.clone();
        for path in self.files.clone().unwrap_or_else(usual_files) {
            match (read_docker_file(&path), &self.files) {
                (Ok(more), _) => rules.extend(more),
                (Err(error), Some(_)) => {
                    return Err(format!("cannot read {}: {error}; fix docker_style_config_files", path.display()));
                }
                (Err(error), None) if error.kind() == io::ErrorKind::NotFound => {}
                (Err(error), None) => tracing::warn!("ignoring the logins in {}: {error}", path.display()),
            }
        }
        let covers = |(prefix, _): &Rule| {
            prefix.as_ref().is_none_or(|prefix| format!("{repository}/").starts_with(&format!("{prefix}/")))
        };
        match rules.into_iter().filter(covers).rev().max_by_key(|(prefix, _)| prefix.as_ref().map(String::len)) {
            None => Ok(None),
            Some((_, Source::Known(login))) => Ok(Some(login)),
            Some((_, Source::Helper(name))) => ask_helper(&name, &repository.host),
        }
    }
}

fn usual_files() -> Vec<PathBuf> {
    let in_home = |path: &str| home().map(|home| home.join(path));
    let first: Option<PathBuf> =
        if cfg!(target_os = "macos") { in_home(".config") } else { path_variable("XDG_RUNTIME_DIR") };
    let podman = [first, path_variable("XDG_CONFIG_HOME").or_else(|| in_home(".config"))];
    let podman = podman.into_iter().flatten().map(|base| base.join("containers/auth.json"));
    podman.chain(in_home(".docker/config.json")).chain(in_home(".dockercfg")).collect()
}

/// Reads the logins and helpers in a Docker-style file. Errors never quote a login.
fn read_docker_file(path: &Path) -> io::Result<Vec<Rule>> {
    if crate::terraform::config::is_stream(path) {
        return Err(io::Error::other("it is a pipe or a device, which is left for the client to read"));
    }
    let file: DockerFile = go_json::parse(text::read_file(path, MAX_SIZE)?.as_bytes())
        .map_err(|_| io::Error::other("it is not JSON in Docker's form"))?;
    let mut rules: Vec<Rule> = Vec::new();
    for (prefix, DockerAuth { auth }) in file.auths.into_iter().filter_map(|(prefix, auth)| Some((prefix, auth?))) {
        let login: Vec<u8> = base64::engine::general_purpose::STANDARD
            .decode(auth.trim())
            .map_err(|_| io::Error::other(format!("its auth for {prefix:?} is not base64")))?;
        if login.contains(&b':') {
            rules
                .push((Some(prefix), Source::Known(OciLogin::Password(Secret::new(&String::from_utf8_lossy(&login))))));
        }
    }
    let helpers = file.credhelpers.into_iter().map(|(host, name)| (Some(host), name)).chain([(None, file.credsstore)]);
    rules.extend(helpers.filter_map(|(host, name)| Some((host, helper_named(&name).ok()?))));
    Ok(rules)
}

fn ask_helper(name: &str, host: &str) -> Result<Option<OciLogin>, String> {
    let program: String = format!("docker-credential-{name}");
    let failed =
        |cause: &str| format!("{program} gave no login for {host}: {cause}; check that it is on PATH and logged in");
    let output: Output = helper::run(Command::new(&program).arg("get"), &format!("https://{host}"))
        .map_err(|error| failed(&error.to_string()))?;
    if !output.status.success() {
        // A helper reports errors on stdout. Do not quote that output, which may hold part of the login.
        let has_none: bool = String::from_utf8_lossy(&output.stdout).contains("credentials not found");
        return if has_none { Ok(None) } else { Err(failed(&output.status.to_string())) };
    }
    let HelperAnswer { username, secret } =
        go_json::parse(&output.stdout).map_err(|_| failed("its answer is not JSON"))?;
    match username.as_str() {
        "<token>" => {
            Err(format!("{program} gave an identity token, which is unsupported; use an oci_credentials block"))
        }
        "" => Ok(None),
        _ => Ok(Some(OciLogin::Password(Secret::new(&format!("{username}:{secret}"))))),
    }
}
