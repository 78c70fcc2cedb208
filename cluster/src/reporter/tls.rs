//! The reporter's TLS certificate, and the verification of its clients. Renewed files are reloaded.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use giveway_common::fault::FaultLatch;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig, ServerConnection};
use tokio_rustls::TlsAcceptor;

use crate::http::read;
use crate::lock;

const RELOAD_PERIOD: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Files {
    /// The reporter's certificate, in PEM
    #[arg(long, value_name = "FILE")]
    cert: PathBuf,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Take a certificate from this authority as proof of the node that it names
    #[arg(long, value_name = "FILE")]
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Acceptor(Arc<Mutex<TlsAcceptor>>);

impl Acceptor {
    pub fn watch(files: Files) -> Result<Acceptor> {
        let acceptor = Acceptor(Arc::new(files.load()?.into()));
        let (handle, fault) = (acceptor.clone(), FaultLatch::new("reload the certificates"));
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RELOAD_PERIOD).await;
                if let Some(fresh) = fault.check(files.load()) {
                    *lock(&handle.0) = fresh;
                }
            }
        });
        Ok(acceptor)
    }

    /// It asks clients for no certificate.
    pub fn resolving(certificates: Arc<dyn ResolvesServerCert>) -> Result<Acceptor> {
        let config = ServerConfig::builder_with_provider(provider()?)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(certificates);
        Ok(Acceptor(Arc::new(TlsAcceptor::from(Arc::new(config)).into())))
    }

    pub fn get(&self) -> TlsAcceptor {
        lock(&self.0).clone()
    }
}

fn provider() -> Result<Arc<CryptoProvider>> {
    CryptoProvider::get_default().cloned().context("TLS is not set up")
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(&read(path)?).map_while(Result::ok).collect();
    ensure!(!found.is_empty(), "{path:?} holds no certificate in PEM");
    Ok(found)
}

impl Files {
    fn load(&self) -> Result<TlsAcceptor> {
        // rustls picks P-384 whenever a client has it, whatever the order. That is too slow for a whole
        // fleet to reconnect to a new leader in time.
        let mut provider = CryptoProvider::clone(&*provider()?);
        provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
        let provider = Arc::new(provider);
        let verifier = match &self.client_ca {
            Some(path) => {
                let mut roots = RootCertStore::empty();
                certificates(path)?.into_iter().try_for_each(|root| roots.add(root))?;
                // A client with no certificate may have a token.
                WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider))
                    .allow_unauthenticated()
                    .build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let key = PrivateKeyDer::from_pem_slice(&read(&self.key)?)
            .with_context(|| format!("{:?} holds no private key in PEM", self.key))?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(&self.cert)?, key)
            .context("--cert and --key do not go together")?;
        // Links keep their connections, so there is nothing to resume.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

/// The DNS names in a client's verified certificate. They are compared whole: `*` is no wildcard.
pub fn client_names(connection: &ServerConnection) -> Option<Vec<String>> {
    let certificate =
        webpki::EndEntityCert::try_from(connection.peer_certificates()?.first()?).ok()?;
    Some(certificate.valid_dns_names().map(str::to_lowercase).collect())
}
