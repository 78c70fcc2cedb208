//! The PromQL for each exporter.

use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Exporter {
    NodeExporter,
    Cadvisor,
}

/// Each gives one series for each `instance`. A use is a part of the host.
pub struct Queries {
    pub cpu: String,
    /// The highest of one reading in each minute. The mean alone would hide the bursts that the agent sees.
    pub cpu_peak: String,
    /// The most in the step.
    pub memory: String,
    pub cpus: String,
    pub memory_bytes: String,
}

impl Exporter {
    pub fn cpu_series(self, labels: &str) -> String {
        match self {
            Exporter::NodeExporter => {
                format!(r#"node_cpu_seconds_total{{mode=~"idle|iowait",{labels}}}"#)
            }
            Exporter::Cadvisor => {
                format!(r#"container_cpu_usage_seconds_total{{id="/",{labels}}}"#)
            }
        }
    }

    /// Two jobs may scrape the same host, so nothing is summed across them.
    pub fn queries(self, labels: &str, step: u32) -> Queries {
        let most = |series: String| format!("max by (instance) ({series})");
        // Prometheus 2 would include the last sample of the step before.
        let within = step - 1;
        let (cpus, memory_bytes, memory) = match self {
            Exporter::NodeExporter => {
                let total = format!("node_memory_MemTotal_bytes{{{labels}}}");
                let idle = format!(r#"node_cpu_seconds_total{{mode="idle",{labels}}}"#);
                let free =
                    format!("min_over_time(node_memory_MemAvailable_bytes{{{labels}}}[{within}s])");
                let memory = most(format!("1 - {free} / {total}"));
                (most(format!("count without (cpu) ({idle})")), most(total), memory)
            }
            Exporter::Cadvisor => {
                let total = most(format!("machine_memory_bytes{{{labels}}}"));
                let held = format!(r#"container_memory_working_set_bytes{{id="/",{labels}}}"#);
                let memory =
                    format!("{} / {total}", most(format!("max_over_time({held}[{within}s])")));
                (most(format!("machine_cpu_cores{{{labels}}}")), total, memory)
            }
        };
        let cpu_by = |function: &str| {
            let rate = format!("{function}({}[{step}s])", self.cpu_series(labels));
            match self {
                Exporter::NodeExporter => {
                    format!("1 - avg by (instance) (sum without (mode) ({rate}))")
                }
                Exporter::Cadvisor => {
                    format!("{} / {cpus}", most(format!("sum without (cpu) ({rate})")))
                }
            }
        };
        let cpu_peak = format!("max_over_time(({})[{within}s:{}s])", cpu_by("irate"), step.min(60));
        Queries { cpu: cpu_by("rate"), cpu_peak, memory, cpus, memory_bytes }
    }
}
