//! What the tests of submitted jobs share: two ordinary users, and a time window to evict with.

use anyhow::Context;
pub use giveway_api::{Job, JobState, Jobs};

use super::*;

const CONFIG: &str = "/etc/giveway/config.toml";

/// The package's agent with some settings. Its jobs are cancelled when this is dropped.
pub struct Queue {
    settings: String,
    packaged: String,
}

/// A shell of `alice`, `bob` or `root`, in that user's home.
pub fn shell_of(user: &str, script: &str) -> Command {
    let mut shell = Command::new("setpriv");
    shell.args(["--reuid", user, "--regid", user, "--init-groups", "bash", "-ec", script]);
    shell.current_dir(format!("/home/{user}")).env_clear().env("PATH", "/usr/bin:/usr/sbin");
    shell
}

pub fn sh_as(user: &str, script: &str) -> Result<String> {
    output_of(&mut shell_of(user, script))
}

/// Returns the job's id.
pub fn submit(user: &str, arguments: &str) -> Result<u64> {
    Ok(sh_as(user, &format!("giveway submit --detach {arguments}"))?.trim().parse()?)
}

pub fn job(id: u64) -> Result<Job> {
    Ok(Client::default().with_timeout(std::time::Duration::from_secs(120)).job(id)?)
}

/// Fails as soon as the job has ended in another way.
pub fn await_job(id: u64, what: &str, is_so: impl Fn(&Job) -> bool) -> Result<Job> {
    let look = || {
        let job = job(id)?;
        anyhow::ensure!(is_so(&job) || !job.state.is_final(), "it has ended");
        Ok(Some(job).filter(&is_so))
    };
    wait_for(what, look).with_context(|| {
        sh(&format!("giveway jobs {id}; journalctl -n 40 || true")).unwrap_or_default()
    })
}

pub fn await_state(id: u64, state: JobState) -> Result<Job> {
    await_job(id, state.name(), |job| job.state == state)
}

/// Waits until the job has printed this, and returns all that it has printed.
pub fn await_output(id: u64, part: &str) -> Result<String> {
    let read = |job: &Job| std::fs::read_to_string(&job.output).unwrap_or_default();
    await_job(id, part, |job| read(job).contains(part)).map(|job| read(&job))
}

pub fn story(job: &Job) -> String {
    Vec::from_iter(job.events.iter().map(|event| event.detail.as_str())).join("\n")
}

impl Queue {
    pub fn with(settings: &str) -> Result<Queue> {
        installed()?;
        sh("mkdir -p /home/root; id alice || {
            groupadd staffers; useradd -M -G staffers alice; useradd -M bob
            for user in alice bob; do install -d -m 700 -o $user /home/$user; done; }")?;
        let queue = Queue { settings: settings.into(), packaged: std::fs::read_to_string(CONFIG)? };
        queue.open_window().map(|()| queue)
    }

    pub fn open_window(&self) -> Result<()> {
        configure(&self.settings)
    }

    /// With `freeze` or `evict`.
    pub fn close_window(&self, then: &str) -> Result<()> {
        configure(&format!("{}\n{}when_closed = '{then}'", self.settings, closed_window()?))
    }
}

fn configure(text: &str) -> Result<()> {
    std::fs::write(CONFIG, text)?;
    sh("giveway config reload").map(drop)
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = configure(&self.packaged);
        let jobs = Client::default().jobs().map(|list| list.jobs).unwrap_or_default();
        for job in jobs.iter().filter(|job| !job.state.is_final()) {
            let _ = Client::default().cancel(job.id);
            let _ = await_job(job.id, "its end", |job| job.state.is_final());
        }
    }
}
