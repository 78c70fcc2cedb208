//! One line of a selftest's result.

use std::collections::BTreeMap;

use giveway_common::terminal::table;
use serde::Serialize;

use crate::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Failed,
    NotAvailable,
}

#[derive(Debug, Serialize)]
pub struct Line {
    pub name: &'static str,
    pub result: Verdict,
    pub finding: String,
    pub remedy: Option<String>,
    pub figures: BTreeMap<&'static str, f64>,
}

impl Line {
    pub fn passed(finding: impl Into<String>) -> Line {
        let (finding, figures) = (finding.into(), BTreeMap::new());
        Line { name: "", result: Verdict::Passed, finding, remedy: None, figures }
    }

    pub fn failed(finding: impl Into<String>, remedy: impl Into<String>) -> Line {
        Line::passed(finding).failed_if(true, remedy)
    }

    pub fn not_available(finding: impl Into<String>, remedy: &str) -> Line {
        Line { result: Verdict::NotAvailable, ..Line::failed(finding, remedy) }
    }

    /// The first fault stands.
    pub fn failed_if(self, is_faulty: bool, remedy: impl Into<String>) -> Line {
        match is_faulty && self.result == Verdict::Passed {
            true => Line { result: Verdict::Failed, remedy: Some(remedy.into()), ..self },
            false => self,
        }
    }

    pub fn with(mut self, figure: &'static str, value: f64) -> Line {
        self.figures.insert(figure, value);
        self
    }
}

pub fn render(lines: &[Line]) -> String {
    let mut table = table(&["CHECK", "RESULT", "FINDING"]);
    for Line { name, result, finding, remedy, .. } in lines {
        let result = match result {
            Verdict::Passed => "passed",
            Verdict::Failed => "FAILED",
            Verdict::NotAvailable => "not available",
        };
        table.add_row([name, result, printable(finding).as_str()]);
        if let Some(remedy) = remedy {
            table.add_row(["", "", &format!("What to do: {remedy}")]);
        }
    }
    table.trim_fmt()
}
