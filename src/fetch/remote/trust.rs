//! Which certificates are trusted, as Go decides that.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use rustls_native_certs::{CertificateResult, load_certs_from_paths, load_native_certs};

use crate::terraform::config::path_variable;

/// Where Linux distributions keep their roots. Go reads the first file that exists, and every directory.
const SYSTEM_FILES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const SYSTEM_DIRECTORIES: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

pub fn tls_config() -> Result<Arc<ClientConfig>, Error> {
    let provider: Arc<CryptoProvider> = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let (certificates, mut anchors) = (roots(), RootCertStore::empty());
    anchors.add_parsable_certificates(certificates.iter().cloned());
    let verifier = Verifier { certificates, anchors, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(Arc::new(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth()))
}

/// Loads the root certificates. `SSL_CERT_FILE` replaces only the system's file, and `SSL_CERT_DIR` its directories.
fn roots() -> Vec<CertificateDer<'static>> {
    if cfg!(target_os = "macos") {
        return load_native_certs().certs;
    }
    let named: Option<PathBuf> = path_variable("SSL_CERT_FILE");
    let system_file = || SYSTEM_FILES.into_iter().map(Path::new).find(|path| path.exists());
    let CertificateResult { mut certs, errors, .. } =
        load_certs_from_paths(named.as_deref().or_else(system_file), None);
    if let Some(file) = named.filter(|_| certs.is_empty()) {
        let cause: String =
            errors.first().map_or("save it as PEM, with no byte order mark".to_owned(), ToString::to_string);
        tracing::warn!("SSL_CERT_FILE names {}, which gives no certificate: {cause}", file.display());
    }
    let directories: PathBuf = path_variable("SSL_CERT_DIR").unwrap_or_else(|| SYSTEM_DIRECTORIES.into());
    certs.extend(std::env::split_paths(&directories).flat_map(|path| load_certs_from_paths(None, Some(&path)).certs));
    certs
}

/// The usual checks, with Go's one addition: a server may present a certificate that is itself among the roots.
#[derive(Debug)]
struct Verifier {
    certificates: Vec<CertificateDer<'static>>,
    anchors: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

/// Whether the error is only an unknown issuer, or a CA certificate used by a server, as from `openssl req -x509`.
/// `webpki` has checked the dates before it reports either.
fn is_about_signing(error: &Error) -> bool {
    match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => true,
        Error::InvalidCertificate(CertificateError::Other(other)) => {
            matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        }
        _ => false,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed: ParsedCertificate<'_> = own.try_into()?;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &self.anchors, intermediates, now, self.algorithms.all)
        {
            Err(error) if is_about_signing(&error) && self.certificates.contains(own) => {}
            outcome => outcome?,
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
