//! HTTP to the active ResourceManager. No redirect is followed, so credentials go only to the
//! hosts that the operator has named.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONNECTION, COOKIE, HeaderName, SET_COOKIE, WWW_AUTHENTICATE,
};
use reqwest::{Client, ClientBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{CLUSTER, kerberos};
use crate::http::read_body;
use crate::lock;

/// Enough to list a large cluster.
const TIMEOUT: Duration = Duration::from_secs(10);
const MESSAGE_CHARS_MAX: usize = 300;

pub struct Rest {
    client: Client,
    servers: Vec<Server>,
    active: AtomicUsize,
    user: String,
    principal: Option<String>,
}

struct Server {
    url: Url,
    /// The session cookie that the server returned for a Kerberos ticket.
    cookie: Mutex<Option<String>>,
    /// A KDC that hangs must not tie up a thread for each retry.
    kdc_lock: std::sync::Arc<tokio::sync::Mutex<()>>,
}

#[derive(Debug)]
struct HttpError {
    status: StatusCode,
    detail: String,
}

impl std::fmt::Display for HttpError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let what = match self.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "it refuses the credential",
            StatusCode::TEMPORARY_REDIRECT => "it is not the active one",
            _ => "it refuses",
        };
        write!(f, "{what} ({}){}", self.status, self.detail)
    }
}

/// The HTTP status with which a ResourceManager refused a call.
pub fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref().map(|HttpError { status, .. }| *status)
}

impl Rest {
    pub fn new(
        builder: ClientBuilder,
        urls: Vec<Url>,
        user: String,
        principal: Option<String>,
    ) -> Result<Rest> {
        let client = builder.timeout(TIMEOUT).user_agent("giveway").build()?;
        let server = |mut url: Url| {
            url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
            Server { url, cookie: Mutex::default(), kdc_lock: Default::default() }
        };
        let servers = urls.into_iter().map(server).collect();
        Ok(Rest { client, servers, active: AtomicUsize::new(0), user, principal })
    }

    /// Probes all servers concurrently, so that a dead one causes no delay. Returns the active
    /// one's version.
    pub async fn find_active(&self) -> Result<String> {
        let probe = async |index: usize| {
            let server = &self.servers[index];
            let response: Value = self.read(server, &format!("{CLUSTER}/info")).await?;
            let field = |name| {
                response["clusterInfo"][name]
                    .as_str()
                    .with_context(|| format!("{} is not a ResourceManager", server.url))
            };
            let state = field("haState")?;
            ensure!(state == "ACTIVE", "{} is {}", server.url, state.to_lowercase());
            Ok((index, field("resourceManagerVersion")?.to_owned()))
        };
        let mut probes = FuturesUnordered::from_iter((0..self.servers.len()).map(probe));
        let mut failures = Vec::new();
        while let Some(outcome) = probes.next().await {
            match outcome {
                Ok((index, version)) => {
                    self.active.store(index, Ordering::Relaxed);
                    return Ok(version);
                }
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        failures.sort();
        bail!("{}", failures.join("; "))
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.read(self.active(), route).await
    }

    pub async fn post(&self, route: &str, body: &Value) -> Result<()> {
        let server = self.active();
        self.call(server, route, Some(body)).await.map(drop).context(server.url.clone())
    }

    fn active(&self) -> &Server {
        &self.servers[self.active.load(Ordering::Relaxed)]
    }

    async fn read<T: DeserializeOwned>(&self, server: &Server, route: &str) -> Result<T> {
        let parse = |body: Vec<u8>| {
            serde_json::from_slice(&body).context("its answer is not a ResourceManager's")
        };
        self.call(server, route, None).await.and_then(parse).context(server.url.clone())
    }

    /// Makes a request, and repeats it with a Kerberos ticket if the server asks for one.
    async fn call(&self, server: &Server, route: &str, body: Option<&Value>) -> Result<Vec<u8>> {
        let mut url = server.url.join(route)?;
        url.query_pairs_mut().append_pair("user.name", &self.user);
        let send = async |credential: Option<(HeaderName, String)>| {
            let request = match body {
                Some(body) => self.client.post(url.clone()).json(body),
                None => self.client.get(url.clone()),
            };
            let request =
                request.header(ACCEPT, "application/json").header("X-XSRF-Header", "giveway");
            let request = credential
                .into_iter()
                .fold(request, |request, (name, value)| request.header(name, value));
            // /conf closes the connection after its response, without announcing that.
            let request = if route.starts_with("conf") {
                request.header(CONNECTION, "close")
            } else {
                request
            };
            request.send().await.map_err(reqwest::Error::without_url)
        };
        let cookie = lock(&server.cookie).clone();
        let mut response = send(cookie.map(|cookie| (COOKIE, cookie))).await?;
        let wants_ticket =
            headers(&response, WWW_AUTHENTICATE).any(|way| way.starts_with("Negotiate"));
        if response.status() == StatusCode::UNAUTHORIZED && wants_ticket {
            response = send(Some((AUTHORIZATION, self.ticket_for(server).await?))).await?;
            let cookie =
                headers(&response, SET_COOKIE).find(|text| text.starts_with("hadoop.auth="));
            *lock(&server.cookie) =
                cookie.and_then(|text| text.split(';').next()).map(str::to_owned);
        }
        let (status, body) = (response.status(), read_body(response).await?);
        ensure!(status == StatusCode::OK, anyhow!(HttpError { status, detail: message(&body) }));
        Ok(body)
    }

    async fn ticket_for(&self, server: &Server) -> Result<String> {
        let (host, principal) =
            (server.url.host_str().unwrap_or_default().to_owned(), self.principal.clone());
        let ask = async {
            let guard = server.kdc_lock.clone().lock_owned().await;
            tokio::task::spawn_blocking(move || {
                let _guard = guard;
                kerberos::authorization(&host, principal.as_deref())
            })
            .await?
        };
        tokio::time::timeout(TIMEOUT, ask).await.context("Kerberos did not answer")?
    }
}

fn headers(response: &Response, name: HeaderName) -> impl Iterator<Item = &str> {
    response.headers().get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

/// Extracts the server's error message from YARN's JSON or from Jetty's.
fn message(body: &[u8]) -> String {
    let response: Value = serde_json::from_slice(body).unwrap_or_default();
    let message = response["RemoteException"]["message"].as_str().or(response["message"].as_str());
    message
        .map(|text| format!(": {}", String::from_iter(text.chars().take(MESSAGE_CHARS_MAX))))
        .unwrap_or_default()
}
