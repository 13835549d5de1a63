//! Where clients download from: a network mirror, and the part of GitHub's API that TFLint uses.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::https::{self, Reply, Request};
use super::{HOST, PLATFORM, Package, Real, install_from, sha256, wait_until};

pub const RULESET_ZIP: &str = "/api/v3/repos/acme/tflint-ruleset-demo/releases/assets/2";

#[derive(Default)]
struct State {
    replies: HashMap<String, Reply>,
    /// Each is given once, before the lasting reply.
    first: HashMap<String, VecDeque<Reply>>,
    versions: HashMap<String, BTreeMap<String, serde_json::Value>>,
    requests: Vec<Request>,
    holding_zips: bool,
}

pub struct Upstream {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Upstream {
    pub fn start() -> Self {
        Self::on_port(0)
    }

    pub fn on_port(port: u16) -> Self {
        Self::with(port, Some(https::TLS.clone()))
    }

    /// With another certificate, or in plain HTTP.
    pub fn with(port: u16, tls: Option<Arc<rustls::ServerConfig>>) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = Arc::clone(&state);
        let port = https::serve(port, tls, move |request| {
            shared.lock().unwrap().requests.push(request.clone());
            wait_until("zips are let go", || !(request.path.ends_with(".zip") && shared.lock().unwrap().holding_zips));
            let mut state = shared.lock().unwrap();
            let first = state.first.get_mut(&request.path).and_then(VecDeque::pop_front);
            first.or(state.replies.get(&request.path).cloned()).unwrap_or(Reply::status(404))
        });
        Self { port, state }
    }

    /// A network mirror of these providers under both public hosts, and the clients' only source.
    pub fn mirror(providers: &[Real]) -> Self {
        let upstream = Self::start();
        for provider in providers {
            for host in [HOST, "registry.opentofu.org"] {
                let address = format!("{host}/hashicorp/{}", provider.name);
                upstream.add_to_mirror(&address, provider.version, Reply::file(provider.zip()).header("ETag", "\"1\""));
            }
        }
        install_from(&format!("network_mirror {{\n  url = \"https://localhost:{}/mirror/\"\n}}", upstream.port));
        upstream
    }

    pub fn put(&self, path: &str, reply: Reply) {
        self.state.lock().unwrap().replies.insert(path.to_owned(), reply);
    }

    pub fn get(&self, path: &str) -> Reply {
        self.state.lock().unwrap().replies[path].clone()
    }

    /// Delays each reply that has been put so far.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    pub fn delay_all(&self, delay: std::time::Duration) {
        self.state.lock().unwrap().replies.values_mut().for_each(|reply| reply.delay = delay);
    }

    pub fn put_first(&self, path: &str, replies: impl IntoIterator<Item = Reply>) {
        self.state.lock().unwrap().first.insert(path.to_owned(), replies.into_iter().collect());
    }

    pub fn url(&self, path: &str) -> String {
        format!("https://localhost:{}{path}", self.port)
    }

    /// The requests so far that carried credentials, by path.
    pub fn authorized(&self) -> BTreeMap<String, String> {
        let requests = self.requests().into_iter();
        requests.filter_map(|mut request| Some((request.path, request.headers.remove("authorization")?))).collect()
    }

    /// The mirror lists no hashes, but gives each zip an `ETag`.
    pub fn add(&self, package: &Package) {
        let zip = Reply::bytes(package.zip()).header("ETag", format!("{:?}", package.zh()));
        self.add_to_mirror(&package.address, &package.version, zip);
    }

    fn add_to_mirror(&self, address: &str, version: &str, zip: Reply) {
        let mut state = self.state.lock().unwrap();
        let versions = state.versions.entry(address.to_owned()).or_default();
        versions.insert(version.to_owned(), json!({}));
        let index = Reply::json(&json!({ "versions": versions }));
        drop(state);
        let archives = json!({ "archives": { PLATFORM: { "url": format!("{version}.zip") } } });
        self.put(&format!("/mirror/{address}/{version}.zip"), zip);
        self.put(&format!("/mirror/{address}/{version}.json"), Reply::json(&archives));
        self.put(&format!("/mirror/{address}/index.json"), index);
    }

    /// Releases `tflint-ruleset-demo` 0.1.0, and returns its source.
    pub fn release_ruleset(&self, executable: Vec<u8>) -> String {
        self.release_ruleset_of("acme", executable)
    }

    pub fn release_ruleset_of(&self, owner: &str, executable: Vec<u8>) -> String {
        let name = format!("tflint-ruleset-demo_{PLATFORM}.zip");
        let entries = vec![("tflint-ruleset-demo".to_owned(), 0o755, executable)];
        let zip = Package { entries, ..Package::small("demo", "0.1.0") }.zip();
        let base = format!("/api/v3/repos/{owner}/tflint-ruleset-demo/releases");
        let assets = json!({ "assets": [{ "id": 1, "name": "checksums.txt" }, { "id": 2, "name": name }] });
        self.put(&format!("{base}/tags/v0.1.0"), Reply::json(&assets));
        self.put(&format!("{base}/assets/1"), Reply::bytes(format!("{}  {name}\n", sha256(&zip))));
        self.put(&format!("{base}/assets/2"), Reply::bytes(zip));
        format!("localhost:{}/{owner}/tflint-ruleset-demo", self.port)
    }

    /// While this is set, a request for a zip gets no answer.
    pub fn hold_zips(&self, hold: bool) {
        self.state.lock().unwrap().holding_zips = hold;
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().requests.clone()
    }

    /// Asking whether a zip has changed is no download.
    pub fn downloads(&self) -> usize {
        let is_download =
            |request: &&Request| request.path.ends_with(".zip") && !request.headers.contains_key("if-none-match");
        self.requests().iter().filter(is_download).count()
    }
}
