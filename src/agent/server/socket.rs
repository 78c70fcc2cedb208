//! The Unix socket. Anyone may read through it; only root may change anything.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use giveway_api::{Command, REQUEST_BYTES_MAX, Request, Response, SOCKET_PATH, VERSION};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use tracing::debug;

use super::{Desk, Detail, Errand};

/// Connections at once for each user, and for all together. Root is never turned away.
const SEATS_EACH: usize = 4;
const SEATS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(5);

/// Removes the socket's file when dropped.
pub struct SocketServer(());

impl SocketServer {
    /// The caller holds the instance lock, so a socket that is there is a dead agent's.
    pub fn start(desk: Arc<Desk>) -> Result<SocketServer> {
        let _ = fs::remove_file(SOCKET_PATH);
        let listener = UnixListener::bind(SOCKET_PATH)
            .with_context(|| format!("cannot listen on {SOCKET_PATH}"))?;
        fs::set_permissions(SOCKET_PATH, fs::Permissions::from_mode(0o666))?;
        thread::Builder::new().name("giveway-socket".into()).spawn(move || {
            let mut seats = Vec::new();
            for stream in listener.incoming() {
                if let Err(error) = stream.and_then(|stream| admit(stream, &desk, &mut seats)) {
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

/// `seats` has the user and the thread of each connection that is not root's.
fn admit(
    stream: UnixStream,
    desk: &Arc<Desk>,
    seats: &mut Vec<(u32, JoinHandle<io::Result<()>>)>,
) -> io::Result<()> {
    let user = getsockopt(&stream, PeerCredentials)?.uid();
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    seats.retain(|(_, thread)| !thread.is_finished());
    let taken = seats.iter().filter(|(holder, _)| *holder == user).count();
    if user != 0 && (taken >= SEATS_EACH || seats.len() >= SEATS) {
        return send(&stream, &Response::Error("too many clients at once; try again".into()));
    }
    let desk = Arc::clone(desk);
    let thread =
        thread::Builder::new().spawn(move || send(&stream, &answer(&stream, &desk, user == 0)))?;
    seats.extend((user != 0).then_some((user, thread)));
    Ok(())
}

fn answer(stream: &UnixStream, desk: &Desk, is_root: bool) -> Arc<Response> {
    match read_errand(stream) {
        Ok(errand) if is_root => desk.ask(errand).into(),
        Ok(errand @ (Errand::Status(_) | Errand::Explain)) => desk.ask_shared(errand),
        Ok(_) => Response::Error("only root may change anything".into()).into(),
        Err(error) => Response::Error(format!("{error:#}")).into(),
    }
}

fn read_errand(stream: impl Read) -> Result<Errand> {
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
        Command::Status => Errand::Status(Detail::Totals),
        Command::Histograms => Errand::Status(Detail::Histograms),
        Command::Explain => Errand::Explain,
        Command::Sync => Errand::Sync,
        Command::Reload => Errand::Reload,
        Command::Report => Errand::Report,
        Command::Policy(policy) => Errand::Policy(policy),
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
        format!("{:#}", read_errand(request).err().unwrap())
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
