//! A histogram in rows that double, as runqlat and biolatency show one.

use giveway_api::Bucket;

const BAR_CHARS: u64 = 40;

/// Counts by row, up to the last that has any. A microsecond is 1,024 ns here, as in the buckets.
#[derive(Debug, Default, PartialEq)]
pub struct Log2Histogram(pub Vec<u64>);

impl Log2Histogram {
    /// What `now` has gained over `before`.
    pub fn of(now: &[Bucket], before: &[Bucket]) -> Log2Histogram {
        let row = |bucket: &Bucket| (bucket.from_ns >> 10).max(1).ilog2() as usize;
        let mut counts = vec![0u64; u64::BITS as usize];
        now.iter().for_each(|bucket| counts[row(bucket)] += bucket.count);
        for bucket in before {
            counts[row(bucket)] = counts[row(bucket)].saturating_sub(bucket.count);
        }
        counts.truncate(counts.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1));
        Log2Histogram(counts)
    }

    pub fn from_us(row: usize) -> u64 {
        if row == 0 { 0 } else { 1 << row }
    }

    pub fn render(&self) -> String {
        let most = self.0.iter().copied().max().unwrap_or(1);
        let line = |(row, &count): (usize, &u64)| {
            let (from, to) = (Log2Histogram::from_us(row), Log2Histogram::from_us(row + 1) - 1);
            let stars = "*".repeat((count as f64 / most as f64 * BAR_CHARS as f64) as usize);
            format!("\n{from:>10} -> {to:<10} : {count:<8} |{stars:<40}|")
        };
        format!("{:>10}{:15}: count     distribution", "usecs", "")
            + &String::from_iter(self.0.iter().enumerate().map(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire;

    #[test]
    fn buckets_fall_in_their_rows_less_what_was_there_before() {
        let bucket = |from_ns, count| wire!(Bucket { from_ns: from_ns, count: count });
        let now = [bucket(0, 1), bucket(1792, 1), bucket(4096, 5), bucket(1 << 20, 7)];
        let expected = "     usecs               : count     distribution
         0 -> 1          : 2        |********************                    |
         2 -> 3          : 0        |                                        |
         4 -> 7          : 4        |****************************************|";
        assert_eq!(
            Log2Histogram::of(&now, &[bucket(4096, 1), bucket(1 << 20, 7)]).render(),
            expected
        );
    }
}
