//! Times as exports and people write them.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};

const NOT_A_TIME: &str = "not a time such as 2026-03-01 14:05, or all the digits of a Unix time";
/// A larger number counts milliseconds, microseconds or nanoseconds.
const SECONDS_MAX: f64 = 1e11;
/// Such as 202603011405. As milliseconds, these are from before the year 2000.
const COMPACT_DATES: std::ops::Range<f64> = SECONDS_MAX..9e11;
/// A spreadsheet counts days, and these are its years 1954 to 2119.
const SPREADSHEET_DAYS: std::ops::Range<f64> = 20_000.0..80_000.0;

pub struct TimeParser {
    zone: TimeZone,
    latest: i64,
}

impl TimeParser {
    /// A time that names no zone is in this one.
    pub fn new(zone: TimeZone) -> TimeParser {
        TimeParser { zone, latest: Timestamp::now().as_second() + 2 * 86_400 }
    }

    /// Returns seconds since 1970, or words that can follow "the time is".
    pub fn number(&self, number: f64) -> Result<u32, &'static str> {
        if SPREADSHEET_DAYS.contains(&number) && number.fract() != 0.0 {
            return Err(
                "which may be a spreadsheet's count of days: format it as 2026-03-01 14:05",
            );
        }
        let mut in_each_unit = [1.0, 1e3, 1e6, 1e9].map(|unit| number / unit).into_iter();
        let seconds = in_each_unit.find(|&seconds| seconds < SECONDS_MAX);
        let seconds = seconds.filter(|_| !COMPACT_DATES.contains(&number));
        self.bounded(seconds.ok_or(NOT_A_TIME)? as i64)
    }

    /// A date must start with its year, because 01/02 could be in January or in February.
    pub fn text(&self, text: &str) -> Result<u32, &'static str> {
        let text = text.trim().to_uppercase().replace('/', "-");
        let text = text.replace(" UTC", "Z").replace(" GMT", "Z");
        // As Go prints it, an offset is followed by the zone's name.
        let text = match text.split(' ').collect::<Vec<_>>()[..] {
            [date, time, offset, ..] if offset.starts_with(['+', '-']) => {
                format!("{date} {time}{}", offset.trim_end_matches('Z'))
            }
            _ => text.replace(" +", "+").replace(" -", "-"),
        };
        if let Ok(time) = text.parse::<Timestamp>() {
            return self.bounded(time.as_second());
        }
        let with_short_fields = || {
            let formats = ["%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M"];
            let has_year = text.find('-') == Some(4);
            formats.iter().find_map(|it| DateTime::strptime(it, &text).ok()).filter(|_| has_year)
        };
        // The parser would drop a zone such as `[Asia/Tokyo]`.
        let local = text.parse().ok().filter(|_| !text.ends_with(']'));
        let local = local.or_else(with_short_fields).ok_or(NOT_A_TIME)?;
        let local = self.zone.to_ambiguous_timestamp(local);
        if let AmbiguousOffset::Gap { .. } = local.offset() {
            return Err("which local clocks skipped: set TZ to the zone of the data, as in TZ=UTC");
        }
        self.bounded(local.compatible().or(Err(NOT_A_TIME))?.as_second())
    }

    fn bounded(&self, seconds: i64) -> Result<u32, &'static str> {
        match u32::try_from(seconds) {
            _ if seconds > self.latest => Err("which is in the future"),
            outcome => outcome.or(Err("which is before 1970")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_with_its_zone_or_refused() {
        let parser = TimeParser::new(TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap());
        for text in [
            "2025-03-01 9:05",
            "2025/3/1 9:05:00",
            "2025-03-01T09:05:00.25",
            "2025/03/01 13:05:00+05:00",
            "2025-03-01 08:05:00 +0000",
            "2025-03-01 08:05 utc",
            "2025-03-01T03:05:00 -05:00",
            "2025-03-01 03:05:00 -0500 EST",
            "2025-03-01 08:05:00 +0000 UTC",
        ] {
            assert_eq!(parser.text(text), Ok(1_740_816_300), "{text}");
        }
        assert!(
            ["01/02/25 10:00", "1.74E+09", "2025-03-30 02:30"]
                .iter()
                .all(|it| parser.text(it).is_err())
        );
        for unit in [1.0, 1e3, 1e6, 1e9] {
            assert_eq!(parser.number(1_740_816_300.25 * unit), Ok(1_740_816_300));
        }
        assert!([45_717.04, 4_200_000_000.0].iter().all(|&it| parser.number(it).is_err()));
    }
}
