//! SPNEGO, through the system's GSSAPI library.

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use libgssapi::context::{ClientCtx, CtxFlags};
use libgssapi::credential::{Cred, CredUsage};
use libgssapi::name::Name;
use libgssapi::oid::{
    GSS_MECH_KRB5, GSS_MECH_SPNEGO, GSS_NT_HOSTBASED_SERVICE, GSS_NT_KRB5_PRINCIPAL, Oid, OidSet,
};

/// An Authorization header that is good for one request to `host`. It may wait for the KDC.
pub fn authorization(host: &str, principal: Option<&str>) -> Result<String> {
    // SPNEGO hides why Kerberos failed, so try Kerberos directly to get its error.
    let token = token(host, principal, GSS_MECH_SPNEGO)
        .map_err(|vague| token(host, principal, GSS_MECH_KRB5).err().unwrap_or(vague));
    let token = token.map_err(|error| {
        anyhow!("the credential gets no Kerberos ticket for HTTP/{host}: {}", cause(&error))
    })?;
    Ok(format!("Negotiate {}", BASE64_STANDARD.encode(token)))
}

fn token(host: &str, principal: Option<&str>, mechanism: Oid<'static>) -> Result<Vec<u8>> {
    let client = principal
        .map(|name| Name::new(name.as_bytes(), Some(GSS_NT_KRB5_PRINCIPAL)))
        .transpose()?;
    let mechanisms = OidSet::singleton(mechanism)?;
    let credential = Cred::acquire(client.as_ref(), None, CredUsage::Initiate, Some(&mechanisms))?;
    let server = Name::new(format!("HTTP@{host}").as_bytes(), Some(GSS_NT_HOSTBASED_SERVICE))?;
    let mut context = ClientCtx::new(Some(credential), server, CtxFlags::empty(), Some(mechanism));
    Ok(context.step(None, None)?.context("it made no token")?.to_vec())
}

/// Extracts the specific cause, which the library puts in brackets after a generic message.
fn cause(error: &anyhow::Error) -> String {
    let text = error.to_string();
    let detail = text.trim().strip_suffix(')').and_then(|rest| rest.split_once('('));
    detail.map_or(text.as_str(), |(_, detail)| detail).to_owned()
}
