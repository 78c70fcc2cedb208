//! `giveway jobs` and `giveway cancel`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use giveway_api::{Client, ClientError, Job, JobUsage, Jobs, VERSION};
use giveway_common::terminal::{print, print_json, table};
use nix::unistd::User;

use crate::text::{bytes, local_time, printable, span};
use crate::wire;

/// The queue may be waiting for a busy disk.
const TIMEOUT: Duration = Duration::from_secs(120);
const NAME_CHARS_SHOWN: usize = 40;

/// One user may have only a few connections, and may well submit many jobs at once.
pub fn ask<T>(request: impl Fn(&Client) -> Result<T, ClientError>) -> Result<T, ClientError> {
    let (client, start) = (Client::default().with_timeout(TIMEOUT), Instant::now());
    loop {
        match request(&client) {
            Err(ClientError::Refused(why))
                if why.ends_with("; try again") && start.elapsed() < TIMEOUT =>
            {
                std::thread::sleep(Duration::from_millis(fastrand::u64(10..500)));
            }
            other => return other,
        }
    }
}

pub fn run(id: Option<u64>, json: bool) -> Result<()> {
    let jobs = match id {
        Some(id) => vec![ask(|client| client.job(id))?],
        None => ask(Client::jobs)?.jobs,
    };
    match (id, &jobs[..]) {
        _ if json => print_json(&wire!(Jobs { version: VERSION, jobs: jobs })),
        (Some(_), [job]) => print(&details(job)),
        (_, []) => print("There are no jobs. `giveway submit -- COMMAND` queues one."),
        _ => print(&list(&jobs)),
    }
}

/// One that cannot be cancelled does not save the others.
pub fn cancel(ids: &[u64]) -> Result<()> {
    let refusals = ids.iter().filter_map(|&id| ask(|client| client.cancel(id)).err());
    let refusals = Vec::from_iter(refusals.map(|error| error.to_string()));
    ensure!(refusals.is_empty(), "{}", refusals.join("; "));
    Ok(())
}

fn user_name(uid: u32) -> String {
    User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| printable(user.name))
}

fn list(jobs: &[Job]) -> String {
    let mut rows =
        table(&["ID", "NAME", "USER", "PRIORITY", "STATE", "RAN", "CPU", "MEMORY", "WHY"]);
    for job in jobs {
        let name = match job.name.char_indices().nth(NAME_CHARS_SHOWN) {
            Some((cut, _)) => format!("{}...", &job.name[..cut]),
            None => job.name.clone(),
        };
        rows.add_row([
            job.id.to_string(),
            printable(name),
            user_name(job.user),
            job.priority.to_string(),
            job.state.name().to_owned(),
            span(job.used.run_ms),
            span(job.used.cpu_ms),
            bytes(job.used.peak_memory_bytes),
            printable(job.reason.as_deref().unwrap_or_default()),
        ]);
    }
    rows.trim_fmt()
}

fn usage(used: JobUsage) -> String {
    format!(
        "{} of CPU time in {}, and at most {}",
        span(used.cpu_ms),
        span(used.run_ms),
        bytes(used.peak_memory_bytes)
    )
}

fn details(job: &Job) -> String {
    let reason = job.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let mut lines = vec![
        format!("Job {}: {}", job.id, job.name),
        format!("State: {}{reason}", job.state.name()),
        format!("User: {}, with priority {}", user_name(job.user), job.priority),
        format!("Unit: {}", job.unit),
        format!("Output file: {}", job.output),
        format!("Used: {}", usage(job.used)),
    ];
    lines.extend(job.profile.map(|profile| format!("Profile: {}", usage(profile))));
    lines.extend(job.checkpoint.as_ref().map(|name| format!("Checkpoint: {name}")));
    lines.push(String::new());
    lines.extend(
        job.events
            .iter()
            .map(|it| format!("{}  {}", local_time(it.at_unix_ms, "%F %T"), it.detail)),
    );
    Vec::from_iter(lines.iter().map(printable)).join("\n")
}

#[cfg(test)]
mod tests {
    use giveway_api::JobEvent;

    use super::*;

    #[test]
    fn no_text_of_a_job_can_control_the_terminal() {
        let hostile = || "a\x1b[2J\nb".to_owned();
        let events = vec![wire!(JobEvent { detail: hostile() })];
        let job = wire!(Job {
            name: hostile(),
            reason: Some(hostile()),
            output: hostile(),
            events: events
        });
        for (text, lines) in [(details(&job), 8), (list(&[job]), 2)] {
            assert!(!text.contains('\x1b') && text.lines().count() == lines, "{text}");
        }
    }
}
