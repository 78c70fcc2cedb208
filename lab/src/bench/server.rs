//! Redis, memcached and nginx, each with the open-loop load that it is measured under.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};

use crate::command::find_program;
use crate::load::VALUE;
use crate::rig::{Cgroup, Process, wait_until};

const CONNECTIONS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Redis,
    Memcached,
    Nginx,
}

/// It is stopped when dropped.
pub struct Running {
    process: Process,
    /// The arguments of the load that suits it, but for the length and the seed.
    pub client: String,
}

impl Server {
    /// Returns once it listens, on loopback.
    pub fn start(self, cgroup: &Cgroup, scratch: &Path) -> Result<Running> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let (line, protocol, per_second) = match self {
            Server::Redis => (redis(address)?, "redis", 12_000),
            Server::Memcached => (memcached(address), "memcached", 12_000),
            Server::Nginx => (nginx(address, scratch)?, "http", 6_400),
        };
        let mut command = cgroup.command(&line)?;
        if self == Server::Redis {
            command.arg0("redis-server");
        }
        let mut process = Process::start(command.current_dir(scratch).stdout(Stdio::null()))?;
        wait_until("the server to listen", || {
            ensure!(process.ended()?.is_none(), "`{line}` has ended");
            Ok(TcpStream::connect(address).is_ok())
        })?;
        let rate = per_second / CONNECTIONS;
        let client = format!("get {protocol} {address} --threads {CONNECTIONS} --rate {rate}");
        Ok(Running { process, client })
    }
}

fn redis(address: SocketAddr) -> Result<String> {
    // Debian's redis-tools has the server under another name, and starts no service.
    let server = find_program("redis-server").or_else(|_| find_program("redis-check-rdb"))?;
    Ok(format!("{} --bind {} --port {} --save ''", server.display(), address.ip(), address.port()))
}

fn memcached(address: SocketAddr) -> String {
    format!("memcached --user nobody --listen {} --port {}", address.ip(), address.port())
}

fn nginx(address: SocketAddr, scratch: &Path) -> Result<String> {
    let config = include_str!("nginx.conf").replace("ADDRESS", &address.to_string());
    std::fs::write(scratch.join("nginx.conf"), config.replace("VALUE", VALUE))?;
    Ok(format!("nginx -e stderr -g 'user root;' -p {} -c nginx.conf", scratch.display()))
}

impl Drop for Running {
    /// nginx's workers would outlive a SIGKILL.
    fn drop(&mut self) {
        let _ = self.process.stop();
    }
}
