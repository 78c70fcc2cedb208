//! Times as `journalctl --since` takes them. systemd.time(7) describes them.

use jiff::civil::{Date, Time};
use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan, ZonedDateTime};

const DAY: f64 = 86_400.0;
/// Each unit's spellings, and its seconds. Only a capital M is a month.
const UNITS: [(&str, f64); 9] = [
    ("us usec µs μs", 1e-6),
    ("ms msec", 1e-3),
    ("s sec second seconds", 1.0),
    ("m min minute minutes", 60.0),
    ("h hr hour hours", 3600.0),
    ("d day days", DAY),
    ("w week weeks", 7.0 * DAY),
    ("M month months", 2_629_800.0),
    ("y year years", 365.25 * DAY),
];
const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// In milliseconds since 1970.
pub fn parse(text: &str) -> Result<i64, String> {
    let time = parse_at(text, &ZonedDateTime::now()).ok_or(
        r#"it is not a time such as "14:30", "2026-05-04 14:30:10", "yesterday", "-2h" or "10 min ago""#,
    )?;
    Ok(time.as_millisecond())
}

fn parse_at(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let words = Vec::from_iter(text.split_whitespace());
    let (last, others) = words.split_last()?;
    let (text, present) = (words.join(" "), now.timestamp());
    let from = |origin: Timestamp, sign: f64, text: &str| {
        origin.checked_add(SignedDuration::try_from_secs_f64(sign * seconds_in(text)?).ok()?).ok()
    };
    match (text.split_at_checked(1), &*last.to_lowercase()) {
        (Some(("@", span)), _) => from(Timestamp::UNIX_EPOCH, 1.0, span),
        (Some(("-", span)), _) => from(present, -1.0, span),
        (Some(("+", span)), _) => from(present, 1.0, span),
        (_, "ago") => from(present, -1.0, &others.join(" ")),
        (_, "left") => from(present, 1.0, &others.join(" ")),
        (_, "now") if others.is_empty() => Some(present),
        _ => absolute(words, now),
    }
}

/// Of a span such as `1h 30min`. A number with no unit is seconds.
fn seconds_in(span: &str) -> Option<f64> {
    let (mut rest, mut seconds) = (span.trim(), None);
    while !rest.is_empty() {
        let digits = rest.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(rest.len());
        let (number, after) = (rest[..digits].parse::<f64>().ok()?, rest[digits..].trim_start());
        let (unit, after) =
            after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        let unit = match unit {
            "" => "s".to_owned(),
            "M" => unit.to_owned(),
            _ => unit.to_lowercase(),
        };
        let (_, size) =
            UNITS.iter().find(|(names, _)| names.split(' ').any(|name| name == unit))?;
        (rest, seconds) = (after.trim_start(), Some(seconds.unwrap_or(0.0) + number * size));
    }
    seconds
}

/// An optional weekday, then a date, a time or both, then an optional zone.
fn absolute(mut words: Vec<&str>, now: &ZonedDateTime) -> Option<Timestamp> {
    let first = words.first()?.trim_end_matches(',').to_lowercase();
    let weekday = WEEKDAYS.iter().position(|day| first == *day || first == day[..3]);
    words.drain(..usize::from(weekday.is_some()));
    let last = words.pop()?;
    let zone = zone_named(last, now).filter(|_| !words.is_empty());
    // An offset may also follow the time with no space.
    let start =
        last.find(':').and_then(|colon| Some(colon + last[colon..].find(['+', '-', 'Z', 'z'])?));
    let zone = match (zone, start) {
        (Some(zone), _) => zone,
        (None, Some(start)) => {
            words.push(&last[..start]);
            zone_named(&last[start..], now)?
        }
        (None, None) => {
            words.push(last);
            now.time_zone().clone()
        }
    };
    let (text, today) = (words.join(" ").to_lowercase(), zone.to_datetime(now.timestamp()).date());
    let (date, time) = match text.rsplit_once([' ', 't']).filter(|(_, time)| time.contains(':')) {
        Some((date, time)) => (date_of(date, today)?, time_of(time)?),
        None if text.contains(':') => (today, time_of(&text)?),
        None => (date_of(&text, today)?, Time::midnight()),
    };
    let is_that_day = weekday.is_none_or(|day| day as i8 == date.weekday().to_monday_zero_offset());
    zone.to_timestamp(date.to_datetime(time)).ok().filter(|_| is_that_day)
}

fn date_of(text: &str, today: Date) -> Option<Date> {
    match text {
        "today" => Some(today),
        "yesterday" => today.checked_sub(1.day()).ok(),
        "tomorrow" => today.checked_add(1.day()).ok(),
        _ if text.find('-') == Some(2) => Date::strptime("%y-%m-%d", text).ok(),
        _ if text.contains('-') => Date::strptime("%Y-%m-%d", text).ok(),
        // As the journal prints it.
        _ => Date::strptime("%Y %b %d", format!("{} {text}", today.year())).ok(),
    }
}

fn time_of(text: &str) -> Option<Time> {
    ["%H:%M:%S%.f", "%H:%M"].into_iter().find_map(|format| Time::strptime(format, text).ok())
}

fn zone_named(name: &str, now: &ZonedDateTime) -> Option<TimeZone> {
    if ["z", "utc"].iter().any(|utc| name.eq_ignore_ascii_case(utc)) {
        return Some(TimeZone::UTC);
    }
    let written =
        ["%:z", "%z", "%:::z"].into_iter().find_map(|it| strtime::parse(it, name).ok()?.offset());
    // The local zone's own abbreviations, in winter and in summer.
    let seasons =
        [0, 4380].map(|hours| now.time_zone().to_offset_info(now.timestamp() - hours.hours()));
    let local = seasons
        .iter()
        .find(|it| it.abbreviation().eq_ignore_ascii_case(name))
        .map(|it| it.offset());
    written.or(local).map(TimeZone::fixed).or_else(|| TimeZone::get(name).ok())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const ZONE: &str = "Europe/Berlin";

    fn seconds_by_systemd(text: &str) -> Option<f64> {
        let mut command = Command::new("systemd-analyze");
        let output = command
            .args(["timestamp", "--", text])
            .env("TZ", ZONE)
            .output()
            .expect("install systemd");
        let page = String::from_utf8_lossy(&output.stdout).into_owned();
        page.split_once("UNIX seconds: @")?.1.lines().next()?.parse().ok()
    }

    #[test]
    fn systemd_reads_the_same_time_or_refuses_too() {
        for text in [
            "2026-03-29 14:30:10",
            "2026-07-01 14:30",
            "2026-01-05",
            "26-01-05 7:05",
            "2026-1-5 14:30:10.25",
            "Fri 2012-11-23 11:12:13",
            "friday 2012-11-23",
            "2026-07-01 14:30 UTC",
            "2026-07-01 14:30 CEST",
            "14:30",
            "14:30:10 UTC",
            "today",
            "yesterday",
            "tomorrow UTC",
            "now",
            "-2h",
            "+3h30min",
            "-1 day 5 m",
            "11min ago",
            "1.5 weeks ago",
            "2 months left",
            "-1M",
            "-1y",
            "-90",
            "@1395716396",
            "",
            "ago",
            "Mon 2012-11-23",
            "25:00",
            "14",
            "-2 fortnights",
            "14:30 Mars/Base",
            "é",
        ] {
            let own = || {
                let time = parse_at(text, &ZonedDateTime::now().in_tz(ZONE).unwrap());
                time.map(|it| it.as_millisecond() as f64 / 1e3)
            };
            // The present moves on meanwhile.
            let (before, theirs, after) = (own(), seconds_by_systemd(text), own());
            let is_between =
                before.map(|it| it - 0.01) <= theirs && theirs <= after.map(|it| it + 0.01);
            assert!(is_between, "{text:?}: {theirs:?} is not from {before:?} to {after:?}");
        }
    }

    #[test]
    fn the_spellings_of_later_releases_and_of_the_journals_own_lines_are_read() {
        let now = "2026-07-02T09:00[Europe/Berlin]".parse().unwrap();
        for text in [
            "2026-07-01T14:30",
            "2026-07-01T12:30:00Z",
            "2026-07-01 13:30+01:00",
            "2026-07-01T07:30:00-0500",
            "2026-07-01 15:30 +03",
            "Jul 01 14:30:00",
            "2026-07-02 00:30 Pacific/Auckland",
            "  Yesterday   14:30 ",
            "18H 30MIN AGO",
        ] {
            assert_eq!(parse_at(text, &now), "2026-07-01T12:30Z".parse().ok(), "{text}");
        }
        assert_eq!(parse_at("-99999999999999999999y", &now), None);
        // systemd would take it for a day in March.
        assert_eq!(parse_at("2026-02-30", &now), None);
    }
}
