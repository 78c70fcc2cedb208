//! Two ttrpc connections that share one socket, in frames that may end anywhere in a message.

use std::io::{Read, Write};

use anyhow::{Result, ensure};

/// The runtime calls the plugin on the first channel, and the plugin calls the runtime on the
/// second.
pub const PLUGIN: u32 = 1;
pub const RUNTIME: u32 = 2;

/// A header holds the length, the call's number, the kind of message and its flags.
const HEAD_BYTES: usize = 10;
/// ttrpc's own limit.
const MESSAGE_BYTES_MAX: usize = 4 << 20;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;

pub struct Multiplexer<S> {
    socket: S,
    unread: [Vec<u8>; 2],
}

pub struct Received {
    pub channel: u32,
    pub call: u32,
    pub message: Vec<u8>,
}

fn number_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

impl<S: Read + Write> Multiplexer<S> {
    pub fn new(socket: S) -> Self {
        Multiplexer { socket, unread: Default::default() }
    }

    pub fn send(&mut self, channel: u32, call: u32, message: &[u8]) -> Result<()> {
        let length = u32::try_from(message.len())?;
        let numbers = [channel, length + HEAD_BYTES as u32, length, call].map(u32::to_be_bytes);
        let kind = if channel == RUNTIME { REQUEST } else { RESPONSE };
        Ok(self.socket.write_all(&[numbers.as_flattened(), &[kind, 0], message].concat())?)
    }

    /// Blocks until either channel has a whole message.
    pub fn receive(&mut self) -> Result<Received> {
        loop {
            for (channel, unread) in (PLUGIN..).zip(&mut self.unread) {
                let Some((length, call)) = number_at(unread, 0).zip(number_at(unread, 4)) else {
                    continue;
                };
                ensure!(length as usize <= MESSAGE_BYTES_MAX, "a message is over 4 MiB");
                let end = HEAD_BYTES + length as usize;
                if unread.len() >= end {
                    let rest = unread.split_off(end);
                    let message = std::mem::replace(unread, rest).split_off(HEAD_BYTES);
                    return Ok(Received { channel, call, message });
                }
            }
            let mut head = [[0; 4]; 2];
            self.socket.read_exact(head.as_flattened_mut())?;
            let [channel, length] = head.map(u32::from_be_bytes);
            ensure!(
                matches!(channel, PLUGIN | RUNTIME)
                    && length as usize <= HEAD_BYTES + MESSAGE_BYTES_MAX,
                "this is not NRI"
            );
            let unread = &mut self.unread[(channel - PLUGIN) as usize];
            let start = unread.len();
            unread.resize(start + length as usize, 0);
            self.socket.read_exact(&mut unread[start..])?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_message_is_whole_again_however_it_was_cut_and_interleaved() {
        let frame = |channel: u32, bytes: &[u8]| {
            [&channel.to_be_bytes()[..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
        };
        let message = |call: u8, text: &str| {
            [&[0, 0, 0, text.len() as u8, 0, 0, 0, call, 1, 0], text.as_bytes()].concat()
        };
        let stream = [message(1, "first"), message(3, "second")].concat();
        for cut in 0..15 {
            let frames =
                [frame(1, &stream[..cut]), frame(2, &message(7, "")), frame(1, &stream[cut..])];
            let mut mux = Multiplexer::new(VecDeque::from(frames.concat()));
            let received = [(); 3]
                .map(|()| mux.receive().unwrap())
                .map(|got| (got.channel, got.call, got.message));
            assert_eq!(
                received,
                [(2, 7, vec![]), (1, 1, b"first".to_vec()), (1, 3, b"second".to_vec())]
            );
            assert!(mux.receive().is_err());
        }
    }
}
