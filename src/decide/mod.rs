//! What should be in force. Nothing here reads or writes the kernel.

mod classes;

pub use classes::{Assignment, Classes, classify};
