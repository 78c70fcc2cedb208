//! The mutating admission webhook, which every replica of the reporter serves. The chart's selectors
//! keep services' pods from ever reaching it.

mod certificate;
mod mutate;
mod resources;
mod scratch;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use kube::core::DynamicObject;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};

pub use certificate::Certificates;
use mutate::Scope;
pub use scratch::RemoteScratch;

use super::antagonists::Antagonists;
use super::namespaces::NamespaceLimits;

type Review = AdmissionReview<DynamicObject>;

struct Webhook {
    limits: NamespaceLimits,
    priority_class: String,
    scratch: RemoteScratch,
    antagonists: Antagonists,
}

/// The API server chooses the route, by whether the pod's namespace has the batch profile.
pub fn router(
    limits: NamespaceLimits,
    priority_class: String,
    scratch: RemoteScratch,
    antagonists: Antagonists,
) -> Router {
    let route = |scope| {
        post(move |State(webhook): State<Arc<Webhook>>, Json(review): Json<Review>| async move {
            webhook.review(review, scope).map(Json)
        })
    };
    Router::new()
        .route("/v1/mutate/pod", route(Scope::Pod))
        .route("/v1/mutate/namespace", route(Scope::Namespace))
        .with_state(Arc::new(Webhook { limits, priority_class, scratch, antagonists }))
}

impl Webhook {
    fn review(&self, review: Review, scope: Scope) -> Result<Review, StatusCode> {
        let request = review.try_into().map_err(|_| StatusCode::BAD_REQUEST)?;
        let refuse = |error| AdmissionResponse::from(&request).deny(format!("{error:#}"));
        Ok(self.admit(&request, scope).unwrap_or_else(refuse).into_review())
    }

    fn admit(
        &self,
        request: &AdmissionRequest<DynamicObject>,
        scope: Scope,
    ) -> Result<AdmissionResponse> {
        let limits = self.limits.of(request.namespace.as_deref().unwrap_or_default())?;
        let before = serde_json::to_value(request.object.as_ref().context("it has no pod")?)?;
        let mut after = before.clone();
        let warnings = mutate::mutate(
            &mut after,
            scope,
            &limits,
            &self.priority_class,
            &self.scratch,
            &self.antagonists,
        )?;
        let mut response = AdmissionResponse::from(request);
        response.warnings = Some(warnings);
        Ok(response.with_patch(json_patch::diff(&before, &after))?)
    }
}
