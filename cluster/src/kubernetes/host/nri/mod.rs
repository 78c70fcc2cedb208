//! A plugin of the Node Resource Interface, which containerd and CRI-O call before they create a
//! container, and again before they start it. No Rust library for it is published.
//!
//! It asks the runtime to adjust nothing, because the runtime refuses a container if two plugins set
//! the same field. The handler writes to the container's cgroup instead, which exists at the second call.

mod messages;
mod wire;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use giveway_common::fault::FaultLatch;
use prost::Message;

use messages::{
    Configured, CreateContainer, Register, Request, Response, RpcStatus, StateChange, Synchronize,
};
pub use messages::{NriContainer, Sandbox};
use wire::{Multiplexer, PLUGIN, RUNTIME, Received};

const RETRY: Duration = Duration::from_millis(500);
/// The numbers of the events to which the plugin subscribes.
const CREATE_CONTAINER: i32 = 4;
const START_CONTAINER: i32 = 6;
/// gRPC's codes.
const UNAVAILABLE: i32 = 14;
const UNIMPLEMENTED: i32 = 12;

pub trait NriHandler {
    /// Receives the pods that existed before the plugin connected.
    fn synchronize(&self, sandboxes: &[Sandbox]);

    /// An error keeps the container from being created.
    fn create_container(&self, sandbox: &Sandbox) -> Result<()>;

    /// An error keeps the container from starting.
    fn start_container(&self, sandbox: &Sandbox, container: &NriContainer) -> Result<()>;
}

pub fn serve(socket: &Path, handler: &impl NriHandler, fault: &FaultLatch) -> ! {
    loop {
        let stream = UnixStream::connect(socket).with_context(|| format!("{socket:?}"));
        fault.check(
            stream.and_then(|stream| serve_connection(Multiplexer::new(stream), handler, fault)),
        );
        std::thread::sleep(RETRY);
    }
}

fn serve_connection(
    mut mux: Multiplexer<UnixStream>,
    handler: &impl NriHandler,
    fault: &FaultLatch,
) -> Result<()> {
    let register = Request {
        service: "nri.pkg.api.v1alpha1.Runtime".into(),
        method: "RegisterPlugin".into(),
        payload: Register { name: "giveway".into(), index: "40".into() }.encode_to_vec(),
    };
    mux.send(RUNTIME, 1, &register.encode_to_vec())?;
    loop {
        let Received { channel, call, message } =
            mux.receive().context("the runtime closed the connection")?;
        if channel == PLUGIN {
            let request = Request::decode(&message[..])?;
            mux.send(PLUGIN, call, &dispatch(&request, handler)?.encode_to_vec())?;
            fault.check(anyhow::Ok(()));
        } else if let Some(refusal) =
            Response::decode(&message[..])?.status.filter(|status| status.code != 0)
        {
            bail!("the runtime refused the plugin: {}", refusal.message);
        }
    }
}

fn dispatch(request: &Request, handler: &impl NriHandler) -> Result<Response> {
    let failure = |code, message| {
        Ok(Response { status: Some(RpcStatus { code, message }), payload: Vec::new() })
    };
    let empty = |outcome: Result<()>| outcome.map(|()| Vec::new());
    let outcome = match request.method.as_str() {
        "Configure" => {
            let events = 1 << (CREATE_CONTAINER - 1) | 1 << (START_CONTAINER - 1);
            Ok(Configured { events }.encode_to_vec())
        }
        "Synchronize" => {
            let Synchronize { pods, more } = Synchronize::decode(&request.payload[..])?;
            handler.synchronize(&pods);
            Ok(messages::Synchronized { more }.encode_to_vec())
        }
        "CreateContainer" => {
            let CreateContainer { pod } = CreateContainer::decode(&request.payload[..])?;
            empty(handler.create_container(&pod.unwrap_or_default()))
        }
        "StateChange" => match StateChange::decode(&request.payload[..])? {
            StateChange { event: START_CONTAINER, pod: Some(pod), container: Some(container) } => {
                empty(handler.start_container(&pod, &container))
            }
            _ => Ok(Vec::new()),
        },
        "Shutdown" => Ok(Vec::new()),
        other => return failure(UNIMPLEMENTED, format!("giveway has no method {other}")),
    };
    match outcome {
        Ok(payload) => Ok(Response { status: Some(RpcStatus::default()), payload }),
        Err(error) => failure(UNAVAILABLE, format!("{error:#}")),
    }
}
