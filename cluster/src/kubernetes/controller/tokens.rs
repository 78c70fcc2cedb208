//! Who a Kubernetes token belongs to.
//!
//! A link's token is checked against the API server's public keys. A TokenReview would cost a
//! request for each node at each change of leader, and would let unauthenticated clients load the
//! API server. In exchange, a token stays valid until it expires, even if its pod is gone.
//! A TokenReview serves only where the keys cannot be read or used.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::BoxFuture;
use giveway_common::fault::FaultLatch;
use governor::{DefaultDirectRateLimiter, Quota};
use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{DecodingKey, Validation};
use k8s_openapi::api::authentication::v1::{TokenReview, UserInfo};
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
const LINK_REVIEWS: Quota = Quota::per_second(NonZeroU32::new(500).unwrap());
const REVIEW_LIFETIME: Duration = Duration::from_secs(600);
const NODE_EXTRA: &str = "authentication.kubernetes.io/node-name";

pub struct ServiceAccountTokens {
    client: Client,
    subject: String,
    signing_keys: Mutex<Arc<SigningKeys>>,
    wants_keys: Notify,
    /// The node of each token that has passed a review, and until when that is trusted.
    reviewed: Mutex<HashMap<String, (String, Instant)>>,
    reviews: DefaultDirectRateLimiter,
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
            reviewed: Mutex::default(),
            reviews: DefaultDirectRateLimiter::direct(LINK_REVIEWS),
            fault,
        });
        let handle = Arc::clone(&tokens);
        tokio::spawn(async move {
            loop {
                lock(&handle.reviewed).retain(|_, (_, until)| Instant::now() < *until);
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
        let keys = HashMap::from_iter(keys);
        ensure!(!keys.is_empty(), "none is of a known kind");
        Ok(SigningKeys { issuer, keys })
    }

    async fn user_of(&self, token: &str, audiences: &[&str]) -> Result<Option<UserInfo>> {
        let review: TokenReview =
            serde_json::from_value(json!({ "spec": { "token": token, "audiences": audiences } }))?;
        let (api, options) = (Api::all(self.client.clone()), PostParams::default());
        let status = with_timeout(api.create(&options, &review)).await?.status;
        Ok(status
            .filter(|status| status.authenticated == Some(true))
            .and_then(|status| status.user))
    }

    async fn node_by_review(&self, token: &str) -> Result<String> {
        if let Some((node, _)) = lock(&self.reviewed).get(token) {
            return Ok(node.clone());
        }
        ensure!(self.reviews.check().is_ok(), "too many tokens are being reviewed");
        let user = self.user_of(token, &[AUDIENCE]).await?;
        let user = user.filter(|user| user.username.as_ref() == Some(&self.subject)).with_context(
            || format!("this is not a valid token of {} for the audience {AUDIENCE}", self.subject),
        )?;
        let node = user.extra.and_then(|mut extra| extra.remove(NODE_EXTRA)?.pop());
        let node = node.context("the token is bound to no node")?;
        lock(&self.reviewed)
            .insert(token.to_owned(), (node.clone(), Instant::now() + REVIEW_LIFETIME));
        Ok(node)
    }

    /// Asks the cluster's RBAC, as the API server does for its own non-resource paths.
    async fn review(&self, token: &str, path: &str) -> Result<Decision> {
        let options = PostParams::default();
        for audiences in [&[][..], &[AUDIENCE]] {
            let Some(user) = self.user_of(token, audiences).await? else { continue };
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

    fn node_by_signature(&self, token: &str) -> Result<String> {
        let (header, signing_keys) = (
            jsonwebtoken::decode_header(token).context("the token is malformed")?,
            Arc::clone(&lock(&self.signing_keys)),
        );
        let Some(key) = header.kid.and_then(|id| signing_keys.keys.get(&id)) else {
            self.wants_keys.notify_one();
            bail!("this cluster did not sign the token");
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
}

impl TokenAuthenticator for ServiceAccountTokens {
    fn node_of<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<String>> {
        Box::pin(async move {
            match self.node_by_signature(token) {
                Err(_) if self.fault.text().is_some() => self.node_by_review(token).await,
                outcome => outcome,
            }
        })
    }

    fn authorize<'a>(&'a self, token: &'a str, path: &'a str) -> BoxFuture<'a, Result<Decision>> {
        Box::pin(self.review(token, path))
    }
}
