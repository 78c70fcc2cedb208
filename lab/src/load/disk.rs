//! A disk with a deep queue of its own, as an SSD or a cloud volume has. It is an NBD server that
//! serves requests in the order of their arrival, on four channels, whatever their priority.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;

use super::READY;

const CHANNELS: usize = 4;
/// A request takes this long, and a little more for each byte: 250 MB a second on each channel.
const REQUEST_TIME: Duration = Duration::from_millis(2);
const BYTE_NS: u64 = 4;

// From linux/nbd.h.
const SET_SOCK: libc::Ioctl = 0xab00;
const SET_BLKSIZE: libc::Ioctl = 0xab01;
const SET_SIZE: libc::Ioctl = 0xab02;
const DO_IT: libc::Ioctl = 0xab03;
const SET_FLAGS: libc::Ioctl = 0xab0a;
/// It has a write cache, and no FUA, so a durable write is followed by a flush.
const HAS_FLAGS_AND_FLUSH: usize = 0b101;
const REPLY_MAGIC: u32 = 0x6744_6698;
const READ: u64 = 0;
const WRITE: u64 = 1;

/// Runs until it is killed.
pub fn serve(device: &Path, mebibytes: usize) -> Result<()> {
    let (kernels, ours) = UnixStream::pair()?;
    // Some kernels mount no device that is open for writing.
    let device = File::open(device)?;
    let ask = move |request, number: usize| {
        // SAFETY: each of these requests takes a number.
        Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request, number) })
    };
    ask(SET_SOCK, kernels.as_raw_fd() as usize)?;
    ask(SET_BLKSIZE, 512)?;
    ask(SET_SIZE, mebibytes << 20)?;
    ask(SET_FLAGS, HAS_FLAGS_AND_FLUSH)?;
    thread::spawn(move || ask(DO_IT, 0));
    println!("{READY}");

    let (mut requests, (finished, replies)) = (BufReader::new(ours.try_clone()?), mpsc::channel());
    let mut channels = [(); CHANNELS].map(|()| (Instant::now(), start_channel(finished.clone())));
    thread::spawn(move || replies.iter().try_for_each(|reply: Vec<u8>| (&ours).write_all(&reply)));
    let mut contents = vec![0u8; mebibytes << 20];
    loop {
        let mut header = [0; 28];
        requests.read_exact(&mut header)?;
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let (command, offset, length) =
            (number(&header[6..8]), number(&header[16..24]), number(&header[24..]));
        let data = &mut contents[offset as usize..][..length as usize];
        let mut reply = [&REPLY_MAGIC.to_be_bytes()[..], &[0; 4], &header[8..16]].concat();
        match command {
            READ => reply.extend_from_slice(data),
            WRITE => requests.read_exact(data)?,
            _ => {}
        }
        channels.sort_by_key(|(free_at, _)| *free_at);
        let (free_at, channel) = &mut channels[0];
        *free_at =
            Instant::now().max(*free_at) + REQUEST_TIME + Duration::from_nanos(length * BYTE_NS);
        channel.send((*free_at, reply))?;
    }
}

/// It hands each reply on when its time has come.
fn start_channel(finished: mpsc::Sender<Vec<u8>>) -> mpsc::Sender<(Instant, Vec<u8>)> {
    let (channel, work) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        work.iter().try_for_each(|(due, reply)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            finished.send(reply)
        })
    });
    channel
}
