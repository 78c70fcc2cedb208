//! Times, sizes and choices, as people type them.

use jiff::SignedDuration;
use serde::Deserialize;

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// A length of time, up to a day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct Time(SignedDuration);

impl Time {
    pub const fn of_seconds(seconds: i64) -> Time {
        Time(SignedDuration::from_secs(seconds))
    }

    pub fn seconds(self) -> f64 {
        self.0.as_secs_f64()
    }

    pub fn duration(self) -> std::time::Duration {
        self.0.unsigned_abs()
    }

    pub fn ms(self) -> u64 {
        self.0.as_millis() as u64
    }
}

/// A raw config value. Numbers are accepted too, so that a missing unit gets a useful error.
#[derive(Deserialize)]
#[serde(untagged, expecting = "this must be an amount in quotes, with its unit")]
pub enum RawValue {
    Text(String),
    Number(f64),
}

impl RawValue {
    pub fn text(self) -> String {
        match self {
            RawValue::Text(text) => text.trim().to_lowercase(),
            RawValue::Number(number) => number.to_string(),
        }
    }
}

impl TryFrom<RawValue> for Time {
    type Error = String;

    fn try_from(raw: RawValue) -> Result<Time, String> {
        let text = raw.text();
        let time = if text == "0" {
            Some(SignedDuration::ZERO)
        } else {
            text.replace('μ', "u").parse().ok()
        };
        time.filter(|time| (SignedDuration::ZERO..=DAY).contains(time)).map(Time).ok_or_else(|| {
            format!(r#"{text:?} is not a time such as "500us", "5ms" or "2m", up to a day"#)
        })
    }
}

impl std::str::FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Time, String> {
        RawValue::Text(text.to_owned()).try_into()
    }
}

/// A part of a whole, from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "RawValue")]
pub struct Percent(pub f64);

fn percent(text: &str) -> Option<f64> {
    let number: f64 = text.strip_suffix('%')?.trim_end().parse().ok()?;
    (0.0..=100.0).contains(&number).then_some(number / 100.0)
}

impl TryFrom<RawValue> for Percent {
    type Error = String;

    fn try_from(raw: RawValue) -> Result<Percent, String> {
        let text = raw.text();
        percent(&text).map(Percent).ok_or_else(|| format!(r#"{text:?} is not from "0%" to "100%""#))
    }
}

impl std::str::FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Percent, String> {
        RawValue::Text(text.to_owned()).try_into()
    }
}

/// An amount of memory.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "RawValue")]
pub enum Size {
    Part(f64),
    Bytes(u64),
}

impl Size {
    pub fn out_of(self, total: u64) -> u64 {
        match self {
            Size::Part(part) => (total as f64 * part) as u64,
            Size::Bytes(bytes) => bytes.min(total),
        }
    }
}

impl TryFrom<RawValue> for Size {
    type Error = String;

    fn try_from(raw: RawValue) -> Result<Size, String> {
        let text = raw.text();
        let has_unit = text.ends_with(char::is_alphabetic);
        let bytes = || parse_size::parse_size(&text).ok().filter(|_| has_unit).map(Size::Bytes);
        percent(&text)
            .map(Size::Part)
            .or_else(bytes)
            .ok_or_else(|| format!(r#"{text:?} is not a size such as "2GiB" or "5%""#))
    }
}

/// The option whose name this is, in any case.
pub fn choose<T: Copy>(text: &str, options: &[(&str, T)]) -> Result<T, String> {
    let found = options.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(_, option)| option).ok_or_else(|| {
        let names: Vec<_> = options.iter().map(|(name, _)| *name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: TryFrom<RawValue>>(text: &str) -> Option<T> {
        T::try_from(RawValue::Text(text.to_owned())).ok()
    }

    #[test]
    fn times_are_read_in_any_case_and_spacing() {
        let seconds = |text| read(text).map(Time::seconds);
        let read = [" 5 MS ", "500µs", "1.5s", "2 min", "0", "-1s", "25h", "5"].map(seconds);
        assert_eq!(
            read,
            [Some(0.005), Some(0.0005), Some(1.5), Some(120.0), Some(0.0), None, None, None]
        );
    }

    #[test]
    fn a_size_needs_a_unit() {
        let bytes = |text| read(text).map(|size: Size| size.out_of(1 << 40));
        let read = ["2 GiB", "2gi", "1GB", "50 %", "9PiB", "512", "nan%"].map(bytes);
        let sizes = [2 << 30, 2 << 30, 1_000_000_000, 1 << 39, 1 << 40].map(Some);
        assert_eq!(read[..], [&sizes[..], &[None, None]].concat());
    }
}
