//! Asks podman and Docker about their containers. Both serve Docker's API on a socket of root's.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::label_store::Label;
use crate::kernel::process;
use crate::text::printable;

/// An engine answers for a container only once it has finished starting it.
const TIMEOUT: Duration = Duration::from_secs(20);
const ANSWER_BYTES_MAX: u64 = 8 << 20;
const NAME_BYTES_MAX: usize = 200;
const ID_DIGITS: usize = 64;
/// As `podman ps` prints an id. Fewer digits could be another container's name.
const SHORT_ID_DIGITS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Podman,
    Docker,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Container {
    id: String,
    name: String,
    #[serde(default)]
    image: String,
    config: ContainerConfig,
    state: ContainerState,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Image {
    config: Option<ContainerConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerConfig {
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerState {
    pid: i32,
}

pub fn is_container_name(name: &str) -> bool {
    name.len() <= NAME_BYTES_MAX
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-'))
}

/// The container that a cgroup is named after. Users' own containers and those of pods do not count.
pub fn container_at(cgroup: &Path) -> Option<(Engine, &str)> {
    let name = cgroup.file_name()?.to_str().filter(|name| name.len() >= ID_DIGITS)?;
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (engine, id) = match name.rsplit_once('-') {
        Some(("libpod" | "libpod-payload", id)) => (Engine::Podman, id),
        Some(("docker", id)) => (Engine::Docker, id),
        None if cgroup.parent() == Some(Path::new("/docker")) => (Engine::Docker, name),
        _ => return None,
    };
    let is_of_pod = cgroup.iter().any(|name| name.as_encoded_bytes().starts_with(b"kubepods"));
    let is_id = id.len() == ID_DIGITS && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    (is_id && !is_of_pod && !cgroup.starts_with("/user.slice")).then_some((engine, id))
}

impl Engine {
    pub const ALL: [Engine; 2] = [Engine::Podman, Engine::Docker];

    fn socket(self) -> &'static Path {
        Path::new(match self {
            Engine::Podman => "/run/podman/podman.sock",
            Engine::Docker => "/run/docker.sock",
        })
    }

    pub fn is_installed(self) -> bool {
        self.socket().exists()
    }

    /// Takes a name or an id.
    pub fn inspect(self, name: &str) -> Result<Option<Container>> {
        let is_meant = |it: &Container| {
            it.name() == name || name.len() >= SHORT_ID_DIGITS && it.id.starts_with(name)
        };
        Ok(self.get("containers", name)?.filter(is_meant))
    }

    /// Takes away the labels that a container has from its image, whose author may be anyone.
    pub fn drop_image_labels(self, container: &mut Container) -> Result<()> {
        let image: Option<Image> =
            self.get("images", container.image.trim_start_matches("sha256:"))?;
        let theirs = image.and_then(|image| image.config?.labels).unwrap_or_default();
        container
            .config
            .labels
            .iter_mut()
            .for_each(|own| own.retain(|key, value| theirs.get(key) != Some(value)));
        Ok(())
    }

    fn get<T: DeserializeOwned>(self, kind: &str, name: &str) -> Result<Option<T>> {
        if !is_container_name(name) {
            return Ok(None);
        }
        let ask = || {
            let mut stream = UnixStream::connect(self.socket())?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            stream.write_all(format!("GET /{kind}/{name}/json HTTP/1.0\r\n\r\n").as_bytes())?;
            let mut answer = String::new();
            stream.take(ANSWER_BYTES_MAX).read_to_string(&mut answer)?;
            let (head, body) = answer.split_once("\r\n\r\n").context("its answer is cut short")?;
            match head.split(' ').nth(1) {
                Some("200") => Ok(Some(serde_json::from_str(body)?)),
                Some("404") => Ok(None),
                _ => bail!("it answered {}", printable(body.trim())),
            }
        };
        let remedy = if self == Engine::Podman { ", which podman.socket provides" } else { "" };
        ask().with_context(|| format!("cannot ask {}{remedy}", self.socket().display()))
    }
}

impl Container {
    pub fn name(&self) -> &str {
        self.name.trim_start_matches('/')
    }

    /// `None` unless it runs. It goes by its process, as a workload can give a cgroup any name.
    pub fn cgroup(&self) -> Option<PathBuf> {
        let of_process = process::cgroup(self.state.pid)?;
        let is_own = |path: &&Path| container_at(path).is_some_and(|(_, id)| id == self.id);
        of_process.ancestors().filter(is_own).last().map(Path::to_owned)
    }

    /// From `giveway.class` and `giveway.priority`, which may also be spelt as on a pod.
    pub fn own_label(&self) -> Result<Option<Label>> {
        let value = |wanted: &str| {
            let is_wanted = |key: &str| key.trim().replace('/', ".").eq_ignore_ascii_case(wanted);
            let mut labels = self.config.labels.iter().flatten();
            labels.find(|(key, _)| is_wanted(key)).map(|(_, value)| value.trim())
        };
        let Some(class) = value("giveway.class") else { return Ok(None) };
        let number = |text: &str| {
            text.parse().map_err(|_| anyhow!("the priority {text:?} is not a whole number"))
        };
        let priority = value("giveway.priority").map(number).transpose()?;
        Ok(Some(Label { class: class.parse()?, priority }))
    }
}

#[cfg(test)]
mod tests {
    use giveway_api::Class;

    use super::*;

    #[test]
    fn each_layout_of_an_engine_is_known_and_no_other() {
        let id = "0f".repeat(32);
        for (path, engine) in [
            ("/machine.slice/libpod-ID.scope", Some(Engine::Podman)),
            ("/libpod_parent/libpod-ID", Some(Engine::Podman)),
            ("/system.slice/web.service/libpod-payload-ID", Some(Engine::Podman)),
            ("/system.slice/docker-ID.scope", Some(Engine::Docker)),
            ("/docker/ID", Some(Engine::Docker)),
            ("/machine.slice/libpod-conmon-ID.scope", None),
            ("/machine.slice/libpod-ID0.scope", None),
            ("/user.slice/user-1000.slice/libpod-ID.scope", None),
            ("/kubepods.slice/docker-ID.scope", None),
            ("/other/ID", None),
        ] {
            let cgroup = PathBuf::from(path.replace("ID", &id));
            assert_eq!(container_at(&cgroup), engine.map(|engine| (engine, &*id)), "{path}");
        }
    }

    #[test]
    fn a_label_is_read_as_people_type_it_or_its_fault_is_named() {
        let read = |labels: &str| {
            let json = format!(
                r#"{{"Id":"","Name":"/a","State":{{"Pid":0}},"Config":{{"Labels":{labels}}}}}"#
            );
            serde_json::from_str::<Container>(&json)
                .unwrap()
                .own_label()
                .map_err(|it| it.to_string())
        };
        let label = Label { class: Class::Batch, priority: Some(-2) };
        assert_eq!(read(r#"{"Giveway/Class":" Batch","giveway.priority":"-2 "}"#), Ok(Some(label)));
        assert_eq!(read("null"), Ok(None));
        assert!(read(r#"{"giveway.class":"fast"}"#).unwrap_err().contains("is not a class"));
    }

    #[test]
    fn a_name_cannot_leave_its_url_or_its_folder() {
        assert!(is_container_name("web_1.a-b"));
        assert!(
            !["", "../x", "a/b", "a b", "a?b", ".a", "a\r\n"].into_iter().any(is_container_name)
        );
    }
}
