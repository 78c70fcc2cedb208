//! Says whether a protection is active, for `giveway status` and `giveway doctor`.

use giveway_api::Protection;

use crate::wire;

/// What a protection covers, or why it is not active.
pub type Coverage = Result<String, String>;

pub fn protection(name: &str, coverage: Coverage) -> Protection {
    wire!(Protection {
        name: name.to_owned(),
        active: coverage.is_ok(),
        detail: coverage.unwrap_or_else(|why| why)
    })
}

/// Fails with the name of the config key, if that has turned a protection off.
pub fn enabled(is_on: bool, key: &str) -> Result<(), String> {
    if is_on { Ok(()) } else { Err(format!("it is off ({key})")) }
}

/// A protection with several parts is active if any of them is.
pub fn any_of(parts: impl Iterator<Item = Coverage>) -> Coverage {
    let parts = Vec::from_iter(parts);
    let texts = parts.iter().map(|(Ok(text) | Err(text))| text.as_str());
    let text = Vec::from_iter(texts).join("; ");
    if parts.iter().any(Result::is_ok) { Ok(text) } else { Err(text) }
}

/// Makes an active protection inactive, if there is a reason.
pub fn unless(known: Protection, reason: Option<&String>) -> Protection {
    match reason.filter(|_| known.active) {
        Some(why) => protection(&known.name, Err(why.clone())),
        None => known,
    }
}
