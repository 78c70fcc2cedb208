//! Hadoop's own config files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use giveway_common::syntax;
use giveway_common::text::printable;
use reqwest::Url;
use roxmltree::{Document, Node};

const FILES_MAX: usize = 64;
/// As in Hadoop.
const SUBSTITUTIONS_MAX: usize = 20;
const VALUE_BYTES_MAX: usize = 64 << 10;
const PREFIX: &str = "yarn.resourcemanager";

#[derive(Default)]
pub struct Site {
    /// Names are case-sensitive, as they are in Hadoop.
    properties: HashMap<String, Property>,
    files: usize,
}

struct Property {
    value: String,
    /// A later file cannot override a final property.
    is_final: bool,
}

impl Site {
    /// Reads yarn-site.xml, and also core-site.xml and capacity-scheduler.xml if they are beside
    /// it.
    pub fn read(path: &Path) -> Result<Site> {
        let beside = |name| Some(path.with_file_name(name)).filter(|file| file.exists());
        let mut site = Site::default();
        for file in beside("core-site.xml").iter().map(PathBuf::as_path).chain([path]) {
            site.load(file)?;
        }
        if let Some(file) = beside("capacity-scheduler.xml") {
            // Only the capacity scheduler reads this file, so other properties in it have no
            // effect.
            let mut own = Site::default();
            own.load(&file)?;
            own.properties.retain(|name, _| name.starts_with("yarn.scheduler.capacity."));
            site.properties.extend(own.properties);
        }
        Ok(site)
    }

    fn load(&mut self, path: &Path) -> Result<()> {
        self.files += 1;
        ensure!(self.files <= FILES_MAX, "over {FILES_MAX} files are included");
        let text = syntax::read(path).with_context(|| printable(path))?;
        // XML allows nothing before its declaration. Turning that into a comment keeps the lines.
        let text = match text.trim_start().starts_with("<?xml ") {
            true => text.replacen("<?xml ", "<!-- ", 1).replacen("?>", "-->", 1),
            false => text,
        };
        let document = Document::parse(&text).with_context(|| printable(path))?;
        let root = document.root_element();
        ensure!(
            has_tag(root, "configuration") || has_tag(root, "property"),
            "{} has no <configuration>",
            printable(path)
        );
        // Use a stack and not recursion, because nesting may be deep.
        let mut waiting = vec![root];
        while let Some(node) = waiting.pop() {
            let target = node.attribute("href").filter(|_| has_tag(node, "include"));
            let file = target.map(|target| {
                path.with_file_name("").join(target.trim().trim_start_matches("file://"))
            });
            let has_fallback = || node.children().any(|child| has_tag(child, "fallback"));
            match file {
                _ if has_tag(node, "property") => self.add_property(node),
                Some(file) if file.exists() || !has_fallback() => self.load(&file)?,
                _ => waiting.extend(node.children().rev()),
            }
        }
        Ok(())
    }

    fn add_property(&mut self, property: Node) {
        let field = |name| {
            let texts = |child: Node| {
                String::from_iter(
                    child.children().filter(Node::is_text).filter_map(|part| part.text()),
                )
            };
            let text = property.children().find(|&child| has_tag(child, name)).map(texts);
            text.or(property.attribute(name).map(str::to_owned)).map(|text| text.trim().to_owned())
        };
        let Some((name, value)) = field("name").zip(field("value")) else { return };
        let is_final = field("final").is_some_and(|text| text.eq_ignore_ascii_case("true"));
        if !value.is_empty() && self.properties.get(&name).is_none_or(|old| !old.is_final) {
            self.properties.insert(name, Property { value, is_final });
        }
    }

    /// Returns a property with each `${NAME}` and `${env.NAME}` expanded.
    pub fn get(&self, name: &str) -> Result<Option<String>> {
        let raw = |name: &str| self.properties.get(name).map(|property| property.value.clone());
        let Some(mut value) = raw(name) else { return Ok(None) };
        for _ in 0..SUBSTITUTIONS_MAX {
            let Some(start) = value.rfind("${") else { return Ok(Some(value)) };
            let end =
                start + value[start..].find('}').with_context(|| format!("{name} lacks a }}"))?;
            let variable = &value[start + 2..end];
            let replacement =
                match variable.strip_prefix("env.").map(|rest| rest.split_once(":-").ok_or(rest)) {
                    Some(Ok((variable, default))) => {
                        std::env::var(variable).ok().or(Some(default.to_owned()))
                    }
                    Some(Err(variable)) => std::env::var(variable).ok(),
                    None => raw(variable),
                };
            let replacement = replacement
                .with_context(|| format!("{name} uses {variable:?}, which is not set"))?;
            value.replace_range(start..=end, &replacement);
            ensure!(value.len() <= VALUE_BYTES_MAX, "{name} is over 64 KiB");
        }
        bail!("{name} takes over {SUBSTITUTIONS_MAX} substitutions")
    }

    pub fn resource_managers(&self) -> Result<Vec<Url>> {
        let says = |name: &str, word: &str| {
            anyhow::Ok(self.get(name)?.is_some_and(|value| value.eq_ignore_ascii_case(word)))
        };
        let (scheme, key, port) = match says("yarn.http.policy", "HTTPS_ONLY")? {
            true => ("https", "webapp.https.address", 8090),
            false => ("http", "webapp.address", 8088),
        };
        let url_of = |suffix: String| {
            let (exact, general) =
                (format!("{PREFIX}.{key}{suffix}"), format!("{PREFIX}.hostname{suffix}"));
            let (address, host) = (self.get(&exact)?, self.get(&general)?);
            let address = address
                .or(host.clone())
                .with_context(|| format!("neither {exact} nor {general} is set"))?;
            let has_port = address.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
            let text = if has_port {
                format!("{scheme}://{address}")
            } else {
                format!("{scheme}://{address}:{port}")
            };
            let mut url = Url::parse(&text)
                .ok()
                .filter(|url| url.path() == "/")
                .with_context(|| format!("{address:?} is not a host and a port"))?;
            // 0.0.0.0 is a bind address, and cannot be connected to.
            if url.host_str() == Some("0.0.0.0") {
                let host = host.filter(|host| host != "0.0.0.0");
                url.set_host(Some(
                    &host.with_context(|| format!("{exact} names no host: set {general}"))?,
                ))?;
            }
            Ok(url)
        };
        if !says(&format!("{PREFIX}.ha.enabled"), "true")? {
            return Ok(vec![url_of(String::new())?]);
        }
        let ids = self.get(&format!("{PREFIX}.ha.rm-ids"))?.unwrap_or_default();
        let ids = Vec::from_iter(ids.split(',').map(str::trim).filter(|id| !id.is_empty()));
        ensure!((1..=16).contains(&ids.len()), "{PREFIX}.ha.rm-ids must list 1 to 16 ids");
        ids.iter().map(|id| url_of(format!(".{id}"))).collect()
    }
}

fn has_tag(node: Node, name: &str) -> bool {
    node.is_element() && node.tag_name().name().eq_ignore_ascii_case(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is `NAME=VALUE`, where `rm` is short for the prefix, or else XML.
    fn xml(lines: &str) -> String {
        let element = |line: &str| match line.split_once('=').filter(|_| !line.starts_with('<')) {
            Some((name, value)) => {
                format!("<property><name> {name} </name><value>\r\n{value}\r\n</value></property>")
            }
            None => line.to_owned(),
        };
        let body =
            String::from_iter(lines.lines().map(element)).replace("rm.", "yarn.resourcemanager.");
        format!(
            "\u{feff}\r\n<?xml version='1.0'?>\r\n<configuration xmlns:xi='http://www.w3.org/2001/XInclude'>{body}</configuration>"
        )
    }

    fn addresses(lines: &str) -> Result<String> {
        let dir = tempfile::tempdir()?;
        std::fs::write(dir.path().join("core-site.xml"), xml("domain=example.org"))?;
        std::fs::write(dir.path().join("more.xml"), xml("rm.hostname=included"))?;
        std::fs::write(dir.path().join("capacity-scheduler.xml"), xml("rm.hostname=misplaced"))?;
        std::fs::write(dir.path().join("yarn-site.xml"), xml(lines))?;
        let urls = Site::read(&dir.path().join("yarn-site.xml"))?.resource_managers()?;
        Ok(Vec::from_iter(urls.iter().map(Url::as_str)).join(" "))
    }

    #[test]
    fn addresses_are_found_as_hadoop_finds_them() {
        for (lines, expected) in [
            ("rm.hostname=a.${domain}", "http://a.example.org:8088/"),
            ("rm.hostname=a\nrm.webapp.address=${rm.hostname}:80", "http://a/"),
            ("rm.hostname=a\nrm.webapp.address=0.0.0.0:81", "http://a:81/"),
            (
                "rm.hostname=a\nrm.webapp.address=b:1\nyarn.http.policy=https_only",
                "https://a:8090/",
            ),
            ("rm.hostname=${env.GIVEWAY_UNSET:-usual}", "http://usual:8088/"),
            ("rm.hostname=a\n<xi:include href='more.xml'/>", "http://included:8088/"),
            (
                "rm.hostname=a\n<xi:include href='core-site.xml'><xi:fallback><xi:include href='more.xml'/>\nrm.webapp.address=b\n</xi:fallback></xi:include>",
                "http://a:8088/",
            ),
            (
                "rm.hostname=a\n<xi:include href='none.xml'><xi:fallback>\nrm.hostname=b\n</xi:fallback></xi:include>",
                "http://b:8088/",
            ),
            ("rm.hostname=a\nrm.HostName=b", "http://a:8088/"),
            (
                "<property name='rm.hostname' value='a' final='true'/>\nrm.hostname=b",
                "http://a:8088/",
            ),
            (
                "rm.ha.enabled=True\nrm.ha.rm-ids=x, y,\nrm.hostname.x=a\nrm.webapp.address.y=b:2",
                "http://a:8088/ http://b:2/",
            ),
        ] {
            assert_eq!(addresses(lines).unwrap(), expected, "{lines}");
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (lines, message) in [
            ("", "nor yarn.resourcemanager.hostname is set"),
            ("rm.hostname=${rm.hostname}", "over 20 substitutions"),
            ("rm.hostname=${nothing}", "\"nothing\", which is not set"),
            ("rm.hostname=http://a", "is not a host and a port"),
            ("rm.ha.enabled=true", "rm-ids must list"),
            ("<xi:include href='yarn-site.xml'/>", "over 64 files"),
            ("<property>", "at 3:"),
        ] {
            let error = format!("{:#}", addresses(lines).unwrap_err());
            assert!(error.contains(message), "{lines} gave {error}");
        }
    }
}
