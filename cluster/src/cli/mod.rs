//! The command line. This is the only module that connects the link and the reporter to Kubernetes
//! and YARN.

mod leader;
mod link;
mod reporter;
mod status;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use giveway_api::SOCKET_PATH;
use giveway_common::manuals::Manuals;
use giveway_common::terminal;
use giveway_common::text::printable;
use tokio::runtime::Builder;

use crate::client::ClientOptions;
use crate::{kubernetes, plan};

/// Offers the capacity that giveway's nodes lend to a cluster's scheduler.
#[derive(Parser)]
#[command(name = "giveway-cluster", version)]
enum Command {
    /// On each node: label pods and containers, and carry the agent's reports to the reporter
    Link(link::LinkOptions),
    /// Advertise the nodes' spare capacity, withdraw it, and evict batch work
    Reporter(reporter::ReporterOptions),
    /// Show what the fleet lends, and how its services fare
    Status {
        #[command(flatten)]
        client_options: ClientOptions,
        /// Print JSON, with every node
        #[arg(long)]
        json: bool,
        /// List every node
        #[arg(long)]
        all: bool,
    },
    /// Work out what a fleet could lend, from its history in Prometheus or in CSV files
    Plan(plan::PlanOptions),
    /// Withdraw all batch capacity, and evict the pods that use it. `helm uninstall` runs this
    Uninstall {
        /// The reporter's Deployment, which is stopped first
        #[arg(long, value_name = "NAME", default_value = "giveway-reporter")]
        deployment: String,
        /// After this long, give up and start the reporter again
        #[arg(long, value_name = "SECONDS", default_value_t = 240)]
        timeout: u32,
    },
    /// Keep services protected while the agent's pod is replaced. Its preStop hook runs this
    #[command(hide = true)]
    HandOver {
        daemon_set: String,
        #[arg(long, env = "GIVEWAY_NODE")]
        node: String,
    },
    #[command(flatten)]
    Manuals(Manuals),
}

pub fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {}", printable(format!("{error:#}")));
    ExitCode::FAILURE
}

fn run(command: Command) -> Result<()> {
    // kube's own logs are off, because each failure is returned to its caller, which logs it once.
    terminal::start_logging("info,kube_client=off,kube_runtime=off", std::io::stderr);
    crate::set_up_tls();
    // Exit on any panic, or the process would look healthy with one of its tasks dead.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    let mut runtime = Builder::new_current_thread();
    if let Command::Reporter(options) = &command {
        // SAFETY: no other thread has started.
        unsafe { options.yarn.use_keytab()? };
        runtime = Builder::new_multi_thread();
        runtime.worker_threads(
            std::thread::available_parallelism().map_or(2, |n| n.get().clamp(2, 4)),
        );
    }
    let runtime = runtime.enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Link(options) => link::run(options).await,
            Command::Reporter(options) => reporter::run(options).await,
            Command::Status { client_options, json, all } => {
                status::run(client_options, json, all).await
            }
            Command::Plan(options) => plan::run(options).await,
            Command::Uninstall { deployment, timeout } => {
                let timeout = Duration::from_secs(timeout.into());
                kubernetes::controller::uninstall(
                    kubernetes::connect().await?,
                    &deployment,
                    timeout,
                )
                .await
            }
            Command::HandOver { daemon_set, node } => {
                let (client, socket) = (kubernetes::connect().await?, SOCKET_PATH.as_ref());
                kubernetes::hand_over::hand_over(client, &daemon_set, &node, socket).await
            }
            Command::Manuals(manuals) => manuals.write(Command::command()),
        }
    });
    runtime.shutdown_background();
    outcome
}

/// Waits for SIGTERM or SIGINT. As PID 1 of a container, the program would otherwise ignore them.
async fn stop_signal() -> Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut term, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! { _ = term.recv() => Ok(()), _ = interrupt.recv() => Ok(()) }
}

fn host_name() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/hostname")?.trim().to_lowercase())
}
