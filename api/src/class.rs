//! The three classes of service.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The extended attribute that labels a cgroup v2 directory with its class.
pub const CLASS_ATTRIBUTE: &str = "trusted.giveway.class";

/// The attribute that marks a batch cgroup as one job. It holds a whole number, in decimal: jobs
/// with a lower one are evicted first.
pub const PRIORITY_ATTRIBUTE: &str = "trusted.giveway.priority";

/// A batch job that has this attribute, with any value, is its orchestrator's to remove. At an
/// eviction's deadline it is frozen, and not killed, unless memory is short.
pub const SPARE_ATTRIBUTE: &str = "trusted.giveway.spare";

/// A batch job that has this attribute, with any value, is being stopped by its orchestrator. It is
/// thawed, and helped to CPU time, so that it can end cleanly.
pub const STOPPING_ATTRIBUTE: &str = "trusted.giveway.stopping";

/// A batch job that has this attribute, with any value, is having its `cpu.weight` changed by its
/// orchestrator. It goes without the `cpu.idle` fallback, under which the kernel refuses that.
pub const RESIZING_ATTRIBUTE: &str = "trusted.giveway.resizing";

/// A `normal` cgroup that has this attribute, with any value, does its IO for batch, as a shuffle
/// service does. Its disk and network traffic gives way as batch's does. It is never frozen or evicted.
pub const BATCH_IO_ATTRIBUTE: &str = "trusted.giveway.batch-io";

/// The attribute that holds the number, in decimal, of the signal that asks a batch job to leave.
pub const SIGNAL_ATTRIBUTE: &str = "trusted.giveway.signal";

/// The attribute that holds an orchestrator's name for a cgroup, such as a pod's `namespace/name`.
/// It is only shown, and cut to 320 bytes.
pub const NAME_ATTRIBUTE: &str = "trusted.giveway.name";

/// How a cgroup's tasks are treated.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Class {
    /// A service whose delays matter. It displaces batch at once.
    Latency,
    /// Everything unlabelled. It too displaces batch at once.
    #[default]
    Normal,
    /// Work that gets what is left.
    Batch,
}

impl Class {
    /// Every class, most urgent first.
    pub const ALL: [Class; 3] = [Class::Latency, Class::Normal, Class::Batch];

    /// The name used in labels, config and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Class::Latency => "latency",
            Class::Normal => "normal",
            Class::Batch => "batch",
        }
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Text that names no class.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a class: use latency, normal or batch")]
pub struct UnknownClass(String);

impl FromStr for Class {
    type Err = UnknownClass;

    /// Ignores case, and the padding that editors, `echo` and C strings leave.
    fn from_str(text: &str) -> Result<Self, UnknownClass> {
        const QUOTED_CHARS_MAX: usize = 64;
        let name = text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\0' | '\u{feff}'));
        Class::ALL
            .into_iter()
            .find(|class| name.eq_ignore_ascii_case(class.name()))
            .ok_or_else(|| UnknownClass(text.chars().take(QUOTED_CHARS_MAX).collect()))
    }
}

impl TryFrom<String> for Class {
    type Error = UnknownClass;

    fn try_from(text: String) -> Result<Self, UnknownClass> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_is_read_as_people_type_it() {
        for text in ["batch", "BATCH", " Batch\r\n", "\u{feff}batch", "batch\0"] {
            assert_eq!(text.parse(), Ok(Class::Batch), "{text:?}");
        }
    }

    #[test]
    fn an_unknown_class_is_quoted_with_its_control_codes_escaped() {
        let error = "\x1b[2Jfast".parse::<Class>().unwrap_err();
        assert_eq!(
            error.to_string(),
            r#""\u{1b}[2Jfast" is not a class: use latency, normal or batch"#
        );
    }
}
