//! Runs scripts in a guest, over a network of its own that no test cuts.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use crate::command::output_of;

const ADDRESS: &str = "10.78.0.2:7000";

/// In the guest: runs each script that comes, and answers with its output.
pub fn serve() -> Result<()> {
    ensure!(crate::vm::in_guest(), "this runs only in a guest");
    for mut stream in TcpListener::bind(ADDRESS)?.incoming().flatten() {
        thread::spawn(move || {
            let mut script = String::new();
            stream.read_to_string(&mut script)?;
            let outcome = output_of(Command::new("sh").args(["-ec", &script]))
                .map_err(|error| format!("{error:#}"));
            stream.write_all(&serde_json::to_vec(&outcome)?)
        });
    }
    Ok(())
}

pub(super) fn ask(script: &str) -> Result<String> {
    let mut stream = TcpStream::connect_timeout(&ADDRESS.parse()?, Duration::from_secs(20))?;
    stream.set_read_timeout(Some(crate::rig::TIMEOUT))?;
    stream.write_all(script.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    let outcome: Result<String, String> = serde_json::from_str(&std::io::read_to_string(stream)?)?;
    outcome.map_err(|error| anyhow!(error))
}
