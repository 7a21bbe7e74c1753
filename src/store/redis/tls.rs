//! Whom to trust, and which certificate to show.

use crate::error::Invalid;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;
use std::io;
use std::sync::{Arc, OnceLock};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

/// PEM text.
#[derive(Clone, Default, Deserialize)]
pub struct TlsOptions {
    ca: Option<String>,
    cert: Option<String>,
    key: Option<String>,
}

pub struct Tls {
    options: TlsOptions,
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
    pub fn new(options: TlsOptions) -> Result<Self, Invalid> {
        let tls = Self { options, config: OnceLock::new() };
        tls.build(Vec::new)?;
        Ok(tls)
    }

    pub async fn connect(&self, host: &str, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let config = self.config().map_err(|invalid| io::Error::other(invalid.0))?;
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        TlsConnector::from(config).connect(name, socket).await
    }

    fn config(&self) -> Result<Arc<ClientConfig>, Invalid> {
        if let Some(config) = self.config.get() {
            return Ok(config.clone());
        }
        let config = self.build(|| rustls_native_certs::load_native_certs().certs)?;
        Ok(self.config.get_or_init(|| Arc::new(config)).clone())
    }

    fn build(&self, system_roots: fn() -> Vec<CertificateDer<'static>>) -> Result<ClientConfig, Invalid> {
        let mut roots = RootCertStore::empty();
        match &self.options.ca {
            Some(ca) => roots.add_parsable_certificates(certificates(ca, "ca")?),
            None => roots.add_parsable_certificates(system_roots()),
        };
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds on every target")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Invalid::new)?
            .with_root_certificates(roots);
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
