//! The webhook's certificates. Each replica signs its own, and adds it to the `caBundle` of the
//! MutatingWebhookConfiguration. No key is ever stored, and no replica waits for another.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use giveway_common::fault::FaultLatch;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use rustls::crypto::ring::sign::any_ecdsa_type;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde_json::json;

use crate::kubernetes::with_timeout;
use crate::lock;

const PERIOD: Duration = Duration::from_secs(5);
const ROTATION: Duration = Duration::from_secs(3600);
/// A certificate is trusted for as long as it is in the bundle. The line before it there says when
/// any replica is to take it out, in seconds since 1970.
const EXPIRY: &str = "# expires ";

/// Gives TLS the certificate that is in use.
#[derive(Debug, Default)]
pub struct Certificates(Mutex<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        lock(&self.0).clone()
    }
}

struct Certificate {
    key: Arc<CertifiedKey>,
    /// Its part of the bundle.
    entry: String,
    replace_at: i64,
    is_published: bool,
}

impl Certificate {
    fn new(host: &str, now: i64, rotation: i64) -> Result<Certificate> {
        let (key, mut params) =
            (rcgen::KeyPair::generate()?, rcgen::CertificateParams::new([host.into()])?);
        // With one name for all, a client would try each certificate of the bundle as the issuer.
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, format!("{:016x}", fastrand::u64(..)));
        let certificate = params.self_signed(&key)?;
        let signer =
            any_ecdsa_type(&rustls::pki_types::PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        Ok(Certificate {
            key: Arc::new(CertifiedKey::new(vec![certificate.der().clone()], signer)),
            entry: format!("{}\n{}", now + 2 * rotation, certificate.pem()),
            replace_at: now + rotation,
            is_published: false,
        })
    }
}

impl Certificates {
    /// `name` is that of both the configuration and its Service.
    pub fn rotate(client: Client, name: String, fault: FaultLatch) -> Arc<Certificates> {
        let certificates = Arc::<Certificates>::default();
        let host = format!("{name}.{}.svc", client.default_namespace());
        let mut rotator = Rotator {
            api: Api::all(client),
            name,
            host,
            own: Vec::new(),
            served: Arc::clone(&certificates),
        };
        tokio::spawn(async move {
            loop {
                fault.check(rotator.reconcile().await);
                tokio::time::sleep(PERIOD).await;
            }
        });
        certificates
    }
}

struct Rotator {
    api: Api<MutatingWebhookConfiguration>,
    name: String,
    host: String,
    /// The one in use, and maybe its successor.
    own: Vec<Certificate>,
    served: Arc<Certificates>,
}

impl Rotator {
    async fn reconcile(&mut self) -> Result<()> {
        let now = Timestamp::now().as_second();
        advance(&mut self.own, &self.host, now)?;
        *lock(&self.served.0) = self.own.first().map(|it| Arc::clone(&it.key));

        let configuration = with_timeout(self.api.get(&self.name)).await?;
        let webhooks = configuration.webhooks.context("the configuration has no webhook")?;
        let bundles = Vec::from_iter(webhooks.iter().map(|webhook| {
            let bundle = webhook.client_config.ca_bundle.as_ref();
            bundle.map(|it| String::from_utf8_lossy(&it.0)).unwrap_or_default()
        }));
        let wanted = merge(&bundles.concat(), &self.own, now);
        if bundles.iter().any(|bundle| *bundle != wanted) {
            let config = json!({ "caBundle": ByteString(wanted.into_bytes()) });
            let webhooks =
                webhooks.iter().map(|it| json!({ "name": it.name, "clientConfig": config }));
            let patch = Patch::Strategic(json!({
                "metadata": { "resourceVersion": configuration.metadata.resource_version },
                "webhooks": Vec::from_iter(webhooks),
            }));
            with_timeout(self.api.patch(&self.name, &PatchParams::default(), &patch)).await?;
        }
        self.own.iter_mut().for_each(|it| it.is_published = true);
        Ok(())
    }
}

/// A successor is served one period after it was published, when every API server has seen it.
fn advance(own: &mut Vec<Certificate>, host: &str, now: i64) -> Result<()> {
    if own.get(1).is_some_and(|successor| successor.is_published) {
        own.remove(0);
    }
    if own.len() < 2 && own.first().is_none_or(|it| now >= it.replace_at) {
        own.push(Certificate::new(host, now, ROTATION.as_secs() as i64)?);
    }
    Ok(())
}

fn merge(bundle: &str, own: &[Certificate], now: i64) -> String {
    let is_live = |entry: &&str| {
        entry
            .lines()
            .next()
            .and_then(|line| line.parse().ok())
            .is_some_and(|expiry: i64| expiry > now)
    };
    let entries = bundle.split(EXPIRY).filter(is_live).chain(own.iter().map(|it| &*it.entry));
    BTreeSet::from_iter(entries).into_iter().flat_map(|entry| [EXPIRY, entry]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_replica_serves_was_published_a_period_before_and_a_dead_ones_entry_goes() -> Result<()>
    {
        let (mut replicas, mut bundle) = ([Vec::new(), Vec::new()], "someone else's".to_owned());
        let (mut served, mut largest) = (BTreeSet::new(), 0);
        for now in (0..6 * 3600).step_by(60) {
            let alive = if now < 3 * 3600 { 2 } else { 1 };
            for own in &mut replicas[..alive] {
                advance(own, "webhook.svc", now)?;
                assert!(now == 0 || bundle.contains(&own[0].entry), "at {now} s");
                served.insert(own[0].entry.clone());
                bundle = merge(&bundle, own, now);
                own.iter_mut().for_each(|it| it.is_published = true);
            }
            largest = largest.max(bundle.matches("BEGIN CERTIFICATE").count());
        }
        assert_eq!((served.len(), largest), (6 + 3, 4));
        assert!(!bundle.contains(&replicas[1][0].entry) && !bundle.contains("someone"));
        Ok(())
    }
}
