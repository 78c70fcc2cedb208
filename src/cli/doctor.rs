//! `giveway doctor`.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::agent::checks::{self, Check, Verdict};
use crate::config::Config;
use crate::text::printable;

const FORMAT_VERSION: u32 = 1;

pub fn run(config: Option<&Path>, json: bool) -> Result<()> {
    let checks = checks::all(Config::load(config));
    if json {
        super::print_json(&serde_json::json!({ "version": FORMAT_VERSION, "checks": checks }))?;
    } else {
        super::print(&render(&checks))?;
    }
    let failed = checks.iter().filter(|check| check.verdict == Verdict::Failed).count();
    ensure!(failed == 0, "giveway cannot run here: {failed} of {} checks failed", checks.len());
    Ok(())
}

fn render(checks: &[Check]) -> String {
    let mut table = super::table(&["CHECK", "RESULT", "FINDING"]);
    for Check { name, verdict, finding, remedy } in checks {
        let verdict = match verdict {
            Verdict::Ok => "ok",
            Verdict::Off => "off",
            Verdict::Warning => "warning",
            Verdict::Failed => "FAILED",
        };
        table.add_row([name.as_str(), verdict, printable(finding).as_str()]);
        if let Some(remedy) = remedy {
            table.add_row(["", "", &format!("Remedy: {remedy}")]);
        }
    }
    table.trim_fmt()
}
