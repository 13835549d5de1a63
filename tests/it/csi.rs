//! The CSI driver, with grpcurl in the kubelet's place. `tests/deploy/csi` runs it on a real kubelet.

use serde_json::{Value, json};

use crate::support::*;

tests![
    volumes_share_one_download_and_read_only_ones_change_nothing: ANY,
    a_volume_that_a_container_mounts_read_only_changes_nothing: ANY,
    so_does_a_host_path_that_is_mounted_read_only: ANY,
    an_old_client_that_cannot_install_runs_no_unchecked_package: ANY,
    repeated_and_reordered_calls_are_harmless: ANY,
    a_bad_request_is_refused_and_leaves_nothing: ANY,
    a_pod_gets_each_new_mount_and_loses_none_to_another_pod: ANY,
    two_drivers_take_turns_and_keep_the_connection: ANY,
    bad_settings_fail_at_the_start: ANY,
];

const SOCKET: &str = "/tmp/kubelet/plugins_registry/providerfs@csi.sock";
const DRIVER: &str = "providerfs csi --node lab --kubelet-dir kubelet --wrapper-dir node/wrapper";
const NAMESPACE: &str = "csi.storage.k8s.io/pod.namespace";

/// Every mount is shared, as on a node. The wrapper's directory forbids running, as `/var` does on some.
fn prepare_node() {
    need_root();
    if sh("providerfs csi --help").code != 0 {
        harness::leave_out("needs a build with `--features csi`, which tests/run makes");
    }
    sh("mkdir -p kubelet/pods kubelet/plugins_registry node && mount -t tmpfs -o noexec none node").ok();
    sh("mount --make-rshared /").ok();
}

fn start_driver(flags: &str) -> Background {
    let driver = background(format!("umask 077; exec {DRIVER} --install-namespace 'ci-*, Trusted' {flags}"));
    wait_until("a driver answers", || call("Identity/Probe", &json!({})).code == 0);
    driver
}

fn has_connection(driver: &Background) -> bool {
    sh(format!("ls store/mounts/{}-*.holder", driver.pid())).code == 0
}

/// A node whose driver has the mount.
fn start_node() -> Background {
    prepare_node();
    mount("--allow-install any --distrust-root");
    start_driver("")
}

fn call(method: &str, request: &Value) -> Run {
    let (grpcurl, request) = (harness::tool("grpcurl-1.9.3"), request.to_string());
    let flags = "-plaintext -authority localhost -max-time 60 -import-path source/tests/it/support -proto csi.proto";
    sh(format!("{grpcurl} {flags} -d {} unix://{SOCKET} csi.v1.{method}", shlex::try_quote(&request).unwrap()))
}

#[track_caller]
fn assert_refused(run: Run, code: &str, cause: &str) {
    assert_has(&run.err, &[&format!("Code: {code}"), cause]);
}

fn target(pod: &str) -> String {
    format!("/tmp/kubelet/pods/{pod}/mount")
}

/// Makes the pod's directory, as the kubelet does first.
fn request(pod: &str, namespace: &str) -> Value {
    fs::create_dir_all(format!("kubelet/pods/{pod}")).unwrap();
    json!({"id": pod, "target": target(pod), "capability": {"mount": {}, "access": {"mode": 1}}, "context": {NAMESPACE: namespace}})
}

fn with(mut request: Value, pointer: &str, value: impl Into<Value>) -> Value {
    *pointer.split('/').fold(&mut request, |part, key| &mut part[key]) = value.into();
    request
}

fn publish(request: &Value) -> Run {
    call("Node/NodePublishVolume", request)
}

fn unpublish(pod: &str) {
    call("Node/NodeUnpublishVolume", &json!({"id": pod, "target": target(pod)})).ok();
}

/// The lines of the mount table for the pods' volumes.
fn volume_mounts() -> Vec<String> {
    let table = read("/proc/self/mountinfo");
    table.lines().filter(|line| line.contains(" /tmp/kubelet/pods/")).map(str::to_owned).collect()
}

/// A mount namespace that has a volume at `/tmp/volume`, with `HostToContainer` propagation.
struct Container(Background);

impl Container {
    fn of(pod: &str) -> Self {
        Self::with(&target(pod), "rw")
    }

    /// Mounts a directory as a runtime does, which applies `ro` or `rw` to the top mount alone.
    fn with(directory: &str, access: &str) -> Self {
        let binds = format!("mount --rbind {directory} volume && mount -o remount,bind,{access} volume");
        let script = format!("{binds} && touch started && exec sleep infinity");
        let process = background(format!("mkdir -p volume; exec unshare --mount --propagation slave sh -c '{script}'"));
        wait_until("it has started", || fs::remove_file("started").is_ok());
        Self(process)
    }

    fn run(&self, uid: u32, script: &str) -> Run {
        let variables = "TF_PLUGIN_CACHE_DIR=/tmp/volume/cache PATH=/tmp/volume/bin:$PATH";
        let script = as_user(uid, &format!("cd /tmp; export HOME=/tmp/{uid} {variables}; {script}"));
        sh(format!("nsenter --mount --target {} sh -c {}", self.0.pid(), shlex::try_quote(&script).unwrap()))
    }
}

fn volumes_share_one_download_and_read_only_ones_change_nothing() {
    let (_driver, registry) = (start_node(), Registry::public());
    let ((package, _), (other, _)) = (registry.everywhere("demo", "1.0.0"), registry.everywhere("other", "1.0.0"));
    let clients = format!(" {},\r\n{}", terraform().to_uppercase(), tofu());
    let start = |pod: &str, namespace: &str, pointer: &str, value: Value| {
        publish(&with(with(request(pod, namespace), "context/clients", &*clients), pointer, value)).ok();
        Container::of(pod)
    };
    let writer = start("writer", "ci-1", "readonly", false.into());
    let readers = [
        start("asks", "trusted", "readonly", true.into()),
        start("mode", "trusted", "capability/access/mode", 3.into()),
        start("stranger", "ci", "readonly", false.into()),
    ];
    project_of("1001", &[&package]);
    sh("chown -R 1001 1001").ok();
    writer.run(1001, &init(terraform(), "1001")).ok();
    assert_eq!((registry.downloads(), published()), (1, vec![package.path()]));

    for (client, kind) in [terraform(), tofu()].into_iter().flat_map(|client| LOCK_KINDS.map(|kind| (client, kind))) {
        sh("rm -rf 1002").ok();
        project_of("1002", &[&package]);
        kind.make(client, "1002");
        let before = registry.downloads();
        sh("chown -R 1002 1002").ok();
        readers[0].run(1002, &init(client, "1002")).ok();
        let ran = readers[0].run(1002, "1002/.terraform/providers/*/*/*/*/*/terraform-provider-demo").ok();
        assert_eq!((ran.as_str(), registry.downloads()), ("demo 1.0.0", before), "{client} {kind:?}");
    }
    project_of("0", &[&other]);
    for reader in &readers {
        sh("rm -rf 0/.terraform*").ok();
        reader.run(0, &init(terraform(), "0")).says(&["leaving it in the working directory", "csi.installNamespaces"]);
        for path in ["cache/.providerfs-inbox", "cache/a.lock", "bin/a", "wrapper/providerfs"] {
            reader.run(0, &format!("touch volume/{path}")).fails(&["Read-only file system"]);
        }
    }
    sh("rm -r 0/.terraform*").ok();
    writer.run(0, "touch volume/wrapper/a").fails(&["Read-only file system"]);
    assert_eq!(generation(), 1);
    // That is the remedy. Being root earns the package no better rank.
    writer.run(0, &init(terraform(), "0")).ok();
    assert_eq!(list().iter().map(|package| &package["rank"]).collect::<Vec<_>>(), ["installed"; 2]);
}

/// Requires that the reader gets what the writer has installed, and that neither kind of client adds anything.
fn assert_only_the_writer_installs(writer: &Container, reader: &Container) {
    let registry = Registry::public();
    let ((package, _), (other, _)) = (registry.everywhere("demo", "1.0.0"), registry.everywhere("other", "1.0.0"));
    project_of("1001/old", &[&package]);
    project_of("1001/new", &[&other]);
    sh("chown -R 1001 1001").ok();
    writer.run(1001, &init(terraform(), "1001/old")).ok();
    reader.run(1001, &format!("rm -r 1001/old/.terraform*; {}", init(terraform(), "1001/old"))).ok();
    assert_eq!(registry.downloads(), 1);

    let bare =
        |client: &str| format!("rm -rf 1001/new/.terraform*; {}", init(&format!("/tmp/bin/{client}"), "1001/new"));
    for client in [terraform(), tofu()] {
        reader.run(1001, &bare(client)).fails(&["read-only file system"]);
    }
    assert_logged(&["volume is mounted read-only", "remove its readOnly"]);
    reader.run(1001, &init(terraform(), "1001/new")).says(&["leaving it in the working directory", "readOnly"]);
    assert_eq!(
        reader.run(1001, "1001/new/.terraform/providers/*/*/*/*/*/terraform-provider-other").ok(),
        "other 1.0.0"
    );
    assert_eq!((published(), generation()), (vec![package.path()], 1));
    writer.run(1001, &bare(terraform())).ok();
    assert_eq!(published().len(), 2);
}

fn a_volume_that_a_container_mounts_read_only_changes_nothing() {
    let _driver = start_node();
    publish(&with(request("a", "trusted"), "context/clients", terraform())).ok();
    // Some runtimes leave a writable volume's flag as they find it.
    assert_has(&sh(format!("findmnt -no VFS-OPTIONS {}", target("a"))).ok(), &["rw,"]);
    assert_only_the_writer_installs(&Container::of("a"), &Container::with(&target("a"), "ro"));
}

fn so_does_a_host_path_that_is_mounted_read_only() {
    need_root();
    need_fuse();
    sh(format!("mkdir shared cache && providerfs wrap shared/bin --name {}", terraform())).ok();
    sh("mount --make-rshared /").ok();
    // The test's own commands look for the mount at its usual path.
    sh("providerfs mount --allow-install any shared/cache && mount --bind shared/cache cache").ok();
    assert_only_the_writer_installs(&Container::with("shared", "rw"), &Container::with("shared", "ro"));
}

fn an_old_client_that_cannot_install_runs_no_unchecked_package() {
    let (_driver, registry) = (start_node(), Registry::public());
    let ((package, _), old) = (registry.everywhere("demo", "1.0.0"), tool("terraform-1.3.9"));
    for (pod, namespace) in [("writer", "trusted"), ("stranger", "other")] {
        publish(&with(request(pod, namespace), "context/clients", old)).ok();
    }
    ["1001", "1002"].iter().for_each(|directory| project_of(directory, &[&package]));
    sh("chown -R 1001 1001 && chown -R 1002 1002").ok();
    Container::of("writer").run(1001, &init(old, "1001")).ok();
    let readers = [Container::of("stranger"), Container::with(&target("writer"), "ro")];
    let init_in = |reader: &Container, client: &str| {
        reader.run(1002, &format!("rm -rf 1002/.terraform*; {}", init(client, "1002")))
    };
    let bare = format!("/tmp/bin/{old}");
    for reader in &readers {
        init_in(reader, &bare).fails(&["read-only file system"]);
        // One remedy is the wrapper, which checks the package against the source.
        let before = registry.downloads();
        init_in(reader, old).ok();
        assert_eq!(registry.downloads(), before);
    }
    // The other is that the store's owner vouches for it.
    sh("providerfs fetch acme/demo@1.0.0").ok();
    let before = registry.downloads();
    readers.iter().for_each(|reader| _ = init_in(reader, &bare).ok());
    assert_eq!(registry.downloads(), before);
}

fn repeated_and_reordered_calls_are_harmless() {
    let driver = start_node();
    assert_eq!(call("Node/NodeGetInfo", &json!({})).json()["node"], "lab");
    assert_eq!(call("Identity/GetPluginInfo", &json!({})).json()["name"], "providerfs");
    assert_refused(call("Node/NodeStageVolume", &json!({})), "Unimplemented", "inline volumes");
    unpublish("a");
    let wanted = request("a", "trusted");
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| publish(&wanted).ok()))));
    let mounts = volume_mounts();
    assert_eq!((mounts.len(), sh(format!("ls {}/bin", target("a"))).ok().as_str()), (3, "providerfs\nterraform"));

    for (pointer, value) in [("readonly", json!(true)), ("id", json!("b")), ("context/clients", json!("tofu"))] {
        assert_refused(publish(&with(wanted.clone(), pointer, value)), "AlreadyExists", "other settings");
    }
    call("Node/NodeUnpublishVolume", &json!({"id": "b", "target": target("a")})).ok();
    // A later driver with other rules finds the volume, and leaves it its right.
    signal(driver.pid(), Signal::SIGKILL);
    let _ = driver.wait();
    let _driver = background(format!("exec {DRIVER}"));
    wait_until("it answers", || publish(&wanted).code == 0);
    assert_eq!(volume_mounts(), mounts);

    // This is what a driver leaves that is killed while it publishes.
    sh(format!("umount {0}/cache {0}/wrapper", target("a"))).ok();
    publish(&wanted).ok();
    assert_eq!(volume_mounts().len(), 3);
    unpublish("a");
    unpublish("a");
    fs::remove_dir("kubelet/pods/a").unwrap();
    assert_refused(publish(&wanted), "FailedPrecondition", "its pod has gone");
    assert_eq!((volume_mounts(), self::mounts()), (vec![], 1));
}

fn a_bad_request_is_refused_and_leaves_nothing() {
    prepare_node();
    let driver = start_driver("");
    let good = with(request("a", "trusted"), "secrets/token", "hush");
    assert_refused(publish(&good), "Unavailable", "not mounted yet");
    mount("--allow-other");
    wait_until("it has the connection", || has_connection(&driver));
    let many: Vec<String> = (0..65).map(|minor| format!("terraform1.{minor}")).collect();
    for (pointer, value, cause) in [
        ("id", json!(""), "id is missing"),
        ("target", json!(""), "csi.kubeletDir"),
        ("target", json!("/tmp/kubelet/pods"), "csi.kubeletDir"),
        ("target", json!("/tmp/kubelet/pods/../../home"), "csi.kubeletDir"),
        ("capability", Value::Null, "a filesystem"),
        ("capability", json!({"block": {}}), "a filesystem"),
        ("context", json!({}), "podInfoOnMount"),
        ("context/readOnly", json!("true"), "remove it from volumeAttributes"),
        ("context/x\nforged", json!(""), "no attribute"),
        ("context/clients", json!("terraform1/../../x"), "terraform, tofu and tflint"),
        ("context/clients", json!("sh"), "terraform, tofu and tflint"),
        ("context/clients", json!(many.join(",")), "up to 64"),
    ] {
        assert_refused(publish(&with(good.clone(), pointer, value)), "InvalidArgument", cause);
    }
    sh("ln -s /tmp/home kubelet/pods/link && ln -s /tmp/home kubelet/pods/a/link").ok();
    assert_refused(publish(&with(good.clone(), "target", target("link"))), "FailedPrecondition", "has gone");
    assert_refused(publish(&with(good.clone(), "target", "/tmp/kubelet/pods/a/link")), "Internal", "File exists");
    assert_eq!((volume_mounts(), sh("ls kubelet/pods/a").ok().as_str()), (vec![], "link"));

    // Somebody else's mount is neither covered nor removed.
    sh(format!("mkdir {0} && mount -t tmpfs other {0}", target("a"))).ok();
    assert_refused(publish(&good), "AlreadyExists", "another mount");
    unpublish("a");
    sh(format!("umount {}", target("a"))).ok();
    publish(&good).ok();
    unpublish("a");
    signal(driver.pid(), Signal::SIGTERM);
    let log = driver.wait().exits(0).err;
    assert!(log.contains("may install") && !log.contains("hush") && !log.contains("\nforged"), "{log}");
}

fn a_pod_gets_each_new_mount_and_loses_none_to_another_pod() {
    let package = Package::new("demo", "1.0.0", program("")).import();
    let driver = start_node();
    for (pod, namespace) in [("stays", "other"), ("first", "trusted"), ("second", "trusted"), ("third", "trusted")] {
        publish(&request(pod, namespace)).ok();
    }
    let (container, licence) = (Container::of("stays"), format!("cat volume/cache/{}/LICENSE", package.path()));
    let in_first = format!("{}/cache/{}/terraform-provider-demo", target("first"), package.path());
    let mut running = Puppet::run(&in_first).unwrap();
    unpublish("first");
    assert_eq!((running.must(&["hash", "/proc/self/exe"]), mounts()), (sha256(&program("")), 1));
    container.run(1001, &licence).ok();

    // While there is no server, a call on the cache would wait.
    kill_supervisor_and_server();
    unpublish("second");
    publish(&request("second", "trusted")).ok();
    signal(driver.pid(), Signal::SIGKILL);
    let _ = driver.wait();
    container.run(1001, &licence).fails(&["not connected"]);
    let _driver = start_driver("");
    unpublish("third");
    assert_refused(publish(&request("third", "trusted")), "Unavailable", "not mounted yet");

    mount("--allow-install any");
    wait_until("the pod has the new mount", || container.run(1001, &licence).code == 0);
    container.run(0, "touch volume/cache/a.lock").fails(&["Read-only file system"]);
    publish(&request("third", "trusted")).ok();
    sh(format!("touch {}/cache/a.lock", target("second"))).ok();
    assert_eq!(volume_mounts().len(), 9);
}

fn two_drivers_take_turns_and_keep_the_connection() {
    let package = Package::small("demo", "1.0.0").import();
    let old = start_node();
    publish(&request("a", "trusted")).ok();
    kill_supervisor_and_server();
    let mut waiting = background(format!("cat {}/cache/{}/LICENSE", target("a"), package.path()));
    signal(old.pid(), Signal::SIGTERM);
    // It stays for as long as it is needed.
    for _ in 0..5 {
        publish(&request("b", "trusted")).ok();
        unpublish("b");
    }
    let new = start_driver("--ready-port 9743");
    let is_ready = || std::net::TcpStream::connect("127.0.0.1:9743").is_ok();
    wait_until("the new one is ready", is_ready);
    assert!(has_connection(&new));
    old.wait().says(&["answering the kubelet"]);
    wait_until("the new one answers", || publish(&request("b", "trusted")).code == 0);
    assert!(waiting.is_running());
    mount("--allow-install any");
    waiting.wait().ok();

    fs::remove_file(SOCKET).unwrap();
    wait_until("the socket is back", || call("Identity/Probe", &json!({})).code == 0);
    assert_eq!(sh(format!("stat -c %a {SOCKET}")).ok(), "600");
    ["a", "b"].into_iter().for_each(unpublish);
    unmount();
    wait_until("it is ready no longer", || !is_ready());
    signal(new.pid(), Signal::SIGTERM);
    new.wait().ok();
    assert!(!fs::exists(SOCKET).unwrap());
}

fn bad_settings_fail_at_the_start() {
    prepare_node();
    for (flag, remedy) in [("--name a:b", "lowercase"), ("--install-namespace a,,b", "a namespace's name")] {
        assert_has(&sh(format!("{DRIVER} {flag}")).exits(2).err, &[remedy]);
    }
    sh(DRIVER.replace("dir kubelet", "dir home")).fails(&["no directory /tmp/home/pods", "--root-dir"]);
    sh(format!("unshare --mount {DRIVER}")).fails(&["no pod would see", "Bidirectional"]);
    sh(format!("setpriv --bounding-set -sys_admin {DRIVER}")).fails(&["cannot bind", "privileged"]);
}
