//! The HTTP routes, with their authentication and rate limits. A request's body is not read until
//! its sender is authenticated.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use governor::{DefaultDirectRateLimiter, DefaultKeyedRateLimiter, Quota};

use super::fleet::{Fleet, WrongTicket};
use super::listener::{Peer, quota};
use super::overview::Overview;
use super::{Reporter, metrics};
use crate::auth::{Decision, TokenAuthenticator};
use crate::lock;
use crate::protocol::{
    BODY_BYTES_MAX, ErrorResponse, REPORT_ROUTE, ReportRequest, ReportResponse, STATUS_ROUTE,
};

const METRICS_ROUTE: &str = "/metrics";
const REPORTS_FROM_EACH_NODE: Quota = quota(5, 30);
const READS_FROM_EACH_ADDRESS: Quota = quota(5, 30);
/// Each reader's token costs the API server two requests, whoever sent it.
const REVIEWS: Quota = quota(10, 50);
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct AppState {
    reporter: Arc<Reporter>,
    tokens: Option<Arc<dyn TokenAuthenticator>>,
    reports: DefaultKeyedRateLimiter<String>,
    reads: DefaultKeyedRateLimiter<IpAddr>,
    reviews: DefaultDirectRateLimiter,
}

struct Rejection {
    status: StatusCode,
    /// The value of the `outcome` label in the metrics.
    outcome: &'static str,
    body: ErrorResponse,
}

fn reject(status: StatusCode, outcome: &'static str, why: impl std::fmt::Display) -> Rejection {
    Rejection { status, outcome, body: ErrorResponse { error: format!("{why:#}"), ticket: None } }
}

fn unauthenticated(why: impl std::fmt::Display) -> Rejection {
    reject(StatusCode::UNAUTHORIZED, "unauthenticated", why)
}

fn rate_limited() -> Rejection {
    reject(StatusCode::TOO_MANY_REQUESTS, "too_often", "too many requests")
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        (self.status, Json(self.body)).into_response()
    }
}

/// Closes the connection after most errors. An unauthenticated client then pays for a handshake on
/// each try, and a standby's client reconnects to find the leader. While there is no leader the
/// connection stays open, or the whole fleet would keep reconnecting.
async fn close_on_error(mut response: Response) -> Response {
    if !matches!(
        response.status(),
        StatusCode::OK | StatusCode::CONFLICT | StatusCode::SERVICE_UNAVAILABLE
    ) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

impl AppState {
    pub fn router(reporter: Arc<Reporter>, tokens: Option<Arc<dyn TokenAuthenticator>>) -> Router {
        let reports = DefaultKeyedRateLimiter::keyed(REPORTS_FROM_EACH_NODE);
        let reads = DefaultKeyedRateLimiter::keyed(READS_FROM_EACH_ADDRESS);
        let reviews = DefaultDirectRateLimiter::direct(REVIEWS);
        let app = Arc::new(AppState { reporter, tokens, reports, reads, reviews });
        let sweeper = Arc::clone(&app);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(60)).await;
                sweeper.reports.retain_recent();
                sweeper.reads.retain_recent();
            }
        });
        Router::new()
            .route(REPORT_ROUTE, post(report))
            .route(STATUS_ROUTE, get(status))
            .route(METRICS_ROUTE, get(metrics))
            .layer(axum::middleware::map_response(close_on_error))
            .with_state(app)
    }

    fn fleet(&self) -> Result<Arc<Fleet>, Rejection> {
        let standby = || match self.reporter.has_leader_elsewhere.load(Ordering::Relaxed) {
            true => {
                reject(StatusCode::MISDIRECTED_REQUEST, "standby", "this replica is not the leader")
            }
            false => reject(StatusCode::SERVICE_UNAVAILABLE, "standby", "no replica leads yet"),
        };
        lock(&self.reporter.fleet).clone().ok_or_else(standby)
    }

    fn token<'a>(
        &'a self,
        headers: &'a HeaderMap,
    ) -> Result<(&'a dyn TokenAuthenticator, &'a str), Rejection> {
        let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let bearer = header
            .and_then(|value| value.split_once(' '))
            .filter(|(kind, _)| kind.eq_ignore_ascii_case("bearer"));
        let needed = if self.tokens.is_some() {
            "a token or a client certificate"
        } else {
            "a client certificate"
        };
        self.tokens
            .as_deref()
            .zip(bearer.map(|(_, token)| token.trim()))
            .ok_or_else(|| unauthenticated(format!("this needs {needed}")))
    }

    async fn handle_report(
        &self,
        peer: Peer,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<ReportResponse, Rejection> {
        let names = match peer {
            Peer::Local => return Err(unauthenticated("reports are taken only over TLS")),
            Peer::Remote { names: Some(names), .. } => names,
            Peer::Remote { names: None, .. } => {
                let (tokens, token) = self.token(headers)?;
                [tokens.node_of(token).await.map_err(unauthenticated)?].into()
            }
        };
        let sender =
            names.first().ok_or_else(|| unauthenticated("the certificate has no DNS name"))?;
        self.reports.check_key(sender).map_err(|_| rate_limited())?;
        let oversized = || {
            reject(StatusCode::PAYLOAD_TOO_LARGE, "oversized", "a report may be at most 256 KiB")
        };
        if body.size_hint().lower() > BODY_BYTES_MAX as u64 {
            return Err(oversized());
        }
        let body =
            tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, BODY_BYTES_MAX)).await;
        let body = body.map_err(|_| {
            reject(StatusCode::REQUEST_TIMEOUT, "malformed", "the report did not come in time")
        })?;
        let request = ReportRequest::parse(&body.map_err(|_| oversized())?)
            .map_err(|error| reject(StatusCode::BAD_REQUEST, "malformed", error))?;
        if !names.contains(&request.node) {
            let why = format!("{sender:?} may not report as {:?}", request.node);
            return Err(reject(StatusCode::FORBIDDEN, "forged", why));
        }
        self.fleet()?.receive(request, Instant::now()).map_err(|WrongTicket(ticket)| {
            let mut rejection =
                reject(StatusCode::CONFLICT, "wrong_ticket", "the ticket is not the present one");
            rejection.body.ticket = Some(ticket);
            rejection
        })
    }

    async fn authorize_reader(
        &self,
        peer: Peer,
        headers: &HeaderMap,
        route: &str,
    ) -> Result<(), Rejection> {
        let Peer::Remote { address, names } = peer else { return Ok(()) };
        self.reads.check_key(&address).map_err(|_| rate_limited())?;
        if names.is_some() {
            return Ok(());
        }
        let (tokens, token) = self.token(headers)?;
        self.reviews.check().map_err(|_| rate_limited())?;
        match tokens.authorize(token, route).await {
            Ok(Decision::Allowed) => Ok(()),
            Ok(Decision::Forbidden) => Err(reject(
                StatusCode::FORBIDDEN,
                "forbidden",
                format!("RBAC does not let this user get {route}"),
            )),
            Ok(Decision::Unauthenticated) => {
                Err(unauthenticated("Kubernetes does not know this token"))
            }
            Err(error) => Err(reject(
                StatusCode::BAD_GATEWAY,
                "failed",
                error.context("cannot check the token"),
            )),
        }
    }
}

async fn report(
    State(app): State<Arc<AppState>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse, Rejection> {
    let outcome = app.handle_report(peer, &headers, body).await;
    app.reporter
        .env
        .counters
        .reports
        .add(outcome.as_ref().map_or_else(|rejection| rejection.outcome, |_| "taken"));
    // Close some connections, so that links move to any replica that has taken the Lease.
    let should_close = app.reporter.env.is_lease_in_doubt() && fastrand::u8(..4) == 0;
    outcome.map(|reply| (should_close.then_some([(CONNECTION, "close")]), Json(reply)))
}

async fn status(
    State(app): State<Arc<AppState>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
) -> Result<Json<Overview>, Rejection> {
    app.authorize_reader(peer, &headers, STATUS_ROUTE).await?;
    Ok(Json(Overview::of(&app.reporter, &*app.fleet()?)))
}

async fn metrics(
    State(app): State<Arc<AppState>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Rejection> {
    app.authorize_reader(peer, &headers, METRICS_ROUTE).await?;
    let overview = app.fleet().ok().map(|fleet| Overview::of(&app.reporter, &fleet));
    let page = metrics::render(&app.reporter.env, overview.as_ref());
    Ok(([(CONTENT_TYPE, giveway_common::metrics::CONTENT_TYPE)], page))
}
