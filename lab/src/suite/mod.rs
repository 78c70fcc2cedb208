//! `tools/test`, beyond lints and unit tests: chooses the jobs, and runs them side by side.

mod clusters;
mod guests;

use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::command::{built, output_of};
use crate::parallel::on_every_core;

/// Set when tests should take their long form.
pub const LONG_VARIABLE: &str = "GIVEWAY_LONG";
pub use clusters::{DRIVER_VARIABLE, KERNEL_VARIABLE, RELEASE_VARIABLE};
pub use guests::INSTALLS_VARIABLE;

/// Whether this test program should take its long form.
pub fn is_long() -> bool {
    std::env::var_os(LONG_VARIABLE).is_some()
}

/// A run of the tests that need a guest or a cluster.
#[derive(Args)]
pub struct Suite {
    #[arg(hide_possible_values = true, hide = true)]
    form: Form,
    /// Use only this kernel: 6.12, 6.18, 7.3, 6.12-debian, or the path of an image with sched_ext
    #[arg(long)]
    kernel: Option<String>,
    /// Use only this cgroup driver for a cluster's node
    #[arg(long, value_parser = ["cgroupfs", "systemd"])]
    driver: Option<String>,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Form {
    Short,
    Guest,
    Soak,
    Isolation,
    Operator,
    Kubernetes,
    Yarn,
    Arm64,
}

/// Takes the arguments of a test program, and what to do with each line that it prints.
type Runner = dyn Fn(&[String], &mut dyn FnMut(&str)) -> Result<()> + Sync;

/// Some tests, in one guest or cluster.
struct Job {
    title: String,
    tests: Vec<String>,
    cpu_need: CpuNeed,
    run: Box<Runner>,
}

#[derive(Clone, Copy, PartialEq)]
enum CpuNeed {
    /// It fills a core.
    Busy,
    /// It mostly waits on a clock, so it needs no core of its own.
    Waiting,
    /// Its figures feel the machine's load.
    Alone,
}

/// Builds a test program, and returns its path and its tests.
fn test_program(name: &str) -> Result<(String, Vec<String>)> {
    let binary = built("test --no-run --test", name)?;
    let listing = output_of(Command::new(&binary).args(["--list", "--format=terse"]))?;
    let tests = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    Ok((binary, tests.map(str::to_owned).collect()))
}

impl Suite {
    /// Prints each test's result as it comes.
    pub fn run(&self) -> Result<()> {
        let mut jobs = Vec::new();
        if !matches!(self.form, Form::Kubernetes | Form::Yarn) {
            jobs.extend(guests::jobs(self)?);
        }
        if matches!(self.form, Form::Short | Form::Kubernetes) {
            jobs.extend(clusters::of_kubernetes(self)?);
        }
        if matches!(self.form, Form::Short | Form::Yarn) {
            jobs.extend(clusters::of_yarn(self)?);
        }
        ensure!(!jobs.is_empty(), "no test matches");
        let work = |job: &&Job| self.work(job).with_context(|| job.title.clone());
        let of = |cpu_need| Vec::from_iter(jobs.iter().filter(|job| job.cpu_need == cpu_need));
        let mut outcomes = thread::scope(|scope| {
            let beside = scope.spawn(|| Vec::from_iter(of(CpuNeed::Waiting).iter().map(work)));
            let mut outcomes = on_every_core(&of(CpuNeed::Busy), work);
            outcomes.extend(beside.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            outcomes
        });
        outcomes.extend(of(CpuNeed::Alone).iter().map(work));
        let failures: Vec<_> =
            outcomes.into_iter().filter_map(Result::err).map(|e| format!("{e:#}")).collect();
        ensure!(
            failures.is_empty(),
            "{} of {} jobs failed:\n{}",
            failures.len(),
            jobs.len(),
            failures.join("\n")
        );
        let tests: usize = jobs.iter().map(|job| job.tests.len()).sum();
        println!(
            "None of {tests} tests failed, in {} guests and clusters. Any that were skipped say `ignored`.",
            jobs.len()
        );
        Ok(())
    }

    fn is_long(&self) -> bool {
        self.form != Form::Short
    }

    fn selects(&self, test: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| test.contains(filter))
    }

    fn work(&self, job: &Job) -> Result<()> {
        let mut arguments =
            ["--test-threads=1", "--color=never", "--exact"].map(String::from).to_vec();
        arguments
            .extend((self.is_long() || !self.filters.is_empty()).then(|| "--show-output".into()));
        arguments.extend(self.is_long().then(|| "--include-ignored".into()));
        arguments.extend_from_slice(&job.tests);
        let start = Instant::now();
        (job.run)(&arguments, &mut |line| {
            if !line.is_empty() {
                println!("[{}, {:3} s] {line}", job.title, start.elapsed().as_secs());
            }
        })
    }
}
