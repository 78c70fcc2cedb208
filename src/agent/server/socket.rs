//! The Unix socket. Anyone may read through it; only root may change anything.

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

/// Connections at once for each user, and for all together. Root is never turned away.
const CONNECTIONS_PER_USER: usize = 4;
const CONNECTIONS_MAX: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(5);

/// Removes the socket's file when dropped.
pub struct SocketServer(());

impl SocketServer {
    /// The caller holds the instance lock, so a socket that is there is a dead agent's.
    pub fn start(commands: Arc<CommandSender>) -> Result<SocketServer> {
        let _ = fs::remove_file(SOCKET_PATH);
        let listener = UnixListener::bind(SOCKET_PATH)
            .with_context(|| format!("cannot listen on {SOCKET_PATH}"))?;
        fs::set_permissions(SOCKET_PATH, fs::Permissions::from_mode(0o666))?;
        thread::Builder::new().name("giveway-socket".into()).spawn(move || {
            let mut connections = Vec::new();
            for stream in listener.incoming() {
                if let Err(error) =
                    stream.and_then(|stream| admit(stream, &commands, &mut connections))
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
    let commands = Arc::clone(commands);
    let thread = thread::Builder::new()
        .spawn(move || send(&stream, &answer(&stream, &commands, user == 0)))?;
    connections.extend((user != 0).then_some((user, thread)));
    Ok(())
}

fn answer(stream: &UnixStream, commands: &CommandSender, is_root: bool) -> Arc<Response> {
    match read_command(stream) {
        Ok(command) if is_root => commands.ask(command).into(),
        Ok(command @ (Command::Status(_) | Command::Explain)) => commands.ask_shared(command),
        Ok(_) => Response::Error("only root may change anything".into()).into(),
        Err(error) => Response::Error(format!("{error:#}")).into(),
    }
}

fn read_command(stream: impl Read) -> Result<Command> {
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
    Ok(match request.command {
        giveway_api::Command::Status => Command::Status(Detail::Totals),
        giveway_api::Command::Histograms => Command::Status(Detail::Histograms),
        giveway_api::Command::Explain => Command::Explain,
        giveway_api::Command::Sync => Command::Sync,
        giveway_api::Command::Reload => Command::Reload,
        giveway_api::Command::Report => Command::Report,
        giveway_api::Command::Policy(policy) => Command::Policy(policy),
        other => anyhow::bail!("this agent has no command {other:?}"),
    })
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
