//! Who a Kubernetes token belongs to.
//!
//! A link's token is checked against the API server's public keys. A TokenReview would cost a
//! request for each node at each change of leader, and would let unauthenticated clients load the
//! API server. In exchange, a token stays valid until it expires, even if its pod is gone.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::future::BoxFuture;
use giveway_common::fault::FaultLatch;
use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{DecodingKey, Validation};
use k8s_openapi::api::authentication::v1::TokenReview;
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::api::PostParams;
use kube::{Api, Client};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::auth::{Decision, TokenAuthenticator};
use crate::kubernetes::with_timeout;
use crate::lock;

/// A token for this audience is of no use against the API server.
const AUDIENCE: &str = "giveway";
const REFRESH_PERIOD: Duration = Duration::from_secs(300);
const REFRESH_SPACING: Duration = Duration::from_secs(2);

pub struct ServiceAccountTokens {
    client: Client,
    subject: String,
    signing_keys: Mutex<Arc<SigningKeys>>,
    wants_keys: Notify,
    fault: FaultLatch,
}

#[derive(Default)]
struct SigningKeys {
    issuer: String,
    keys: HashMap<String, DecodingKey>,
}

#[derive(Deserialize)]
struct Claims {
    #[serde(rename = "kubernetes.io")]
    kubernetes: Bindings,
}

#[derive(Deserialize)]
struct Bindings {
    node: Option<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl ServiceAccountTokens {
    pub fn watch(client: Client, link_account: &str) -> Arc<ServiceAccountTokens> {
        let subject =
            format!("system:serviceaccount:{}:{link_account}", client.default_namespace());
        let fault = FaultLatch::new("fetch the keys that sign tokens");
        let tokens = Arc::new(ServiceAccountTokens {
            client,
            subject,
            signing_keys: Mutex::default(),
            wants_keys: Notify::new(),
            fault,
        });
        let handle = Arc::clone(&tokens);
        tokio::spawn(async move {
            loop {
                if let Some(signing_keys) = handle.fault.check(handle.fetch_keys().await) {
                    *lock(&handle.signing_keys) = Arc::new(signing_keys);
                    let _ =
                        tokio::time::timeout(REFRESH_PERIOD, handle.wants_keys.notified()).await;
                }
                tokio::time::sleep(REFRESH_SPACING).await;
            }
        });
        tokens
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        with_timeout(self.client.request(hyper::Request::get(path).body(Vec::new())?)).await
    }

    async fn fetch_keys(&self) -> Result<SigningKeys> {
        let discovery: Value = self.get("/.well-known/openid-configuration").await?;
        let JwkSet { keys } = self.get("/openid/v1/jwks").await?;
        let keys = keys
            .iter()
            .filter_map(|key| Some((key.common.key_id.clone()?, DecodingKey::from_jwk(key).ok()?)));
        let issuer =
            discovery["issuer"].as_str().context("the cluster names no issuer")?.to_owned();
        Ok(SigningKeys { issuer, keys: keys.collect() })
    }

    /// Asks the cluster's RBAC, as the API server does for its own non-resource paths.
    async fn review(&self, token: &str, path: &str) -> Result<Decision> {
        let options = PostParams::default();
        for audiences in [&[][..], &[AUDIENCE]] {
            let review: TokenReview = serde_json::from_value(
                json!({ "spec": { "token": token, "audiences": audiences } }),
            )?;
            let status =
                with_timeout(Api::all(self.client.clone()).create(&options, &review)).await?.status;
            let Some(user) = status
                .filter(|status| status.authenticated == Some(true))
                .and_then(|status| status.user)
            else {
                continue;
            };
            let spec = json!({
                "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra,
                "nonResourceAttributes": { "verb": "get", "path": path },
            });
            let review: SubjectAccessReview = serde_json::from_value(json!({ "spec": spec }))?;
            let status =
                with_timeout(Api::all(self.client.clone()).create(&options, &review)).await?.status;
            let is_allowed = status.is_some_and(|status| status.allowed);
            return Ok(if is_allowed { Decision::Allowed } else { Decision::Forbidden });
        }
        Ok(Decision::Unauthenticated)
    }
}

impl TokenAuthenticator for ServiceAccountTokens {
    fn node_of(&self, token: &str) -> Result<String> {
        let (header, signing_keys) = (
            jsonwebtoken::decode_header(token).context("the token is malformed")?,
            Arc::clone(&lock(&self.signing_keys)),
        );
        let Some(key) = header.kid.and_then(|id| signing_keys.keys.get(&id)) else {
            self.wants_keys.notify_one();
            return Err(anyhow!(
                self.fault.text().unwrap_or_else(|| "this cluster did not sign the token".into())
            ));
        };
        // The library refuses an algorithm that is not of the key's own kind.
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "aud", "iss", "sub"]);
        validation.set_audience(&[AUDIENCE]);
        validation.set_issuer(&[&signing_keys.issuer]);
        (validation.sub, validation.validate_nbf) = (Some(self.subject.clone()), true);
        let token = jsonwebtoken::decode::<Claims>(token, key, &validation).map_err(|error| {
            anyhow!(
                "this is not a valid token of {} for the audience {AUDIENCE}: {error}",
                self.subject
            )
        })?;
        Ok(token.claims.kubernetes.node.context("the token is bound to no node")?.name)
    }

    fn authorize<'a>(&'a self, token: &'a str, path: &'a str) -> BoxFuture<'a, Result<Decision>> {
        Box::pin(self.review(token, path))
    }
}
