//! One table of cases, each run through real Terraform, real OpenTofu, and `fetch` by the rules of each.
//!
//! A case says where the provider must come from. Where `fetch` ends otherwise than the clients, `docs/fetching.md` must have a row that
//! starts with the case's name.

mod configuration;
mod keys;
mod replies;
mod transport;

use std::cell::{Cell, RefCell};

use serde_json::Value;

use crate::support::*;

tests![transport: ANY, replies: ANY, keys: ANY, configuration: ANY];

/// Each source has another build, which says where it is from.
const REGISTRY: &str = "from-registry";
const MIRROR: &str = "from-mirror";
const REFUSED: &str = "";

fn transport() {
    run_table(transport::cases, 33);
}

fn replies() {
    run_table(replies::cases, 32);
}

fn keys() {
    run_table(keys::cases, 18);
}

fn configuration() {
    run_table(configuration::cases, 33);
}

fn run_table(cases: fn(&Table), at_least: usize) {
    need_root();
    let table = Table { registry: Registry::public(), count: Cell::new(0), faults: RefCell::default() };
    cases(&table);
    println!("{} cases", table.count.get());
    assert!(table.faults.borrow().is_empty(), "{}", table.faults.borrow().join("\n"));
    assert!(table.count.get() >= at_least);
}

pub struct Table {
    registry: Registry,
    count: Cell<usize>,
    faults: RefCell<Vec<String>>,
}

#[must_use]
struct Case<'a> {
    table: &'a Table,
    name: &'a str,
    /// A provider of its own, in the registry and in the mirror.
    package: Package,
    release: Release,
    home: String,
    variables: String,
    /// What `fetch` must say.
    words: Vec<&'a str>,
}

impl Table {
    fn case<'a>(&'a self, name: &'a str) -> Case<'a> {
        self.case_on(HOST, name)
    }

    fn case_on<'a>(&'a self, host: &str, name: &'a str) -> Case<'a> {
        let id = format!("c{}", self.count.replace(self.count.get() + 1));
        let build =
            |source: &str| Package { address: format!("{host}/acme/{id}"), ..Package::new(&id, "1.0.0", source) };
        self.registry.add(&build(MIRROR));
        let (package, home) = (build(REGISTRY), format!("/tmp/cases/{id}"));
        fs::create_dir_all(&home).unwrap();
        let release = self.registry.release(&package);
        Case { table: self, name, package, release, home, variables: String::new(), words: Vec::new() }
    }
}

impl<'a> Case<'a> {
    fn env(self, variables: &str) -> Self {
        Self { variables: format!("{} {variables}", self.variables), ..self }
    }

    /// In `text`, `MIRROR` stands for a method that leads to the mirror, and `URL` for the mirror's URL.
    fn file(self, name: &str, text: &str) -> Self {
        let text =
            text.replace("MIRROR", "network_mirror { url = \"<url>\" }").replace("<url>", "https://localhost/mirror/");
        write(format!("{}/{name}", self.home), text.replace("<name>", self.package.name()));
        self
    }

    fn config(self, text: &str) -> Self {
        self.file(".terraformrc", text)
    }

    fn methods(self, text: &str) -> Self {
        self.config(&format!("provider_installation {{\n{text}\n}}\n"))
    }

    fn with(self, change: impl FnOnce(&Self)) -> Self {
        change(&self);
        self
    }

    /// Changes the registry's description of the release.
    fn amend(self, change: impl FnOnce(&mut Value)) -> Self {
        self.table.registry.amend(&self.release, change);
        self
    }

    fn says(self, words: &[&'a str]) -> Self {
        Self { words: words.to_vec(), ..self }
    }

    fn gives(self, source: &str) {
        self.run([source; 4]);
    }

    fn gives_each(self, terraform: &str, tofu: &str) {
        self.run([terraform, tofu, terraform, tofu]);
    }

    fn differs(self, clients: [&str; 2], ours: [&str; 2]) {
        if !read("source/docs/fetching.md").contains(&format!("\n| {} |", self.name)) {
            self.table.faults.borrow_mut().push(format!("docs/fetching.md has no row for {:?}", self.name));
        }
        self.run([clients[0], clients[1], ours[0], ours[1]]);
    }

    fn run(self, expected: [&str; 4]) {
        let fetch = |client| format!("providerfs --store store fetch --client {client} {}", self.package.selector());
        let commands =
            [format!("{} init", terraform()), format!("{} init", tofu()), fetch("terraform"), fetch("opentofu")];
        let start = |(index, command): (usize, &String)| {
            let directory = format!("{}/{index}", self.home);
            project_of(&directory, &[&self.package]);
            let variables =
                format!("HOME={} TF_PLUGIN_CACHE_DIR= TF_REGISTRY_DISCOVERY_RETRY=1 {}", self.home, self.variables);
            background(format!("cd {directory} && env {variables} {command} >&2 && grep -Rho 'from-[a-z]*' ."))
        };
        let started: Vec<Background> = commands.iter().enumerate().map(start).collect();
        for (index, run) in started.into_iter().map(Background::wait).enumerate() {
            let is_ours = index >= 2;
            let has_said = !is_ours || self.words.iter().all(|words| has(&run.err, words));
            let is_tidy = !is_ours || !["panicked", "hush"].iter().any(|word| run.err.contains(word));
            let is_as_expected = run.out.trim() == expected[index] && (run.code == 0) == (expected[index] != REFUSED);
            if !(is_as_expected && has_said && is_tidy) {
                let fault = format!(
                    "{}: `{}` gave {:?}, for {:?}\n{}",
                    self.name, commands[index], run.out, expected[index], run.err
                );
                self.table.faults.borrow_mut().push(fault);
            }
        }
    }
}
