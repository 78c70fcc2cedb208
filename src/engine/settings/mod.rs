//! The parts of the config that the engine and the resources go by.

mod controller;
mod series;
mod service;
mod windows;

use std::any::{Any, type_name};
use std::path::Path;
use std::sync::Arc;

pub use controller::ControllerConfig;
pub use giveway_common::lending::LendingConfig;
pub use series::Series;
pub use service::{AppSignal, ServiceConfig};
pub use windows::{OpenWindow, Opening, WhenClosed, Windows};

#[derive(Clone, Default)]
pub struct Settings {
    pub controller: ControllerConfig,
    pub lending: LendingConfig,
    pub windows: Windows,
    pub services: Vec<ServiceConfig>,
    /// Each resource's own section. The engine does not know their types.
    pub sections: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Settings {
    /// The section that has this type.
    ///
    /// # Panics
    ///
    /// If `Config::settings` leaves it out.
    pub fn section<T: Any>(&self) -> &T {
        let found = self.sections.iter().find_map(|section| section.downcast_ref());
        found.unwrap_or_else(|| panic!("the config has no {}", type_name::<T>()))
    }

    /// The first `[[service]]` that names this cgroup.
    pub fn service(&self, cgroup: impl AsRef<Path>) -> Option<&ServiceConfig> {
        self.services.iter().find(|service| service.selector.matches(cgroup.as_ref()))
    }
}
