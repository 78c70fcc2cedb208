//! Compares the running kernel's build options with the files in kernel-config/.

use std::fs::{self, File};
use std::io;

use nix::sys::utsname::uname;

use crate::text::unicode;

pub const REQUIRED: &str = include_str!("../../kernel-config/required.config");
pub const RECOMMENDED: &str = include_str!("../../kernel-config/recommended.config");

pub fn release() -> String {
    uname().map(|name| unicode(name.release())).unwrap_or_default()
}

pub fn of_running_kernel() -> Option<String> {
    let built_in = File::open("/proc/config.gz")
        .and_then(|file| io::read_to_string(flate2::read::GzDecoder::new(file)));
    built_in.or_else(|_| fs::read_to_string(format!("/boot/config-{}", release()))).ok()
}

pub fn is_real_time() -> bool {
    is_named_by_uname("PREEMPT_RT")
}

/// The mode of a kernel that is built to be preemptible however it boots.
pub fn preemptible_mode() -> Option<&'static str> {
    let is_lazy = || of_running_kernel().is_some_and(|it| it.contains("\nCONFIG_PREEMPT_LAZY=y"));
    (is_named_by_uname("PREEMPT") || is_real_time())
        .then(|| if is_lazy() { "lazy" } else { "full" })
}

/// `uname -v` names a fixed preemption mode, but says PREEMPT for both `full` and `lazy`.
fn is_named_by_uname(option: &str) -> bool {
    let version = uname().map(|name| unicode(name.version()));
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
