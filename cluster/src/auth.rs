//! How the reporter checks bearer tokens, without knowing who issues them.

use anyhow::Result;
use futures::future::BoxFuture;

pub trait TokenAuthenticator: Send + Sync {
    /// Returns the name of the node on which a link's token was issued.
    fn node_of<'a>(&'a self, token: &'a str) -> BoxFuture<'a, Result<String>>;

    /// Decides whether the token's owner may get `path`.
    fn authorize<'a>(&'a self, token: &'a str, path: &'a str) -> BoxFuture<'a, Result<Decision>>;
}

pub enum Decision {
    Allowed,
    Forbidden,
    Unauthenticated,
}
