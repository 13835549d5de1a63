//! What the real registry cannot do: tokens, pages of tags, redirects and faulty manifests.

use serde_json::{Value, json};

use super::{INDEX, TARGET, both, configure, fetch, index_of, package};
use crate::support::https::Request;
use crate::support::*;

tests![
    a_token_is_asked_for_one_repository_and_renewed: ANY,
    credentials_stay_with_their_repository: ANY,
    tags_come_in_pages: ANY,
    faulty_manifests_are_refused: ANY,
];

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const BASE: &str = "/v2/tofu/acme/demo";

struct Mock {
    server: Upstream,
    package: Package,
}

impl Mock {
    fn start(credentials: &str) -> Self {
        let mock = Self { server: Upstream::start(), package: package("demo", "1.0.0") };
        mock.log_in(credentials);
        // OpenTofu asks this first.
        mock.server.put("/v2/", Reply::json(&json!({})));
        mock.publish(|_| {}, |_| {});
        mock
    }

    fn log_in(&self, credentials: &str) {
        let block =
            format!("oci_credentials \"localhost:{}/tofu/acme/demo\" {{\n{credentials}\n}}\n", self.server.port);
        configure(self.server.port, if credentials.is_empty() { "" } else { &block });
    }

    fn blob(&self) -> String {
        format!("{BASE}/blobs/{}", self.package.zh().replace("zh", "sha256"))
    }

    /// Returns the paths.
    fn publish(&self, change_manifest: fn(&mut Value), change_index: fn(&mut Value)) -> Vec<String> {
        let describe = |media_type: &str, bytes: &[u8]| json!({ "mediaType": media_type, "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len() });
        let layers = [describe("text/plain", b"notes"), describe("archive/zip", &self.package.zip())];
        let mut manifest =
            json!({ "schemaVersion": 2, "mediaType": MANIFEST, "artifactType": TARGET, "layers": layers });
        change_manifest(&mut manifest);
        let mut index = index_of(describe(MANIFEST, manifest.to_string().as_bytes()));
        change_index(&mut index);
        let mut replies = vec![
            (format!("{BASE}/tags/list"), Reply::json(&json!({ "tags": ["1.0.0"] }))),
            (self.blob(), Reply::bytes(self.package.zip())),
        ];
        for (document, media_type, tag) in [(index, INDEX, Some("1.0.0")), (manifest, MANIFEST, None)] {
            let digest = format!("sha256:{}", sha256(document.to_string().as_bytes()));
            let reply =
                Reply::json(&document).header("Content-Type", media_type).header("Docker-Content-Digest", &digest);
            replies.extend(
                tag.into_iter().chain([&*digest]).map(|name| (format!("{BASE}/manifests/{name}"), reply.clone())),
            );
        }
        replies.into_iter().map(|(path, reply)| (self.server.put(&path, reply), path).1).collect()
    }

    /// From now on it wants the token `hush-token`, from this realm.
    fn require_token(&self, realm: &str) {
        let challenge = format!("Bearer realm=\"{realm}\",service=\"lab\",scope=\"repository:tofu/acme/demo:pull\"");
        for path in self.publish(|_| {}, |_| {}) {
            let reply = self.server.get(&path).only_if(|request| authorization(request) == "Bearer hush-token");
            self.server.put(&path, reply.header("WWW-Authenticate", &challenge));
        }
    }
}

fn authorization(request: &Request) -> &str {
    request.headers.get("authorization").map_or("", String::as_str)
}

fn ours(server: &Upstream) -> Vec<Request> {
    server.requests().into_iter().filter(|request| request.headers["user-agent"].starts_with("providerfs")).collect()
}

const PASSWORD: &str = "username = \"me\"\npassword = \"hush\"";

fn a_token_is_asked_for_one_repository_and_renewed() {
    let (mock, realm) = (Mock::start(""), Upstream::start());
    mock.require_token(&realm.url("/token?own=1&scope=repository:other:push"));
    realm.put("/token", Reply::json(&json!({ "token": "hush-token" })));
    both("", &mock.package).ok();
    let [asked] = &ours(&realm)[..] else { panic!("{:?}", ours(&realm)) };
    assert_eq!(
        (asked.query.as_str(), authorization(asked)),
        ("own=1&scope=repository%3Atofu%2Facme%2Fdemo%3Apull&service=lab", "")
    );

    let token = Reply::json(&json!({ "access_token": "hush-token" }));
    realm.put("/token", token.clone().only_if(|request| authorization(request) == "Basic bWU6aHVzaA=="));
    both("", &mock.package).fails(&["answered 401", "oci_credentials"]);
    mock.log_in(PASSWORD);
    both("", &mock.package).ok();
    // The first token has expired by the time that it is used.
    realm.put_first("/token", [Reply::json(&json!({ "token": "hush-old" }))]);
    fetch("", &mock.package).ok();

    realm.put(
        "/token",
        token.only_if(|request| String::from_utf8_lossy(&request.body).contains("refresh_token=hush-refresh")),
    );
    mock.log_in("access_token = \"hush-token\"\nrefresh_token = \"hush-wrong\"");
    both("", &mock.package).ok();
    mock.log_in("access_token = \"hush-old\"\nrefresh_token = \"hush-wrong\"");
    both("", &mock.package).fails(&["answered 401"]);
    mock.log_in("access_token = \"hush-old\"\nrefresh_token = \"hush-refresh\"");
    fetch("", &mock.package).ok();
    realm.put("/token", Reply::bytes(vec![b' '; 1 << 20]));
    fetch("", &mock.package).fails(&["larger than the limit of 128.0 KiB"]);
}

fn credentials_stay_with_their_repository() {
    need_root();
    let (stranger, mock) = (Registry::public(), Mock::start(PASSWORD));
    let token = Reply::json(&json!({ "token": "hush-token" }));
    mock.server.put("/token", token.clone());
    mock.require_token(&mock.server.url("/token"));
    let (guarded, zip) = (mock.server.get(&mock.blob()), Reply::bytes(mock.package.zip()));
    for (server, path) in [
        (&*stranger, "/bucket"),
        (&mock.server, "/v2/tofu/acme/other/blobs/a"),
        (&mock.server, "/v2/tofu/acme/demo/below/blobs/a"),
    ] {
        let challenge = format!("Bearer realm=\"{}\"", stranger.url("/token"));
        mock.server.put(
            &mock.blob(),
            Reply { status: 307, ..guarded.clone() }.header("Location", server.url(&format!("{path}?hush"))),
        );
        server.put(path, zip.clone());
        fetch("", &mock.package).ok();
        server.put(path, Reply::status(401).header("WWW-Authenticate", challenge));
        fetch("", &mock.package).fails(&["its credentials go to no other host or repository"]);
        assert!(!server.authorized().contains_key(path));
    }

    // Nor does a login go to a realm in another domain, until the user allows it. That domain's own login never does.
    stranger.put("/token", token.only_if(|request| authorization(request) == "Basic bWU6aHVzaA=="));
    mock.require_token("https://my-own.example/token");
    write("home/.docker/config.json", json!({ "auths": { "my-own.example": { "auth": "bWU6aHVzaA==" } } }).to_string());
    fetch("", &mock.package).fails(&["`oci_credentials \"my-own.example\"` block"]);
    assert_eq!(stranger.authorized().len(), 0);
    configure(mock.server.port, &format!("oci_credentials \"my-own.example\" {{\n{PASSWORD}\n}}"));
    fetch("", &mock.package).fails(&["answered 401"]);
    assert_eq!(stranger.authorized().len(), 0);
    write("home/.terraform.d/a.tfrc", format!("oci_credentials \"localhost:{}\" {{\n{PASSWORD}\n}}", mock.server.port));
    fetch("", &mock.package).ok();
    mock.require_token("http://localhost/token");
    fetch("", &mock.package).fails(&["no HTTPS server"]);
}

fn tags_come_in_pages() {
    let (mock, tags) = (Mock::start(""), format!("{BASE}/tags/list"));
    let page = |names: Value, next: &str| {
        Reply::json(&json!({ "tags": names })).header("Link", format!("<{next}>; rel=\"next\""))
    };
    mock.server.put(&tags, page(json!(["0.9.0", "latest", "v2.0.0"]), "/v2/tofu/acme/demo/tags/second?last=a"));
    mock.server.put(&format!("{BASE}/tags/second"), page(Value::Null, "third"));
    mock.server.put(&format!("{BASE}/tags/third"), Reply::json(&json!({ "tags": ["1.0.0", PLATFORM] })));
    let any = Package { version: ">= 0.1".into(), ..mock.package.clone() };
    both("", &any).ok();
    assert_eq!(list()[0]["version"], "1.0.0");
    mock.server.put(&format!("{BASE}/tags/third"), Reply::status(404));
    both("", &any).fails(&["answered 404"]);
    mock.server.put(&tags, page(json!([]), "list"));
    sh(format!("providerfs fetch '{}'", any.selector())).fails(&["limit of 1000 pages"]);

    let error = |code| Reply { status: 404, ..Reply::json(&json!({ "errors": [{ "code": code }] })) };
    for (reply, cause) in [
        (Reply::status(404), "no such provider"),
        (error("NAME_UNKNOWN"), "no such provider"),
        (error("UNSUPPORTED"), "answered 404"),
    ] {
        mock.server.put(&tags, reply);
        both("", &any).fails(&[cause]);
    }
}

fn faulty_manifests_are_refused() {
    type Change = fn(&mut Value);
    let (mock, none): (_, Change) = (Mock::start(""), |_| {});
    fn repeat_last(list: &mut Value) {
        let list = list.as_array_mut().unwrap();
        list.push(list.last().unwrap().clone());
    }
    let cases: [(Change, Change, &str); 11] = [
        (none, |index| index["artifactType"] = "application/vnd.opentofu.modulepkg".into(), "it is no"),
        (none, |index| index["manifests"][0]["artifactType"] = Value::Null, "it lists nothing"),
        (none, |index| index["manifests"][0]["platform"] = Value::Null, "with a platform"),
        (none, |index| index["manifests"][0]["platform"]["os.version"] = "1".into(), "no build for this platform"),
        (none, |index| repeat_last(&mut index["manifests"]), "several builds"),
        (none, |index| index["manifests"][0]["size"] = 3.into(), "digest or size"),
        (|manifest| manifest["artifactType"] = "other".into(), none, "it is no"),
        (|manifest| repeat_last(&mut manifest["layers"]), none, "2 layers"),
        (|manifest| manifest["layers"][1]["mediaType"] = "archive/tar".into(), none, "0 layers"),
        (|manifest| manifest["layers"][1]["size"] = 3.into(), none, "its size is not"),
        (
            |manifest| manifest["layers"][1]["digest"] = format!("sha512:{}", "0".repeat(128)).into(),
            none,
            "unsupported",
        ),
    ];
    for (change_manifest, change_index, cause) in cases {
        mock.publish(change_manifest, change_index);
        both("", &mock.package).fails(&[cause]);
    }
    mock.publish(none, none);
    let tag = format!("{BASE}/manifests/1.0.0");
    let index = mock.server.get(&tag);
    mock.server.put(&tag, index.clone().header("Docker-Content-Digest", format!("sha256:{}", sha256(b""))));
    both("", &mock.package).fails(&["does not match its digest"]);
    mock.server.put(&tag, Reply::bytes(vec![b' '; 5 << 20]));
    fetch("", &mock.package).fails(&["larger than the limit of 4.0 MiB"]);
    mock.server.put(&tag, index);
    both("", &mock.package).ok();

    for (template, cause) in [
        ("localhost/all", "must use ${hostname}"),
        ("https://me:hush@localhost/${hostname}/${namespace}/${type}", "no scheme"),
    ] {
        write(
            "home/.tofurc",
            format!("provider_installation {{\noci_mirror {{\nrepository_template = \"{template}\"\n}}\n}}"),
        );
        both("", &mock.package).fails(&[cause]);
    }
}
