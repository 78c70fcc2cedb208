//! A page that has no scripts and loads nothing. maud escapes every name, and the page's policy would
//! block a script all the same.

pub mod plot;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::files;
use crate::text::printable;

/// The command that makes a kind of page, such as `report`.
#[derive(Clone, Copy)]
pub struct Page(pub &'static str);

impl Page {
    /// A page replaces an earlier one of its kind, and no other file.
    pub fn check_target(self, path: &Path) -> Result<()> {
        let Ok(meta) = fs::symlink_metadata(path) else { return Ok(()) };
        let mut start = Vec::new();
        let mut read = || File::open(path)?.take(256).read_to_end(&mut start);
        let mark = format!(r#"<meta name="generator" content="giveway {}">"#, self.0);
        let is_own =
            |text: &str| text.is_empty() || text.starts_with(DOCTYPE.0) && text.contains(&mark);
        ensure!(
            meta.is_file() && read().is_ok() && is_own(&String::from_utf8_lossy(&start)),
            "{} exists, and is not a {}",
            printable(path),
            self.0
        );
        Ok(())
    }

    pub fn write(self, path: &Path, body: &Markup) -> Result<()> {
        let title = format!("giveway {}", self.0);
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="generator" content=(title);
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (title) }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body { h1 { (title) } (body) }
            }
        };
        files::replace(path, page.into_string().as_bytes())
    }
}
