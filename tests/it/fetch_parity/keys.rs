//! Keys and signatures.

use serde_json::json;

use super::{REFUSED, REGISTRY, Table};
use crate::support::registry::{LONG_AGO, gpg};
use crate::support::*;

pub fn cases(table: &Table) {
    let registry = &table.registry;
    let signed = |name, key: &Key| {
        let case = table
            .case(name)
            .with(|case| registry.put(&case.release.signature, Reply::bytes(key.sign(&case.release.sums_text))));
        case.amend(|document| document["signing_keys"]["gpg_public_keys"] = json!([{ "ascii_armor": key.armor() }]))
    };
    let of_kind = |name, kind: &str| signed(name, &Key::make("", &format!("{kind} sign never")));
    for kind in ["ed25519", "nistp256", "nistp384", "dsa2048", "rsa1024"] {
        of_kind(kind, kind).gives(REGISTRY);
    }
    // A signature has one of two forms, by chance.
    let key = Key::make("", "secp256k1 sign never");
    for is_high in [true, false] {
        let case = signed("secp256k1", &key);
        let has_form = |signature: &Vec<u8>| signature[signature.len() - 34..].starts_with(&[1, 0]) == is_high;
        let sign = |day| {
            Key { options: format!("--set-notation n@example.com={day}"), ..key.clone() }.sign(&case.release.sums_text)
        };
        registry.put(&case.release.signature, Reply::bytes((0..).map(sign).find(has_form).unwrap()));
        case.gives(REGISTRY);
    }
    let forged = signed("secp256k1, for other text", &key);
    registry.put(&forged.release.signature, Reply::bytes(key.sign("other")));
    forged.says(&["tampered"]).gives(REFUSED);
    of_kind("A key on a Brainpool curve", "brainpoolP256r1")
        .says(&["unsupported"])
        .differs([REGISTRY; 2], [REFUSED; 2]);

    let trusted = |name, signature: String| {
        table
            .case(name)
            .amend(|document| document["signing_keys"]["gpg_public_keys"][0]["trust_signature"] = signature.into())
    };
    trusted("an empty trust signature", String::new()).gives(REGISTRY);
    trusted("a trust signature that is none", "junk".into()).gives_each(REFUSED, REGISTRY);
    let own = gpg(&format!("--export {0} | gpg --armor -u {0} --detach-sign", registry.key.fingerprint));
    trusted("a trust signature by another key", own).gives_each(REFUSED, REGISTRY);

    let with_options = |options: &str| Key { options: options.to_owned(), ..registry.key.clone() };
    signed("SHA-1", &with_options("--digest-algo SHA1")).gives(REGISTRY);
    signed("SHA-512", &with_options("--digest-algo SHA512")).gives(REGISTRY);
    signed("a signature of text", &with_options("--textmode")).gives(REGISTRY);
    signed("a signature from the future", &with_options("--faked-system-time 20900101T000000!"))
        .says(&["future"])
        .gives_each(REFUSED, REGISTRY);
    signed("an expired key", &Key::make(LONG_AGO, "ed25519 sign 1y")).gives(REGISTRY);
    signed("a subkey", &Key::make("", "ed25519 cert never").with_subkey("ed25519 sign never")).gives(REGISTRY);
    let case = table.case("an armoured signature");
    write("sums", &case.release.sums_text);
    registry.put(
        &case.release.signature,
        Reply::bytes(gpg(&format!("--armor -o - -u {} --detach-sign sums", registry.key.fingerprint))),
    );
    case.gives(REFUSED);

    let armored = |name, change: fn(String) -> String| {
        let armor = change(registry.key.armor());
        table.case(name).amend(|document| document["signing_keys"]["gpg_public_keys"][0]["ascii_armor"] = armor.into())
    };
    armored("indented armour", |armor| armor.replace('\n', "\n    ")).gives(REFUSED);
    armored("an indented first line", |armor| format!("  {}", armor.replacen("\n\n", " \n \n", 1))).gives(REGISTRY);
    armored("no blank line", |armor| armor.replacen("\n\n", "\n", 1)).gives(REFUSED);
    armored("armour with CRLF", |armor| armor.replace('\n', "\r\n")).gives(REGISTRY);
    armored("a header with no space", |armor| armor.replacen('\n', "\nVersion:x\n", 1)).gives(REGISTRY);
    armored("words before the armour", |armor| format!("Our key:\n\n{armor}\nThanks")).gives(REGISTRY);
    armored("no checksum", |armor| {
        armor.lines().filter(|line| !line.starts_with('=')).map(|line| format!("{line}\n")).collect()
    })
    .gives(REGISTRY);
    armored("armour on one line", |armor| armor.replace('\n', " ")).gives(REFUSED);
    armored("half of a key", |armor| armor[..armor.len() / 2].to_owned()).gives(REFUSED);
}
