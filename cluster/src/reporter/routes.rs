//! Who may do what. Nothing of a request's body is read until its sender is known.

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
use crate::protocol::{BODY_BYTES_MAX, Letter, REPORT_ROUTE, Refusal, Reply, STATUS_ROUTE};

const METRICS_ROUTE: &str = "/metrics";
const REPORTS_FROM_EACH_NODE: Quota = quota(5, 30);
const READS_FROM_EACH_ADDRESS: Quota = quota(5, 30);
/// Each reader's token costs the API server two requests, whoever sent it.
const REVIEWS: Quota = quota(10, 50);
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Office {
    reporter: Arc<Reporter>,
    tokens: Option<Arc<dyn TokenAuthenticator>>,
    reports: DefaultKeyedRateLimiter<String>,
    reads: DefaultKeyedRateLimiter<IpAddr>,
    reviews: DefaultDirectRateLimiter,
}

struct Denial {
    status: StatusCode,
    /// For the metrics.
    outcome: &'static str,
    refusal: Refusal,
}

fn deny(status: StatusCode, outcome: &'static str, why: impl std::fmt::Display) -> Denial {
    Denial { status, outcome, refusal: Refusal { error: format!("{why:#}"), ticket: None } }
}

fn unknown(why: impl std::fmt::Display) -> Denial {
    deny(StatusCode::UNAUTHORIZED, "unauthenticated", why)
}

fn too_often() -> Denial {
    deny(StatusCode::TOO_MANY_REQUESTS, "too_often", "too many requests")
}

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        (self.status, Json(self.refusal)).into_response()
    }
}

/// So a stranger pays a handshake for each try, and a standby's client goes to find the leader.
/// With no leader to find it stays, or a whole fleet would shake hands over and over.
async fn hang_up_on_refusal(mut response: Response) -> Response {
    if !matches!(
        response.status(),
        StatusCode::OK | StatusCode::CONFLICT | StatusCode::SERVICE_UNAVAILABLE
    ) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

impl Office {
    pub fn router(reporter: Arc<Reporter>, tokens: Option<Arc<dyn TokenAuthenticator>>) -> Router {
        let reports = DefaultKeyedRateLimiter::keyed(REPORTS_FROM_EACH_NODE);
        let reads = DefaultKeyedRateLimiter::keyed(READS_FROM_EACH_ADDRESS);
        let reviews = DefaultDirectRateLimiter::direct(REVIEWS);
        let office = Arc::new(Office { reporter, tokens, reports, reads, reviews });
        let sweeper = Arc::clone(&office);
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
            .layer(axum::middleware::map_response(hang_up_on_refusal))
            .with_state(office)
    }

    fn fleet(&self) -> Result<Arc<Fleet>, Denial> {
        let standby = || match self.reporter.has_leader_elsewhere.load(Ordering::Relaxed) {
            true => {
                deny(StatusCode::MISDIRECTED_REQUEST, "standby", "this replica is not the leader")
            }
            false => deny(StatusCode::SERVICE_UNAVAILABLE, "standby", "no replica leads yet"),
        };
        lock(&self.reporter.fleet).clone().ok_or_else(standby)
    }

    fn token<'a>(
        &'a self,
        headers: &'a HeaderMap,
    ) -> Result<(&'a dyn TokenAuthenticator, &'a str), Denial> {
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
            .ok_or_else(|| unknown(format!("this needs {needed}")))
    }

    async fn take_report(
        &self,
        peer: Peer,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<Reply, Denial> {
        let names = match peer {
            Peer::Local => return Err(unknown("reports are taken only over TLS")),
            Peer::Remote { names: Some(names), .. } => names,
            Peer::Remote { names: None, .. } => {
                let (tokens, token) = self.token(headers)?;
                [tokens.node_of(token).map_err(unknown)?].into()
            }
        };
        let sender = names.first().ok_or_else(|| unknown("the certificate has no DNS name"))?;
        self.reports.check_key(sender).map_err(|_| too_often())?;
        let oversized =
            || deny(StatusCode::PAYLOAD_TOO_LARGE, "oversized", "a report may be at most 256 KiB");
        if body.size_hint().lower() > BODY_BYTES_MAX as u64 {
            return Err(oversized());
        }
        let body =
            tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, BODY_BYTES_MAX)).await;
        let body = body.map_err(|_| {
            deny(StatusCode::REQUEST_TIMEOUT, "malformed", "the report did not come in time")
        })?;
        let letter = Letter::parse(&body.map_err(|_| oversized())?)
            .map_err(|error| deny(StatusCode::BAD_REQUEST, "malformed", error))?;
        if !names.contains(&letter.node) {
            let why = format!("{sender:?} may not report as {:?}", letter.node);
            return Err(deny(StatusCode::FORBIDDEN, "forged", why));
        }
        self.fleet()?.receive(letter, Instant::now()).map_err(|WrongTicket(ticket)| {
            let mut denial =
                deny(StatusCode::CONFLICT, "wrong_ticket", "the ticket is not the present one");
            denial.refusal.ticket = Some(ticket);
            denial
        })
    }

    async fn admit_reader(
        &self,
        peer: Peer,
        headers: &HeaderMap,
        route: &str,
    ) -> Result<(), Denial> {
        let Peer::Remote { address, names } = peer else { return Ok(()) };
        self.reads.check_key(&address).map_err(|_| too_often())?;
        if names.is_some() {
            return Ok(());
        }
        let (tokens, token) = self.token(headers)?;
        self.reviews.check().map_err(|_| too_often())?;
        match tokens.authorize(token, route).await {
            Ok(Decision::Allowed) => Ok(()),
            Ok(Decision::Forbidden) => Err(deny(
                StatusCode::FORBIDDEN,
                "forbidden",
                format!("RBAC does not let this user get {route}"),
            )),
            Ok(Decision::Unauthenticated) => Err(unknown("Kubernetes does not know this token")),
            Err(error) => Err(deny(
                StatusCode::BAD_GATEWAY,
                "failed",
                error.context("cannot check the token"),
            )),
        }
    }
}

async fn report(
    State(office): State<Arc<Office>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse, Denial> {
    let outcome = office.take_report(peer, &headers, body).await;
    office
        .reporter
        .shared
        .tally
        .reports
        .add(outcome.as_ref().map_or_else(|denial| denial.outcome, |_| "taken"));
    // If another replica has the Lease by now, the links drift over to it, and stay there.
    let hangs_up = office.reporter.shared.is_lease_in_doubt() && fastrand::u8(..4) == 0;
    outcome.map(|reply| (hangs_up.then_some([(CONNECTION, "close")]), Json(reply)))
}

async fn status(
    State(office): State<Arc<Office>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
) -> Result<Json<Overview>, Denial> {
    office.admit_reader(peer, &headers, STATUS_ROUTE).await?;
    Ok(Json(Overview::of(&office.reporter, &*office.fleet()?)))
}

async fn metrics(
    State(office): State<Arc<Office>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Denial> {
    office.admit_reader(peer, &headers, METRICS_ROUTE).await?;
    let overview = office.fleet().ok().map(|fleet| Overview::of(&office.reporter, &fleet));
    let page = metrics::render(&office.reporter.shared, overview.as_ref());
    Ok(([(CONTENT_TYPE, giveway_common::metrics::CONTENT_TYPE)], page))
}
