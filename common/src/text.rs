//! Formats values for people. Names chosen by workloads are escaped, so that they cannot control a
//! terminal.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// The name as UTF-8. Other bytes become U+FFFD and two hex digits, so no two names come out alike.
pub fn unicode(name: impl AsRef<OsStr>) -> String {
    if let Some(plain) = name.as_ref().to_str().filter(|text| text.is_ascii()) {
        return plain.to_owned();
    }
    let mut text = String::new();
    for chunk in name.as_ref().as_bytes().utf8_chunks() {
        text += &chunk.valid().replace('\u{fffd}', "\u{fffd}ef\u{fffd}bf\u{fffd}bd");
        for byte in chunk.invalid() {
            let _ = write!(text, "\u{fffd}{byte:02x}");
        }
    }
    text
}

/// Text that a person or an editor has written, without its byte order mark.
pub fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode_with_bom_removal(bytes).0
}

/// A string from the kernel, which ends at its first NUL.
pub fn from_c<C: Copy + Into<i16>>(chars: &[C]) -> String {
    let bytes: Vec<u8> = chars.iter().map(|&c| c.into() as u8).take_while(|&b| b != 0).collect();
    unicode(OsStr::from_bytes(&bytes))
}

/// The name with control codes and changes of text direction spelt out.
pub fn printable(name: impl AsRef<OsStr>) -> String {
    let name = name.as_ref();
    let mut text = String::new();
    for c in name.to_str().map_or_else(|| unicode(name), str::to_owned).chars() {
        if is_terminal_control(c) {
            text.extend(c.escape_default());
        } else {
            text.push(c);
        }
    }
    text
}

/// For a format that has no escapes: the bytes of control codes are written as by `unicode`.
pub fn without_controls(name: &str) -> String {
    let mut text = String::new();
    for c in name.chars() {
        match is_terminal_control(c) {
            true => c.to_string().bytes().for_each(|byte| _ = write!(text, "\u{fffd}{byte:02x}")),
            false => text.push(c),
        }
    }
    text
}

/// The same JSON, with the codes that a serialiser leaves raw written as escapes.
pub fn printable_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && is_terminal_control(c) {
            let _ = write!(text, "\\u{:04x}", u32::from(c));
        } else {
            text.push(c);
        }
    }
    text
}

fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A duration to three figures, in the unit that suits it.
pub fn duration(ns: u64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "us")];
    match units.into_iter().find(|(size, _)| ns as f64 >= *size) {
        Some((size, unit)) => {
            let value = ns as f64 / size;
            let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
            format!("{value:.decimals$} {unit}")
        }
        None => format!("{ns} ns"),
    }
}

/// A long time, in its two largest units.
pub fn span(ms: u64) -> String {
    match ms / 1000 {
        ..10 => format!("{:.1} s", ms as f64 / 1e3),
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

pub fn local_time(unix_ms: i64, format: &str) -> String {
    let local =
        Timestamp::from_millisecond(unix_ms).map(|time| TimeZone::system().to_datetime(time));
    local.map_or_else(|_| "(no time)".to_owned(), |time| time.strftime(format).to_string())
}

/// A part of a whole, or a dash if there is none.
pub fn percent(share: Option<f64>) -> String {
    share.map_or_else(|| "-".to_owned(), |share| format!("{:.0}%", 100.0 * share))
}

/// An amount of memory, in the unit that suits it.
pub fn bytes(count: u64) -> String {
    match count {
        ..0x10_0000 => format!("{} KiB", count >> 10),
        0x10_0000..0x4000_0000 => format!("{} MiB", count >> 20),
        _ => format!("{:.2} GiB", count as f64 / f64::from(1 << 30)),
    }
}

/// Formats bytes per second as a bit rate.
pub fn rate(bytes: u64) -> String {
    match bytes as f64 * 8e-6 {
        megabits @ ..1e3 => format!("{megabits:.1} Mbit/s"),
        megabits => format!("{:.1} Gbit/s", megabits / 1e3),
    }
}

/// Numbers in rising order, as the kernel lists CPUs.
pub fn cpu_list(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        one => one[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}

pub fn cpus(millis: u64) -> String {
    format!("{:.2} CPUs", millis as f64 / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_differ_in_invalid_bytes_stay_different() {
        let names = [&b"a\xff"[..], b"a\xfe", "a\u{fffd}ff".as_bytes()];
        let [first, second, third] = names.map(|name| unicode(OsStr::from_bytes(name)));
        assert_eq!((&*first, &*second), ("a\u{fffd}ff", "a\u{fffd}fe"));
        assert_ne!(first, third);
    }

    #[test]
    fn terminal_codes_are_spelt_out() {
        assert_eq!(printable("a\x1b[2J\u{9b}\u{202e}é"), r"a\u{1b}[2J\u{9b}\u{202e}é");
    }

    #[test]
    fn json_keeps_its_meaning_without_raw_terminal_codes() {
        assert_eq!(printable_json("[\n\"a\u{9b}é\"]"), "[\n\"a\\u009bé\"]");
    }

    #[test]
    fn durations_have_three_figures() {
        let shown = [999, 1_234, 45_600_000, 789_000_000_000].map(duration);
        assert_eq!(shown, ["999 ns", "1.23 us", "45.6 ms", "789 s"]);
    }
}
