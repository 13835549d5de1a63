//! The rules of the source tree that the compiler does not know.

use std::collections::HashMap;

use crate::support::*;

tests![
    modules_import_only_from_lower_layers: ANY,
    so_do_the_modules_of_the_core: ANY,
    no_files_of_the_core_import_each_other: ANY,
    the_cores_rules_have_one_home: ANY,
    foreign_interfaces_have_one_home: ANY,
];

/// Each source file's path, without `.rs`, and its text.
fn sources() -> Vec<(String, String)> {
    let paths = sh("cd source/src && find * -name '*.rs' ! -name main.rs ! -name lib.rs").ok();
    paths.lines().map(|path| (path.trim_end_matches(".rs").to_owned(), read(format!("source/src/{path}")))).collect()
}

/// The table in a file's header.
fn layers(file: &str) -> HashMap<String, u8> {
    let text = read(format!("source/src/{file}"));
    let rows = text.lines().filter_map(|line| line.strip_prefix("//! ")?.split_once(' '));
    let rows = rows.filter_map(|(layer, names)| Some((layer.parse::<u8>().ok()?, names)));
    rows.flat_map(|(layer, names)| names.split(' ').map(move |name| (name.to_owned(), layer))).collect()
}

/// The names that follow a prefix such as `crate::`, alone or in braces.
fn names_after<'a>(prefix: &str, text: &'a str) -> Vec<&'a str> {
    let paths = text.split(prefix).skip(1).flat_map(|rest| {
        let alone = rest.lines().next().unwrap().split(',').next();
        rest.strip_prefix('{').map_or(alone, |group| group.split('}').next()).unwrap().split(',')
    });
    paths.map(|path| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()).collect()
}

fn modules_import_only_from_lower_layers() {
    let (layers, mut imports) = (layers("lib.rs"), 0);
    for (path, text) in sources() {
        let module = path.split('/').next().unwrap();
        for target in names_after("crate::", &text) {
            assert!(target == module || layers[target] < layers[module], "{path} imports {target}");
            imports += 1;
        }
    }
    assert!(imports > 100);
}

/// The files below `src/fs`, such as `inode/walks`, without their comments and the tests.
fn core() -> HashMap<String, String> {
    let paths = sh("cd source/src/fs && find * -name '*.rs' ! -path 'sim*' ! -name tests.rs").ok();
    let code = |path: &str| {
        let text = read(format!("source/src/fs/{path}"));
        text.lines().filter(|line| !line.trim().starts_with("//")).collect::<Vec<_>>().join("\n")
    };
    paths.lines().map(|path| (path.trim_end_matches(".rs").to_owned(), code(path))).collect()
}

fn so_do_the_modules_of_the_core() {
    let (layers, mut imports) = (layers("fs.rs"), 0);
    for (file, code) in core() {
        let (module, to_core) = file.split_once('/').map_or((&*file, "super::"), |(top, _)| (top, "super::super::"));
        for target in [names_after("crate::fs::", &code), names_after(to_core, &code)].concat() {
            // `Fs`, and the other names of `src/fs.rs`, are in no layer.
            let is_lower = layers.get(target).is_some_and(|layer| *layer < layers[module]);
            assert!(target == module || is_lower, "{file} imports {target}");
            imports += 1;
        }
    }
    assert!(imports > 100);
}

/// The layers leave out the files of one folder. Among those there must be no circle.
fn no_files_of_the_core_import_each_other() {
    let mut files = core();
    let imports_one_of = |file: &str, code: &str, files: &HashMap<String, String>| {
        let Some((folder, _)) = file.split_once('/') else { return false };
        names_after("super::", code).iter().any(|name| files.contains_key(&format!("{folder}/{name}")))
    };
    assert!(imports_one_of("operations/open", &files["operations/open"], &files));
    while let Some((leaf, _)) = files.iter().find(|(file, code)| !imports_one_of(file, code, &files)) {
        files.remove(&leaf.clone());
    }
    assert!(files.is_empty(), "there is a circle among {:?}", files.keys());
}

fn the_cores_rules_have_one_home() {
    let files = core();
    for (words, home) in [
        (&["ESTALE", "Stale(Retry", "Stale(To"][..], "choice"),
        (
            &["Instant::now", "Timestamp::now", "SystemTime", ".elapsed(", "sys::process", "/proc", "thread::"],
            "host/linux",
        ),
        (&["not_a_request_thread()"], "host"),
    ] {
        let users = files.iter().filter(|(_, code)| words.iter().any(|word| code.contains(word))).map(|(file, _)| file);
        let strangers: Vec<&String> = users.clone().filter(|file| !file.starts_with(home)).collect();
        assert!(users.count() > 0 && strangers.is_empty(), "{strangers:?} use one of {words:?}");
    }
}

fn foreign_interfaces_have_one_home() {
    for (word, home) in [
        ("unsafe ", "sys"),
        ("nix::", "sys"),
        ("Filesystem for", "mount/fuse"),
        ("zip::", "store/import"),
        ("ureq::", "fetch/remote"),
        ("pgp::", "fetch/remote"),
        ("tokio::", "csi"),
    ] {
        let uses = |text: &str| text.replace("unix::", "").contains(word);
        let users = sources().into_iter().filter(|(path, text)| path != "fuzz" && uses(text));
        let users: Vec<String> = users.map(|(path, _)| path).collect();
        assert!(!users.is_empty() && users.iter().all(|path| path.starts_with(home)), "{word} is in {users:?}");
    }
}
