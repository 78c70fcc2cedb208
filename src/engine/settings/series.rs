//! A Prometheus series, `name{label="value"}`, as a config and a metrics page both write it.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Series {
    pub name: String,
    pub labels: BTreeMap<String, String>,
}

impl Series {
    /// Reads one from the start of a text, and returns the rest too.
    pub fn parse(text: &str) -> Option<(Series, &str)> {
        let (name, mut rest) = word(text)?;
        let mut labels = BTreeMap::new();
        if let Some(inside) = rest.strip_prefix('{') {
            rest = inside.trim_start();
            while !rest.starts_with('}') {
                let (label, after) = word(rest)?;
                let (value, after) = quoted(after.strip_prefix('=')?.trim_start())?;
                labels.insert(label.to_owned(), value);
                rest = after.trim_start_matches([',', ' ', '\t']);
            }
            rest = &rest[1..];
        }
        Some((Series { name: name.to_owned(), labels }, rest))
    }

    /// Whether the other has all of this one's labels.
    pub fn selects(&self, other: &Series) -> bool {
        self.labels.iter().all(|(label, value)| other.labels.get(label) == Some(value))
    }
}

fn word(text: &str) -> Option<(&str, &str)> {
    let is_other = |c: char| !(c.is_ascii_alphanumeric() || matches!(c, '_' | ':'));
    let (word, rest) = text.split_at(text.find(is_other).unwrap_or(text.len()));
    (!word.is_empty()).then(|| (word, rest.trim_start()))
}

fn quoted(text: &str) -> Option<(String, &str)> {
    let mut chars = text.chars();
    let (quote, mut value) = (chars.next().filter(|c| matches!(c, '"' | '\''))?, String::new());
    loop {
        match chars.next()? {
            c if c == quote => return Some((value, chars.as_str())),
            '\\' => value.push(chars.next().map(|c| if c == 'n' { '\n' } else { c })?),
            c => value.push(c),
        }
    }
}

impl TryFrom<String> for Series {
    type Error = String;

    fn try_from(text: String) -> Result<Series, String> {
        match Series::parse(text.trim()) {
            Some((series, "")) => Ok(series),
            _ => Err(format!(r#"{text:?} is not a series such as latency_seconds{{path="/"}}"#)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_may_hold_anything() {
        let (series, rest) = Series::parse(r#"a:b { x = "},\"\n", y='é', } 5"#).unwrap();
        let labels = (&*series.labels["x"], &*series.labels["y"]);
        assert_eq!((&*series.name, labels, rest), ("a:b", ("},\"\n", "é"), " 5"));
    }

    #[test]
    fn a_query_is_not_a_series() {
        for text in ["", "rate(a[1m])", r#"a{x=~"y"}"#, r#"a{x="y""#] {
            assert!(Series::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
