//! Which certificates are accepted from a server.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;

#[derive(Debug)]
pub struct Verifier {
    /// `None` with `rejectUnauthorized: false`.
    trusted: Option<(Vec<CertificateDer<'static>>, RootCertStore)>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(trusted: Option<Vec<CertificateDer<'static>>>, algorithms: WebPkiSupportedAlgorithms) -> Self {
        let with_store = |certificates: Vec<CertificateDer<'static>>| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates.iter().cloned());
            (certificates, roots)
        };
        Self { trusted: trusted.map(with_store), algorithms }
    }
}

/// For a certificate that is itself trusted, as one from `openssl req -x509` is. rustls refuses those, since they
/// are marked as a CA and often have only a common name. node:tls takes them.
fn verify_own_root(der: &CertificateDer, name: &ServerName, now: UnixTime) -> Result<(), Error> {
    let certificate =
        x509_cert::Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?.tbs_certificate;
    let [from, until] = [certificate.validity.not_before, certificate.validity.not_after]
        .map(|time| time.to_unix_duration().as_secs());
    if !(from..=until).contains(&now.as_secs()) {
        return Err(CertificateError::Expired.into());
    }
    let common_name = format!("CN={}", name.to_str());
    let is_named =
        certificate.subject.0.iter().any(|part| part.to_string().eq_ignore_ascii_case(&common_name));
    match certificate.get::<SubjectAltName>() {
        Ok(None) if is_named => Ok(()),
        _ => verify_server_name(&ParsedCertificate::try_from(der)?, name),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match &self.trusted {
            None => {}
            Some((trusted, _)) if trusted.contains(own) => verify_own_root(own, name, now)?,
            Some((_, roots)) => {
                let own = ParsedCertificate::try_from(own)?;
                verify_server_cert_signed_by_trust_anchor(&own, roots, chain, now, self.algorithms.all)?;
                verify_server_name(&own, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    // With verification off a signature proves nothing, and rustls cannot read the key of a version 1 certificate.

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trusted {
            Some(_) => verify_tls12_signature(message, own, signed, &self.algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trusted {
            Some(_) => verify_tls13_signature(message, own, signed, &self.algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
