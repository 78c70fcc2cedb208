//! A random tree of cgroups with work in it.

use std::ops::Range;

use fastrand::Rng;

/// The guest must have this many.
const CPUS: usize = 4;
const DEPTH_MAX: usize = 3;

/// Parents come before their children.
pub struct Mix {
    pub cpus: usize,
    pub groups: Vec<Group>,
}

pub struct Group {
    pub path: String,
    pub parent: Option<usize>,
    pub weight: u32,
    /// In thousandths of a CPU.
    pub limit: Option<u32>,
    pub programs: Vec<Program>,
}

pub struct Program {
    /// The arguments of `giveway-lab load`.
    pub load: String,
    pub end: End,
    pub nice: i32,
    pub cpus: Range<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Never,
    /// When its work is done.
    Exits,
    /// When the measurement starts.
    IsKilled,
}

fn one_of<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Mix {
    pub fn new(seed: u64) -> Mix {
        let random = &mut Rng::with_seed(seed);
        let mut mix = Mix { cpus: one_of(random, &[1, 2, CPUS]), groups: Vec::new() };
        let count = random.usize(2..=3);
        mix.add_groups(random, None, count, 1);
        mix
    }

    fn add_groups(&mut self, random: &mut Rng, parent: Option<usize>, count: usize, depth: usize) {
        for name in ('a'..).take(count) {
            let is_leaf = depth == DEPTH_MAX || random.f64() < 0.7;
            let programs = if is_leaf { random.usize(1..=2) } else { 0 };
            self.groups.push(Group {
                path: format!("{}/{name}", parent.map_or("", |index| &self.groups[index].path)),
                parent,
                weight: one_of(random, &[10, 50, 100, 100, 300, 1000]),
                limit: (random.f64() < 0.2).then(|| one_of(random, &[20, 100, 250, 500, 1500])),
                programs: (0..programs).map(|_| Program::new(random, self.cpus)).collect(),
            });
            if !is_leaf {
                self.add_groups(random, Some(self.groups.len() - 1), 2, depth + 1);
            }
        }
    }
}

impl Program {
    fn new(random: &mut Rng, cpus: usize) -> Program {
        let threads = random.usize(1..=cpus + 2);
        let (load, end) = match random.u32(..10) {
            0..=3 => (format!("spin {threads}"), End::Never),
            4 | 5 => (format!("yield {threads}"), End::Never),
            6 => (format!("nap {threads}"), End::Never),
            7 => (format!("fitful {threads}"), End::Never),
            8 => (format!("compute {}", random.u32(100..400)), End::Exits),
            _ => ("hold 100".to_owned(), End::IsKilled),
        };
        let first = random.usize(..cpus);
        let cpus = if random.f64() < 0.2 { first..random.usize(first + 1..=cpus) } else { 0..cpus };
        Program { load, end, nice: one_of(random, &[0, 0, 0, 0, -5, 5, 19]), cpus }
    }

    /// What to put before it on the command line.
    pub fn wrapper(&self) -> String {
        format!("taskset -c {}-{} nice -n {}", self.cpus.start, self.cpus.end - 1, self.nice)
    }
}
