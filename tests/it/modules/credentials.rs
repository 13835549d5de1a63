//! What needed credentials needs them each time, and no secret is kept.

use super::*;

tests![
    each_way_of_logging_in_is_checked_each_time: ANY,
    ssh_keys_and_rewriting_rules_work: ANY,
    only_the_urls_own_host_can_show_that_it_is_public: ANY,
    mirrors_are_private_to_their_uid: ANY,
];

#[track_caller]
fn assert_is_not_kept(secret: &str) {
    let places = "store home/.cache";
    assert_eq!(sh(format!("grep -rlF -- '{secret}' {places}; find {places} | grep -F -- '{secret}'")).out, "");
}

fn each_way_of_logging_in_is_checked_each_time() {
    let (host, commit) = host_with("private");
    let (url, (user, token)) = (host.url("private"), GIT_LOGIN.split_once(':').unwrap());
    let (source, with_login) = (format!("git::{url}?ref={commit}"), url.replace("://", &format!("://{GIT_LOGIN}@")));
    let setting =
        |key: &str, value: &str| format!("GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0='{key}' GIT_CONFIG_VALUE_0='{value}'");
    write_script("askpass", &format!("case $1 in User*) echo {user};; *) echo {token};; esac"));
    write("tenant/.netrc", format!("machine localhost login {user} password {token}\n"));
    sh(format!("cp home/.gitconfig tenant; echo {with_login} >logins")).ok();
    write("included", "[credential]\nhelper = store --file /tmp/logins\n");
    let header = format!("Authorization: Basic {}", sh(format!("printf {GIT_LOGIN} | base64")).ok());
    let ways = [
        (String::new(), source.replace(&url, &with_login)),
        (setting("credential.helper", "store --file /tmp/logins"), source.clone()),
        (setting(&format!("url.{with_login}.insteadOf"), &url), source.clone()),
        (setting(&format!("http.{url}.extraHeader"), &header), source.clone()),
        ("GIT_ASKPASS=/tmp/askpass".to_owned(), source.clone()),
        ("HOME=/tmp/tenant".to_owned(), source.clone()),
        ("GIT_CONFIG_GLOBAL=/tmp/by-directory".to_owned(), source.clone()),
    ];
    write("by-directory", read("home/.gitconfig") + "[includeIf \"gitdir:**/.terraform/\"]\npath = /tmp/included\n");
    for (index, (variables, allowed)) in ways.iter().enumerate() {
        let client = clients()[index % 3];
        sh("rm -rf store/modules").ok();
        for packs in [1, 0] {
            let (run, _, cost) = as_bare(&host, &format!("PROVIDERFS_LOG=debug {variables} {client} init"), &[allowed]);
            assert!(cost == packs && !run.err.contains(token), "{variables}: {cost} {}", run.err);
            run.ok();
        }
        assert_eq!((&mirrors()[0]["url"], &mirrors()[0]["public"]), (&url.as_str().into(), &false.into()));
        let other_tenant = format!("GIT_TERMINAL_PROMPT=0 {client} init");
        as_bare(&host, &other_tenant, &[&source]).0.fails(&["could not read Username"]);
        assert_is_not_kept(token);
    }
    let wrong = source.replace("://", "://alice:wrong@");
    as_bare(&host, &format!("{} init", terraform()), &[&wrong]).0.fails(&["Authentication failed"]);
}

fn ssh_keys_and_rewriting_rules_work() {
    let (host, commit) = host_with("net");
    let _sshd = host.start_ssh();
    let source = format!("git::ssh://git@localhost/tmp/git/net?ref={commit}");
    let key = sh("base64 -w0 key | sed 's/+/%2B/g'").ok();
    for (index, client) in clients().into_iter().enumerate() {
        let init = format!("{client} init");
        let (run, _, packs) = as_bare(&host, &init, &[&format!("{source}&sshkey={key}")]);
        assert_eq!((run.code, packs), (0, usize::from(index == 0)), "{}", run.err);
        as_bare(&host, &init, &[&source]).0.fails(&["Permission denied"]);
        let with_key = format!("GIT_SSH_COMMAND='ssh -i /tmp/key' {init}");
        let (run, _, packs) = as_bare(&host, &with_key, &[&source, "git::git@localhost:/tmp/git/net?ref=v2"]);
        assert_eq!((run.code, packs), (0, 0), "{}", run.err);
    }
    assert_is_not_kept(&key[100..140]);
    assert_is_not_kept(read("key").lines().nth(2).unwrap());

    // Atlantis turns SSH into HTTPS with a token, and many people do the reverse.
    sh("cp -r git/net git/private; cp key home/.ssh/id_ed25519").ok();
    let with_login = host.url("").replace("://", &format!("://{GIT_LOGIN}@"));
    sh(format!("git config --global url.{with_login}.insteadOf ssh://git@github.example/")).ok();
    sh("git config --global url.ssh://git@localhost/tmp/git/.insteadOf https://gitlab.example/").ok();
    let sources = ["ssh://git@github.example/private", "https://gitlab.example/net"]
        .map(|url| format!("git::{url}?ref={commit}"));
    for (client, packs) in clients().into_iter().zip([2, 0, 0]) {
        let (run, _, cost) = as_bare(&host, &format!("{client} init"), &[&sources[0], &sources[1]]);
        assert_eq!((run.code, cost), (0, packs), "{}", run.err);
    }
    assert!(mirrors().iter().all(|mirror| mirror["public"] == false));
    assert_is_not_kept("s3cr3t");
}

fn only_the_urls_own_host_can_show_that_it_is_public() {
    let (host, commit) = host_with("net");
    let (init, is_public) = (format!("{} init", terraform()), || mirrors()[0]["public"] == true);
    // One tenant has a gateway that needs no login. The URL's own host must not be asked, and the others must not gain.
    let guarded = Upstream::start();
    let source = format!("git::{}?ref={commit}", guarded.url("/net"));
    let rule = format!(
        "GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=url.{}.insteadOf GIT_CONFIG_VALUE_0={}",
        host.url(""),
        guarded.url("/")
    );
    as_bare(&host, &format!("{rule} {init}"), &[&source]).0.ok();
    assert!(guarded.requests().is_empty() && !is_public());
    as_bare(&host, &init, &[&source]).0.fails(&["not found"]);

    let source = format!("git::{}?ref={commit}", host.url("net"));
    let proxy = https::proxy(host.port).0;
    for setting in [
        format!("GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=remote.origin.proxy GIT_CONFIG_VALUE_0=http://localhost:{proxy}"),
        format!("https_proxy=http://me:word@localhost:{proxy}"),
    ] {
        sh("rm -r store/modules").ok();
        as_bare(&host, &format!("{setting} {init}"), &[&source]).0.ok();
        assert!(!is_public(), "{setting}");
    }
    // The host is asked again after an hour. A rule that only adds a token does not make a repository private.
    let with_login = host.url("").replace("://", &format!("://{GIT_LOGIN}@"));
    sh(format!("git config --global url.{with_login}.insteadOf {}", host.url(""))).ok();
    for (minutes, expected) in [(50, false), (61, true)] {
        sh(format!("touch -d '{minutes} minutes ago' store/modules/*")).ok();
        assert_eq!((packs_of_init(&host, "p", &source), is_public()), (0, expected));
    }
    assert_eq!(as_bare(&host, &init, &[&source]).1, 0);
}

fn mirrors_are_private_to_their_uid() {
    need_root();
    let (host, commit) = host_with("net");
    let source = format!("git::{}?ref={commit}", host.url("net"));
    mount("--allow-other --allow-install any");
    assert_eq!(packs_of_init(&host, "p", &source), 1);
    // A pod's `fsGroup` does this to a volume.
    sh("chmod -R go+rX store/modules").ok();
    assert_eq!((packs_of_init(&host, "p", &source), sh("stat -c %a store/modules").ok()), (0, "700".into()));
    for (uid, packs) in [(1001, 2), (1002, 3), (1001, 3)] {
        project_calling(&format!("{uid}/p"), &[&source]);
        sh(format!("cp home/.gitconfig {uid}; chown -R {uid} {uid}")).ok();
        let script = format!(
            "unset PROVIDERFS_STORE; export HOME=/tmp/{uid}; {}",
            wrapped(&init(terraform(), &format!("{uid}/p")))
        );
        sh(as_user(uid, &script)).ok();
        assert_eq!(host.packs(), packs);
    }
    assert_eq!(sh("find store 1001/.local -name mirror.json | wc -l; find cache -mindepth 1").ok(), "2");
    assert_eq!(sh(as_user(1002, "find store 1001/.local -name '*.pack'")).out, "");
}
