//! CSV as people and spreadsheets save it, a row at a time.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, anyhow, ensure};
use csv::{ByteRecord, ReaderBuilder, Terminator};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The names of the columns must come within this many bytes.
const START_BYTES: u64 = 64 << 10;
/// Of two that are equally common in that line, the later wins.
const SEPARATORS: &[u8] = b"|,;\t";
const MISSING: [&str; 5] = ["", "nan", "null", "n/a", "#n/a"];
const QUOTED_CHARS_MAX: usize = 40;

/// A table, and the row that was last read.
pub struct Sheet<'a> {
    reader: csv::Reader<Box<dyn Read + 'a>>,
    /// In the form `cpu_percent`, for a heading such as `CPU (%)`.
    names: Vec<String>,
    row: ByteRecord,
    line_end: u8,
}

fn normalized(heading: &[u8]) -> String {
    let text = String::from_utf8_lossy(heading).to_lowercase().replace('%', " percent ");
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    Vec::from_iter(words).join("_")
}

impl<'a> Sheet<'a> {
    /// Reads the line that names the columns, which also shows the separator.
    pub fn open(input: impl Read + 'a) -> Result<Sheet<'a>> {
        let mut input = DecodeReaderBytesBuilder::new().strip_bom(true).build(input);
        let mut start = Vec::new();
        input.by_ref().take(START_BYTES).read_to_end(&mut start)?;
        let is_header =
            |line: &&[u8]| line.iter().any(u8::is_ascii_alphabetic) && !line.starts_with(b"sep=");
        let header = start.split(|byte| b"\r\n".contains(byte)).find(is_header);
        let header = header.context("it has no line that names the columns")?;
        ensure!((header.len() as u64) < START_BYTES, "its first line is over 64 KiB");
        let unquoted = || header.trim_ascii().split(|&byte| byte == b'"').step_by(2).flatten();
        let separator =
            SEPARATORS.iter().max_by_key(|it| unquoted().filter(|byte| byte == it).count());
        let separator = separator.map_or(b',', |it| *it);
        // With one byte for a line's end, the reader's count of lines is exact.
        let end = if start.contains(&b'\n') || !start.contains(&b'\r') { b'\n' } else { b'\r' };
        let whole = Cursor::new(start).chain(input).chain(Cursor::new([end]));
        let mut builder = ReaderBuilder::new();
        builder.delimiter(separator).terminator(Terminator::Any(end));
        let reader = builder.has_headers(false).flexible(true).from_reader(Box::new(whole) as _);
        let mut sheet = Sheet { reader, names: Vec::new(), row: ByteRecord::new(), line_end: end };
        while sheet.read_filled_row()? && sheet.field(0).starts_with(b"sep=") {}
        sheet.names = sheet.row.iter().map(normalized).collect();
        Ok(sheet)
    }

    /// The one column that has any of these names.
    pub fn column(&self, names: &[&str]) -> Result<Option<usize>> {
        let mut found = (0..self.names.len()).filter(|&it| names.contains(&&*self.names[it]));
        match (found.next(), found.next()) {
            (Some(one), Some(other)) => {
                let [one, other] = [one, other].map(|it| &self.names[it]);
                Err(anyhow!("it has both the columns {one} and {other}: remove one"))
            }
            (found, _) => Ok(found),
        }
    }

    /// The names of all columns but these.
    pub fn names_except(&self, columns: &[Option<usize>]) -> impl Iterator<Item = &str> {
        let others =
            self.names.iter().enumerate().filter(|(index, _)| !columns.contains(&Some(*index)));
        others.map(|(_, name)| name.as_str()).filter(|name| !name.is_empty())
    }

    /// Moves to the next row that is not empty. Returns false at the end.
    pub fn advance(&mut self) -> Result<bool> {
        let (before, has_row) = (self.line(), self.read_filled_row()?);
        ensure!(
            !self.row.as_slice().contains(&self.line_end),
            "a quote after line {before} is not closed on its own line"
        );
        let mut beyond = self.names.len()..self.row.len();
        let is_whole = beyond.all(|column| self.field(column).is_empty());
        ensure!(is_whole, "line {} has more fields than the first", self.line());
        Ok(has_row)
    }

    fn read_filled_row(&mut self) -> Result<bool> {
        while self.reader.read_byte_record(&mut self.row)? {
            if (0..self.row.len()).any(|column| !self.field(column).is_empty()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn line(&self) -> u64 {
        let position = self.reader.position();
        (position.line() - 1).max(position.record())
    }

    pub fn field(&self, column: usize) -> &[u8] {
        match self.row.get(column).unwrap_or_default().trim_ascii() {
            // The reader leaves quotes that follow a space.
            [b'"', inside @ .., b'"'] => inside.trim_ascii(),
            field => field,
        }
    }

    /// It is `None` for an empty field, `NaN` or `null`. A comma may stand for the decimal point.
    pub fn number(&self, column: usize) -> Result<Option<f64>> {
        let is_percent = self.names[column].ends_with("percent");
        let text = str::from_utf8(self.field(column)).unwrap_or("?");
        let text = text.strip_suffix('%').filter(|_| is_percent).map_or(text, str::trim_end);
        let number = match text.split_once(',') {
            _ if MISSING.iter().any(|it| it.eq_ignore_ascii_case(text)) => return Ok(None),
            Some((_, digits)) if digits.len() == 3 && !is_percent => {
                return Err(self.error(column, "where the comma may mark thousands or decimals"));
            }
            Some(_) => text.replace(',', ".").parse(),
            None => text.parse::<f64>(),
        };
        let number = number.ok().filter(|it| it.is_finite() && *it >= 0.0);
        number.map(Some).ok_or_else(|| self.error(column, "not a number from 0 up"))
    }

    /// Says what is wrong with a field of this row.
    pub fn error(&self, column: usize, fault: &str) -> anyhow::Error {
        let text = String::from_utf8_lossy(self.field(column));
        let text = String::from_iter(text.chars().take(QUOTED_CHARS_MAX));
        anyhow!("line {}: {} is {text:?}, {fault}", self.line(), self.names[column])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<Option<f64>>> {
        let (mut sheet, mut numbers) = (Sheet::open(bytes)?, Vec::new());
        let columns = [sheet.column(&["time", "seconds"])?, sheet.column(&["cpu_percent"])?];
        while sheet.advance()? {
            for column in columns {
                numbers.push(sheet.number(column.context("a column is missing")?)?);
            }
        }
        Ok(numbers)
    }

    #[test]
    fn every_way_of_saving_a_table_gives_the_same_numbers() {
        let wide = "\u{feff}Time\tCPU (%)\r\n1\t2,5 %\r\n3\t\r\n".encode_utf16();
        for saved in [
            &b"time,cpu_percent,\"a;b;c\"\t\n1,2.5\n3,NaN"[..],
            b"\xef\xbb\xbfsep=;\r\n;;\r\n CPU % ;\"Time\";\r\n\r\n2,500; 1 ;\r\n;;\r\n;3\r\n",
            b"time, \"cpu-percent\"\r1, \"2.5\"\r3\r",
            &Vec::from_iter(wide.flat_map(u16::to_le_bytes)),
        ] {
            assert_eq!(read(saved).unwrap(), [Some(1.0), Some(2.5), Some(3.0), None]);
        }
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        for (text, message) in [
            ("time,cpu %\r\n\r\n1,2\r\n\r\n1,inf", "line 5: cpu_percent is \"inf\", not a number"),
            ("time,cpu %\r1,2\r1,2,3\r", "line 3 has more fields"),
            ("time;cpu %\n1,200;5\n", "line 2: time is \"1,200\", where the comma"),
            ("time,seconds\n", "it has both the columns time and seconds"),
            ("time,cpu %,x\n1,2\n1,2,\"down\n3,4", "a quote after line 2 is not closed"),
            ("1,2\n", "it has no line that names"),
        ] {
            let error = read(text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
    }
}
