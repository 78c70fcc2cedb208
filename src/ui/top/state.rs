//! What is known, what the user has chosen, and what each key does.

use giveway_api::{Cgroup, ClientError};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;

use super::rows::{COLUMNS, Reading, Row};
use crate::agent::format::is_notable;
use crate::model::{Id, IdMap};

/// Shares and histograms cover one or two of these, as the agent's percentiles do.
const WINDOW_NS: u64 = 10_000_000_000;
const PAGE_ROWS: isize = 10;
const FILTER_BYTES_MAX: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Class,
    Name,
    Column(usize),
}

/// What is under the table.
#[derive(Clone, Copy, PartialEq)]
pub enum Pane {
    Decisions,
    RunQueue,
    Disk,
    Keys,
}

pub struct State {
    pub reading: Reading,
    /// Why the reading is old.
    pub error: Option<String>,
    /// The cgroups at the starts of the last two windows, the older first.
    marks: [IdMap<Cgroup>; 2],
    marked_at_ns: u64,
    pub order: Order,
    pub pane: Pane,
    pub filter: String,
    pub is_typing: bool,
    shows_all: bool,
    /// It stays chosen when the order changes.
    chosen: Option<Id>,
    pub table: TableState,
}

impl State {
    pub fn new(reading: Reading) -> State {
        let mut state = State {
            // The history has only cgroups that are worth a look.
            shows_all: reading.at_unix_ms.is_some(),
            reading,
            error: None,
            marks: Default::default(),
            marked_at_ns: 0,
            order: Order::Class,
            pane: Pane::Decisions,
            filter: String::new(),
            is_typing: false,
            chosen: None,
            table: TableState::default(),
        };
        state.mark();
        state
    }

    pub fn update(&mut self, reading: Result<Reading, ClientError>) {
        self.error = reading.as_ref().err().map(ToString::to_string);
        let Ok(reading) = reading else { return };
        let (old, new) = (&self.reading.status.agent, &reading.status.agent);
        let is_same_agent = new.pid == old.pid && new.uptime_ns >= old.uptime_ns;
        self.reading = reading;
        if !is_same_agent {
            self.marks = Default::default();
            self.mark();
        } else if self.marks[0].is_empty()
            || self.reading.status.agent.uptime_ns >= self.marked_at_ns + WINDOW_NS
        {
            self.mark();
        }
    }

    fn mark(&mut self) {
        let status = &self.reading.status;
        let now = status.cgroups.iter().map(|cgroup| (cgroup.id, cgroup.clone())).collect();
        self.marks[0] = std::mem::replace(&mut self.marks[1], now);
        self.marked_at_ns = status.agent.uptime_ns;
    }

    /// In order, and the place of the chosen one.
    pub fn rows(&self) -> (Vec<Row<'_>>, usize) {
        let filter = self.filter.trim().to_lowercase();
        let is_shown = |cgroup: &&Cgroup| match filter.as_str() {
            "" => self.shows_all || is_notable(cgroup),
            filter => {
                let mut names = cgroup.name.iter().chain([&cgroup.path]);
                filter == cgroup.class.name()
                    || names.any(|name| name.to_lowercase().contains(filter))
            }
        };
        let shown = self.reading.status.cgroups.iter().filter(is_shown);
        let mut rows =
            Vec::from_iter(shown.map(|now| Row { now, before: self.marks[0].get(&now.id) }));
        match self.order {
            Order::Class => rows.sort_by_key(|row| row.now.class),
            Order::Name => rows.sort_by_key(|row| row.now.name.as_ref().unwrap_or(&row.now.path)),
            Order::Column(index) => {
                let value = |row: &Row| (COLUMNS[index].value)(*row).unwrap_or(-1.0);
                rows.sort_by(|a, b| value(b).total_cmp(&value(a)));
            }
        }
        let place = rows.iter().position(|row| Some(row.now.id) == self.chosen).unwrap_or(0);
        (rows, place)
    }

    fn step(&mut self, by: isize) {
        let (rows, place) = self.rows();
        self.chosen =
            rows.get(place.saturating_add_signed(by)).or(rows.last()).map(|row| row.now.id);
    }

    /// Returns whether to go on.
    pub fn press(&mut self, key: KeyEvent) -> bool {
        match key.code {
            KeyCode::Char(letter) if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return letter != 'c';
            }
            KeyCode::Up => self.step(-1),
            KeyCode::Down => self.step(1),
            KeyCode::PageUp => self.step(-PAGE_ROWS),
            KeyCode::PageDown => self.step(PAGE_ROWS),
            KeyCode::Home => self.step(isize::MIN),
            KeyCode::End => self.step(isize::MAX),
            KeyCode::Esc if self.pane != Pane::Decisions && !self.is_typing => {
                self.pane = Pane::Decisions
            }
            KeyCode::Esc => (self.filter, self.is_typing) = (String::new(), false),
            KeyCode::Enter if self.is_typing => self.is_typing = false,
            KeyCode::Backspace if self.is_typing => _ = self.filter.pop(),
            KeyCode::Char(letter) if self.is_typing => {
                self.filter.extend((self.filter.len() < FILTER_BYTES_MAX).then_some(letter));
            }
            KeyCode::Enter | KeyCode::Char('h') => {
                self.pane = match self.pane {
                    Pane::RunQueue => Pane::Disk,
                    Pane::Disk => Pane::Decisions,
                    _ => Pane::RunQueue,
                }
            }
            KeyCode::Char('q') => return false,
            KeyCode::Char('k') => self.step(-1),
            KeyCode::Char('j') => self.step(1),
            KeyCode::Char('/') => self.is_typing = true,
            KeyCode::Char('?') => {
                self.pane = if self.pane == Pane::Keys { Pane::Decisions } else { Pane::Keys }
            }
            KeyCode::Char('a') => self.shows_all = !self.shows_all,
            KeyCode::Char('s') => self.order = Order::Class,
            KeyCode::Char('n') => self.order = Order::Name,
            KeyCode::Char(letter) => {
                self.order = COLUMNS
                    .iter()
                    .position(|column| column.key == letter)
                    .map_or(self.order, Order::Column);
            }
            _ => {}
        }
        true
    }
}
