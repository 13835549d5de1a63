//! The detached OpenPGP signature of a checksum file.

use pgp::composed::{Deserializable, DetachedSignature, SignedPublicKey};
use pgp::packet::{Signature, SignatureType};
use pgp::types::{KeyDetails, Timestamp};

pub struct Signer {
    /// The id of the primary key, as the clients print it.
    pub key: String,
    pub key_expired: bool,
    pub signature_expired: bool,
}

/// Tries the keys in order. An error completes "the checksum file …".
pub fn verify(content: &[u8], signatures: &[u8], keys: &[&str]) -> Result<Signer, String> {
    let parsed = DetachedSignature::from_bytes_many(signatures).and_then(Iterator::collect);
    let signatures: Vec<DetachedSignature> = parsed.unwrap_or_default();
    if signatures.is_empty() {
        return Err("has a signature that is not binary OpenPGP".to_owned());
    }
    for armor in keys {
        let ring = SignedPublicKey::from_string_many(armor).and_then(|(ring, _)| ring.collect());
        let ring: Vec<SignedPublicKey> = ring.map_err(|_| "comes with a key that is not an OpenPGP public key")?;
        let mut pairs = ring.iter().flat_map(|key| signatures.iter().map(move |detached| (key, &detached.signature)));
        if let Some(outcome) = pairs.find_map(|(key, signature)| check(content, signature, key)) {
            return outcome;
        }
    }
    let issuers = signatures.iter().flat_map(|detached| detached.signature.issuer_key_id());
    let issuer: String = issuers.map(|id| format!(" {id}").to_uppercase()).collect();
    Err(format!("is signed by a key{issuer} that the registry does not list for this provider"))
}

fn is_issuer(key: &impl KeyDetails, signature: &Signature) -> bool {
    signature.issuer_key_id().contains(&&key.legacy_key_id())
        || signature.issuer_fingerprint().contains(&&key.fingerprint())
}

fn has_passed(start: Option<Timestamp>, lifetime: Option<u32>) -> bool {
    let end: Option<u32> = start.zip(lifetime).map(|(start, lifetime)| start.as_secs().saturating_add(lifetime));
    end.is_some_and(|end| end < Timestamp::now().as_secs())
}

/// By the latest of the signatures that bind it.
fn has_expired<'a>(key: &impl KeyDetails, bindings: impl Iterator<Item = &'a Signature>) -> bool {
    let latest: Option<&Signature> = bindings.max_by_key(|binding| binding.created().map(Timestamp::as_secs));
    has_passed(Some(key.created_at()), latest.and_then(|binding| binding.key_expiration_time()?.as_secs()))
}

/// `None` if neither this key nor a signing subkey of it is the issuer.
fn check(content: &[u8], signature: &Signature, key: &SignedPublicKey) -> Option<Result<Signer, String>> {
    let primary = &key.primary_key;
    let certifications =
        key.details.users.iter().flat_map(|user| &user.signatures).chain(&key.details.direct_signatures);
    let mut key_expired: bool = has_expired(primary, certifications.filter(|one| is_issuer(primary, one)));
    let mut is_revoked: bool = key.details.revocation_signatures.iter().any(|one| one.verify_key(primary).is_ok());
    let is_sound: bool = if is_issuer(primary, signature) {
        signature.verify(primary, content).is_ok()
    } else {
        let subkey = key.public_subkeys.iter().find(|subkey| {
            is_issuer(&subkey.key, signature)
                && subkey.signatures.iter().any(|binding| binding.key_flags().sign())
                && subkey.verify_bindings(primary).is_ok()
        })?;
        key_expired |= has_expired(&subkey.key, subkey.signatures.iter());
        is_revoked |= subkey.signatures.iter().any(|one| one.typ() == Some(SignatureType::SubkeyRevocation));
        signature.verify(&subkey.key, content).is_ok()
    };
    let id: String = primary.legacy_key_id().to_string().to_uppercase();
    let lifetime: Option<u32> = signature.signature_expiration_time().and_then(|lifetime| lifetime.as_secs());
    Some(match (is_sound, is_revoked) {
        (false, _) => Err(format!("does not match its signature by the key {id}")),
        (true, true) => Err(format!("is signed by the key {id}, which has been revoked")),
        (true, false) => {
            Ok(Signer { key: id, key_expired, signature_expired: has_passed(signature.created(), lifetime) })
        }
    })
}
