//! The signal that asks a job to leave, as people name it.

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::text::printable;

/// From `TERM`, `sigusr1` or `15`.
pub fn parse(text: &str) -> Result<i32> {
    let word = text.trim().to_uppercase();
    let named =
        || format!("SIG{}", word.strip_prefix("SIG").unwrap_or(&word)).parse::<Signal>().ok();
    let number = word.parse().ok().or_else(|| named().map(|signal| signal as i32));
    check(
        number.with_context(|| {
            format!("{} is not a signal such as TERM, USR1 or 10", printable(text))
        })?,
    )
}

pub fn check(number: i32) -> Result<i32> {
    ensure!((1..=libc::SIGRTMAX()).contains(&number), "there is no signal {number}");
    let is_job_control = (libc::SIGCONT..=libc::SIGTTOU).contains(&number);
    ensure!(!is_job_control, "{} cannot ask a job to leave", name(number));
    Ok(number)
}

pub fn name(number: i32) -> String {
    Signal::try_from(number)
        .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_read_as_people_type_it() {
        let read = [" term", "SIGUSR1", "SigInt", "40", "0", "99", "stop", "x"]
            .map(|text| parse(text).ok());
        assert_eq!(read, [Some(15), Some(10), Some(2), Some(40), None, None, None, None]);
    }
}
