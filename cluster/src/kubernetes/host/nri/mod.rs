//! A plugin of the Node Resource Interface, which containerd and CRI-O call before they create a
//! container. No Rust library for it is published.

mod messages;
mod wire;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use giveway_common::fault::FaultLatch;
use prost::Message;

use messages::{
    Adjustment, Configured, CreateContainer, Created, LinuxAdjustment, Register, Request, Response,
    RpcStatus, Synchronize,
};
pub use messages::{LinuxResources, Sandbox};
use wire::{Multiplexer, PLUGIN, RUNTIME, Received};

const RETRY: Duration = Duration::from_millis(500);
/// The mask of the only event to which the plugin subscribes.
const CREATE_CONTAINER: i32 = 1 << 3;
/// gRPC's codes.
const UNAVAILABLE: i32 = 14;
const UNIMPLEMENTED: i32 = 12;

pub trait NriHandler {
    /// Receives the pods that existed before the plugin connected.
    fn synchronize(&self, sandboxes: &[Sandbox]);

    /// An error keeps the container from being created.
    fn create_container(
        &self,
        sandbox: &Sandbox,
        container: &str,
    ) -> Result<Option<LinuxResources>>;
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
    let payload = match request.method.as_str() {
        "Configure" => Configured { events: CREATE_CONTAINER }.encode_to_vec(),
        "Synchronize" => {
            let Synchronize { pods, more } = Synchronize::decode(&request.payload[..])?;
            handler.synchronize(&pods);
            messages::Synchronized { more }.encode_to_vec()
        }
        "CreateContainer" => {
            let CreateContainer { pod, container } = CreateContainer::decode(&request.payload[..])?;
            match handler
                .create_container(&pod.unwrap_or_default(), &container.unwrap_or_default().name)
            {
                Ok(resources) => {
                    let linux =
                        resources.map(|resources| LinuxAdjustment { resources: Some(resources) });
                    Created { adjust: linux.map(|linux| Adjustment { linux: Some(linux) }) }
                        .encode_to_vec()
                }
                Err(error) => return failure(UNAVAILABLE, format!("{error:#}")),
            }
        }
        "Shutdown" | "StateChange" => Vec::new(),
        other => return failure(UNIMPLEMENTED, format!("giveway has no method {other}")),
    };
    Ok(Response { status: Some(RpcStatus::default()), payload })
}
