//! HTTP client helpers, used to call both the reporter and YARN's ResourceManager.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::{Certificate, Client, ClientBuilder, Response};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const RESPONSE_BYTES_MAX: usize = 256 << 20;

pub fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {path:?}"))
}

/// A client that talks only to the hosts that it is given.
pub fn direct_builder() -> ClientBuilder {
    Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
}

pub fn with_root_ca(builder: ClientBuilder, ca: &Path) -> Result<ClientBuilder> {
    let roots = Certificate::from_pem_bundle(&read(ca)?).unwrap_or_default();
    ensure!(!roots.is_empty(), "{ca:?} holds no certificate in PEM");
    Ok(roots.into_iter().fold(builder, ClientBuilder::add_root_certificate))
}

pub async fn read_body(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        ensure!(body.len() <= RESPONSE_BYTES_MAX, "the answer is over 256 MiB");
    }
    Ok(body)
}
