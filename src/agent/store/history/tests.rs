//! The history, written and read back.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use giveway_api::{Decision, Evidence, Restraint, Vitals};

use super::*;
use crate::config::{Config, HistoryConfig};
use crate::wire;

/// Noon of some day.
const START_MS: i64 = 1_800_014_400_000;
const DAY_MS: i64 = 86_400_000;

/// Every figure of every cgroup is new in each frame, within a factor of four of that cgroup's usual.
fn busy_frame(at_unix_ms: i64, cgroups: u64) -> Frame {
    let mut noise = fastrand::Rng::with_seed(at_unix_ms as u64);
    let row = |index: u64| {
        let mut own = fastrand::Rng::with_seed(index);
        let path = format!(
            "/kubepods.slice/pod{:032x}.slice/cri-{:032x}{:032x}.scope",
            own.u128(..),
            own.u128(..),
            own.u128(..)
        );
        let cgroup = Identity { id: 100 + 67 * index + own.u64(..60), path, ..Identity::default() };
        let scales = [100.0, 1e9, 1e8, 1e7, 1e4, 1e6, 1e8, 1e8, 1e5, 1e7, 50.0, 5.0];
        let figures = scales.map(|scale| {
            (scale * 30f64.powf(own.f64() - 0.5) * 4f64.powf(noise.f64() - 0.5)) as u64
        });
        Row { cgroup: cgroup.into(), figures }
    };
    let rows = Vec::from_iter((0..cgroups).map(row));
    let mut host = Host { at_unix_ms, interval_ms: 10_000, ..Host::default() };
    for path in rows.iter().take(10).map(|row| &row.cgroup.path) {
        let signal = |_| {
            wire!(Evidence {
                service: Some(path.clone()),
                measured: noise.f64(),
                threshold: Some(noise.f64())
            })
        };
        let explanation = &mut host.explanation;
        explanation
            .services
            .push(wire!(Vitals { cgroup: path.clone(), signals: (0..3).map(signal).collect() }));
        explanation.controller.restraints.push(wire!(Restraint { cgroup: path.clone() }));
    }
    host.explanation.decisions.push(wire!(Decision { at_unix_ms: at_unix_ms - 1 }));
    Frame { host, rows }
}

fn write(
    dir: &Path,
    config: &HistoryConfig,
    cgroups: u64,
    times: impl Iterator<Item = i64>,
) -> Result<()> {
    let mut writer = Writer::default();
    times
        .into_iter()
        .try_for_each(|ms| writer.append(dir, config, busy_frame(START_MS + ms, cgroups)))
}

fn times_in(dir: &Path) -> Result<Vec<i64>> {
    let history = History::open(dir)?;
    Ok(history.frames(i64::MIN..=i64::MAX).map(|it| it.host.at_unix_ms - START_MS).collect())
}

fn bytes_in(dir: &Path) -> Result<u64> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.metadata()?.len())).sum()
}

#[test]
fn a_time_finds_its_frame_in_any_segment_with_its_figures_rounded() -> Result<()> {
    let dir = tempfile::tempdir()?;
    write(dir.path(), &HistoryConfig::default(), 5, (0..2_000_000).step_by(10_000))?;
    let history = History::open(dir.path())?;
    for (asked, found) in
        [(-5_000, 0), (890_001, 900_000), (905_000, 910_000), (2_010_000, 1_990_000)]
    {
        let (frame, written) = (history.at(START_MS + asked)?, busy_frame(START_MS + found, 5));
        assert_eq!(frame.host.at_unix_ms, written.host.at_unix_ms);
        for (row, exact) in frame.rows.iter().zip(&written.rows) {
            assert_eq!(row.cgroup, exact.cgroup);
            assert!(row.figures.iter().zip(exact.figures).all(|(a, b)| a.abs_diff(b) <= b / 20));
        }
        assert_eq!(frame.rows.len(), 5);
    }
    assert_eq!(history.decisions(START_MS..=START_MS + 1_000_000).len(), 100);
    let error = history.at(START_MS + DAY_MS).unwrap_err().to_string();
    assert!(error.contains("the nearest that it has is 2027-01-1"), "{error}");
    Ok(())
}

#[test]
fn cgroups_may_come_and_go_within_a_segment() -> Result<()> {
    let (dir, mut writer, counts) =
        (tempfile::tempdir()?, Writer::default(), [0, 2, 2, 3, 0, 0, 1]);
    for (at, count) in (START_MS..).step_by(10_000).zip(counts) {
        writer.append(dir.path(), &HistoryConfig::default(), busy_frame(at, count))?;
    }
    let history = History::open(dir.path())?;
    assert_eq!(Vec::from_iter(history.frames(0..=i64::MAX).map(|it| it.rows.len() as u64)), counts);
    Ok(())
}

#[test]
fn a_segment_that_is_cut_anywhere_keeps_its_whole_frames() -> Result<()> {
    let dir = tempfile::tempdir()?;
    write(dir.path(), &HistoryConfig::default(), 2, [0, 10_000].into_iter())?;
    let path = segment_path(dir.path(), START_MS);
    let (whole, mut counts) = (fs::read(&path)?, Vec::new());
    for (length, zeroes) in (0..=whole.len()).flat_map(|length| [(length, 0), (length, 4096)]) {
        fs::write(&path, [&whole[..length], &vec![0; zeroes]].concat())?;
        let history = History::open(dir.path())?;
        counts.push(history.frames(0..=i64::MAX).count());
        assert_eq!(history.remarks().next(), None, "{length} bytes and {zeroes} zeroes");
    }
    assert_eq!([counts[0], counts[counts.len() * 3 / 4], counts[counts.len() - 1]], [0, 1, 2]);
    Ok(())
}

#[test]
fn damage_and_a_later_format_are_named_and_spoil_no_other_segment() -> Result<()> {
    let dir = tempfile::tempdir()?;
    write(dir.path(), &HistoryConfig::default(), 2, [0, 10_000, 20_000, DAY_MS].into_iter())?;
    let mut bytes = fs::read(segment_path(dir.path(), START_MS))?;
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(segment_path(dir.path(), START_MS), bytes)?;
    let later = fs::File::create(segment_path(dir.path(), 5))?;
    serde_json::to_writer(
        flate2::write::GzEncoder::new(later, Default::default()),
        &Header { giveway_history: 2 },
    )?;

    let history = History::open(dir.path())?;
    assert_eq!(history.frames(0..=i64::MAX).count(), 2);
    let remarks = Vec::from_iter(history.remarks()).join("\n");
    assert!(remarks.contains("it has format 2") && remarks.contains("it is damaged"), "{remarks}");
    Ok(())
}

#[test]
fn it_keeps_its_days_whatever_the_clock_does_and_never_passes_its_size() -> Result<()> {
    let (dir, config) = (tempfile::tempdir()?, Config::of("history.days = 2").history);
    write(dir.path(), &config, 1, [0, 1, 2, 3, 9000, 4].into_iter().map(|day| day * DAY_MS))?;
    assert_eq!(times_in(dir.path())?, [2, 3, 4, 9000].map(|day| day * DAY_MS));

    let (dir, config) = (tempfile::tempdir()?, Config::of("history.max_size = '1MiB'").history);
    write(dir.path(), &config, 100, (0..4_000_000).step_by(10_000))?;
    assert!((700 << 10..(1 << 20) + 10_000).contains(&bytes_in(dir.path())?));
    assert_eq!(times_in(dir.path())?.last(), Some(&3_990_000));
    Ok(())
}

#[test]
fn format_1_is_read_whole() -> Result<()> {
    let history =
        History::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/history"))?;
    let frames = Vec::from_iter(history.frames(0..=i64::MAX));
    let service = frames.iter().flat_map(|it| &it.rows).rfind(|row| row.cgroup.path == "/web");
    assert!(
        service.is_some_and(|row| row.cgroup.class == Class::Latency && row[Figure::RunqP99Ns] > 0)
    );
    assert!(frames.iter().any(|frame| !frame.host.explanation.decisions.is_empty()));
    assert_eq!(history.remarks().next(), None);
    Ok(())
}

/// `tools/bench --history` runs this.
#[test]
#[ignore = "a benchmark"]
fn size_and_speed() -> Result<()> {
    let dir = tempfile::tempdir()?;
    write(dir.path(), &HistoryConfig::default(), 500, (0..7 * DAY_MS).step_by(10_000))?;
    let mut random = fastrand::Rng::with_seed(1);
    let open = |_| {
        let (start, at) =
            (Instant::now(), START_MS + random.i64(..7 * DAY_MS).rem_euclid(7 * DAY_MS - 60_000));
        let history = History::open(dir.path())?;
        assert_eq!(history.at(at)?.rows.len(), 500);
        assert!(
            history.frames(at..=at + 60_000).count() >= 6
                && !history.decisions(at - SEGMENT_MS..=at + 10_000).is_empty()
        );
        anyhow::Ok(start.elapsed())
    };
    let slowest = (0..100).map(open).collect::<Result<Vec<_>>>()?.into_iter().max();
    let mib = bytes_in(dir.path())? as f64 / 7.0 / f64::from(1 << 20);
    println!(
        "A week of 500 generated cgroups: {mib:.1} MiB a day. The slowest of 100 minutes opened in {:.0?}.",
        slowest.unwrap_or_default()
    );
    Ok(())
}
