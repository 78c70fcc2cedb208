//! The `[windows]` table: the times at which batch may run.

use std::ops::Range;

use jiff::civil::{Date, Time as Clock};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use giveway_common::amount::{Time, choose};

const DAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const DAY_MINUTES: i64 = 24 * 60;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Windows {
    time_zone: Zone,
    /// With none, batch may always run.
    open: Vec<Window>,
    lead: Time,
    pub when_closed: WhenClosed,
}

impl Default for Windows {
    fn default() -> Self {
        Windows {
            time_zone: Zone(TimeZone::system()),
            open: Vec::new(),
            lead: Time::of_seconds(300),
            when_closed: WhenClosed::Freeze,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Open,
    /// It closes within the lead time.
    Closing,
    Closed,
}

/// The window that is open now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenWindow {
    pub left_ms: u64,
    /// The whole length of the longest in the next week.
    pub longest_ms: u64,
    /// Jobs are evicted when it closes, and not frozen.
    pub evicts: bool,
}

impl Windows {
    /// `None` if there are no windows, or the zone has no name.
    pub fn zone_name(&self) -> Option<String> {
        self.time_zone.0.iana_name().filter(|_| !self.open.is_empty()).map(str::to_owned)
    }

    pub fn set_zone(&mut self, name: String) -> anyhow::Result<()> {
        Zone::try_from(name).map(|zone| self.time_zone = zone).map_err(anyhow::Error::msg)
    }

    pub fn at(&self, unix_ms: i64) -> Opening {
        if self.open.is_empty() {
            return Opening::Open;
        }
        match self.spans(unix_ms, 2).into_iter().find(|span| span.contains(&unix_ms)) {
            None => Opening::Closed,
            Some(span) if (span.end - unix_ms) as u64 <= self.lead.ms() => Opening::Closing,
            Some(_) => Opening::Open,
        }
    }

    /// `None` if there are no windows, or none is open.
    pub fn open_at(&self, unix_ms: i64) -> Option<OpenWindow> {
        let spans = self.spans(unix_ms, 8);
        Some(OpenWindow {
            left_ms: (spans.iter().find(|span| span.contains(&unix_ms))?.end - unix_ms) as u64,
            longest_ms: spans.iter().map(|span| (span.end - span.start) as u64).max()?,
            evicts: self.when_closed == WhenClosed::Evict,
        })
    }

    /// From yesterday until so many days ahead, in order. Windows that touch are one.
    fn spans(&self, unix_ms: i64, days: i32) -> Vec<Range<i64>> {
        let now = Timestamp::from_millisecond(unix_ms).ok().filter(|_| !self.open.is_empty());
        let Some(now) = now else { return Vec::new() };
        let (zone, today) = (&self.time_zone.0, self.time_zone.0.to_datetime(now).date());
        let dates =
            (-1..=days).filter_map(|days| today.checked_add(jiff::Span::new().days(days)).ok());
        let mut spans: Vec<_> =
            dates.flat_map(|date| self.open.iter().filter_map(move |w| w.on(date, zone))).collect();
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        spans
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Window {
    /// The days on which it opens, from Monday.
    days: [bool; 7],
    /// From the start of such a day, by the clock on the wall.
    minutes: Range<i64>,
}

impl Window {
    /// A time that daylight saving skips is as much later. One that it repeats is the first.
    fn on(&self, date: Date, zone: &TimeZone) -> Option<Range<i64>> {
        let instant = |minutes| {
            let wall =
                date.to_datetime(Clock::midnight()).checked_add(SignedDuration::from_mins(minutes));
            Some(zone.to_timestamp(wall.ok()?).ok()?.as_millisecond())
        };
        self.days[date.weekday().to_monday_zero_offset() as usize].then_some(())?;
        Some(instant(self.minutes.start)?..instant(self.minutes.end)?)
    }

    fn parse(text: &str) -> Option<Window> {
        let text = text.to_lowercase().replace(['–', '—'], "-").replace(" to ", "-");
        let (days, hours) = text.split_at(text.find(|c: char| c.is_ascii_digit())?);
        let (from, to) = hours.split_once('-')?;
        let (from, to) = (minutes_of(from).filter(|&m| m < DAY_MINUTES)?, minutes_of(to)?);
        let mut open = [days.trim().is_empty(); 7];
        for range in days.split(',').filter(|range| !range.trim().is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (day_of(first)?, day_of(last)?);
            (first..=first + (7 + last - first) % 7).for_each(|day| open[day % 7] = true);
        }
        let to = if to < from { to + DAY_MINUTES } else { to };
        (from != to).then_some(Window { days: open, minutes: from..to })
    }
}

fn minutes_of(text: &str) -> Option<i64> {
    let (hour, minute) = text.trim().split_once(':')?;
    let (hour, minute): (u8, u8) = (hour.parse().ok()?, minute.parse().ok().filter(|&m| m < 60)?);
    Some(i64::from(hour) * 60 + i64::from(minute)).filter(|&minutes| minutes <= DAY_MINUTES)
}

fn day_of(text: &str) -> Option<usize> {
    let text = text.trim();
    DAYS.iter().position(|day| text.len() >= 3 && day.starts_with(text))
}

impl TryFrom<String> for Window {
    type Error = String;

    fn try_from(text: String) -> Result<Window, String> {
        Window::parse(&text).ok_or_else(|| {
            format!(r#"{text:?} is not a window such as "01:00-06:00" or "Sat-Sun 00:00-24:00""#)
        })
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Zone(TimeZone);

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(name: String) -> Result<Zone, String> {
        TimeZone::get(name.trim()).map(Zone).map_err(|_| {
            format!(
                r#"{name:?} is not a time zone in /usr/share/zoneinfo, such as "Europe/Berlin""#
            )
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum WhenClosed {
    Freeze,
    Evict,
}

impl TryFrom<String> for WhenClosed {
    type Error = String;

    fn try_from(text: String) -> Result<WhenClosed, String> {
        choose(&text, &[("freeze", WhenClosed::Freeze), ("evict", WhenClosed::Evict)])
    }
}

#[cfg(test)]
mod tests {
    use super::Opening::{Closed, Closing, Open};
    use super::*;

    fn windows(open: &str) -> Windows {
        let table = format!("time_zone = ' europe/berlin'\nopen = [{open}]");
        giveway_common::syntax::parse(&table).unwrap()
    }

    fn ms(instant: &str) -> i64 {
        instant.parse::<Timestamp>().unwrap().as_millisecond()
    }

    /// In the 24 hours from an instant.
    fn open_minutes(windows: &Windows, from: &str) -> usize {
        (0..DAY_MINUTES).filter(|minute| windows.at(ms(from) + minute * 60_000) != Closed).count()
    }

    #[test]
    fn a_window_runs_past_midnight_from_the_day_that_it_names() {
        let windows = windows("'FRI 22:00 – 2:00'");
        let states =
            ["25T01:00", "25T21:59", "25T22:00", "26T01:54", "26T01:55", "26T02:00", "26T23:00"]
                .map(|time| windows.at(ms(&format!("2026-12-{time}+01"))));
        assert_eq!(states, [Closed, Closed, Open, Open, Closing, Closed, Closed]);
    }

    #[test]
    fn windows_that_touch_do_not_close_between() {
        let windows = windows("'sat-mon 00:00-24:00', 'tue, Thursday 00:00 to 06:00'");
        assert_eq!(windows.at(ms("2026-12-28T23:58+01")), Open);
        assert_eq!(windows.at(ms("2026-12-29T05:58+01")), Closing);
        let open = windows.open_at(ms("2026-12-28T23:00+01")).unwrap();
        assert_eq!([open.left_ms, open.longest_ms], [7, 78].map(|hours| hours * 3_600_000));
    }

    #[test]
    fn daylight_saving_moves_the_ends_with_the_wall_clock() {
        let (spring, autumn) = ("2026-03-28T12:00Z", "2026-10-24T12:00Z");
        let night = windows("'01:00-06:00'");
        assert_eq!([spring, autumn].map(|day| open_minutes(&night, day)), [240, 360]);
        let in_the_changing_hour = windows("'02:15-02:45'");
        assert_eq!([spring, autumn].map(|day| open_minutes(&in_the_changing_hour, day)), [30, 30]);
    }

    #[test]
    fn what_is_no_window_is_refused() {
        for text in
            ["", "01:00", "01:00-01:00", "24:00-01:00", "1-6", "01:60-02:00", "mo 01:00-02:00"]
        {
            assert!(Window::parse(text).is_none(), "{text}");
        }
    }
}
