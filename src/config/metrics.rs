//! The `[metrics]` table.

use std::net::{Ipv4Addr, SocketAddr};

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsConfig {
    pub listen: Listen,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Listen {
    /// The usual port on loopback, if it is free.
    #[default]
    Default,
    Off,
    At(SocketAddr),
}

impl Listen {
    pub fn address(self) -> Option<SocketAddr> {
        match self {
            Listen::Default => Some((Ipv4Addr::LOCALHOST, 9723).into()),
            Listen::Off => None,
            Listen::At(address) => Some(address),
        }
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Listen, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "off" => Ok(Listen::Off),
            address => {
                address.replacen("localhost:", "127.0.0.1:", 1).parse().map(Listen::At).map_err(
                    |_| format!(r#"{text:?} is not an address such as "127.0.0.1:9723", or "off""#),
                )
            }
        }
    }
}
