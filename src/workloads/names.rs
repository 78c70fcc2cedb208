//! The names by which every command knows a cgroup: its path, its unit, its container or its pod.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::engines::{Engine, container_at};
use super::label_store::LabelFile;
use super::walk;
use crate::kernel::systemd::{self, Systemd};
use crate::kernel::{Dir, Mount, privilege};
use crate::model::{Node, Tree, unit_of};
use crate::text::printable;

const UNIT_KINDS: [&str; 7] = ["service", "slice", "scope", "timer", "socket", "mount", "swap"];

/// What a name stands for. It has at least one of the two.
pub struct Named {
    /// `None` while it does not run.
    pub dir: Option<Dir>,
    /// Where its label is kept between its runs, if that can be done.
    pub file: Option<LabelFile>,
}

impl Named {
    /// A path comes first. A bare word that is both a container and a service is refused.
    pub fn find(mount: &Mount, name: &OsStr) -> Result<Named> {
        let error = match mount.resolve(name) {
            Ok(dir) => return Ok(Named::at(mount, dir)),
            Err(error) => error,
        };
        let Some(name) = name.to_str().map(str::trim).filter(|name| !name.is_empty()) else {
            return Err(error);
        };
        let tree = walk(mount)?;
        let mut dirs = tree.iter().map(|node| mount.dir(&node.path));
        if let Some(dir) = dirs.find(|dir| dir.name().as_deref() == Some(name)) {
            return Ok(Named::at(mount, dir));
        }
        if name.contains('/') {
            let path = mount.path_of(&Dir::new(name));
            let unit = unit_of(&path).and_then(OsStr::to_str).filter(|unit| has_kind(unit));
            return match unit.and_then(|unit| Named::unit(mount, &tree, unit)) {
                Some(Named { dir: Some(dir), .. }) => bail!("{error:#}; that unit runs in {dir}"),
                stopped => stopped.ok_or(error),
            };
        }
        let unit = if has_kind(name) { name.to_owned() } else { format!("{name}.service") };
        match (Named::unit(mount, &tree, &unit), has_kind(name)) {
            (Some(unit), true) => Ok(unit),
            (of_unit, _) => {
                match (Named::container(mount, &tree, name, of_unit.is_none()), of_unit) {
                    (Ok(Some(_)), Some(_)) => bail!(
                        "{0} is both a container and a unit: say {0}.service, or give the container's id",
                        printable(name)
                    ),
                    (_, Some(unit)) => Ok(unit),
                    (container, None) => container?.with_context(|| {
                        format!("there is no cgroup, unit or container {}", printable(name))
                    }),
                }
            }
        }
    }

    /// The same, for what must be running.
    pub fn find_running(mount: &Mount, name: &OsStr) -> Result<Dir> {
        let dir = Named::find(mount, name)?.dir;
        dir.with_context(|| format!("{} is not running, so it has no cgroup", printable(name)))
    }

    /// Whether this is its cgroup, in this run or a later one.
    pub fn is(&self, mount: &Mount, node: &Node) -> bool {
        let file = || match &node.container {
            Some(name) => LabelFile::of_container(name),
            None => LabelFile::of(&node.path),
        };
        self.dir.as_ref().is_some_and(|dir| mount.path_of(dir) == node.path)
            || self.file.is_some() && self.file == file()
    }

    fn at(mount: &Mount, dir: Dir) -> Named {
        let path = mount.path_of(&dir);
        let from_engine = |(engine, id): (Engine, &str)| {
            let container = engine.inspect(id).ok()??;
            (container.cgroup()? == path).then(|| container.name().to_owned())
        };
        let name = container_at(&path).and_then(|it| dir.container().or_else(|| from_engine(it)));
        let file = name.and_then(|name| LabelFile::of_container(&name)).or(LabelFile::of(&path));
        Named { dir: Some(dir), file }
    }

    /// A timer stands for the service that it starts, and an alias for its unit.
    fn unit(mount: &Mount, tree: &Tree, unit: &str) -> Option<Named> {
        let systemd = systemd::is_running().then(Systemd::connect).and_then(Result::ok);
        if let Some(stem) = unit.strip_suffix(".timer") {
            let started = systemd.and_then(|it| it.property(unit, "Unit").ok());
            let started = started.and_then(|it| it.downcast_ref::<&str>().ok().map(str::to_owned));
            let service = started.filter(|it| it.ends_with(".service"));
            return Named::unit(mount, tree, &service.unwrap_or(format!("{stem}.service")));
        }
        if let Some(node) = tree.iter().find(|node| unit_of(&node.path) == Some(unit.as_ref())) {
            return Some(Named::at(mount, mount.dir(&node.path)));
        }
        let loaded = systemd.and_then(|it| it.units(Some(&[unit])).ok()?.pop());
        if let Some(real) = loaded.as_ref().filter(|it| it.name != unit) {
            return Named::unit(mount, tree, &real.name);
        }
        let file = LabelFile::of(Path::new(unit))?;
        (file.exists() || loaded.is_some()).then_some(Named { dir: None, file: Some(file) })
    }

    /// Only root can ask an engine. That starts one that is idle, so it is a last resort.
    fn container(mount: &Mount, tree: &Tree, name: &str, asks_idle: bool) -> Result<Option<Named>> {
        let is_in_use = |engine: &Engine| {
            let has = |node: &Node| container_at(&node.path).is_some_and(|(own, _)| own == *engine);
            privilege::require("").is_ok()
                && (asks_idle && engine.is_installed() || tree.iter().any(has))
        };
        let mut failure = None;
        for engine in Engine::ALL.iter().filter(|engine| is_in_use(engine)) {
            match engine.inspect(name) {
                Ok(Some(container)) => {
                    let dir = container.cgroup().map(|path| mount.dir(&path));
                    let file = LabelFile::of_container(container.name());
                    return Ok((dir.is_some() || file.is_some()).then_some(Named { dir, file }));
                }
                other => failure = failure.or(other.err()),
            }
        }
        match LabelFile::of_container(name).filter(LabelFile::exists) {
            Some(file) if failure.is_none() => Ok(Some(Named { dir: None, file: Some(file) })),
            _ => failure.map_or(Ok(None), |error| {
                Err(error.context(format!("there is no cgroup or unit {}", printable(name))))
            }),
        }
    }
}

fn has_kind(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, kind)| UNIT_KINDS.contains(&kind))
}
