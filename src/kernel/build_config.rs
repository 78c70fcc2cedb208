//! Compares the running kernel's build options with the files in kernel-config/.

use std::fs::{self, File};
use std::io;

pub const REQUIRED: &str = include_str!("../../kernel-config/required.config");
pub const RECOMMENDED: &str = include_str!("../../kernel-config/recommended.config");

pub fn of_running_kernel(release: &str) -> Option<String> {
    let built_in = File::open("/proc/config.gz")
        .and_then(|file| io::read_to_string(flate2::read::GzDecoder::new(file)));
    built_in.or_else(|_| fs::read_to_string(format!("/boot/config-{release}"))).ok()
}

/// `uname -v` names a preemption mode that is fixed, such as PREEMPT or PREEMPT_RT.
pub fn is_named_by_uname(option: &str) -> bool {
    let version = nix::sys::utsname::uname().map(|name| crate::text::unicode(name.version()));
    version.unwrap_or_default().split(' ').any(|word| word == option)
}

/// Each line of `wanted` that `actual` lacks, with the comment above it.
pub fn missing<'a>(wanted: &'a str, actual: &str) -> Vec<(&'a str, &'a str)> {
    let mut why = "";
    let mut missing = Vec::new();
    for line in wanted.lines().filter(|line| !line.is_empty()) {
        match line.strip_prefix("# ") {
            Some(comment) => why = comment,
            None if actual.lines().any(|set| set == line) => {}
            None => missing.push((line, why)),
        }
    }
    missing
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_option_comes_with_its_reason() {
        let actual = RECOMMENDED.replace("CONFIG_PSI=y", "# CONFIG_PSI is not set");
        let expected = [("CONFIG_PSI=y", "Without it, pressure files do not exist.")];
        assert_eq!(missing(RECOMMENDED, &actual), expected);
    }
}
