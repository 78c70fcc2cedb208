//! Reads config files leniently: with any line ending, in UTF-8 or UTF-16, and with keys in any
//! case.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::text::printable;

const BYTES_MAX: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(BYTES_MAX + 1).read_to_end(&mut bytes)?;
    decode(bytes)
}

pub fn decode(bytes: Vec<u8>) -> Result<String> {
    ensure!(bytes.len() as u64 <= BYTES_MAX, "a config may be at most 1 MiB");
    // A byte order mark selects UTF-16, and is removed.
    let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
    if is_malformed {
        ensure!(encoding == UTF_8, "this is not valid UTF-16");
        let line = line_at(&bytes, Encoding::utf8_valid_up_to(&bytes));
        bail!("line {line}: this is not UTF-8 text");
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let locate = |span: Option<Range<usize>>, message: &str| match span {
        Some(span) => {
            anyhow!("line {}: {}", line_at(text.as_bytes(), span.start), printable(message))
        }
        None => anyhow!("{}", printable(message)),
    };
    let explain = |error: toml::de::Error| locate(error.span(), error.message());
    let mut table = DeTable::parse(text).map_err(explain)?;
    fold_keys(table.get_mut())
        .map_err(|key| locate(Some(key.span()), &format!("`{}` is set twice", key.get_ref())))?;
    T::deserialize(Deserializer::from(table)).map_err(explain)
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

/// Spells each key in lower case with underscores. Fails with a key that is then there twice.
fn fold_keys(table: &mut DeTable) -> Result<(), Spanned<String>> {
    let mut entries: Vec<_> = std::mem::take(table).into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    for (key, mut value) in entries {
        fold_value(value.get_mut())?;
        let name = key.get_ref().trim().to_ascii_lowercase().replace('-', "_");
        match (table.get_mut(name.as_str()).map(Spanned::get_mut), value.get_mut()) {
            (None, _) => drop(table.insert(Spanned::new(key.span(), name.into()), value)),
            (Some(DeValue::Array(first)), DeValue::Array(second)) => {
                let mut items: Vec<_> = first.iter().chain(second.iter()).cloned().collect();
                items.sort_by_key(|item| item.span().start);
                *first = items.into_iter().collect();
            }
            _ => return Err(Spanned::new(key.span(), name)),
        }
    }
    Ok(())
}

fn fold_value(value: &mut DeValue) -> Result<(), Spanned<String>> {
    match value {
        DeValue::Table(table) => fold_keys(table),
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| fold_value(item.get_mut())),
        _ => Ok(()),
    }
}
