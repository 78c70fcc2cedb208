//! `giveway top`. It only asks the agent or reads the history, so it needs no root.

mod draw;
mod past;
mod rows;
mod state;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use giveway_api::{Client, ClientError};
use giveway_common::amount::Time;
use ratatui::crossterm::event::{self, Event, KeyEventKind};

use crate::kernel::signals;
use crate::ui::past::Past;
use past::Cursor;
use rows::Reading;
use state::State;

const INTERVAL_MIN: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Options {
    /// The time between refreshes, from 500ms
    #[arg(long, default_value = "2s", value_name = "TIME")]
    interval: Time,
    #[command(flatten)]
    past: Past,
}

enum Message {
    Reading(Box<Result<Reading, ClientError>>),
    Terminal(Event),
    End,
}

pub fn run(options: &Options) -> Result<()> {
    let interval = options.interval.duration();
    ensure!(interval >= INTERVAL_MIN, "the interval must be at least 500ms");
    ensure!(
        io::stdout().is_terminal(),
        "top needs a terminal; `giveway status` prints the same figures"
    );
    let (mut cursor, reading) = match options.past.is_asked() {
        true => Cursor::open(&options.past).map(|(cursor, reading)| (Some(cursor), reading))?,
        false => (None, read()?),
    };
    let mut state = State::new(reading);
    let (stop, (sender, messages)) = (signals::listen()?, mpsc::channel());
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    if cursor.is_none() {
        keep_sending(&sender, move || {
            thread::sleep(interval);
            Message::Reading(read().into())
        });
    }
    keep_sending(&sender, || event::read().map_or(Message::End, Message::Terminal));
    keep_sending(&sender, move || stop.recv().map_or(Message::End, |()| Message::End));
    let outcome = loop {
        if let Err(error) = terminal.draw(|frame| draw::draw(frame, &mut state)) {
            break Err(error).context("cannot draw");
        }
        match messages.recv().unwrap_or(Message::End) {
            Message::Reading(reading) => state.update(*reading),
            Message::Terminal(Event::Key(key)) if key.kind == KeyEventKind::Press => {
                match cursor.as_mut().filter(|_| !state.is_typing).and_then(|it| it.press(key.code))
                {
                    Some(reading) => state.reading = reading,
                    None if state.press(key) => {}
                    None => break Ok(()),
                }
            }
            Message::Terminal(_) => {}
            Message::End => break Ok(()),
        }
    };
    // After a hang-up there is no terminal to restore, and dropping it would say so with a panic.
    let _ = terminal.show_cursor().and(ratatui::try_restore());
    std::mem::forget(terminal);
    outcome
}

fn read() -> Result<Reading, ClientError> {
    let client = Client::default();
    Ok(Reading {
        status: client.status_with_histograms()?,
        decisions: client.explain()?.decisions,
        at_unix_ms: None,
    })
}

fn keep_sending(sender: &Sender<Message>, mut next: impl FnMut() -> Message + Send + 'static) {
    let sender = sender.clone();
    thread::spawn(move || {
        for messages in std::iter::repeat_with(&mut next) {
            let is_last = matches!(messages, Message::End);
            if sender.send(messages).is_err() || is_last {
                return;
            }
        }
    });
}
