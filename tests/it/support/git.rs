//! A git host on loopback, over smart HTTP and SSH, and a module registry that points at it.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use serde_json::json;

use super::harness::{debian_program, need_program, need_root};
use super::https::{self, Body, Reply, Request};
use super::{Background, Fault, Upstream, background, fs, sh, wait_until, write, write_script};

/// What a repository whose name starts with `private` needs.
pub const GIT_LOGIN: &str = "alice:s3cr3t-token";
const AUTHORIZATION: &str = "Basic YWxpY2U6czNjcjN0LXRva2Vu";

#[derive(Default)]
pub struct GitTraffic {
    pub requests: usize,
    pub bytes: usize,
    pub is_down: bool,
    /// Before each reply.
    pub delay: Duration,
    /// Befalls the next pack.
    pub fault: Option<Fault>,
    pub pace: Option<(u64, Duration)>,
}

pub struct GitHost {
    pub port: u16,
    traffic: Arc<Mutex<GitTraffic>>,
}

/// Runs a script in a repository of the host.
pub fn in_repository(name: &str, script: &str) -> String {
    sh(format!("set -e; cd /tmp/git/{name}; {script}")).ok()
}

/// Commits these files, tags the commit, and returns its id. Makes the repository if need be.
pub fn release_module(name: &str, tag: &str, files: &[(&str, &str)]) -> String {
    files.iter().for_each(|(path, text)| write(format!("/tmp/git/{name}/{path}"), text));
    in_repository(
        name,
        &format!("git init -q; git add -A; git commit -qm {tag}; git tag -fam {tag} {tag} >&2; git rev-parse HEAD"),
    )
}

/// Runs `git http-backend` for one request.
fn answer(request: &Request) -> Reply {
    let header = |name: &str| request.headers.get(name).cloned().unwrap_or_default();
    let mut backend = Command::new("git")
        .arg("http-backend")
        .envs([("GIT_PROJECT_ROOT", "/tmp/git"), ("GIT_HTTP_EXPORT_ALL", "1"), ("HOME", "/tmp/git")])
        .envs([("PATH_INFO", &request.path), ("QUERY_STRING", &request.query)])
        .env("REQUEST_METHOD", if request.body.is_empty() { "GET" } else { "POST" })
        .envs([("CONTENT_TYPE", header("content-type")), ("HTTP_CONTENT_ENCODING", header("content-encoding"))])
        .env("GIT_PROTOCOL", header("git-protocol"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    backend.stdin.take().unwrap().write_all(&request.body).unwrap();
    let output = backend.wait_with_output().unwrap().stdout;
    let Some(end) = output.windows(4).position(|bytes| bytes == b"\r\n\r\n") else { return Reply::status(500) };
    let head = String::from_utf8_lossy(&output[..end]).into_owned();
    let field = |name: &str| head.lines().find_map(|line| line.strip_prefix(name));
    let status = field("Status: ").map_or(200, |status| status[..3].parse().unwrap());
    Reply { status, ..Reply::bytes(&output[end + 4..]) }.header("Content-Type", field("Content-Type: ").unwrap_or(""))
}

impl GitHost {
    pub fn start() -> Self {
        need_program("git", "git");
        write("home/.gitconfig", "[user]\nname = test\nemail = test@example.com\n[init]\ndefaultBranch = main\n");
        sh("git config --global http.sslCAInfo /tmp/authority.pem; touch packs; chmod 666 packs").ok();
        write("git/.gitconfig", "[uploadpack]\npackObjectsHook = /tmp/git/pack\n");
        write_script("git/pack", "pwd >>/tmp/packs; exec \"$@\"");
        let traffic = Arc::new(Mutex::new(GitTraffic::default()));
        let shared = Arc::clone(&traffic);
        let port = https::serve(0, Some(https::TLS.clone()), move |request| {
            let is_allowed = !request.path.starts_with("/private")
                || request.headers.get("authorization").is_some_and(|given| given == AUTHORIZATION);
            let is_down = shared.lock().unwrap().is_down;
            let mut reply = match (is_down, is_allowed) {
                (true, _) => Reply::status(503),
                (false, false) => Reply::status(401).header("WWW-Authenticate", "Basic realm=\"git\""),
                (false, true) => answer(request),
            };
            let Body::Bytes(body) = reply.body.clone() else { unreachable!() };
            let mut traffic = shared.lock().unwrap();
            (traffic.requests, traffic.bytes) = (traffic.requests + 1, traffic.bytes + body.len());
            if body.starts_with(b"000dpackfile") {
                (reply.fault, reply.pace) = (traffic.fault.take(), traffic.pace.take());
            }
            Reply { delay: traffic.delay, ..reply }
        });
        Self { port, traffic }
    }

    pub fn url(&self, repository: &str) -> String {
        format!("https://localhost:{}/{repository}", self.port)
    }

    pub fn traffic(&self) -> MutexGuard<'_, GitTraffic> {
        self.traffic.lock().unwrap()
    }

    pub fn requests(&self) -> usize {
        self.traffic().requests
    }

    /// How many packs the host has made, over HTTP and SSH.
    pub fn packs(&self) -> usize {
        fs::read_to_string("/tmp/packs").unwrap().lines().count()
    }

    /// Serves the repositories as `ssh://git@localhost/tmp/git/NAME` too, to whoever has the key `/tmp/key`.
    pub fn start_ssh(&self) -> Background {
        need_root();
        need_program("ssh", "openssh-client");
        let sshd = debian_program("usr/sbin/sshd", "openssh-server");
        write(
            "passwd",
            "root:x:0:0::/tmp/home:/bin/sh\ngit:x:0:0::/tmp/git:/bin/sh\nsshd:x:100:65534::/run/sshd:/bin/false\n",
        );
        write("shadow", "git:*:1::::::\n");
        write(
            "home/.ssh/config",
            "StrictHostKeyChecking no\nBatchMode yes\nLogLevel error\nKexAlgorithms curve25519-sha256\n",
        );
        sh("set -e; mount --bind passwd /etc/passwd; mount --bind shadow /etc/shadow; mount -t tmpfs none /run; mkdir /run/sshd
            for key in key host-key; do ssh-keygen -q -t ed25519 -N '' -f $key; done")
        .ok();
        let settings =
            "-o AuthorizedKeysFile=/tmp/key.pub -o StrictModes=no -o AcceptEnv=GIT_PROTOCOL -o MaxStartups=100";
        let server =
            background(format!("exec {sshd} -D -f /dev/null -h /tmp/host-key -o ListenAddress=127.0.0.1 {settings}"));
        wait_until("sshd listens", || std::net::TcpStream::connect("127.0.0.1:22").is_ok());
        server
    }
}

impl Upstream {
    /// Lists a version of the module `NAMESPACE/NAME/SYSTEM`, which is at `source`. It replaces the earlier ones.
    pub fn release_module(&self, module: &str, version: &str, source: &str) {
        let services = json!({ "providers.v1": "/v1/providers/", "modules.v1": "/modules/" });
        self.put("/.well-known/terraform.json", Reply::json(&services));
        let versions = json!({ "modules": [{ "versions": [{ "version": version }] }] });
        self.put(&format!("/modules/{module}/versions"), Reply::json(&versions));
        self.put(
            &format!("/modules/{module}/{version}/download"),
            Reply::status(204).header("X-Terraform-Get", source),
        );
    }
}
