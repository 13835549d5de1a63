//! Awkward projects. Their scripts run in the project, with the client in `$TF` and its registry in `$HOST`.
//!
//! `acme/a` has the versions 1.0.0, 1.1.0, 2.0.0 and 2.1.0-beta1, and `acme/b` has 1.0.0.

/// What the wrapper is expected to do.
#[derive(Clone, Copy)]
pub enum Wrapper {
    /// It leaves nothing to the client, and with a full store nothing is downloaded.
    Saves,
    /// It says nothing, because the client fails and says why, or keeps a copy of the project's own package.
    IsSilent,
    /// It says, with these words, why the client does the work.
    Leaves(&'static str),
}

pub struct Case {
    pub name: &'static str,
    pub files: Vec<(&'static str, String)>,
    /// The body of the CLI configuration's `provider_installation`.
    pub methods: Option<&'static str>,
    /// What has happened to the project so far, with the bare client and no cache.
    pub before: String,
    pub command: &'static str,
    pub passes: bool,
    /// A bare client adds no `zh:` to an entry whose package it finds in the cache, so a full store is compared with a full cache.
    pub differs_when_warm: bool,
    pub wrapper: Wrapper,
}

const FULL_LOCK: &str = "$TF providers lock -platform=$PLATFORM";
const MAC_LOCK: &str = "$TF providers lock -platform=darwin_arm64";
const REMOTE_MODULE: &str = "module \"remote\" {\n  source = \"git::file:///tmp/module\"\n}\n";
const ODD_SYNTAX: &str =
    "locals {\n  a = { for k in [] : k => true ? 1 :\n  2 }\n  b = <<EOT\n${join(\"}\",\n[])}\nEOT\n  c = 1e400\n}\n";
const PACKED: &str = "filesystem_mirror {\npath = \"/tmp/packed\"\n}";
const NETWORK: &str = "network_mirror {\nurl = \"https://localhost/mirror/\"\n}";

/// Requires providers of `acme`, each with a constraint unless that is empty.
pub fn needs(providers: &[(&str, &str)]) -> String {
    let line = |(name, constraint): &(&str, &str)| {
        let version = if constraint.is_empty() { String::new() } else { format!(", version = \"{constraint}\"") };
        format!("    {name} = {{ source = \"acme/{name}\"{version} }}\n")
    };
    format!("terraform {{\n  required_providers {{\n{}  }}\n}}\n", providers.iter().map(line).collect::<String>())
}

/// By default it needs `a` and `b`, has no lock file, runs `init` and passes.
fn case(name: &'static str) -> Case {
    Case {
        name,
        files: vec![("main.tf", needs(&[("a", "~> 1.0"), ("b", "")]))],
        methods: None,
        before: String::new(),
        command: "$TF init",
        passes: true,
        differs_when_warm: false,
        wrapper: Wrapper::Saves,
    }
}

impl Case {
    fn file(mut self, name: &'static str, text: impl Into<String>) -> Self {
        self.files.push((name, text.into()));
        self
    }

    fn needs(self, providers: &[(&str, &str)]) -> Self {
        self.file("main.tf", needs(providers))
    }

    fn after(self, step: &str) -> Self {
        Self { before: format!("{}{step}\n", self.before), ..self }
    }

    fn from(self, methods: &'static str) -> Self {
        Self { methods: Some(methods), ..self }
    }

    fn runs(self, command: &'static str) -> Self {
        Self { command, ..self }
    }

    fn fails(self) -> Self {
        Self { passes: false, wrapper: Wrapper::IsSilent, ..self }
    }

    fn leaves(self, why: &'static str) -> Self {
        Self { wrapper: Wrapper::Leaves(why), ..self }
    }

    /// It is locked to `a` 1.0.0, although 1.1.0 is allowed by now.
    fn with_old(self, lock: &str) -> Self {
        self.after("sed -i 's/~> 1.0/~> 1.0.0/' main.tf").after(lock).after("sed -i 's/~> 1.0.0/~> 1.0/' main.tf")
    }
}

pub fn all() -> Vec<Case> {
    [lock_files(), configurations(), command_lines(), sources()].into_iter().flatten().collect()
}

fn lock_files() -> Vec<Case> {
    let other_hashes = "sed -i -E 's/\"h1:..../\"h1:AAAA/; s/\"zh:..../\"zh:0000/' $LOCK";
    vec![
        case("no lock file"),
        case("a full lock file").after(FULL_LOCK),
        case("a Mac lock").after(MAC_LOCK),
        case("an empty lock file").after("touch $LOCK"),
        Case {
            differs_when_warm: true,
            ..case("only this platform's h1").after(FULL_LOCK).after("sed -i /zh:/d $LOCK")
        },
        case("only zh").after(MAC_LOCK).after("sed -i /h1:/d $LOCK"),
        case("no hashes").after(MAC_LOCK).after("sed -i '/hashes/,/]/d' $LOCK"),
        case("only a Mac's h1").after(MAC_LOCK).after("sed -i /zh:/d $LOCK").fails(),
        case("another package's hashes").after(FULL_LOCK).after(other_hashes).fails(),
        case("a hash of a later scheme").after(MAC_LOCK).after("sed -i 's/hashes = \\[/&\"h9:later\",/' $LOCK"),
        case("a full lock file with CRLF and a comment")
            .after(FULL_LOCK)
            .after("sed -i '1i# ours' $LOCK; sed -i 's/$/\\r/' $LOCK"),
        case("a Mac lock with a BOM and CRLF").after(MAC_LOCK).after("sed -i '1s/^/\\xef\\xbb\\xbf/; s/$/\\r/' $LOCK"),
        case("a Mac lock behind a symlink").after(MAC_LOCK).after("mv $LOCK shared.hcl; ln -s shared.hcl $LOCK"),
        case("a Mac lock of mode 600").after(MAC_LOCK).after("chmod 600 $LOCK"),
        case("a merge conflict")
            .after(FULL_LOCK)
            .after("echo '<<<<<<< HEAD' >>$LOCK")
            .fails()
            .leaves(".terraform.lock.hcl:"),
        case("a full lock file with old constraints").with_old(FULL_LOCK),
        case("a Mac lock with old constraints").with_old(MAC_LOCK),
        case("a locked version that is no longer allowed")
            .after(MAC_LOCK)
            .after("sed -i 's/~> 1.0/2.0.0/' main.tf")
            .fails(),
        case("a provider that is not locked yet")
            .needs(&[("a", "~> 1.0")])
            .with_old(FULL_LOCK)
            .after("echo 'resource \"implied_thing\" \"x\" {}' >more.tf"),
        case("a Mac lock with a provider too many").after(MAC_LOCK).after("sed -i /acme.b/d main.tf"),
        case("a lock file, and no provider at all").after(FULL_LOCK).after("echo >main.tf"),
        case("a working directory with copies").after("$TF init"),
        case("a working directory, and its lock file deleted").after("$TF init; rm $LOCK"),
        case("a working directory with dead links")
            .after("mkdir /tmp/old; TF_PLUGIN_CACHE_DIR=/tmp/old $TF init; rm -r /tmp/old"),
        case("a second init").after(MAC_LOCK).runs("$TF init && $TF init"),
    ]
}

fn configurations() -> Vec<Case> {
    let json = r#"{"terraform": {"required_providers": {"a": {"source": "ACME/a", "version": "< 1.1"}}}}"#;
    let state = r#"{"version": 4, "terraform_version": "1.3.0", "serial": 1, "lineage": "x", "resources": [{"mode": "managed",
        "type": "b_thing", "name": "x", "provider": "provider[\"HOST/acme/b\"]", "instances": [{"attributes": {}}]}]}"#;
    vec![
        case("no constraint").needs(&[("a", "")]),
        case("a computed constraint").needs(&[("a", "${\"< 2.0\"}")]).after(MAC_LOCK),
        case("a prerelease").needs(&[("a", "2.1.0-beta1")]),
        case("an excluded version").needs(&[("a", ">= 1.0, != 2.0.0, <3")]),
        case("a provider for one platform").needs(&[("alone", "")]),
        case("an implied provider")
            .file("main.tf", "resource \"implied_thing\" \"x\" {}\ndata \"terraform_remote_state\" \"y\" {}\n"),
        case("a version in a provider block").file("old.tf", "provider \"a\" {\n  version = \"1.0.0\"\n}\n"),
        case("an override file").file("z_override.tf", needs(&[("a", "2.0.0")])),
        case("a JSON file").file("main.tf", "").file("main.tf.json", json),
        case("a .tofu file").file("main.tofu", needs(&[("a", "2.0.0")])),
        case("a BOM, CRLF and comments")
            .file("main.tf", format!("\u{feff}/* a */ // b\n{}", needs(&[("a", "1.0")])).replace('\n', "\r\n")),
        case("a local module")
            .file("call.tf", "module \"local\" {\n  source = \"./m\"\n}\n")
            .file("m/main.tf", needs(&[("a", "< 1.1.0")])),
        case("a remote module that narrows the choice").file("call.tf", REMOTE_MODULE),
        case("a remote module, and a Mac lock")
            .file("main.tf", REMOTE_MODULE)
            .after(&format!("$TF get; {MAC_LOCK}; rm -r .terraform")),
        case("a remote module, and -upgrade").file("call.tf", REMOTE_MODULE).runs("$TF init -upgrade"),
        case("a remote module that is missing")
            .file("call.tf", REMOTE_MODULE.replace("/tmp/module", "/tmp/none"))
            .fails(),
        case("a provider that only the state needs")
            .after(MAC_LOCK)
            .file("terraform.tfstate", state)
            .after("sed -i /acme.b/d main.tf; sed -i s/HOST/$HOST/ terraform.tfstate"),
        case("a provider with a constraint, that only the state needs now")
            .needs(&[("a", ""), ("b", "~> 1.0")])
            .after(MAC_LOCK)
            .file("state", state)
            .after("sed -i /acme.b/d main.tf; sed s/HOST/$HOST/ state >terraform.tfstate"),
        case("a provider that is running already").after(MAC_LOCK).runs(
            r#"TF_REATTACH_PROVIDERS='{"acme/b": {"Protocol": "grpc", "Addr": {"Network": "unix", "String": "/none"}}}' $TF init"#,
        ),
        case("a provider that only the state names")
            .needs(&[("a", "")])
            .after(FULL_LOCK)
            .file("state", state)
            .after("sed s/HOST/$HOST/ state >terraform.tfstate"),
        case("a provider that only an import block names")
            .file("import.tf", "import {\n  to = implied_thing.x\n  id = \"1\"\n}\n")
            .after("case $TF in *-1.3.*) rm import.tf; esac"),
        case("a provider that only a test file names")
            .file("a.tftest.hcl", "provider \"implied\" {}\nrun \"r\" {\n  command = plan\n}\n"),
        case("a version in a test file, and a Mac lock")
            .needs(&[("a", "")])
            .file("a.tftest.hcl", "provider \"a\" {\n  version = \"~> 1.0\"\n}\n")
            .after("case $TF in terraform*) rm a.tftest.hcl; esac")
            .after("$TF init; rm -r .terraform; sed -i /h1:/d $LOCK"),
        case("a provider that only a remote module names").file("main.tf", REMOTE_MODULE),
        case("a remote module, and -var-file")
            .file("call.tf", REMOTE_MODULE)
            .file("x.tfvars", "")
            .runs("$TF init -var-file=x.tfvars"),
        case("expressions that only the clients' parser reads").file("odd.tf", ODD_SYNTAX),
        case("a lock file, and no configuration").after(MAC_LOCK).after("rm main.tf"),
        case("a syntax error").file("bad.tf", "resource {{").fails(),
        case("a backend that does not exist")
            .after(MAC_LOCK)
            .file("backend.tf", "terraform {\n  backend \"none\" {}\n}\n")
            .fails(),
        case("a client that is too old")
            .after(MAC_LOCK)
            .after("echo 'terraform { required_version = \">= 9\" }' >new.tf")
            .fails(),
        case("an empty directory").after("rm main.tf"),
    ]
}

fn command_lines() -> Vec<Case> {
    vec![
        case("-upgrade with no lock file").runs("$TF init -input=false -upgrade"),
        case("-upgrade of a Mac lock").with_old(MAC_LOCK).runs("$TF init -upgrade"),
        case("-upgrade of a working directory").with_old("$TF init").runs("$TF init --upgrade=true"),
        case("-upgrade in a variable").with_old(FULL_LOCK).runs("TF_CLI_ARGS_init='-upgrade -backend=false' $TF init"),
        case("-chdir").after(MAC_LOCK).runs("cd / && $TF -chdir=tmp/p init"),
        case("-chdir, TF_DATA_DIR and no lock file").runs("cd / && TF_DATA_DIR=data/here $TF -chdir=tmp/p init"),
        case("an absolute TF_DATA_DIR").after(FULL_LOCK).runs("TF_DATA_DIR=/tmp/p/elsewhere $TF init"),
        case("readonly with a full lock file").after(FULL_LOCK).runs("$TF init -lockfile=readonly"),
        case("readonly with a Mac lock").after(MAC_LOCK).runs("$TF init -lockfile=readonly").leaves("providerfs lock"),
        case("readonly with no lock file").runs("$TF init -lockfile=readonly").fails(),
        case("-plugin-dir").runs("$TF init -plugin-dir=/tmp/packed").leaves("-plugin-dir"),
        case("-from-module")
            .after("rm main.tf")
            .runs("$TF init -from-module=git::file:///tmp/module")
            .leaves("-from-module"),
        case("-from-module with TF_DATA_DIR")
            .after("rm main.tf")
            .runs("TF_DATA_DIR=data $TF init -from-module=git::file:///tmp/module")
            .leaves("-from-module"),
        case("a flag that does not exist").runs("$TF init -nonsense").fails(),
        case("the cache in the CLI configuration").runs(
            "echo \"plugin_cache_dir = \\\"$TF_PLUGIN_CACHE_DIR\\\"\" >~/.terraformrc; TF_PLUGIN_CACHE_DIR= $TF init",
        ),
    ]
}

fn sources() -> Vec<Case> {
    vec![
        case("a provider that does not exist").needs(&[("a", ""), ("none", "")]).fails(),
        case("a version that does not exist").needs(&[("a", "9.0.0"), ("b", "")]).fails(),
        case("no build for this platform").needs(&[("mac", "")]).fails(),
        case("a zip that is not the signed one").needs(&[("a", ""), ("forged", "")]).fails(),
        case("a wrong signature").needs(&[("missigned", "")]).fails(),
        case("a network mirror").from(NETWORK),
        case("a network mirror, and a Mac lock").from(NETWORK).after(MAC_LOCK),
        case("a network mirror with hashes").from("network_mirror {\nurl = \"https://localhost/hashed/\"\n}"),
        case("a packed mirror").from(PACKED),
        case("a packed mirror, and a Mac lock").from(PACKED).after(MAC_LOCK),
        case("a mirror at a relative path, and -chdir")
            .from("filesystem_mirror {\npath = \"../packed\"\n}")
            .runs("cd / && $TF -chdir=tmp/p init"),
        case("an unpacked mirror").from("filesystem_mirror {\npath = \"/tmp/unpacked\"\n}"),
        case("a mirror for one provider").from(
            "filesystem_mirror {\npath = \"/tmp/packed\"\ninclude = [\"acme/a\"]\n}\ndirect {\nexclude = [\"acme/a\"]\n}",
        ),
        case("an unpacked mirror for one provider").from(
            "filesystem_mirror {\npath = \"/tmp/unpacked\"\ninclude = [\"acme/a\"]\n}\ndirect {\nexclude = [\"acme/a\"]\n}",
        ),
        Case {
            wrapper: Wrapper::IsSilent,
            ..case("the project's own mirror")
                .after("mkdir -p terraform.d/plugins/$HOST/acme; cp -r /tmp/packed/$HOST/acme/b terraform.d/plugins/$HOST/acme")
        },
        case("dev_overrides").from("dev_overrides {\n\"acme/b\" = \"/tmp/module\"\n}\ndirect {}"),
    ]
}
