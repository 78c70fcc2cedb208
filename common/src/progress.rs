//! The progress of a long command, on stderr.

use std::io::Write;

use indicatif::{ProgressBar, ProgressStyle};

/// A bar on a terminal. Elsewhere each new message is a line.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn of(steps: u64) -> Progress {
        let style = ProgressStyle::with_template("[{bar:30}] {percent:>3}%  {wide_msg}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
        Progress(ProgressBar::new(steps).with_style(style))
    }

    pub fn show(&self, step: u64, message: String) {
        if self.0.is_hidden() && self.0.message() != message {
            say(&message);
        }
        self.0.set_position(step);
        self.0.set_message(message);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

pub fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}
