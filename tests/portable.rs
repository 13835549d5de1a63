//! The tests of the real binary that need no namespaces, and so run on macOS too.
//!
//! A real client may only run cut off from the network, so a script stands in for it here.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// It answers as Terraform does, and otherwise runs the provider that the working directory links to.
const CLIENT: &str = r#"#!/bin/sh
case $1 in
version) printf 'Terraform v1.5.7\non PLATFORM\n' ;;
init) test -d "$TF_PLUGIN_CACHE_DIR/example.com/acme/demo/1.0.0/PLATFORM" ;;
*) .terraform/providers/example.com/acme/demo/1.0.0/PLATFORM/terraform-provider-demo ;;
esac
"#;

const PROVIDER: &str = "#!/bin/sh\necho demo\n";

struct Home {
    root: PathBuf,
    _directory: tempfile::TempDir,
}

impl Home {
    /// Its store has one provider, which its lock file names. The source is a directory, so that the wrapper asks no host.
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = Self { root: directory.path().canonicalize().unwrap(), _directory: directory };
        home.script("build/terraform-provider-demo", PROVIDER);
        fs::write(home.root.join("main.tf"), "").unwrap();
        home.run("providerfs import build --as example.com/acme/demo@1.0.0");
        let package = home.package();
        let platform = package["platform"].as_str().unwrap();
        home.add_mirror(platform);
        home.script("bin/terraform", &CLIENT.replace("PLATFORM", platform));
        let lock =
            format!("provider {} {{\n  version = \"1.0.0\"\n  hashes = [{}]\n}}\n", package["address"], package["h1"]);
        fs::write(home.root.join(".terraform.lock.hcl"), lock).unwrap();
        home
    }

    fn add_mirror(&self, platform: &str) {
        let (mirror, name) = (self.root.join("mirror"), format!("terraform-provider-demo_1.0.0_{platform}.zip"));
        let directory = mirror.join("example.com/acme/demo");
        fs::create_dir_all(&directory).unwrap();
        let mut zip = zip::ZipWriter::new(fs::File::create(directory.join(name)).unwrap());
        let options = zip::write::SimpleFileOptions::default().unix_permissions(0o755);
        zip.start_file("terraform-provider-demo", options).unwrap();
        zip.write_all(PROVIDER.as_bytes()).unwrap();
        zip.finish().unwrap();
        let config = format!("provider_installation {{\nfilesystem_mirror {{\npath = {mirror:?}\n}}\n}}\n");
        fs::write(self.root.join(".terraformrc"), config).unwrap();
    }

    fn script(&self, path: &str, text: &str) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // A file that this process has open for writing could be inherited by another test's child, and be busy.
        fs::write(path.with_extension("text"), text).unwrap();
        self.run(&format!("cat {0}.text >{0} && rm {0}.text", path.display()));
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Requires success, and returns both outputs.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        let own = Path::new(env!("CARGO_BIN_EXE_providerfs")).parent().unwrap();
        let path =
            std::env::join_paths([&self.root.join("bin"), own, Path::new("/usr/bin"), Path::new("/bin")]).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("exec 2>&1; {script}")]).current_dir(&self.root).env_clear();
        let output = shell.env("PATH", path).env("HOME", &self.root).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout).trim_end().to_owned();
        assert!(output.status.success(), "{script}\n{text}");
        text
    }

    fn package(&self) -> serde_json::Value {
        serde_json::from_str::<serde_json::Value>(&self.run("providerfs list --json")).unwrap()[0].clone()
    }
}

#[test]
fn the_platform_has_the_clients_name() {
    let home = Home::new();
    let system = home.run("uname").to_lowercase();
    assert!(home.package()["platform"].as_str().unwrap().starts_with(&format!("{system}_")));
}

#[test]
fn the_wrapper_links_to_a_shared_copy_and_replaces_it_when_damaged() {
    let home = Home::new();
    assert_eq!(home.run("providerfs run --no-mount -- sh -ec 'terraform init; terraform plan'"), "demo");
    let copy = home.package()["copy"].as_str().unwrap().to_owned();
    assert_eq!(home.run("readlink .terraform/providers/*/*/*/*/*"), copy);
    home.run(&format!("chmod u+w {copy}/*; echo damage >>{copy}/terraform-provider-demo; ! providerfs verify"));
    let said = home.run("providerfs run --no-mount -- terraform plan");
    assert!(said.contains("replaced the shared copy") && said.ends_with("\ndemo"), "{said}");
    home.run("providerfs verify && providerfs export out && out/*/*/*/*/*/terraform-provider-demo");
}

#[test]
fn a_lease_passes_to_the_client_and_ends_with_it() {
    let home = Home::new();
    home.run("providerfs run --no-mount -- terraform init");
    let collect = "providerfs gc --max-size 0 --min-idle 0s";
    home.script("bin/tofu", &format!("#!/bin/sh\n{collect}\n"));
    assert!(home.run("providerfs run --no-mount -- tofu plan").contains("is open or running"));
    assert!(home.run(collect).contains("collected example.com/acme/demo"));
}

#[cfg(not(target_os = "linux"))]
#[test]
fn the_mounts_commands_explain_themselves() {
    let home = Home::new();
    for command in ["mount --allow-other here", "unmount", "reload", "status --json", "ps", "run --require-mount true"]
    {
        assert!(home.run(&format!("! providerfs {command}")).contains("the mount needs Linux"), "{command}");
    }
    assert!(home.run("providerfs run --max-size 1G -- terraform init").contains("wrapper alone"));
}
