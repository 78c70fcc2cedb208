//! The reporter's flags for YARN. They are not config, as they name files, hosts and a program.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use clap::Args;
use reqwest::Url;

use super::{Rest, Rmadmin, Site, YarnClient};
use crate::http;

#[derive(Args)]
#[group(id = "yarn-api")]
#[command(next_help_heading = "YARN")]
pub struct YarnOptions {
    /// Offer the capacity to the cluster of this yarn-site.xml
    #[arg(long = "yarn-site", value_name = "FILE")]
    site: Option<PathBuf>,
    /// Offer it to this ResourceManager, in place of those in --yarn-site. Give each of an HA pair
    #[arg(long = "yarn", value_name = "URL", value_delimiter = ',')]
    urls: Vec<Url>,
    /// The authority that signed the ResourceManagers' certificates, in PEM
    #[arg(long = "yarn-ca", id = "yarn-ca", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The user, under simple authentication
    #[arg(long = "yarn-user", value_name = "NAME", default_value = "giveway")]
    user: String,
    /// The keytab, under Kerberos [default: the present ticket cache]
    #[arg(long = "yarn-keytab", value_name = "FILE")]
    keytab: Option<PathBuf>,
    /// The principal, under Kerberos [default: the keytab's first]
    #[arg(long = "yarn-principal", value_name = "NAME")]
    principal: Option<String>,
    /// The program whose `rmadmin` resizes nodes before Hadoop 3.3
    #[arg(long = "yarn-command", value_name = "PROGRAM", default_value = "yarn")]
    command: PathBuf,
}

impl YarnOptions {
    /// Has the Kerberos library get and renew its own tickets, and keep them off the disk.
    ///
    /// # Safety
    ///
    /// It sets environment variables, so no other thread may be running.
    pub unsafe fn use_keytab(&self) -> Result<()> {
        let Some(keytab) = &self.keytab else { return Ok(()) };
        std::fs::File::open(keytab).with_context(|| format!("cannot read {keytab:?}"))?;
        let name = [std::ffi::OsStr::new("FILE:"), keytab.as_os_str()].join("".as_ref());
        // SAFETY: the caller's promise.
        unsafe {
            std::env::set_var("KRB5_CLIENT_KTNAME", name);
            std::env::set_var("KRB5CCNAME", "MEMORY:giveway");
        }
        Ok(())
    }

    /// Returns `None` if YARN is not configured. No request is made yet.
    pub fn into_client(self) -> Result<Option<YarnClient>> {
        let site = self.site.as_deref().map(Site::read).transpose()?;
        let urls = match &site {
            _ if !self.urls.is_empty() => self.urls,
            Some(site) => site.resource_managers().context("--yarn-site")?,
            None => {
                let is_unused =
                    self.ca.is_none() && self.keytab.is_none() && self.principal.is_none();
                ensure!(is_unused, "YARN's credentials need --yarn or --yarn-site");
                return Ok(None);
            }
        };
        let mut builder = http::direct_builder();
        for url in &urls {
            ensure!(
                url.username().is_empty() && url.password().is_none(),
                "--yarn takes no user or password"
            );
            ensure!(
                ["http", "https"].contains(&url.scheme()),
                "{url} must start with http:// or https://"
            );
            ensure!(url.scheme() == "http" || self.ca.is_some(), "{url} needs --yarn-ca");
        }
        if let Some(ca) = &self.ca {
            builder = http::with_root_ca(builder, ca)?;
        }
        let user = self.user.trim().to_owned();
        let principal = self.principal.map(|name| name.trim().to_owned());
        let rmadmin =
            Rmadmin::new(self.command, self.site.as_deref(), &user, self.keytab.is_some());
        let rest = Rest::new(builder, urls, user, principal)?;
        Ok(Some(YarnClient { rest, site, rmadmin, is_legacy: AtomicBool::new(false) }))
    }
}
