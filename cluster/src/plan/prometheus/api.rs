//! Prometheus' HTTP API.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::{Certificate, Client, ClientBuilder, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::PrometheusOptions;
use crate::http::{direct_builder, read as read_file, read_body, with_root_ca};

/// Prometheus itself gives up on a query after two minutes, by default.
const TIMEOUT: Duration = Duration::from_secs(150);
const TRIES: u32 = 3;

#[derive(Deserialize)]
struct Answer<T> {
    data: Option<T>,
    #[serde(default)]
    error: String,
    #[serde(default)]
    warnings: Vec<String>,
}

#[derive(Deserialize)]
struct Matrix {
    result: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    metric: HashMap<String, String>,
    values: Vec<(f64, String)>,
}

/// The times and the values of each instance.
pub type Points = HashMap<String, Vec<(u32, f64)>>;

/// The server has refused a query that a shorter page might get through.
#[derive(Debug)]
pub struct TooMuch(String);

impl std::fmt::Display for TooMuch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Server {
    client: Client,
    pub url: Url,
    token: Option<String>,
    pub warnings: RefCell<BTreeSet<String>>,
}

/// The times `first`, `first + step` and so on, up to `last`.
#[derive(Clone, Copy)]
pub struct Steps {
    pub first: u32,
    pub last: u32,
    pub step: u32,
}

impl Server {
    pub fn new(options: &PrometheusOptions) -> Result<Server> {
        // The error must not repeat the address, which may hold a password.
        let url = options.prometheus.as_deref().and_then(|text| Url::parse(text.trim()).ok());
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.context("--prometheus must be an address that starts with http:// or https://")?;
        let builder = match &options.ca {
            Some(ca) => with_root_ca(direct_builder(), ca)?,
            None => (rustls_native_certs::load_native_certs().certs.iter())
                .filter_map(|der| Certificate::from_der(der).ok())
                .fold(direct_builder(), ClientBuilder::add_root_certificate),
        };
        let token = options.token_file.as_deref().map(read_file).transpose()?;
        let token = token.map(|bytes| giveway_common::text::decode(&bytes).trim().to_owned());
        Ok(Server {
            client: builder.timeout(TIMEOUT).build()?,
            url,
            token,
            warnings: Default::default(),
        })
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        route: &str,
        query: &[(&str, String)],
    ) -> Result<T> {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/api/v1/{route}", self.url.path().trim_end_matches('/')));
        let mut tries = 0;
        let (status, body) = loop {
            let mut request = self.client.get(url.clone()).query(query);
            if let Some(token) = &self.token {
                request = request.bearer_auth(token);
            }
            tries += 1;
            match request.send().await {
                Err(error) if error.is_timeout() && !error.is_connect() => {
                    bail!(TooMuch("it did not answer in time".into()))
                }
                Err(error) if tries == TRIES => return Err(error.without_url().into()),
                Ok(answer)
                    if tries == TRIES || !matches!(answer.status().as_u16(), 429 | 502 | 503) =>
                {
                    break (answer.status(), read_body(answer).await?);
                }
                _ => tokio::time::sleep(Duration::from_secs(tries.into())).await,
            }
        };
        let (data, error) = match serde_json::from_slice::<Answer<T>>(&body) {
            Ok(Answer { data, error, warnings }) => {
                self.warnings.borrow_mut().extend(warnings);
                (data, error)
            }
            Err(_) => (None, "the answer is not that of Prometheus' API".into()),
        };
        match (status, data) {
            (StatusCode::OK, Some(data)) => Ok(data),
            _ if matches!(status.as_u16(), 422 | 503 | 504) => {
                bail!(TooMuch(format!("{status}: {error}")))
            }
            _ => bail!("{status}: {error}"),
        }
    }

    pub async fn points(&self, query: &str, Steps { first, last, step }: Steps) -> Result<Points> {
        let times = [("start", first), ("end", last), ("step", step)];
        let mut query = vec![("query", query.to_owned())];
        query.extend(times.map(|(name, seconds)| (name, seconds.to_string())));
        let series = |Series { mut metric, values }| {
            let points = values.into_iter().filter_map(|(at, text): (f64, String)| {
                let value = text.parse().ok().filter(|it: &f64| it.is_finite())?;
                (first..=last).contains(&(at as u32)).then_some((at as u32, value))
            });
            (metric.remove("instance").unwrap_or_default(), points.collect())
        };
        Ok(self
            .get::<Matrix>("query_range", &query)
            .await?
            .result
            .into_iter()
            .map(series)
            .collect())
    }
}
