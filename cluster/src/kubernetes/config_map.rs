//! Reads the config from a ConfigMap through the API. A mounted ConfigMap lags by up to a minute,
//! which is too slow for `drain`. It is polled, because the reporter's Role grants only `get`.

use anyhow::{Context, Result};
use giveway_common::syntax;
use giveway_common::text::printable;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};

use super::with_timeout;
use crate::config::Source;

const KEY: &str = "cluster.toml";

pub struct ConfigMapSource {
    pub client: Client,
    pub name: String,
}

impl Source for ConfigMapSource {
    fn name(&self) -> String {
        format!("the ConfigMap {}", printable(&self.name))
    }

    async fn read(&self) -> Result<String> {
        let api = Api::<ConfigMap>::default_namespaced(self.client.clone());
        let text =
            with_timeout(api.get(&self.name)).await?.data.and_then(|mut data| data.remove(KEY));
        syntax::decode(text.with_context(|| format!("it has no key {KEY}"))?.into_bytes())
    }
}
