//! The tools that people use on a cache, against a plain directory.

use std::collections::BTreeSet;

use libc::EROFS;

use crate::support::harness::{NOBODY, need_program, open_fuse_to_everybody};
use crate::support::*;

tests![
    every_difference_from_a_plain_cache_is_in_the_manual: ALL,
    a_copy_of_the_mount_is_a_cache_that_clients_can_write: ALL,
    a_lock_file_makes_others_wait: ANY,
    whoever_may_install_finds_the_cache_writable: ANY,
    a_backup_is_quiet_and_no_use: ANY,
    each_refusal_has_a_remedy_that_works: ANY,
    terragrunt_installs_tflint_plugins_in_its_own_process: ANY,
    whoever_is_kept_out_learns_why: ANY,
    a_read_only_mount_is_an_overlays_lower_layer: BOTH,
];

/// Each runs in an empty directory. `C` is the cache, `P` a package in it and `X` that package's executable.
const COMMANDS: [&str; 56] = [
    "ls -A $C",
    "cd $C && ls -R",
    "cd $C && find . -printf '%y %m %u %g %p\\n' | sort",
    "cd $C && find . -type f -printf '%s %p\\n' | sort",
    "find $C -type f -perm -u+x | wc -l",
    "find $C -type d -empty -o -type l",
    "stat -c %h $P",
    "stat -c %h $X",
    "test $(stat -c %i $X) = $(stat -c %i $X)",
    "du -s $C >/dev/null && du -sb $X | cut -f1",
    "df $C >/dev/null",
    "test -d $C && test -r $C && test -w $C && test -x $C",
    "test -r $X && test -w $X && test -x $X",
    "test -x $P/LICENSE",
    "sha256sum <$X",
    "grep -rh freely $C",
    "diff -r $C $SOUND",
    "$X",
    "realpath $X >/dev/null",
    "mkdir -p $C $P",
    "cp -r $C copy && echo more >>copy/$NAME/LICENSE && rm -r copy",
    "cp -a $C copy && diff -r copy $SOUND",
    "install $X here && ./here",
    "tar -cf all.tar -C $C . && tar -xf all.tar && echo more >>$NAME/LICENSE && tar -tf all.tar | sort",
    "rsync -a $C/ copy && diff -r copy $SOUND && rsync -ai $C/ copy",
    "ln -s $P link && link/terraform-provider-demo",
    "chmod +x $X",
    "chmod 755 $C $P $X",
    "chmod -R u+w $C",
    "chmod -R a+rX $C",
    "chown -R $(id -u):$(id -g) $C",
    "chgrp $(id -g) $X",
    "flock $C echo turn",
    "flock $X echo turn",
    "flock $C/.turn echo turn",
    "flock $C/.turn flock -n $C/.turn true",
    "exec 9>$P.lock && flock 9 && echo turn",
    "touch $C/.probe && test -f $C/.probe && rm $C/.probe && test ! -e $C/.probe",
    "rm $(mktemp -p $C)",
    "rm -f $C/missing",
    "chmod -R g+w $C",
    "chmod -x $X",
    "touch $X",
    "echo more >>$P/LICENSE",
    "cp /bin/true $X",
    "rm -rf $P",
    "mv $P $P.old",
    "ln $X hard",
    "mkdir $C/other",
    "tar -xf $ARCHIVE -C $C",
    "rsync -a $MORE/ $C",
    "ln -s /tmp $C/link",
    "echo text >$C/notes",
    "touch $C/.turn && ls -A $C",
    "find $C -type d -mtime +7",
    "cat $C/missing",
];

fn every_difference_from_a_plain_cache_is_in_the_manual() {
    need_program("rsync", "rsync");
    let package = Package::small("demo", "1.0.0").with("docs/page", 0o644, "text");
    package.unpack_into("sound");
    Package::small("other", "1.0.0").unpack_into("more");
    sh("find sound -exec touch -d '30 days ago' {} + && tar -cf more.tar -C more . && cp -a sound cache").ok();
    mount("");
    let run = |cache: &str, command: &str| {
        let (name, others) = (package.path(), "SOUND=/tmp/sound MORE=/tmp/more ARCHIVE=/tmp/more.tar");
        let places = format!("NAME={name} C=/tmp/{cache} P=/tmp/{cache}/{name}; X=$P/terraform-provider-demo {others}");
        sh("rm -rf plain work && cp -a sound plain && mkdir work").ok();
        let run = sh(format!("{places}; cd work; {command}"));
        (run.code == 0, run.out.replace(&format!("/tmp/{cache}"), ""))
    };
    let different: BTreeSet<&str> =
        COMMANDS.into_iter().filter(|command| run("plain", command) != run("cache", command)).collect();
    let page = read("source/docs/semantics.md");
    let table = page.split("## Differences from a plain directory").nth(1).unwrap().split("\n## ").next().unwrap();
    let rows = table.lines().filter(|line| line.starts_with("| `")).map(|row| row.split(" | ").collect::<Vec<_>>());
    let rows = rows.inspect(|cells| assert!(cells.len() == 3 && cells[2].len() > 20, "{cells:?} gives no reason"));
    let listed: BTreeSet<&str> = rows.flat_map(|cells| cells[0].split('`').skip(1).step_by(2)).collect();
    assert_eq!(different, listed);
    assert_eq!((tree("cache"), generation()), (tree("sound"), 1));
}

fn a_copy_of_the_mount_is_a_cache_that_clients_can_write() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    install_from_directory("/tmp/imported");
    sh("cp -r cache copied && mkdir untarred && tar -c -C cache . | tar -x -C untarred").ok();
    for copy in ["copied", "untarred"] {
        project_of(&format!("p/{copy}"), &[&package]);
        sh(format!("export TF_PLUGIN_CACHE_DIR=/tmp/{copy}; {}", init(terraform(), &format!("p/{copy}")))).ok();
    }
}

fn a_lock_file_makes_others_wait() {
    let package = Package::small("demo", "1.0.0");
    package.pack_into("mirror");
    install_from_directory("/tmp/mirror");
    project_of("p", &[&package]);
    mount("");
    let holder = background(format!(
        "flock cache/.turn sh -c 'touch held; until [ -e go ]; do sleep 0.02; done; {}'",
        init(terraform(), "p")
    ));
    wait_until("it has its turn", || fs::exists("held").unwrap());
    sh("flock --verbose --nonblock cache/.turn true").fails(&["failed to get lock"]);
    kill_server();
    sh("flock --verbose --nonblock cache/.turn true").fails(&["failed to get lock"]);
    write("go", "");
    holder.wait().ok();
    sh("flock cache/.turn true").ok();
    assert_eq!((published(), counter("refusals")), (vec![package.path()], 0));
    sh("for n in $(seq 1030); do true >cache/$n.lock || exit 1; done").fails(&["Too many open files"]);
    sh("rm cache/1.lock && true >cache/another.lock").ok();
}

fn whoever_may_install_finds_the_cache_writable() {
    need_root();
    mount("--allow-install 1001");
    for script in ["test -w cache", "flock cache/$$.lock true"] {
        assert_eq!([1001, 1002].map(|uid| sh(as_user(uid, script)).code == 0), [true, false], "{script}");
    }
}

fn a_backup_is_quiet_and_no_use() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    for round in 0..3 {
        sh("ls -lR cache").ok();
        Package::small("other", &format!("{round}.0.0")).import();
        assert_eq!(sh("tar -cf backup.tar cache && cp -r cache copy").exits(0).err, "");
    }
    sh(package.executable()).ok();
    wait_until("the start is recorded", || !sh("providerfs users").ok().is_empty() && status()["open_files"] == 0);
    let used: Vec<_> =
        list().into_iter().filter(|row| !row["last_used"].is_null()).map(|row| row["path"].clone()).collect();
    assert_eq!(used, [package.path()]);
}

fn each_refusal_has_a_remedy_that_works() {
    let package = Package::small("demo", "1.0.0");
    package.unpack_into("plain");
    mount("");
    let last_reason = || status()["refusals"][0]["reason"].as_str().unwrap().to_owned();
    for script in
        ["tar -c -C plain registry.terraform.io | tar -x -C cache", "mkdir cache/inner", "cp -r plain/* cache"]
    {
        assert_ne!(sh(script).code, 0);
        let log = read(status()["log"].as_str().unwrap());
        assert!(has(&log, "outside the mount and run `providerfs import`") && !log.contains("--installer"), "{log}");
    }
    sh(format!("providerfs import plain && {}", package.executable())).ok();

    sh("/bin/echo text >cache/notes").fails(&["Read-only"]);
    assert_has(&last_reason(), &["must stay empty", "outside the mount"]);
    assert!(!fs::exists("cache/notes").unwrap());
    sh("chmod 777 cache").fails(&["Read-only"]);
    assert_has(&last_reason(), &["--allow-install"]);

    let flat = format!("cache/{PLATFORM}/terraform-provider-null_v2.1.2_x4");
    assert_eq!(Puppet::named("terraform").extract(&flat, 0o755, b"old"), Err(EROFS));
    assert_has(&last_reason(), &["flat layout of Terraform 0.12", "0.13 or later", "plain TF_PLUGIN_CACHE_DIR"]);
    assert_eq!(Puppet::named("terragrunt").install(&Package::small("other", "1.0.0")), Err(EROFS));
    assert_has(&last_reason(), &["provider cache server", "TG_PROVIDER_CACHE_DIR outside the mount"]);
}

fn terragrunt_installs_tflint_plugins_in_its_own_process() {
    let upstream = Upstream::start();
    lint(&upstream.release_ruleset(program("")), "p");
    // The TFLint inside Terragrunt is older than that setting.
    sh("sed -i /^signature/d p/.tflint.hcl && echo 'config { force = true }' >>p/.tflint.hcl").ok();
    let hook = "before_hook \"tflint\" {\ncommands = [\"validate\"]\nexecute = [\"tflint\"]\n}";
    write("p/terragrunt.hcl", format!("terraform {{\n{hook}\n}}\n"));
    mount("");
    let (terragrunt, terraform) = (tool("terragrunt-0.85.1"), terraform());
    sh(format!("cd p && TFLINT_PLUGIN_DIR=/tmp/cache TG_TF_PATH={terraform} {terragrunt} validate")).ok();
    assert_eq!((&list()[0]["kind"], counter("refusals")), (&"tflint-plugin".into(), 0));
    assert!(list()[0]["origin"]["source"].as_str().unwrap().starts_with("terragrunt"));
}

fn whoever_is_kept_out_learns_why() {
    need_root();
    open_fuse_to_everybody();
    project_of("p", &[]);
    sh(format!(
        "echo user_allow_other >conf && mount --bind conf /etc/fuse.conf && providerfs wrap wrappers --name {}",
        terraform()
    ))
    .ok();
    let in_other_group = |script: &str| sh(format!("setpriv --reuid {NOBODY} --regid 100 --clear-groups {script}"));
    sh(as_user(NOBODY, "providerfs mount")).ok();
    for command in ["status", "mount", "run true"] {
        in_other_group(&format!("providerfs {command}")).fails(&["made with group 65534", "newgrp", "--allow-other"]);
        sh(format!("providerfs {command}")).fails(&["uid 65534", "root and containers too", "--allow-other"]);
    }
    sh(format!("cd p && /tmp/wrappers/{} init", terraform())).says(&["does without a mount", "uid 65534"]);
    sh(as_user(NOBODY, "providerfs unmount && providerfs mount --allow-other")).ok();
    in_other_group("providerfs status").ok();
    sh("providerfs status").ok();
}

fn a_read_only_mount_is_an_overlays_lower_layer() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    install_from_directory("/tmp/imported");
    project_of("p", &[&package]);
    sh("mkdir layers merged && mount -t tmpfs none layers && mkdir layers/upper layers/work").ok();
    let overlay = |lower: &str| {
        let layers = format!("lowerdir=/tmp/{lower},upperdir=/tmp/layers/upper,workdir=/tmp/layers/work");
        sh(format!("mount -t overlay -o {layers} none merged")).ok();
    };
    let executable = package.executable().replace("cache", "merged");
    overlay("cache");
    sh(format!("cat {executable} {executable}")).fails(&["Stale file handle"]);
    sh("umount merged && providerfs mount --read-only view").ok();
    overlay("view");
    for _ in 0..3 {
        assert_eq!(sh(&executable).ok(), "demo 1.0.0");
        sh(format!("rm -rf p/.terraform*; export TF_PLUGIN_CACHE_DIR=/tmp/merged; {}", init(terraform(), "p"))).ok();
    }
    // A store that is on an overlay itself still has passthrough.
    sh("umount merged && providerfs unmount view && mkdir lower layers/u layers/w").ok();
    unmount();
    sh("mv store/* lower && mount -t overlay -o lowerdir=/tmp/lower,upperdir=/tmp/layers/u,workdir=/tmp/layers/w none store").ok();
    mount("");
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
}
