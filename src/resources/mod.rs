//! A folder for each thing that batch shares with services.

pub mod disk_io;
pub mod disk_space;
pub mod memory;
