//! Naming cgroups by path or by systemd unit.

use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};
use serde::Deserialize;

use crate::model::unit_of;

const PATTERN_BYTES_MAX: usize = 4096;
/// The kinds of unit that have a cgroup.
const UNIT_SUFFIXES: [&str; 6] = [".service", ".slice", ".scope", ".socket", ".mount", ".swap"];

#[derive(Clone, Debug)]
pub enum Selector {
    Path(GlobMatcher),
    Unit(GlobMatcher),
}

impl Selector {
    /// `None` unless exactly one is given.
    pub fn of(path: Option<PathPattern>, unit: Option<UnitPattern>) -> Option<Selector> {
        match (path, unit) {
            (Some(PathPattern(glob)), None) => Some(Selector::Path(glob)),
            (None, Some(UnitPattern(glob))) => Some(Selector::Unit(glob)),
            _ => None,
        }
    }

    pub fn matches(&self, cgroup: &Path) -> bool {
        match self {
            // `/*` would match the root, and give the whole host a class.
            Selector::Path(glob) => cgroup.parent().is_some() && glob.is_match(cgroup),
            Selector::Unit(glob) => unit_of(cgroup).is_some_and(|name| glob.is_match(name)),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct PathPattern(GlobMatcher);

impl TryFrom<String> for PathPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let written = text.trim();
        let path = written.strip_prefix("0::").unwrap_or(written);
        let path = path.strip_prefix("/sys/fs/cgroup/").unwrap_or(path);
        let names: Vec<&str> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        if names.is_empty() || names.contains(&"..") {
            return Err(format!("{text:?} is not the path of a cgroup below the root"));
        }
        compile(&format!("/{}", names.join("/")), true).map(PathPattern)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct UnitPattern(GlobMatcher);

impl TryFrom<String> for UnitPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let unit = text.trim();
        if unit.is_empty() || unit.contains('/') {
            return Err(format!("{text:?} is not a unit's name"));
        }
        let has_suffix =
            unit.ends_with(".*") || UNIT_SUFFIXES.iter().any(|end| unit.ends_with(end));
        compile(&format!("{unit}{}", if has_suffix { "" } else { ".service" }), true)
            .map(UnitPattern)
    }
}

/// A backslash is an ordinary character, because systemd puts `\x2d` in names.
pub fn compile(pattern: &str, is_path: bool) -> Result<GlobMatcher, String> {
    if pattern.len() > PATTERN_BYTES_MAX {
        return Err(format!("a pattern may be at most {PATTERN_BYTES_MAX} bytes"));
    }
    let invalid =
        |error: globset::Error| format!("{pattern:?} is not a valid pattern: {}", error.kind());
    let glob = GlobBuilder::new(pattern).literal_separator(is_path).backslash_escape(false).build();
    let glob = glob.map_err(invalid)?;
    // compile_matcher panics on a pattern that is too complex, where a set returns an error.
    globset::GlobSet::new([&glob]).map_err(invalid)?;
    Ok(glob.compile_matcher())
}

#[cfg(test)]
mod tests {
    use crate::workloads::rule::rules_of;

    fn matches(key: &str, pattern: &str, cgroup: &str) -> bool {
        let rules = rules_of(&format!("[[rule]]\n{key} = '{pattern}'\nclass = 'batch'"));
        rules[0].matches(cgroup.as_ref())
    }

    #[test]
    fn a_path_may_be_written_in_any_usual_form() {
        for pattern in
            ["/jobs/a", "jobs/a/", "0::/jobs/a", "/sys/fs/cgroup/jobs/a", "/jobs/*", "**/a"]
        {
            assert!(matches("path", pattern, "/jobs/a"), "{pattern}");
        }
    }

    #[test]
    fn one_star_stays_within_a_name() {
        assert!(!matches("path", "/jobs/*", "/jobs/a/b"));
        assert!(matches("path", "/jobs/**", "/jobs/a/b"));
    }

    #[test]
    fn no_pattern_matches_the_root() {
        assert!(!matches("path", "/*", "/") && !matches("path", "**", "/"));
    }

    #[test]
    fn a_unit_is_a_service_unless_it_says_otherwise() {
        assert!(matches("unit", "db", "/system.slice/db.service"));
        assert!(!matches("unit", "db", "/system.slice/db.scope"));
        assert!(matches("unit", r"a\x2db@*", r"/system.slice/system-a.slice/a\x2db@1.service"));
    }

    #[test]
    fn a_workload_cannot_pose_as_a_unit() {
        assert!(!matches("unit", "db", "/user.slice/user@1000.service/app.slice/db.service"));
    }
}
