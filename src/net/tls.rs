//! Whom to trust, and which certificate to show.

use super::verifier::Verifier;
use crate::error::Invalid;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, InvalidDnsNameError, PrivateKeyDer, ServerName};
use serde::Deserialize;
use std::io;
use std::sync::{Arc, OnceLock};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

/// The certificates and the key are PEM text.
#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TlsOptions {
    ca: Option<String>,
    cert: Option<String>,
    key: Option<String>,
    servername: Option<String>,
    reject_unauthorized: Option<bool>,
}

pub struct Tls {
    options: TlsOptions,
    /// What the JS runtime trusts, as PEM text.
    runtime_roots: String,
    config: OnceLock<Arc<ClientConfig>>,
}

fn certificates(pem: &str, option: &str) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    found
        .filter(|found| !found.is_empty())
        .ok_or_else(|| Invalid(format!("{option} holds no PEM certificate")))
}

impl Tls {
    /// Refuses bad PEM now. The system's roots are read later, off the JS thread, and only if needed.
    pub fn new(options: TlsOptions, runtime_roots: String) -> Result<Self, Invalid> {
        let tls = Self { options, runtime_roots, config: OnceLock::new() };
        tls.build(Vec::new)?;
        tls.server_name("localhost").map_err(|_| Invalid::new("servername is not a host name"))?;
        Ok(tls)
    }

    pub async fn connect(&self, host: &str, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let config = self.config().map_err(|invalid| io::Error::other(invalid.0))?;
        let name = self.server_name(host).map_err(io::Error::other)?;
        TlsConnector::from(config).connect(name, socket).await
    }

    fn server_name(&self, host: &str) -> Result<ServerName<'static>, InvalidDnsNameError> {
        self.options.servername.as_deref().unwrap_or(host).to_owned().try_into()
    }

    pub fn needs_roots(&self) -> bool {
        self.options.ca.is_none() && self.options.reject_unauthorized != Some(false)
    }

    pub fn config(&self) -> Result<Arc<ClientConfig>, Invalid> {
        if let Some(config) = self.config.get() {
            return Ok(config.clone());
        }
        let config = self.build(|| {
            let runtime = CertificateDer::pem_slice_iter(self.runtime_roots.as_bytes()).flatten();
            runtime.chain(rustls_native_certs::load_native_certs().certs).collect()
        })?;
        Ok(self.config.get_or_init(|| Arc::new(config)).clone())
    }

    fn build(
        &self,
        default_roots: impl FnOnce() -> Vec<CertificateDer<'static>>,
    ) -> Result<ClientConfig, Invalid> {
        let ca = self.options.ca.as_deref().map(|ca| certificates(ca, "ca")).transpose()?;
        let trusted =
            (self.options.reject_unauthorized != Some(false)).then(|| ca.unwrap_or_else(default_roots));
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds on every target")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = Verifier::new(trusted, provider.signature_verification_algorithms);
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Invalid::new)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        match (&self.options.cert, &self.options.key) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (Some(cert), Some(key)) => {
                let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
                    .map_err(|_| Invalid::new("key holds no unencrypted PEM private key"))?;
                builder.with_client_auth_cert(certificates(cert, "cert")?, key).map_err(Invalid::new)
            }
            _ => Err(Invalid::new("cert and key go together")),
        }
    }
}
