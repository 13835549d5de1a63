//! `tflint --init` on a plain directory.

use super::alone;
use crate::support::*;

tests![
    parallel_inits_download_once_while_the_plugin_runs: ANY,
    a_kill_leaves_no_part_of_a_plugin: ANY,
    plugins_go_where_the_bare_tflint_puts_them: ANY,
];

fn downloads(upstream: &Upstream) -> usize {
    upstream.requests().iter().filter(|request| request.path == RULESET_ZIP).count()
}

fn parallel_inits_download_once_while_the_plugin_runs() {
    let upstream = Upstream::start();
    let source = upstream.release_ruleset(program("ruleset"));
    let runs = in_parallel(15, (0..15).map(|index| alone(&lint(&source, &index.to_string()))));
    assert!(runs.iter().all(|run| has(&run.out, "+ ruleset.terraform")), "{runs:#?}");
    all_pass(runs);
    assert_eq!((downloads(&upstream), sh("find cache -type f -o -type l -o -name '.*'").ok().lines().count()), (1, 1));
}

fn a_kill_leaves_no_part_of_a_plugin() {
    let upstream = Upstream::start();
    let (bytes, tflint) = (program("ruleset"), tool("tflint-0.62.1"));
    let source = upstream.release_ruleset(bytes.clone());
    let script = lint(&source, "p");
    // This stands for a TFLint that is killed in the middle of its write.
    write(
        "bin/tflint",
        format!("#!/bin/sh\n{tflint} --init && truncate -s 100 $(find $TFLINT_PLUGIN_DIR/ -type f)\nkill -9 $PPID\n"),
    );
    sh("chmod +x bin/tflint").ok();
    let _ = sh(alone("cd p && TFLINT_PLUGIN_DIR=/tmp/cache exec tflint --init")).exits(137);
    assert!(downloads(&upstream) == 1 && !fs::exists(format!("cache/{source}")).unwrap());
    sh(alone(&script)).ok();
    assert!(fs::read(sh("find cache -type f").ok()).unwrap() == bytes);
}

fn plugins_go_where_the_bare_tflint_puts_them() {
    let source = Upstream::start().release_ruleset(b"#!/bin/sh\n".to_vec());
    let tflint = tool("tflint-0.62.1");
    let host = source.split('/').next().unwrap();
    sh("mkdir other && mount -t tmpfs none other").ok();
    let cases = [
        format!("cd r/a && {tflint} --init"),
        format!("mkdir -p r/a/.tflint.d/plugins && {tflint} --chdir r/a --init"),
        format!("TFLINT_PLUGIN_DIR=here {tflint} --chdir=r/a --init"),
        format!("cd r && {tflint} --recursive --init"),
        format!(
            "mkdir -p home/.tflint.d/plugins && ln -s /tmp/other home/.tflint.d/plugins/{host} && cd r/a \
             && {tflint} --init && {tflint} --init"
        ),
        format!("mkdir -p r/b/.tflint.d/plugins && cd r && {tflint} --recursive --init"),
        format!("cd r/a && echo 'config {{ plugin_dir = \"/tmp/r/named\" }}' >>.tflint.hcl && {tflint} --init"),
    ];
    for case in cases {
        let [bare, wrapped] = [case.clone(), alone(&case)].map(|script| {
            sh("rm -rf r home/.tflint.d other/*").ok();
            ["r/a", "r/b"].iter().for_each(|directory| drop(lint(&source, directory)));
            (
                sh(script).ok(),
                sh("find r home other -name 'tflint-ruleset-*' ! -type d -printf '%p %y %m\\n' | sort").ok(),
            )
        });
        assert!(!bare.1.is_empty() && bare == wrapped, "{case}\n{bare:?}\n{wrapped:?}");
    }
}
