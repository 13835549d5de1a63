//! The recipes for Atlantis, with the stand-in that `tests/deploy` also runs on a kubelet.

use serde_json::Value;

use crate::support::*;

tests![
    the_sidecar_values_wrap_a_downloaded_client: ANY,
    the_csi_values_wrap_a_downloaded_opentofu: ANY,
    the_unit_wraps_a_client_that_an_older_atlantis_downloads: ANY,
    the_ecs_task_wraps_a_downloaded_client: ALONE,
    the_images_other_versions_are_wrapped_while_it_has_them: ALONE,
    a_client_that_slips_past_on_ecs_has_atlantiss_own_cache: ALONE,
    a_dead_watcher_is_replaced_and_a_wrong_directory_fails_nothing: ALONE,
];

/// Where a recipe's paths are in a test.
const PLACES: [(&str, &str); 7] = [
    ("/opt/providerfs/bin", "/tmp/wrappers"),
    ("/providerfs/bin", "/tmp/wrappers"),
    ("/providerfs/cache", "/tmp/cache"),
    ("/var/cache/terraform-plugins", "/tmp/cache"),
    ("/atlantis-data", "/tmp/data"),
    ("/home/atlantis/.atlantis", "/tmp/data"),
    ("/usr/local/bin", "/tmp/image"),
];

/// The variables of a values file, with the `PATH` that the chart makes of its `extraPath`.
fn chart_variables(file: &str) -> Vec<String> {
    let values = read(format!("source/mount-helpers/kubernetes/{file}"));
    let block = values.lines().skip_while(|line| *line != "environment:").skip(1).take_while(|line| !line.is_empty());
    let variables = block.filter(|line| !line.contains('#')).map(|line| line.trim().replacen(": ", "=", 1));
    let extra = values.lines().find_map(|line| line.strip_prefix("extraPath: ")).unwrap();
    variables.chain([format!("PATH={extra}:/plugins:/usr/local/bin:/usr/bin:/bin")]).collect()
}

fn unit_variables() -> Vec<String> {
    let unit = read("source/mount-helpers/systemd/atlantis.conf");
    unit.lines().filter_map(|line| line.strip_prefix("Environment=")).map(str::to_owned).collect()
}

fn ecs_variables() -> Vec<String> {
    let task: Value = serde_json::from_str(&read("source/mount-helpers/ecs/atlantis-task.json")).unwrap();
    let pair = |one: &Value| format!("{}={}", one["name"].as_str().unwrap(), one["value"].as_str().unwrap());
    task["containerDefinitions"][1]["environment"].as_array().unwrap().iter().map(pair).collect()
}

fn has_mount() -> bool {
    harness::mode() != harness::Mode::Alone
}

struct Atlantis {
    registry: Registry,
    variables: String,
}

impl Atlantis {
    /// Starts it from an image with old clients. `latest` is the release that `required_version = ">= 1.5"` gets.
    fn start(variables: Vec<String>, latest: &str) -> Self {
        let registry = Registry::public();
        registry.release_real(&[NULL, RANDOM]);
        if has_mount() {
            need_root();
            mount("--allow-install any");
        }
        let (old, old_tofu, name) = (tool("terraform-1.5.7"), tool("tofu-1.9.1"), tool(latest).replace('-', ""));
        write("releases/latest", latest.rsplit('-').next().unwrap());
        sh(format!(
            "mkdir image && ln -s /tmp/bin/{old} image/terraform && ln -s /tmp/bin/{old_tofu} image/tofu \
             && ln -s /tmp/bin/{latest} releases/{name} && providerfs wrap wrappers --name=terraform,tofu"
        ))
        .ok();
        let variables = PLACES.iter().fold(variables.join(" "), |text, (real, here)| text.replace(real, here));
        let atlantis = Self { registry, variables };
        atlantis.run("server").ok();
        atlantis
    }

    fn shell(&self, command: &str) -> Run {
        let own = "ATLANTIS_DATA_DIR=/tmp/data RELEASES=/tmp/releases";
        let script = format!("env -u TF_PLUGIN_CACHE_DIR -u PROVIDERFS_STORE {own} {} {command}", self.variables);
        if !has_mount() {
            return sh(script);
        }
        // The mount is root's in each recipe, and Atlantis is not.
        sh(format!("mkdir -p data && chown -R 100 data home $(ls -d [12] 2>/dev/null) && {}", as_user(100, &script)))
    }

    fn run(&self, arguments: &str) -> Run {
        self.shell(&format!("/tmp/source/tests/deploy/hosts/bin/atlantis {arguments}"))
    }

    /// Runs a command that must pass, and returns how many providers it has downloaded.
    fn downloads_of(&self, arguments: &str) -> usize {
        let before = self.registry.downloads();
        self.run(arguments).ok();
        self.registry.downloads() - before
    }
}

/// A pull request's checkout, with the projects `a` and `b` and no lock files.
fn check_out(pull: &str, required_version: &str) {
    for directory in ["a", "b"].map(|name| format!("{pull}/{name}")) {
        write(
            format!("{directory}/main.tf"),
            format!(
                "terraform {{\n  required_version = {required_version:?}\n}}\nresource \"null_resource\" \"a\" {{}}\n"
            ),
        );
    }
    commit(pull);
}

fn wait_until_wrapped(client: &str) {
    let is_script = || fs::metadata(format!("data/bin/{client}")).is_ok_and(|file| file.len() < 4096);
    wait_until("the client is wrapped", is_script);
}

fn watchers() -> Vec<u32> {
    let is_watcher =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains("--watch"));
    processes("providerfs").into_iter().filter(is_watcher).collect()
}

fn assert_wraps_what_it_downloads(variables: Vec<String>, latest: &str) {
    let atlantis = Atlantis::start(variables, latest);
    let host = GitHost::start();
    release_module("network", "v1", &[("main.tf", "")]);
    for pull in ["1", "2"] {
        let call = format!("module \"network\" {{\n  source = \"git::{}?ref=v1\"\n}}\n", host.url("network"));
        ["a", "b"].iter().for_each(|name| write(format!("{pull}/{name}/module.tf"), &call));
        check_out(pull, ">= 1.5");
    }
    // The first init races the watcher, and must pass whichever wins.
    atlantis.run("plan 1/a").ok();
    wait_until_wrapped(&latest.replace('-', ""));
    atlantis.run("plan 1/b").ok();
    let packs = host.packs();
    assert_eq!((atlantis.downloads_of("plan 1/a 2/a"), host.packs()), (0, packs));
    assert_eq!(fs::exists("data/providerfs/modules").unwrap(), has_mount());
    let stats = atlantis.shell("/tmp/bin/providerfs stats --json").json();
    assert!(["providers", "modules"].iter().all(|kind| stats[kind]["hits"].as_u64() > Some(0)), "{stats}");
    assert_eq!(watchers().len(), 1);

    // A saved plan outlives the recipe.
    sh("rm -r wrappers && umount -l bin/providerfs").ok();
    atlantis.run("server").ok();
    assert_has(&atlantis.run("apply 2/a").ok(), &["Apply complete"]);
}

fn the_sidecar_values_wrap_a_downloaded_client() {
    assert_wraps_what_it_downloads(chart_variables("atlantis-values.yaml"), terraform());
}

fn the_csi_values_wrap_a_downloaded_opentofu() {
    let mut variables = chart_variables("atlantis-csi-values.yaml");
    variables.push("ATLANTIS_DEFAULT_TF_DISTRIBUTION=opentofu".to_owned());
    assert_wraps_what_it_downloads(variables, tofu());
}

fn the_unit_wraps_a_client_that_an_older_atlantis_downloads() {
    let mut variables = unit_variables();
    variables.push("ATLANTIS_VERSION=0.44".to_owned());
    assert_wraps_what_it_downloads(variables, terraform());
}

fn the_ecs_task_wraps_a_downloaded_client() {
    assert_wraps_what_it_downloads(ecs_variables(), terraform());
}

fn stop_watcher() {
    wait_until("a watcher runs", || watchers().len() == 1);
    let watcher = watchers()[0];
    signal(watcher, Signal::SIGKILL);
    wait_until("it has ended", || !is_alive(watcher));
}

fn the_images_other_versions_are_wrapped_while_it_has_them() {
    let atlantis = Atlantis::start(ecs_variables(), terraform());
    let restart_with = |change: &str| {
        stop_watcher();
        sh(change).ok();
        atlantis.run("server").ok();
    };
    check_out("1", "1.15.5");
    restart_with(&format!("ln -s /tmp/bin/{} image/terraform1.15.5", terraform()));
    assert_eq!([atlantis.downloads_of("plan 1/a"), atlantis.downloads_of("plan 1/b")], [1, 0]);
    assert_eq!(sh("ls data/bin").ok(), "");

    restart_with("rm image/terraform1.15.5");
    atlantis.run("plan 1/a").ok();
    wait_until_wrapped("terraform1.15.5");
}

fn a_client_that_slips_past_on_ecs_has_atlantiss_own_cache() {
    let variables = ecs_variables().into_iter().filter(|variable| !variable.starts_with("PROVIDERFS_WATCH"));
    let atlantis = Atlantis::start(variables.collect(), terraform());
    check_out("1", ">= 1.5");
    check_out("locked", ">= 1.5");
    ["locked/a", "locked/b"].iter().for_each(|directory| _ = LockKind::Full.make(terraform(), directory));
    commit("locked");
    assert_eq!([atlantis.downloads_of("plan locked/a"), atlantis.downloads_of("plan locked/b")], [1, 0]);

    // Each kind of client takes over the other's links.
    for change in ["--in-place", "--undo", "--in-place"] {
        sh(format!("providerfs wrap {change} data/bin")).ok();
        atlantis.run("plan 1/a").ok();
        let target = sh("readlink 1/a/.terraform/providers/*/*/*/*/*").ok();
        assert_eq!(target.starts_with("/tmp/data/plugin-cache/"), change == "--undo", "{target}");
    }
    assert_has(&atlantis.run("apply locked/a").ok(), &["Apply complete"]);
}

fn a_dead_watcher_is_replaced_and_a_wrong_directory_fails_nothing() {
    let atlantis = Atlantis::start(ecs_variables(), terraform());
    stop_watcher();
    // Atlantis is about to rename the second of these.
    sh("cp releases/terraform1.15.5 data/bin && ln data/bin/terraform1.15.5 data/bin/terraform").ok();
    atlantis.shell("TF_TOKEN_example_com=secret terraform workspace show").ok();
    wait_until_wrapped("terraform1.15.5");
    assert!(!read(format!("/proc/{}/environ", watchers()[0])).contains("secret"));
    // Atlantis deletes a client that fails to start, and downloads it again.
    sh("rm data/bin/terraform1.15.5 && cp releases/terraform1.15.5 data/bin").ok();
    wait_until_wrapped("terraform1.15.5");
    sh("cmp data/bin/terraform releases/terraform1.15.5 && data/bin/terraform1.15.5 version").ok();

    sh("mv data/bin data/moved").ok();
    wait_until("the watcher has ended", || watchers().is_empty());
    atlantis.shell("terraform version").says(&["cannot watch /tmp/data/bin", "set PROVIDERFS_WATCH"]);
    assert_eq!(atlantis.shell("terraform workspace show").exits(0).err, "");
    sh("providerfs wrap --watch data/bin").fails(&["cannot watch data/bin", "check the path"]);
}
