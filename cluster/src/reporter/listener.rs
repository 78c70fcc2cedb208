//! Accepts connections within limits, and tells the routes who the peer is.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use giveway_common::fault::FaultLatch;
use governor::{DefaultKeyedRateLimiter, Quota};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::tls::{Acceptor, client_names};

pub struct ConnectionLimits {
    open: u64,
    new_from_each_address: Quota,
}

pub const OF_LINKS: ConnectionLimits =
    ConnectionLimits { open: 50_000, new_from_each_address: quota(20, 100) };
pub const OF_LOOPBACK: ConnectionLimits = ConnectionLimits { open: 64, ..OF_LINKS };
/// An API server opens a connection for each pod that it is creating at the time.
pub const OF_API_SERVERS: ConnectionLimits =
    ConnectionLimits { open: 500, new_from_each_address: quota(1000, 1000) };
/// File descriptors reserved for calls to the schedulers, however many clients there are.
const FILES_RESERVED: u64 = 256;
/// The timeout for a TLS handshake, and for the headers of each request.
const TIMEOUT: Duration = Duration::from_secs(15);
const HEAD_BYTES_MAX: usize = 32 << 10;
/// The average lifetime of a connection. It is limited because certificates are checked only in the
/// handshake.
const LIFETIME: Duration = Duration::from_secs(3600);

pub const fn quota(each_second: u32, burst: u32) -> Quota {
    Quota::per_second(NonZeroU32::new(each_second).unwrap())
        .allow_burst(NonZeroU32::new(burst).unwrap())
}

#[derive(Clone)]
pub enum Peer {
    /// A client of the loopback listener.
    Local,
    /// A TLS client, with the DNS names in its certificate if it presented one.
    Remote { address: IpAddr, names: Option<Arc<[String]>> },
}

/// Listens with a backlog large enough for a whole fleet to connect at once.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

pub async fn serve(
    listener: TcpListener,
    tls: Option<Acceptor>,
    limits: ConnectionLimits,
    router: Router,
) {
    let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, hard)| {
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)
    });
    let permits = files.saturating_sub(FILES_RESERVED).min(limits.open);
    let permits = Arc::new(Semaphore::new(permits as usize));
    let rate_limiter = DefaultKeyedRateLimiter::keyed(limits.new_from_each_address);
    let fault = FaultLatch::new("accept connections");
    for count in 0u64.. {
        let Some((stream, from)) = fault.check(listener.accept().await) else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        if count % 4096 == 0 {
            rate_limiter.retain_recent();
        }
        let (Ok(()), Ok(permit)) =
            (rate_limiter.check_key(&from.ip()), Arc::clone(&permits).try_acquire_owned())
        else {
            continue;
        };
        let (tls, router) = (tls.clone(), router.clone());
        tokio::spawn(async move {
            accept(stream, from.ip(), tls, router).await;
            drop(permit);
        });
    }
}

async fn accept(stream: TcpStream, from: IpAddr, tls: Option<Acceptor>, router: Router) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        return Box::pin(serve_connection(stream, Peer::Local, router)).await;
    };
    if let Ok(Ok(stream)) = Box::pin(timeout(TIMEOUT, tls.get().accept(stream))).await {
        let peer =
            Peer::Remote { address: from, names: client_names(stream.get_ref().1).map(Arc::from) };
        serve_connection(Box::new(stream), peer, router).await;
    }
}

async fn serve_connection(stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, router: Router) {
    let routes = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer.clone());
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(HEAD_BYTES_MAX);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    if timeout(LIFETIME.mul_f64(0.5 + fastrand::f64()), &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(TIMEOUT, connection).await;
    }
}
