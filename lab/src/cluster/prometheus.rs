//! A real Prometheus, filled with hosts' pasts.

use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::Result;
use tempfile::TempDir;

use super::{Daemon, curl, fetched, start_network};
use crate::command::{command, output_of};

/// It has every sample from `START` on.
pub struct Prometheus {
    _daemon: Daemon,
    _dir: TempDir,
}

/// What to write of one host.
pub struct Past<'a> {
    /// Such as `instance="web-1"`.
    pub labels: String,
    /// The parts of its CPU and its memory that were in use at each scrape. NaN is a failed scrape.
    pub demands: [&'a [f64]; 2],
    /// How many CPUs it has. It has 256 GiB.
    pub cpus: usize,
    /// It has cAdvisor's series too.
    pub has_cadvisor: bool,
}

impl Prometheus {
    /// Its address.
    pub const URL: &str = "http://127.0.0.1:9790";
    /// Midnight at the start of 2026-01-05, in UTC.
    pub const START: usize = 1_767_571_200;

    /// With these flags, and a scrape every so many seconds.
    pub fn with<'a>(
        hosts: impl Iterator<Item = Past<'a>>,
        seconds: usize,
        flags: &str,
    ) -> Result<Prometheus> {
        start_network()?;
        let (dir, tools) = (tempfile::tempdir()?, fetched("observers")?);
        let mut file = BufWriter::new(File::create(dir.path().join("samples"))?);
        hosts.into_iter().try_for_each(|host| host.write(&mut file, seconds))?;
        writeln!(file, "# EOF").and(file.flush())?;
        let promtool = tools.join("promtool");
        let load = format!(
            "{promtool:?} tsdb create-blocks-from openmetrics -q --max-block-duration 5000h samples data"
        );
        output_of(command(&load).current_dir(&dir))?;
        let line = format!(
            "{:?} --config.file /dev/null --storage.tsdb.path data --storage.tsdb.retention.time 100y \
             --web.listen-address {} {flags}",
            tools.join("prometheus"),
            Prometheus::URL.trim_start_matches("http://")
        );
        let mut daemon = Daemon::start(dir.path(), "prometheus", &line)?;
        daemon.until(|| {
            curl(&format!("{}/-/ready", Prometheus::URL), "", None).is_ok_and(|it| it.0 == 200)
        })?;
        Ok(Prometheus { _daemon: daemon, _dir: dir })
    }
}

impl Past<'_> {
    fn write(&self, file: &mut impl Write, seconds: usize) -> Result<()> {
        const BYTES: f64 = (256u64 << 30) as f64;
        let (Past { labels, demands: [cpu, memory], .. }, cpus) = (self, self.cpus as f64);
        // A counter has each interval's use at its end.
        let mut series = |name: &str, more: &str, is_counter, value: &dyn Fn(f64, f64) -> f64| {
            let mut total = 0.0;
            for (index, (cpu, memory)) in
                cpu.iter().zip(*memory).enumerate().filter(|(_, it)| !it.0.is_nan())
            {
                let (value, at) = (value(*cpu, *memory), Prometheus::START + (index + 1) * seconds);
                total += value * seconds as f64;
                writeln!(
                    file,
                    "{name}{{{labels}{more}}} {:.2} {at}",
                    if is_counter { total } else { value }
                )?;
            }
            anyhow::Ok(())
        };
        for cpu in 0..self.cpus {
            let [idle, iowait] =
                ["idle", "iowait"].map(|mode| format!(r#",cpu="{cpu}",mode="{mode}""#));
            // All but the first CPU spend a part of their idle time waiting for a disk.
            let waiting = if cpu == 0 { 0.0 } else { 0.2 };
            series("node_cpu_seconds_total", &idle, true, &|used, _| {
                (1.0 - waiting) * (1.0 - used)
            })?;
            if cpu > 0 {
                series("node_cpu_seconds_total", &iowait, true, &|used, _| waiting * (1.0 - used))?;
            }
        }
        series("node_memory_MemTotal_bytes", "", false, &|_, _| BYTES)?;
        series("node_memory_MemAvailable_bytes", "", false, &|_, held| BYTES * (1.0 - held))?;
        if self.has_cadvisor {
            series(
                "container_cpu_usage_seconds_total",
                r#",id="/",cpu="total""#,
                true,
                &|used, _| cpus * used,
            )?;
            series("container_memory_working_set_bytes", r#",id="/""#, false, &|_, held| {
                BYTES * held
            })?;
            series("machine_cpu_cores", "", false, &|_, _| cpus)?;
            series("machine_memory_bytes", "", false, &|_, _| BYTES)?;
        }
        Ok(())
    }
}
