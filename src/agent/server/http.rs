//! The HTTP server behind `/metrics`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use giveway_api::Response as Answer;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Command, CommandSender, Detail, metrics};

const CONNECTIONS_MAX: usize = 256;
const HEAD_TIME_MAX: Duration = Duration::from_secs(2);
const HEAD_BYTES_MAX: usize = 16 * 1024;
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(10);
/// For the agent's loop to answer.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(8);
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

/// Listens until it is dropped.
pub struct MetricsServer {
    pub address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl MetricsServer {
    pub fn start(address: SocketAddr, commands: Arc<CommandSender>) -> Result<MetricsServer> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(1)
            .enable_all()
            .build()?;
        let listener = runtime
            .block_on(async { listen(address) })
            .with_context(|| format!("cannot serve metrics on {address}"))?;
        let (stop, stopped) = oneshot::channel();
        runtime.spawn(accept(listener, commands));
        let serve = move || runtime.block_on(stopped);
        thread::Builder::new().name("giveway-metrics".into()).spawn(serve)?;
        Ok(MetricsServer { address, _stop: stop })
    }
}

/// On a reload, the old listener may still hold the same port on another address.
fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    socket.listen(CONNECTIONS_MAX as u32)
}

async fn accept(listener: TcpListener, commands: Arc<CommandSender>) {
    let permits = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let commands = Arc::clone(&commands);
        let service = service_fn(move |request| respond(request, Arc::clone(&commands)));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIME_MAX)
            .keep_alive(false)
            .max_buf_size(HEAD_BYTES_MAX)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let _ = timeout(CONNECTION_TIME_MAX, connection).await;
            drop(permit);
        });
    }
}

async fn page(commands: Arc<CommandSender>) -> Option<String> {
    let asking = spawn_blocking(move || commands.ask_shared(Command::Status(Detail::Metrics)));
    match &*timeout(ANSWER_TIME_MAX, asking).await.ok()?.ok()? {
        Answer::Status(status) => Some(metrics::render(status)),
        _ => None,
    }
}

async fn respond<B>(
    request: Request<B>,
    commands: Arc<CommandSender>,
) -> Result<Response<String>, Infallible> {
    let refuse = |status, why: &str| (status, PLAIN_TEXT, format!("{why}\n"));
    let (status, kind, body) = if request.uri().path() != "/metrics" {
        refuse(StatusCode::NOT_FOUND, "only /metrics is served here")
    } else if ![Method::GET, Method::HEAD].contains(request.method()) {
        refuse(StatusCode::METHOD_NOT_ALLOWED, "use GET")
    } else if let Some(page) = page(commands).await {
        (StatusCode::OK, giveway_common::metrics::CONTENT_TYPE, page)
    } else {
        refuse(StatusCode::SERVICE_UNAVAILABLE, "giveway is stopping, or its loop does not answer")
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    Ok(response)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn a_loop_that_does_not_answer_holds_up_no_other_request_and_is_named() -> Result<()> {
        let (commands, _unread) = CommandSender::open()?;
        let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let _server = MetricsServer::start(address, commands)?;
        let get = |path: &str| {
            let mut stream = TcpStream::connect(address)?;
            stream.set_read_timeout(Some(Duration::from_secs(60)))?;
            write!(stream, "GET {path} HTTP/1.1\r\n\r\n").map(|()| stream)
        };
        let stalled = get("/metrics")?;
        assert!(std::io::read_to_string(get("/other")?)?.starts_with("HTTP/1.1 404"));
        assert!(std::io::read_to_string(stalled)?.ends_with("its loop does not answer\n"));
        Ok(())
    }
}
