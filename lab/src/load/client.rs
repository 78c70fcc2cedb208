//! A client of Redis, memcached and HTTP servers. Each request asks for one small value.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::Requests;

/// What every answer must hold.
pub const VALUE: &str = "0123456789abcdef0123456789abcdef";

/// What a server speaks.
#[derive(Clone, Copy, ValueEnum)]
#[allow(missing_docs)]
pub enum Protocol {
    Redis,
    Memcached,
    Http,
}

/// A request, and how its answer ends.
struct Exchange {
    request: String,
    ending: String,
}

impl Protocol {
    /// An HTTP server has the value in its config.
    fn set(self) -> Option<Exchange> {
        let (request, ending) = match self {
            Protocol::Redis => (format!("SET key {VALUE}\r\n"), "+OK\r\n"),
            Protocol::Memcached => {
                (format!("set key 0 0 {}\r\n{VALUE}\r\n", VALUE.len()), "STORED\r\n")
            }
            Protocol::Http => return None,
        };
        Some(Exchange { request, ending: ending.into() })
    }

    fn get(self) -> Exchange {
        let (request, after_value) = match self {
            Protocol::Redis => ("*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n", "\r\n"),
            Protocol::Memcached => ("get key\r\n", "\r\nEND\r\n"),
            Protocol::Http => ("GET / HTTP/1.1\r\nHost: lab\r\n\r\n", ""),
        };
        Exchange { request: request.into(), ending: format!("{VALUE}{after_value}") }
    }
}

impl Exchange {
    /// Any other answer fails when the read times out.
    fn make(&self, mut stream: &TcpStream) -> Result<()> {
        let (mut answer, mut length) = ([0; 1024], 0);
        stream.write_all(self.request.as_bytes())?;
        while !answer[..length].ends_with(self.ending.as_bytes()) {
            let more = stream.read(&mut answer[length..]).unwrap_or(0);
            ensure!(
                more > 0,
                "the server answered {:?}",
                String::from_utf8_lossy(&answer[..length])
            );
            length += more;
        }
        Ok(())
    }
}

pub fn get(requests: &Requests, protocol: Protocol, address: SocketAddr) -> Result<()> {
    requests.run(|| {
        let (stream, get) = (TcpStream::connect(address)?, protocol.get());
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(std::time::Duration::from_secs(30)))?;
        protocol.set().map(|set| set.make(&stream)).transpose()?;
        Ok(move |due: Instant| get.make(&stream).map(|()| due.elapsed()))
    })
}
