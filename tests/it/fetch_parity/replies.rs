//! What registries and mirrors answer.

use serde_json::{Value, json};

use super::{Case, MIRROR, REFUSED, REGISTRY, Table};
use crate::support::*;

const TWICE: &str = "A reply that has a field twice";

pub fn cases(table: &Table) {
    mirror(table);
    registry(table);
}

fn as_json(bytes: impl AsRef<[u8]>) -> Reply {
    Reply::bytes(bytes).header("Content-Type", "application/json")
}

fn gzipped(bytes: impl AsRef<[u8]>) -> Reply {
    write("plain", bytes);
    sh("gzip -f plain").ok();
    as_json(fs::read("plain.gz").unwrap()).header("Content-Encoding", "gzip")
}

fn mirror(table: &Table) {
    let answering = |name, file: &str, reply: &dyn Fn(&Case) -> Reply| {
        let case = table.case(name).methods("MIRROR");
        table.registry.put(&format!("/mirror/{}/{file}", case.package.address), reply(&case));
        case
    };
    // `OURS` is this platform, and `RIGHT` and `WRONG` are hashes.
    let release = |name, text: &str| {
        answering(name, "1.0.0.json", &|case| {
            let right = Package::new(case.package.name(), "1.0.0", MIRROR).zh();
            let text = text.replace("OURS", PLATFORM).replace("RIGHT", &right);
            as_json(text.replace("WRONG", &format!("zh:{}", sha256(b""))))
        })
    };
    let archive =
        |name, fields: &str| release(name, &format!(r#"{{"archives": {{"OURS": {{"url": "1.0.0.zip", {fields}}}}}}}"#));
    archive("a right hash", r#""hashes": ["WRONG", "RIGHT"]"#).gives(MIRROR);
    archive("a wrong hash under Hashes", r#""Hashes": ["WRONG"]"#).says(&["matches none"]).gives(REFUSED);
    archive("a wrong hash under a long s", r#""haſhes": ["WRONG"]"#).gives(REFUSED);
    archive("hashes twice, the last wrong", r#""hashes": ["RIGHT"], "HASHES": ["WRONG"]"#).gives(REFUSED);
    archive(TWICE, r#""hashes": ["WRONG"], "Hashes": ["RIGHT"]"#).differs([MIRROR; 2], [REFUSED; 2]);
    archive("no hashes, as null", r#""hashes": null"#).gives(MIRROR);
    archive("one hash, with no list", r#""hashes": "RIGHT""#).gives(REFUSED);
    archive("a hash with no scheme", r#""hashes": ["RIGHT", "abc"]"#).gives(REFUSED);
    archive("only an unknown kind of hash", r#""hashes": ["h9:abc"]"#).gives(REFUSED);
    release("capitals", r#"{"Archives": {"OURS": {"URL": "1.0.0.zip"}}}"#).gives(MIRROR);
    release("other platforms with no url", r#"{"archives": {"a_b": {}, "c_d": null, "OURS": {"url": "1.0.0.zip"}}}"#)
        .gives(MIRROR);
    release(TWICE, r#"{"archives": {"OURS": {"url": "1.0.0.zip"}}, "archives": {}}"#)
        .differs([MIRROR; 2], [REFUSED; 2]);
    release("only other platforms", r#"{"archives": {"a_b": {"url": "1.0.0.zip"}}}"#).gives(REFUSED);
    release("no url", r#"{"archives": {"OURS": {}}}"#).gives(REFUSED);
    release("text after the JSON", r#"{"archives": {"OURS": {"url": "1.0.0.zip"}}} <!-- cached -->"#).gives(MIRROR);
    release("a byte order mark", "\u{feff}{\"archives\": {\"OURS\": {\"url\": \"1.0.0.zip\"}}}")
        .says(&["not JSON"])
        .gives(REFUSED);

    let index = |name, reply: Reply| answering(name, "index.json", &|_| reply.clone());
    index("a version that is null", as_json(r#"{"Versions": {"1.0.0": null, "latest": {}}}"#)).gives(MIRROR);
    index("a version that is true", as_json(r#"{"versions": {"1.0.0": true}}"#)).gives(REFUSED);
    index("bytes that are not UTF-8", as_json(b"{\"by\": \"\xe9\", \"versions\": {\"1.0.0\": {}}}")).gives(MIRROR);
    index("gzip", gzipped(r#"{"versions": {"1.0.0": {}}}"#)).gives(MIRROR);
    let typed = |media_type| as_json(r#"{"versions": {"1.0.0": {}}}"#).header("Content-Type", media_type);
    index("a type with a charset", typed("Application/JSON; charset=utf-8")).gives(MIRROR);
    index("another type", typed("text/plain")).gives(REFUSED);
}

fn registry(table: &Table) {
    let versions = |name, reply: Reply| {
        table
            .case(name)
            .with(|case| table.registry.put(&format!("/v1/providers/acme/{}/versions", case.package.name()), reply))
    };
    let listing = |name, value: Value| versions(name, Reply::json(&value));
    listing("a numeric id", json!({"id": 7, "moved_to": [], "versions": [{"version": "1.0.0"}]})).gives(REGISTRY);
    listing("platforms as strings", json!({"versions": [{"version": "1.0.0", "platforms": [PLATFORM]}]}))
        .gives(REGISTRY);
    listing("a list in capitals", json!({"Versions": [{"Version": "1.0.0"}], "warnings": null})).gives(REGISTRY);
    listing("a numeric version", json!({"versions": [{"version": "1.0.0"}, {"version": 2}]})).gives(REFUSED);
    listing("no versions", json!({"versions": null})).gives(REFUSED);
    let name = "A registry's list with a version that is none";
    listing(name, json!({"versions": [{"version": "1.0.0"}, {"version": "latest"}]}))
        .differs([REGISTRY, REFUSED], [REGISTRY; 2]);
    versions("a list that is gzipped", gzipped(r#"{"versions": [{"version": "1.0.0"}]}"#)).gives(REGISTRY);

    let rename = |document: &mut Value, old: &str, new: &str| {
        document[new] = document.as_object_mut().unwrap().remove(old).unwrap()
    };
    table.case("SHASUM").amend(|document| rename(document, "shasum", "SHASUM")).gives(REGISTRY);
    table.case("Signing_Keys").amend(|document| rename(document, "signing_keys", "Signing_Keys")).gives(REGISTRY);
    table.case("no shasums_url").amend(|document| rename(document, "shasums_url", "other")).gives(REFUSED);
    let in_capitals =
        |document: &mut Value| document["shasum"] = document["shasum"].as_str().unwrap().to_uppercase().into();
    table.case("a checksum in capitals").amend(in_capitals).gives(REGISTRY);
    table.case("no protocols").amend(|document| document["protocols"] = Value::Null).gives(REGISTRY);
    table.case("only a later protocol").amend(|document| document["protocols"] = json!(["7.0"])).gives(REFUSED);
    table
        .case("a gzipped zip")
        .with(|case| table.registry.put(&case.release.zip, gzipped(case.package.zip())))
        .gives(REGISTRY);
    let resigned = |name, change: fn(&str) -> String| {
        table.case(name).with(|case| {
            let sums = change(&case.release.sums_text);
            table.registry.put(&case.release.signature, Reply::bytes(table.registry.key.sign(&sums)));
            table.registry.put(&case.release.sums, Reply::bytes(sums));
        })
    };
    resigned("checksums with CRLF", |sums| sums.replace('\n', "\r\n")).gives(REGISTRY);
    resigned("checksums in binary mode", |sums| sums.replace("  ", " *")).gives(REFUSED);
}
