//! The Unix socket. Anyone may read through it, and manage their own jobs. Only root may do more.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use giveway_api::{REQUEST_BYTES_MAX, Request, Response, SOCKET_PATH, VERSION};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use tracing::debug;

use super::{Command, CommandSender, Detail};
use crate::agent::queue::{self, Queue};
use crate::jobs::spool::Spec;
use crate::kernel::identity::Identity;

/// Connections at once for each user, and for all together. Root is never turned away.
const CONNECTIONS_PER_USER: usize = 4;
const CONNECTIONS_MAX: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(5);

/// Removes the socket's file when dropped.
pub struct SocketServer(());

impl SocketServer {
    /// The caller holds the instance lock, so a socket that is there is a dead agent's.
    pub fn start(commands: Arc<CommandSender>, queue: Arc<Queue>) -> Result<SocketServer> {
        let _ = fs::remove_file(SOCKET_PATH);
        let listener = UnixListener::bind(SOCKET_PATH)
            .with_context(|| format!("cannot listen on {SOCKET_PATH}"))?;
        fs::set_permissions(SOCKET_PATH, fs::Permissions::from_mode(0o666))?;
        thread::Builder::new().name("giveway-socket".into()).spawn(move || {
            let mut connections = Vec::new();
            for stream in listener.incoming() {
                if let Err(error) =
                    stream.and_then(|stream| admit(stream, &commands, &queue, &mut connections))
                {
                    debug!("cannot serve a client: {error}");
                    thread::sleep(Duration::from_millis(10));
                }
            }
        })?;
        Ok(SocketServer(()))
    }
}

impl Drop for SocketServer {
    fn drop(&mut self) {
        let _ = fs::remove_file(SOCKET_PATH);
    }
}

/// `connections` has the user and the thread of each connection that is not root's.
fn admit(
    stream: UnixStream,
    commands: &Arc<CommandSender>,
    queue: &Arc<Queue>,
    connections: &mut Vec<(u32, JoinHandle<io::Result<()>>)>,
) -> io::Result<()> {
    let user = getsockopt(&stream, PeerCredentials)?.uid();
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    connections.retain(|(_, thread)| !thread.is_finished());
    let taken = connections.iter().filter(|(holder, _)| *holder == user).count();
    if user != 0 && (taken >= CONNECTIONS_PER_USER || connections.len() >= CONNECTIONS_MAX) {
        return send(&stream, &Response::Error("too many clients at once; try again".into()));
    }
    let (commands, queue) = (Arc::clone(commands), Arc::clone(queue));
    let thread = thread::Builder::new().spawn(move || {
        let refuse = |error| Response::Error(format!("{error:#}")).into();
        send(&stream, &answer(&stream, &commands, &queue, user).unwrap_or_else(refuse))
    })?;
    connections.extend((user != 0).then_some((user, thread)));
    Ok(())
}

fn answer(
    stream: &UnixStream,
    commands: &CommandSender,
    queue: &Queue,
    user: u32,
) -> Result<Arc<Response>> {
    use giveway_api::Command as Asked;
    let of_queue = |request| Ok(queue.ask(request).into());
    let command = match read_command(stream)? {
        Asked::Submit(submission) => {
            let spec = Spec {
                submission: *submission,
                identity: Identity::of_peer(stream)?,
                ..Spec::default()
            };
            return of_queue(queue::Request::Submit(spec.into()));
        }
        Asked::Jobs { id } => return of_queue(queue::Request::List { user, id }),
        Asked::Cancel { id } => return of_queue(queue::Request::Cancel { user, id }),
        Asked::Status => Command::Status(Detail::Totals),
        Asked::Histograms => Command::Status(Detail::Histograms),
        Asked::Explain => Command::Explain,
        Asked::Sync => Command::Sync,
        Asked::Reload => Command::Reload,
        Asked::Report => Command::Report,
        Asked::Policy(policy) => Command::Policy(policy),
        Asked::Trial { service, is_paused } => Command::Trial { service, is_paused },
        other => anyhow::bail!("this agent has no command {other:?}"),
    };
    match command {
        _ if user == 0 => Ok(commands.ask(command).into()),
        Command::Status(_) | Command::Explain => Ok(commands.ask_shared(command)),
        _ => anyhow::bail!("only root may change anything"),
    }
}

fn read_command(stream: impl Read) -> Result<giveway_api::Command> {
    let mut line = Vec::new();
    BufReader::new(stream.take(REQUEST_BYTES_MAX + 1))
        .read_until(b'\n', &mut line)
        .context("no request came")?;
    anyhow::ensure!(
        line.len() as u64 <= REQUEST_BYTES_MAX,
        "the request is longer than {REQUEST_BYTES_MAX} bytes"
    );
    let request: Request = serde_json::from_slice(&line).context("bad request")?;
    anyhow::ensure!(
        request.version == VERSION,
        "this agent speaks protocol version {VERSION}, not {}",
        request.version
    );
    Ok(request.command)
}

fn send(stream: &UnixStream, response: &Response) -> io::Result<()> {
    let mut writer = BufWriter::new(stream);
    serde_json::to_writer(&mut writer, response)?;
    writer.write_all(b"\n")?;
    writer.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(request: impl Read) -> String {
        format!("{:#}", read_command(request).err().unwrap())
    }

    #[test]
    fn a_bad_request_is_told_why() {
        assert_eq!(refusal(io::repeat(b' ')), "the request is longer than 65536 bytes");
        let newer = refusal(&br#"{"version":2,"command":"status"}"#[..]);
        assert_eq!(newer, "this agent speaks protocol version 1, not 2");
        let unknown = refusal(&br#"{"version":1,"command":"dance"}"#[..]);
        assert!(unknown.starts_with("bad request: unknown variant `dance`"), "{unknown}");
    }
}
