//! The HTTP client with which links and the `status` command call the reporter.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use reqwest::{Client, ClientBuilder, Identity, RequestBuilder, StatusCode, Url};
use serde::de::DeserializeOwned;

use crate::http::{direct_builder, read, read_body, with_root_ca};
use crate::protocol::{ErrorResponse, REPORT_ROUTE, ReportRequest, ReportResponse};

/// Replicas share one address, and a standby closes the connection, so each try may reach another.
const TRIES: u32 = 12;
const TRY_PAUSE: Duration = Duration::from_millis(40);
const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Args, Clone, Debug)]
pub struct ClientOptions {
    /// The reporter's address
    #[arg(
        long,
        env = "GIVEWAY_REPORTER",
        value_name = "URL",
        default_value = "http://127.0.0.1:9725"
    )]
    pub reporter: Url,
    /// The authority that signed the reporter's certificate, in PEM
    #[arg(long, env = "GIVEWAY_CA", value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// A Kubernetes token to show
    #[arg(long, env = "GIVEWAY_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// A client certificate to show, in PEM
    #[arg(long, value_name = "FILE", requires = "key")]
    pub cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
}

pub struct ReporterClient {
    options: ClientOptions,
    customize: Box<dyn Fn(ClientBuilder) -> ClientBuilder + Send>,
    client: Client,
    ticket: String,
}

impl ClientOptions {
    fn builder(&self) -> Result<ClientBuilder> {
        let mut builder = direct_builder().timeout(TIMEOUT);
        if self.reporter.scheme() != "https" {
            let host = self.reporter.host_str().unwrap_or_default().trim_matches(['[', ']']);
            ensure!(
                host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
                "{} is not on loopback, so it must start with https://",
                self.reporter
            );
            return Ok(builder);
        }
        let ca = self.ca.as_deref().context("an https:// reporter needs --ca")?;
        builder = with_root_ca(builder, ca)?;
        if let Some((cert, key)) = self.cert.as_deref().zip(self.key.as_deref()) {
            let identity = Identity::from_pem(&[read(cert)?, read(key)?].join(&b'\n'));
            builder = builder.identity(identity.context("--cert and --key must be in PEM")?);
        }
        Ok(builder)
    }
}

impl ReporterClient {
    pub fn new(options: ClientOptions) -> Result<ReporterClient> {
        ReporterClient::with_builder(options, |builder| builder)
    }

    pub fn with_builder(
        options: ClientOptions,
        customize: impl Fn(ClientBuilder) -> ClientBuilder + Send + 'static,
    ) -> Result<ReporterClient> {
        let client = customize(options.builder()?).build()?;
        Ok(ReporterClient {
            options,
            customize: Box::new(customize),
            client,
            ticket: String::new(),
        })
    }

    /// Drops the connection, and reads the certificates again: they may have been renewed.
    fn reconnect(&mut self) {
        if let Ok(Ok(client)) =
            self.options.builder().map(|builder| (self.customize)(builder).build())
        {
            self.client = client;
        }
    }

    pub async fn get<T: DeserializeOwned>(&mut self, route: &str) -> Result<T> {
        let url = self.options.reporter.join(route)?;
        self.exchange(|client, _| client.get(url.clone())).await
    }

    pub async fn send(&mut self, mut request: ReportRequest) -> Result<ReportResponse> {
        let url = self.options.reporter.join(REPORT_ROUTE)?;
        request.truncate();
        let post = |client: &Client, ticket: &str| {
            ticket.clone_into(&mut request.ticket);
            client.post(url.clone()).json(&request)
        };
        let reply: ReportResponse = self.exchange(post).await?;
        self.ticket.clone_from(&reply.ticket);
        Ok(reply)
    }

    async fn exchange<T: DeserializeOwned>(
        &mut self,
        mut build: impl FnMut(&Client, &str) -> RequestBuilder,
    ) -> Result<T> {
        let mut tries = 0;
        loop {
            let mut request = build(&self.client, &self.ticket);
            if let Some(file) = &self.options.token_file {
                request = request.bearer_auth(String::from_utf8_lossy(read(file)?.trim_ascii()));
            }
            let response = request.send().await.inspect_err(|_| self.reconnect())?;
            let (status, body) = (response.status(), read_body(response).await?);
            if status.is_success() {
                return serde_json::from_slice(&body).context("the answer is not a reporter's");
            }
            let ErrorResponse { error, ticket } = serde_json::from_slice(&body).unwrap_or_default();
            tries += 1;
            match ticket {
                Some(ticket) if tries < TRIES => self.ticket = ticket,
                _ if tries < TRIES && status == StatusCode::MISDIRECTED_REQUEST => {
                    tokio::time::sleep(TRY_PAUSE.mul_f64(f64::from(tries) * fastrand::f64())).await
                }
                _ => bail!("{status}: {error}"),
            }
        }
    }
}
