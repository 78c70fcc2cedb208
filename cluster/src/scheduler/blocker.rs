//! Why a node takes no new batch work.

/// The state of a node that takes batch work. Every other state is the name of a `Reason`.
pub const LENDING: &str = "Lending";

/// These names appear in the status, in Node conditions and in Events. docs/reference/cluster.md lists them.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr)]
pub enum Reason {
    BadConfig,
    CustomResources,
    Draining,
    DryRun,
    FleetDegraded,
    NoNodeManager,
    NoSpareCapacity,
    NotAdmitting,
    OtherWriter,
    PolicyPending,
    PolicyRefused,
    Stale,
    Unconfined,
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// A fleet-wide reason is less urgent, because the node's own services are not at risk.
    pub fn is_fleet_wide(self) -> bool {
        matches!(self, Reason::BadConfig | Reason::Draining | Reason::FleetDegraded)
    }

    /// Whether it occurs in normal operation, and so deserves no warning.
    pub fn is_routine(self) -> bool {
        matches!(self, Reason::DryRun | Reason::NoSpareCapacity | Reason::PolicyPending)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blocker {
    pub reason: Reason,
    pub message: String,
}

impl Blocker {
    pub fn new(reason: Reason, message: impl Into<String>) -> Blocker {
        Blocker { reason, message: message.into() }
    }

    pub fn no_spare_capacity() -> Blocker {
        Blocker::new(Reason::NoSpareCapacity, "services and other batch work leave no room")
    }
}
