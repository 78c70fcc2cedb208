//! The address of an NBD server, and the name of what it exports.

use std::fmt;

use anyhow::{Context, Result, ensure};
use hyper::Uri;
use serde::{Deserialize, Serialize};

const PORT: u16 = 10809;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NbdExport {
    /// `HOST:PORT`.
    pub address: String,
    pub name: String,
}

impl TryFrom<String> for NbdExport {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<NbdExport> {
        let usage = || format!("{text:?} is not of the form nbd://HOST:PORT/EXPORT");
        let uri: Uri = text.trim().parse().ok().with_context(usage)?;
        let authority = uri.authority().with_context(usage)?;
        let is_nbd = uri.scheme_str().is_some_and(|scheme| scheme.eq_ignore_ascii_case("nbd"));
        let has_bad_port = authority.port_u16().is_none() && authority.as_str() != authority.host();
        ensure!(is_nbd && !has_bad_port && uri.query().is_none(), usage());
        Ok(NbdExport {
            address: format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(PORT)),
            name: uri.path().trim_start_matches('/').to_owned(),
        })
    }
}

impl From<NbdExport> for String {
    fn from(export: NbdExport) -> String {
        export.to_string()
    }
}

impl fmt::Display for NbdExport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nbd://{}/{}", self.address, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_people_type_it_or_refused() {
        let read = |text: &str| NbdExport::try_from(text.to_owned()).map(String::from).ok();
        assert_eq!(read(" NBD://disks ").as_deref(), Some("nbd://disks:10809/"));
        assert_eq!(read("nbd://[fd00::1]:7/tmp").as_deref(), Some("nbd://[fd00::1]:7/tmp"));
        for text in ["", "disks", "/data/scratch", "nbds://disks", "nbd://disks:x", "nbd://a/b?tls"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
