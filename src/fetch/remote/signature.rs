//! The detached OpenPGP signature of a checksum file.

use base64::Engine as _;
use pgp::composed::{Deserializable, DetachedSignature, SignedPublicKey};
use pgp::crypto::ecc_curve::ECCCurve;
use pgp::packet::{Signature, SignatureType};
use pgp::types::{KeyDetails, Mpi, PublicParams, SignatureBytes, Timestamp, VerifyingKey};

/// The id of the key that signs HashiCorp's own providers.
const HASHICORP_KEY: &str = "34365D9472D7468F";
/// The public key with which HashiCorp vouches for its partners' keys, as Terraform has it.
const PARTNERS_KEY: &str = include_str!("hashicorp-partners.asc");

pub enum Fault {
    /// The rest of a sentence that starts with "the checksum file …".
    Unverified(String),
    /// The id of a key that the `pgp` crate cannot check with, such as one on a Brainpool curve.
    Unsupported(String),
}

pub struct Signer {
    /// The id of the primary key, as the clients print it.
    pub key: String,
    /// The key's position in the list given to [`verify`].
    pub index: usize,
    /// This and `signature_expired` are also true for a date in the future, as in the clients.
    pub key_expired: bool,
    pub signature_expired: bool,
}

/// Checks the signature of `content` against each armoured key in order, and returns the signer.
pub fn verify(content: &[u8], signatures: &[u8], keys: &[&str]) -> Result<Signer, Fault> {
    let parsed = DetachedSignature::from_bytes_many(signatures).and_then(Iterator::collect);
    let signatures: Vec<DetachedSignature> = parsed.unwrap_or_default();
    if signatures.is_empty() {
        return Err(Fault::Unverified("has a signature that is not binary OpenPGP".to_owned()));
    }
    for (index, armor) in keys.iter().enumerate() {
        let ring: Vec<SignedPublicKey> = read_keys(armor)
            .ok_or_else(|| Fault::Unverified("comes with a key that is not an OpenPGP public key".to_owned()))?;
        let mut pairs = ring.iter().flat_map(|key| signatures.iter().map(move |detached| (key, &detached.signature)));
        if let Some(outcome) = pairs.find_map(|(key, signature)| check(content, signature, key)) {
            return outcome.map(|signer| Signer { index, ..signer });
        }
    }
    let issuers = signatures.iter().flat_map(|detached| detached.signature.issuer_key_id());
    let issuer: String = issuers.map(|id| format!(" {id}").to_uppercase()).collect();
    Err(Fault::Unverified(format!("is signed by a key{issuer} that the registry does not list for this provider")))
}

impl Signer {
    /// Whether Terraform accepts the `trust_signature` that a registry gives for this key, whose armour is `key`.
    pub fn is_vouched_for(&self, key: &str, trust_signature: &str) -> bool {
        let is_partners = || verify(&dearmor(key, "")?, &dearmor(trust_signature, "")?, &[PARTNERS_KEY]).ok();
        trust_signature.is_empty() || self.key == HASHICORP_KEY || is_partners().is_some()
    }
}

/// Decodes the first block of ASCII armour as Go does, allowing untidy headers and ignoring the checksum. The `pgp`
/// crate is stricter, and refuses keys that have been pasted into a registry's form.
fn dearmor(armor: &str, kind: &str) -> Option<Vec<u8>> {
    let block = armor.lines().skip_while(|line| !line.trim().starts_with(&format!("-----BEGIN {kind}")));
    let mut rest = block.skip(1).skip_while(|line| line.contains(':'));
    let body = rest.next().is_some_and(|line| line.trim().is_empty()).then_some(rest)?;
    let encoded: String =
        body.take_while(|line| !(line.starts_with("-----") || (line.starts_with('=') && line.len() == 5))).collect();
    base64::engine::general_purpose::STANDARD.decode(encoded).ok()
}

pub fn read_keys(armor: &str) -> Option<Vec<SignedPublicKey>> {
    let bytes: Vec<u8> = dearmor(armor, "PGP PUBLIC KEY BLOCK")?;
    SignedPublicKey::from_bytes_many(bytes.as_slice())
        .and_then(Iterator::collect)
        .ok()
        .filter(|keys: &Vec<_>| !keys.is_empty())
}

fn curve_of(key: &impl KeyDetails) -> Option<ECCCurve> {
    if let PublicParams::ECDSA(parameters) = key.public_params() { Some(parameters.curve()) } else { None }
}

/// Whether `key` made this signature of `content`. Returns `None` if the `pgp` crate lacks the algorithm.
fn matches(content: &[u8], signature: &Signature, key: &impl VerifyingKey) -> Option<bool> {
    match signature.verify(key, content) {
        Ok(()) => Some(true),
        Err(pgp::errors::Error::Unsupported { .. } | pgp::errors::Error::Unimplemented { .. }) => None,
        Err(_) if curve_of(key) == Some(ECCCurve::Secp256k1) => {
            Some(mirrored(signature).is_some_and(|twin| twin.verify(key, content).is_ok()))
        }
        Err(_) => Some(false),
    }
}

/// Turns the ECDSA signature (r, s) into the equally valid (r, n - s). On secp256k1 the `pgp` crate accepts only the
/// lower, by Bitcoin's rule, but GnuPG makes either.
fn mirrored(signature: &Signature) -> Option<Signature> {
    const ORDER: (u128, u128) = (u128::MAX - 1, 0xbaae_dce6_af48_a03b_bfd2_5e8c_d036_4141);
    let SignatureBytes::Mpis(numbers) = signature.signature()? else { return None };
    let [r, s] = numbers.as_slice() else { return None };
    let (high, low): (&[u8; 16], &[u8]) = s.as_ref().split_first_chunk()?;
    let (low, borrow): (u128, bool) = ORDER.1.overflowing_sub(u128::from_be_bytes(low.try_into().ok()?));
    let high: u128 = ORDER.0.checked_sub(u128::from_be_bytes(*high))?.checked_sub(borrow.into())?;
    let s: Mpi = Mpi::from_slice([high, low].map(u128::to_be_bytes).as_flattened());
    Signature::from_config(
        signature.config()?.clone(),
        signature.signed_hash_value()?,
        SignatureBytes::Mpis(vec![r.clone(), s]),
    )
    .ok()
}

fn is_issuer(key: &impl KeyDetails, signature: &Signature) -> bool {
    signature.issuer_key_id().contains(&&key.legacy_key_id())
        || signature.issuer_fingerprint().contains(&&key.fingerprint())
}

fn is_out_of_date(start: Option<Timestamp>, lifetime: Option<u32>) -> bool {
    let end: Option<u32> = start.zip(lifetime).map(|(start, lifetime)| start.as_secs().saturating_add(lifetime));
    let now: u32 = Timestamp::now().as_secs();
    end.is_some_and(|end| end < now) || start.is_some_and(|start| start.as_secs() > now)
}

/// Whether the key has expired, according to its latest binding signature.
fn has_expired<'a>(key: &impl KeyDetails, bindings: impl Iterator<Item = &'a Signature>) -> bool {
    let latest: Option<&Signature> = bindings.max_by_key(|binding| binding.created().map(Timestamp::as_secs));
    is_out_of_date(Some(key.created_at()), latest.and_then(|binding| binding.key_expiration_time()?.as_secs()))
}

/// Checks a signature against one key. Returns `None` if neither the key nor a signing subkey of it is the issuer.
fn check(content: &[u8], signature: &Signature, key: &SignedPublicKey) -> Option<Result<Signer, Fault>> {
    let primary = &key.primary_key;
    let certifications =
        key.details.users.iter().flat_map(|user| &user.signatures).chain(&key.details.direct_signatures);
    let mut key_expired: bool = has_expired(primary, certifications.filter(|one| is_issuer(primary, one)));
    let mut is_revoked: bool = key.details.revocation_signatures.iter().any(|one| one.verify_key(primary).is_ok());
    let is_sound: Option<bool> = if is_issuer(primary, signature) {
        matches(content, signature, primary)
    } else {
        let subkey = key.public_subkeys.iter().find(|subkey| {
            is_issuer(&subkey.key, signature) && subkey.signatures.iter().any(|binding| binding.key_flags().sign())
        })?;
        key_expired |= has_expired(&subkey.key, subkey.signatures.iter());
        is_revoked |= subkey.signatures.iter().any(|one| one.typ() == Some(SignatureType::SubkeyRevocation));
        let is_odd =
            |curve: Option<ECCCurve>| !matches!(curve, None | Some(ECCCurve::P256 | ECCCurve::P384 | ECCCurve::P521));
        match subkey.verify_bindings(primary) {
            Ok(()) => matches(content, signature, &subkey.key),
            Err(_) if is_odd(curve_of(primary)) || is_odd(curve_of(&subkey.key)) => None,
            Err(_) => return None,
        }
    };
    let id: String = primary.legacy_key_id().to_string().to_uppercase();
    let lifetime: Option<u32> = signature.signature_expiration_time().and_then(|lifetime| lifetime.as_secs());
    Some(match (is_sound, is_revoked) {
        (None, _) => Err(Fault::Unsupported(id)),
        (Some(false), _) => Err(Fault::Unverified(format!("does not match its signature by the key {id}"))),
        (Some(true), true) => Err(Fault::Unverified(format!("is signed by the key {id}, which has been revoked"))),
        (Some(true), false) => {
            let signature_expired: bool = is_out_of_date(signature.created(), lifetime);
            Ok(Signer { key: id, index: 0, key_expired, signature_expired })
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_partners_key_is_hashicorps() {
        let fingerprint = read_keys(PARTNERS_KEY).unwrap()[0].primary_key.fingerprint().to_string();
        assert_eq!(fingerprint, "51890657c5acdb4b823086567d72d4268e4660fc");
    }
}
