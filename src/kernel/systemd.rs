//! systemd's manager, through the system's D-Bus, and its journal.
//!
//! Every call can block, so none belongs on the agent's loop. A connection is brief, so that a restart
//! of the bus or of systemd needs no handling.

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use zbus::{Connection, DynamicType, Message, OwnedObjectPath, OwnedVariant, Variant, block_on};

use crate::model::unit_of;
use crate::text::printable;

const BOOTED: &str = "/run/systemd/system";
const BUS: &str = "/run/dbus/system_bus_socket";
const JOURNAL: &str = "/run/systemd/journal/socket";
const NAME: &str = "org.freedesktop.systemd1";
const TIMEOUT: Duration = Duration::from_secs(25);

pub type Property<'a> = (&'a str, Variant<'a>);

pub struct UnitState {
    pub name: String,
    pub description: String,
    /// Such as `active` or `deactivating`.
    pub active_state: String,
    /// What is queued for it, such as `start`. It is empty if nothing is.
    job: String,
}

impl UnitState {
    pub fn has_ended(&self) -> bool {
        matches!(&*self.active_state, "inactive" | "failed") && self.job.is_empty()
    }

    pub fn is_restarting(&self) -> bool {
        self.job == "restart"
    }
}

pub struct Systemd(Connection);

/// A host that has no bus counts as one that has no systemd.
pub fn is_running() -> bool {
    Path::new(BOOTED).exists() && Path::new(BUS).exists()
}

/// The name of the system unit whose cgroup this is.
pub fn unit_at(cgroup: &Path) -> Option<&str> {
    let is_unit =
        |name: &&str| [".service", ".scope", ".slice"].iter().any(|end| name.ends_with(end));
    unit_of(cgroup)?.to_str().filter(is_unit)
}

/// Adds a line that `journalctl -u` and `systemctl status` show for these units. It never waits.
pub fn log(units: &[String], message: &str) {
    let mut entry =
        format!("MESSAGE={}\nPRIORITY=5\nSYSLOG_IDENTIFIER=giveway\n", printable(message));
    entry.extend(units.iter().map(|unit| format!("OBJECT_SYSTEMD_UNIT={}\n", printable(unit))));
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to(entry.as_bytes(), JOURNAL)
    });
}

impl Systemd {
    pub fn connect() -> Result<Systemd> {
        let stream = UnixStream::connect(BUS).context("cannot reach systemd through D-Bus")?;
        let builder = zbus::connection::Builder::unix_stream(stream).method_timeout(TIMEOUT);
        block_on(builder.build()).map(Systemd).context("cannot talk to systemd")
    }

    fn call(&self, method: &str, body: &(impl Serialize + DynamicType)) -> zbus::Result<Message> {
        let (path, interface) = ("/org/freedesktop/systemd1", format!("{NAME}.Manager"));
        block_on(self.0.call_method(Some(NAME), path, Some(&*interface), method, body))
    }

    fn get(&self, path: &str, interface: &str, name: &str) -> zbus::Result<OwnedVariant> {
        let (properties, body) =
            ("org.freedesktop.DBus.Properties", (format!("{NAME}.{interface}"), name));
        block_on(self.0.call_method(Some(NAME), path, Some(properties), "Get", &body))?
            .body()
            .deserialize()
    }

    /// Of the interface that the unit's kind has, such as `Service`.
    pub fn property(&self, unit: &str, name: &str) -> Result<OwnedVariant> {
        let read = || {
            let path: OwnedObjectPath = self.call("LoadUnit", &unit)?.body().deserialize()?;
            let kind = unit.rsplit('.').next().and_then(|kind| kind.split_at_checked(1));
            let (initial, rest) = kind.unwrap_or_default();
            self.get(&path, &(initial.to_uppercase() + rest), name)
        };
        read().with_context(|| format!("cannot read {name} of {}", printable(unit)))
    }

    /// They last until the host restarts.
    pub fn set_properties(&self, unit: &str, properties: &[Property]) -> Result<()> {
        let outcome = self.call("SetUnitProperties", &(unit, true, properties));
        outcome.map(drop).with_context(|| format!("cannot change {}", printable(unit)))
    }

    /// Returns once the start is queued, or false if a unit of that name is still there.
    pub fn start_transient(&self, unit: &str, mut properties: Vec<Property>) -> Result<bool> {
        properties.push(("CollectMode", "inactive-or-failed".into()));
        let others: &[(&str, &[Property])] = &[];
        match self.call("StartTransientUnit", &(unit, "fail", properties, others)) {
            Err(zbus::Error::MethodError(name, ..)) if name.ends_with(".UnitExists") => Ok(false),
            other => other.map(|_| true).with_context(|| format!("cannot start {unit}")),
        }
    }

    /// Returns once the stop is queued.
    pub fn stop(&self, unit: &str) -> Result<()> {
        match self.call("StopUnit", &(unit, "replace")) {
            Err(zbus::Error::MethodError(name, ..)) if name.ends_with(".NoSuchUnit") => Ok(()),
            other => other.map(drop).with_context(|| format!("cannot stop {unit}")),
        }
    }

    /// `whom` is `main` or `all`.
    pub fn signal(&self, unit: &str, whom: &str, signal: i32) -> Result<()> {
        let outcome = self.call("KillUnit", &(unit, whom, signal));
        outcome.map(drop).with_context(|| format!("cannot signal {}", printable(unit)))
    }

    /// Those of these units that are loaded. With no names, all that are.
    pub fn units(&self, names: Option<&[&str]>) -> Result<Vec<UnitState>> {
        type Path = OwnedObjectPath;
        type Row = (String, String, String, String, String, String, Path, u32, String, Path);
        let list = || match names {
            Some(names) => self.call("ListUnitsByNames", &names)?.body().deserialize(),
            None => self.call("ListUnits", &())?.body().deserialize(),
        };
        let rows: Vec<Row> = list().context("cannot list systemd's units")?;
        let state = |(name, description, _, active_state, _, _, _, _, job, _): Row| UnitState {
            name,
            description,
            active_state,
            job,
        };
        Ok(rows.into_iter().filter(|row| row.2 == "loaded").map(state).collect())
    }

    pub fn is_shutting_down(&self) -> Result<bool> {
        let state = self.get("/org/freedesktop/systemd1", "Manager", "SystemState")?;
        Ok(state.downcast_ref::<&str>()? == "stopping")
    }
}

/// Whether a call that failed may have been carried out, as when its answer never came.
pub fn may_have_worked(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(zbus::Error::InputOutput(_)))
}
