//! A plugin of the Node Resource Interface, which containerd and CRI-O call before they create a
//! container. No Rust library for it is published.

mod messages;
mod wire;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use prost::Message;

use messages::{
    Adjustment, Configured, CreateContainer, Created, LinuxAdjustment, Register, Request, Response,
    Status, Synchronize,
};
pub use messages::{Resources, Sandbox};
use wire::{PLUGIN, RUNTIME, Received, Trunk};

use giveway_common::fault::FaultLatch;

const RETRY: Duration = Duration::from_millis(500);
/// The bit of the one event that is wanted.
const CREATE_CONTAINER: i32 = 1 << 3;
/// gRPC's codes.
const UNAVAILABLE: i32 = 14;
const UNIMPLEMENTED: i32 = 12;

pub trait Hook {
    /// The pods that were there before the plugin.
    fn meet(&self, sandboxes: &[Sandbox]);

    /// An error keeps the container from being created.
    fn prepare(&self, sandbox: &Sandbox, container: &str) -> Result<Option<Resources>>;
}

pub fn serve(socket: &Path, hook: &impl Hook, trouble: &FaultLatch) -> ! {
    loop {
        let stream = UnixStream::connect(socket).with_context(|| format!("{socket:?}"));
        trouble.check(stream.and_then(|stream| converse(Trunk::new(stream), hook, trouble)));
        std::thread::sleep(RETRY);
    }
}

fn converse(mut trunk: Trunk<UnixStream>, hook: &impl Hook, trouble: &FaultLatch) -> Result<()> {
    let register = Request {
        service: "nri.pkg.api.v1alpha1.Runtime".into(),
        method: "RegisterPlugin".into(),
        payload: Register { name: "giveway".into(), index: "40".into() }.encode_to_vec(),
    };
    trunk.send(RUNTIME, 1, &register.encode_to_vec())?;
    loop {
        let Received { channel, call, message } = trunk.receive().context("the runtime hung up")?;
        if channel == PLUGIN {
            let request = Request::decode(&message[..])?;
            trunk.send(PLUGIN, call, &answer(&request, hook)?.encode_to_vec())?;
            trouble.check(anyhow::Ok(()));
        } else if let Some(refusal) =
            Response::decode(&message[..])?.status.filter(|status| status.code != 0)
        {
            bail!("the runtime refused the plugin: {}", refusal.message);
        }
    }
}

fn answer(request: &Request, hook: &impl Hook) -> Result<Response> {
    let failure = |code, message| {
        Ok(Response { status: Some(Status { code, message }), payload: Vec::new() })
    };
    let payload = match request.method.as_str() {
        "Configure" => Configured { events: CREATE_CONTAINER }.encode_to_vec(),
        "Synchronize" => {
            let Synchronize { pods, more } = Synchronize::decode(&request.payload[..])?;
            hook.meet(&pods);
            messages::Synchronized { more }.encode_to_vec()
        }
        "CreateContainer" => {
            let CreateContainer { pod, container } = CreateContainer::decode(&request.payload[..])?;
            match hook.prepare(&pod.unwrap_or_default(), &container.unwrap_or_default().name) {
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
    Ok(Response { status: Some(Status::default()), payload })
}
