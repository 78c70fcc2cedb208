//! Hands the stdin, stdout and stderr of `giveway submit` to its job. The submitter listens on an
//! abstract socket, and each end checks who the other is.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::jobs::spool::Spec;

/// A submitter that has been stopped with Ctrl-Z does not answer.
const TIMEOUT: Duration = Duration::from_secs(30);
const SPACE: usize = rustix::cmsg_space!(ScmRights(3));

fn is_from(stream: &UnixStream, uid: u32) -> bool {
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| peer.uid() == uid)
}

/// The submitter's end, and its name.
pub fn listen() -> io::Result<(UnixListener, String)> {
    let name = format!("giveway-submit-{:032x}", fastrand::u128(..));
    Ok((UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?, name))
}

/// Sends this process's streams to whoever has connected, if that is root.
pub fn offer(listener: &UnixListener) -> Option<UnixStream> {
    let stream = listener.accept().ok().map(|(stream, _)| stream).filter(|it| is_from(it, 0))?;
    let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
    let (fds, mut space) =
        ([stdin.as_fd(), stdout.as_fd(), stderr.as_fd()], [MaybeUninit::uninit(); SPACE]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(&stream, &[IoSlice::new(b".")], &mut control, SendFlags::NOSIGNAL).ok()?;
    Some(stream)
}

/// `None` if the submitter has gone. Another user may have taken the name since, so this never waits.
pub fn connect(spec: &Spec) -> Option<UnixStream> {
    let address =
        SocketAddrUnix::new_abstract_name(spec.submission.streams.as_ref()?.as_bytes()).ok()?;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    net::connect(&socket, &address).ok()?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false).and(stream.set_read_timeout(Some(TIMEOUT))).ok()?;
    is_from(&stream, spec.identity.uid).then_some(stream)
}

/// `None` unless this is such a connection, and the submitter answers.
pub fn receive(connection: impl AsFd) -> Option<[OwnedFd; 3]> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(
        connection,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )
    .ok()?;
    let RecvAncillaryMessage::ScmRights(fds) = control.drain().next()? else { return None };
    Vec::from_iter(fds).try_into().ok()
}
