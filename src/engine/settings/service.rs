//! The `[[service]]` tables: targets for services.

use serde::Deserialize;

use super::Series;
use crate::workloads::selector::{PathPattern, Selector, UnitPattern};
use giveway_common::amount::Time;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "WrittenService")]
pub struct ServiceConfig {
    pub(super) selector: Selector,
    pub runq_p99: Option<Time>,
    pub io_p99: Option<Time>,
    pub signal: Option<AppSignal>,
    pub smt_exclusive: bool,
}

/// A figure that the service itself publishes, and that is worse when it is higher.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AppSignal {
    pub url: String,
    pub series: Series,
    /// Makes `series` the name of a histogram.
    pub quantile: Option<f64>,
    pub target: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenService {
    path: Option<PathPattern>,
    unit: Option<UnitPattern>,
    runq_p99: Option<Time>,
    io_p99: Option<Time>,
    signal: Option<AppSignal>,
    #[serde(default)]
    smt_exclusive: bool,
}

impl TryFrom<WrittenService> for ServiceConfig {
    type Error = String;

    fn try_from(written: WrittenService) -> Result<ServiceConfig, String> {
        let WrittenService { path, unit, runq_p99, io_p99, signal, smt_exclusive } = written;
        let selector = Selector::of(path, unit).ok_or("a service needs either `path` or `unit`")?;
        if [runq_p99, io_p99].iter().flatten().any(|target| target.seconds() == 0.0) {
            return Err("a target must be more than zero".into());
        }
        let signal = signal.map(AppSignal::checked).transpose()?;
        Ok(ServiceConfig { selector, runq_p99, io_p99, signal, smt_exclusive })
    }
}

impl AppSignal {
    pub fn checked(self) -> Result<AppSignal, String> {
        let url = self.url.trim().to_owned();
        let is_http =
            |uri: ureq::http::Uri| uri.scheme_str() == Some("http") && uri.host().is_some();
        if !url.parse().is_ok_and(is_http) {
            return Err(format!("{url:?} is not an http:// address; giveway has no TLS"));
        }
        if self.quantile.is_some_and(|quantile| !(quantile > 0.0 && quantile < 1.0)) {
            return Err("a signal's `quantile` must be between 0 and 1, such as 0.99".into());
        }
        if !(self.target.is_finite() && self.target > 0.0) {
            return Err("a signal's `target` must be more than zero".into());
        }
        Ok(AppSignal { url, ..self })
    }
}
