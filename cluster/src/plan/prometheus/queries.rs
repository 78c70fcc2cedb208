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
        let rate = format!("rate({}[{step}s])", self.cpu_series(labels));
        let most = |series: String| format!("max by (instance) ({series})");
        match self {
            Exporter::NodeExporter => {
                let total = format!("node_memory_MemTotal_bytes{{{labels}}}");
                let idle = format!(r#"node_cpu_seconds_total{{mode="idle",{labels}}}"#);
                Queries {
                    cpu: format!("1 - avg by (instance) (sum without (mode) ({rate}))"),
                    memory: most(format!(
                        "1 - node_memory_MemAvailable_bytes{{{labels}}} / {total}"
                    )),
                    cpus: most(format!("count without (cpu) ({idle})")),
                    memory_bytes: most(total),
                }
            }
            Exporter::Cadvisor => {
                let cpus = most(format!("machine_cpu_cores{{{labels}}}"));
                let memory_bytes = most(format!("machine_memory_bytes{{{labels}}}"));
                let held =
                    most(format!(r#"container_memory_working_set_bytes{{id="/",{labels}}}"#));
                Queries {
                    cpu: format!("{} / {cpus}", most(format!("sum without (cpu) ({rate})"))),
                    memory: format!("{held} / {memory_bytes}"),
                    cpus,
                    memory_bytes,
                }
            }
        }
    }
}
