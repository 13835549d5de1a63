//! The rules of the source tree that the compiler does not know.

use std::collections::HashMap;

use crate::support::*;

tests![modules_import_only_from_lower_layers: ANY, foreign_interfaces_have_one_home: ANY];

/// Each source file's top-level module, with its text.
fn sources() -> Vec<(String, String)> {
    let paths = sh("cd source/src && find * -name '*.rs' ! -name main.rs ! -name lib.rs").ok();
    let module = |path: &str| path.split(['/', '.']).next().unwrap().to_owned();
    paths.lines().map(|path| (module(path), read(format!("source/src/{path}")))).collect()
}

fn modules_import_only_from_lower_layers() {
    let main = read("source/src/lib.rs");
    let rows = main.lines().filter_map(|line| line.strip_prefix("//! ")?.split_once(' '));
    let rows = rows.filter_map(|(layer, names)| Some((layer.parse::<u8>().ok()?, names)));
    let layers: HashMap<&str, u8> = rows.flat_map(|(layer, names)| names.split(' ').map(move |n| (n, layer))).collect();
    let mut imports = 0;
    for (module, text) in sources() {
        for rest in text.split("crate::").skip(1) {
            let paths = rest
                .strip_prefix('{')
                .map_or(rest.lines().next().unwrap().split(',').next(), |group| group.split('}').next());
            for path in paths.unwrap().split(',') {
                let target = path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
                assert!(target == module || layers[target] < layers[&*module], "{module} imports {target}");
                imports += 1;
            }
        }
    }
    assert!(imports > 100);
}

fn foreign_interfaces_have_one_home() {
    for (word, home) in
        [("unsafe ", "sys"), ("nix::", "sys"), ("Filesystem for", "fuse"), ("zip::", "import"), ("ureq::", "remote")]
    {
        let uses = |text: &str| text.replace("unix::", "").contains(word);
        let mut users: Vec<String> =
            sources().into_iter().filter(|(module, text)| module != "fuzz" && uses(text)).map(|(m, _)| m).collect();
        users.dedup();
        assert_eq!(users, [home], "{word}");
    }
}
