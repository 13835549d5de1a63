//! The CLI configuration, as people write it.

use super::{Case, MIRROR, REFUSED, REGISTRY, Table};

pub fn cases(table: &Table) {
    syntax(table);
    methods(table);
    credentials(table);
}

fn syntax(table: &Table) {
    let before_mirror =
        |name, text: &str| table.case(name).config(&format!("{text}\nprovider_installation {{\n  MIRROR\n}}\n"));
    before_mirror("comments", "# a\n// b\n/* c\n\" */").gives(MIRROR);
    before_mirror("escapes", r#"a = "\x41\101\u00e9\a""#).gives(MIRROR);
    before_mirror("numbers", "a = 0x10\nb = -1.5e+3\nc = 017").gives(MIRROR);
    before_mirror("quotes in an interpolation", r#"a = "${f("{", "}")}""#).gives(MIRROR);
    before_mirror("a quoted brace in one", r#"a = "${"}" b = "${ " c { "}}""#).gives(MIRROR);
    before_mirror("a newline in one", "a = \"${\nb}\"").gives(MIRROR);
    before_mirror("a heredoc", "a = <<-END\n  provider_installation {\n  END").gives(MIRROR);
    before_mirror("stray commas", "a = [,1,,2,],").gives(MIRROR);
    table.case("CRLF").config("provider_installation {\r\n  MIRROR\r\n}\r\n").gives(MIRROR);
    table.case("JSON").config(r#"{"provider_installation": {"network_mirror": [{"url": "<url>"}]}}"#).gives(MIRROR);
    table.case("an empty file").config("").gives(REGISTRY);
    table.case("a broken file that names no source").config("a = hush").says(&["double quotes"]).gives(REGISTRY);
    let beside = table.case("a broken file beside the mirror's").methods("MIRROR");
    beside.file(".terraform.d/credentials.tfrc.json", "{\"credentials\": hush}").gives(MIRROR);
    before_mirror("A file that names a source and cannot be parsed", "a = b").differs([REGISTRY; 2], [REFUSED; 2]);
    before_mirror("A byte order mark, or `=` before a block", "\u{feff}").differs([REGISTRY; 2], [MIRROR; 2]);
    let with_equals =
        table.case("A byte order mark, or `=` before a block").config("provider_installation = {\n  MIRROR\n}");
    with_equals.differs([REGISTRY; 2], [MIRROR; 2]);
    let old_mac =
        table.case("Lines that end in a carriage return alone").config("# Ours\rprovider_installation {\rMIRROR\r}\r");
    old_mac.differs([REGISTRY; 2], [MIRROR; 2]);
    let in_capitals = table.case("`Provider_Installation`").config("Provider_Installation {\n  MIRROR\n}");
    in_capitals.says(&["lowercase"]).differs([REGISTRY; 2], [REFUSED; 2]);
}

fn methods(table: &Table) {
    let mirror_with =
        |name, settings: &str| table.case(name).methods(&format!("network_mirror {{\n{settings}\n}}\ndirect {{}}"));
    mirror_with("URL in capitals", "URL = \"<url>\"").gives(MIRROR);
    mirror_with("url twice", "url = \"https://localhost:1/\"\nurl = \"<url>\"").gives(MIRROR);
    mirror_with("an escape in the url", r#"url = "\x68ttps://localhost/mirror/""#).gives(MIRROR);
    mirror_with("include twice", "url = \"<url>\"\ninclude = [\"*/*/*\"]\ninclude = [\"a/b\"]").gives(MIRROR);
    mirror_with("exclude twice", "url = \"<url>\"\nExclude = [\"*/*/*\"]\nexclude = [\"a/b\"]").gives(REGISTRY);
    mirror_with("an unknown setting", "url = \"<url>\"\nweight = 3").gives(MIRROR);
    mirror_with("a faulty method for other providers", "include = [\"other/*\"]").gives(REGISTRY);
    let faulty = "A faulty method that may cover the provider";
    mirror_with(faulty, "uri = \"<url>\"").says(&["needs a url"]).differs([REGISTRY; 2], [REFUSED; 2]);
    mirror_with(faulty, "url = \"<url>\"\ninclude = \"*/*/*\"")
        .says(&["must be a list"])
        .differs([REGISTRY; 2], [REFUSED; 2]);
    mirror_with(faulty, "url = \"http://localhost/\"").says(&["https://"]).differs([REGISTRY; 2], [REFUSED; 2]);
    let oci =
        "oci_mirror {\nrepository_template = \"localhost/${type}\"\ninclude = [\"example.com/other/*\"]\n}\nMIRROR";
    table.case("an OCI mirror for other providers").methods(oci).gives(MIRROR);
    let lacking = table.case("A network mirror that lacks the version, before `direct`");
    lacking
        .methods("network_mirror { url = \"https://localhost/empty/\" }\ndirect {}")
        .differs([REFUSED; 2], [REGISTRY; 2]);
    table.case("no methods").methods("").gives(REFUSED);
    table.case("dev_overrides first").methods("dev_overrides { \"a/b\" = \"/tmp\" }\nMIRROR").gives(MIRROR);
    let twice =
        table.case("two blocks").methods("MIRROR").file(".terraform.d/a.tfrc", "provider_installation {\ndirect {}\n}");
    twice.says(&["only one"]).gives(MIRROR);
}

fn credentials(table: &Table) {
    let guarded = |name, text: &str| {
        let guard = |case: &Case| {
            let path = &case.release.download;
            let has_token = |request: &crate::support::https::Request| {
                request.headers.get("authorization").is_some_and(|token| token == "Bearer hush")
            };
            table.registry.put(path, table.registry.get(path).only_if(has_token));
        };
        table.case(name).with(guard).config(&text.replace("HOST", crate::support::HOST))
    };
    guarded("a token", "credentials \"HOST\" { token = \"hush\" }").gives(REGISTRY);
    guarded("Credentials", "Credentials \"HOST:443\" { token = \"hush\" }").gives(REGISTRY);
    guarded("Token", "credentials \"HOST\" { Token = \"hush\" }").gives(REFUSED);
    guarded("a URL as the only label", "credentials \"https://HOST\" { token = \"hush\" }")
        .says(&["no scheme"])
        .gives(REFUSED);
    let both = "credentials \"https://app.terraform.io\" { token = \"a\" }\ncredentials \"HOST\" { token = \"hush\" }";
    guarded("a URL as another label", both).says(&["no scheme"]).gives(REGISTRY);
    guarded(
        "two helpers",
        "credentials_helper \"a\" {}\ncredentials_helper \"b\" {}\ncredentials \"HOST\" { token = \"hush\" }",
    )
    .gives(REGISTRY);
    let block = "host \"https://registry.terraform.io\" { services = { \"providers.v1\" = \"https://localhost/v1/providers/\" } }";
    table.case("A `host` block for providers with a faulty label").config(block).differs([REGISTRY; 2], [REFUSED; 2]);
    let elsewhere = table.case_on("nowhere.example", "a host block in capitals");
    elsewhere
        .config("Host \"nowhere.example\" { Services = { \"providers.v1\" = \"https://localhost/v1/providers/\" } }")
        .gives(REGISTRY);
}
