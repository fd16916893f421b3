//! Random programs, run on the table and on a simple model of its rules.

use std::ops::Range;

use cuheap::clause::{self, Clause};
use cuheap::{ErrorKind, Queue};
use fastrand::Rng;

use crate::common::*;

const LEN: usize = 24;

type Outcome<T = ()> = Result<T, ErrorKind>;

struct Entry {
    range: Range<usize>,
    structured: usize,
    dynamic: usize,
}

struct Model {
    host: [u32; LEN],
    /// `None` where nothing has written a mirror.
    device: [Option<u32>; LEN],
    /// Where a kernel has written the mirror since the last copy.
    results: [bool; LEN],
    entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sort {
    Copy,
    CopyIn,
    CopyOut,
    Create,
    Present,
    NoCreate,
}

impl Sort {
    const ALL: [Self; 6] = [
        Self::Copy,
        Self::CopyIn,
        Self::CopyOut,
        Self::Create,
        Self::Present,
        Self::NoCreate,
    ];

    fn on(self, data: &mut [u32]) -> Clause<&mut [u32]> {
        let clause = match self {
            Self::Copy => clause::copy(data),
            Self::CopyIn => clause::copy_in(data),
            Self::CopyOut => clause::copy_out(data),
            Self::Create => clause::create(data),
            Self::Present => clause::present(data),
            Self::NoCreate => clause::no_create(data),
        };
        // The host writes at random, with no update.
        clause.separate()
    }

    fn downloads(self) -> bool {
        matches!(self, Self::Copy | Self::CopyOut)
    }
}

impl Model {
    fn find(&mut self, range: &Range<usize>) -> Outcome<Option<&mut Entry>> {
        let overlaps =
            |entry: &&mut Entry| entry.range.start < range.end && range.start < entry.range.end;
        match self.entries.iter_mut().find(overlaps) {
            Some(entry) if range.start < entry.range.start || entry.range.end < range.end => {
                Err(ErrorKind::PartlyPresent)
            }
            found => Ok(found),
        }
    }

    fn require(&mut self, range: &Range<usize>) -> Outcome<&mut Entry> {
        self.find(range)?.ok_or(ErrorKind::NotPresent)
    }

    fn upload(&mut self, range: &Range<usize>) {
        range
            .clone()
            .for_each(|i| self.device[i] = Some(self.host[i]));
        self.results[range.clone()].fill(false);
    }

    fn download(&mut self, range: &Range<usize>, only_results: bool) -> Outcome {
        for i in range.clone() {
            if std::mem::take(&mut self.results[i]) || !only_results {
                self.host[i] = self.device[i].unwrap_or(self.host[i]);
            }
        }
        let is_written = self.device[range.clone()].iter().any(Option::is_some);
        is_written.then_some(()).ok_or(ErrorKind::NeverWritten)
    }

    /// What the last holder does.
    fn settle(&mut self, sort: Sort, range: &Range<usize>) -> Outcome {
        if sort.downloads() {
            self.download(range, true)?;
        }
        let mut mapped = self.require(range)?.range.clone();
        let is_lost =
            |i| self.results[i] && (!range.contains(&i) || self.device[i] != Some(self.host[i]));
        match sort != Sort::Create && mapped.any(is_lost) {
            true => Err(ErrorKind::LostResults),
            false => Ok(()),
        }
    }

    /// The entry that the clause is to count, if any.
    fn enter(&mut self, sort: Sort, range: &Range<usize>) -> Outcome<Option<&mut Entry>> {
        if self.find(range)?.is_none() && sort != Sort::NoCreate {
            if sort == Sort::Present {
                return Err(ErrorKind::NotPresent);
            }
            self.entries.push(Entry {
                range: range.clone(),
                structured: 0,
                dynamic: 0,
            });
            self.device[range.clone()].fill(None);
            self.results[range.clone()].fill(false);
            if matches!(sort, Sort::Copy | Sort::CopyIn) {
                self.upload(range);
            }
        }
        self.find(range)
    }

    fn exit(&mut self, sort: Sort, range: &Range<usize>, finalizes: bool) -> Outcome {
        let Some(entry) = self.find(range)?.filter(|entry| entry.dynamic > 0) else {
            return Ok(());
        };
        let left = if finalizes { 0 } else { entry.dynamic - 1 };
        if left + entry.structured == 0 {
            self.settle(sort, range)?;
        }
        self.require(range)?.dynamic = left;
        Ok(())
    }

    fn leave(&mut self, sort: Sort, range: &Range<usize>) -> Outcome {
        let entry = self.require(range)?;
        entry.structured -= 1;
        match entry.structured + entry.dynamic == 0 {
            true => self.settle(sort, range),
            false => Ok(()),
        }
    }

    /// A kernel that adds `value`, or one that overwrites with it.
    fn launch(&mut self, range: &Range<usize>, adds: bool, value: u32) -> Outcome {
        let new = |old: u32| if adds { old + value } else { value };
        if self.find(range)?.is_none() {
            range.clone().for_each(|i| self.host[i] = new(self.host[i]));
        } else if adds && self.device[range.clone()].contains(&None) {
            return Err(ErrorKind::NeverWritten);
        } else {
            range
                .clone()
                .for_each(|i| self.device[i] = Some(new(self.device[i].unwrap_or(0))));
            self.results[range.clone()].fill(true);
        }
        Ok(())
    }
}

struct Player {
    queues: [Queue; 2],
    random: Rng,
    model: Model,
    /// The address of element 0.
    base: usize,
}

impl Player {
    /// Plays `steps` steps on `data`, which is the elements from `offset` on.
    fn play(&mut self, data: &mut [u32], offset: usize, steps: usize) {
        for _ in 0..steps {
            let mut range = self.pick(offset..offset + data.len());
            // Most steps stay within a mapping, or nearly all would be errors.
            let holder = self
                .model
                .entries
                .iter()
                .find(|entry| entry.range.contains(&range.start));
            if let Some(entry) = holder.filter(|_| self.random.u8(..8) > 0) {
                range.end = range.end.min(entry.range.end);
            }
            let (actual, expected) =
                self.step(&mut data[range.start - offset..range.end - offset], &range);
            assert_eq!(actual.map_err(|error| error.kind()), expected);

            let entries = &mut self.model.entries;
            entries.retain(|entry| entry.structured + entry.dynamic > 0);
            entries.sort_by_key(|entry| entry.range.start);
            let index = |address: usize| (address - self.base) / size_of::<u32>();
            let table = self.queues[0].mappings().into_iter();
            let table = table.map(|it| {
                (
                    index(it.host.start)..index(it.host.end),
                    it.structured,
                    it.dynamic,
                )
            });
            let model = entries
                .iter()
                .map(|it| (it.range.clone(), it.structured, it.dynamic));
            assert_eq!(table.collect::<Vec<_>>(), model.collect::<Vec<_>>());
            assert_eq!(data, &self.model.host[offset..][..data.len()]);
        }
    }

    fn pick(&mut self, within: Range<usize>) -> Range<usize> {
        let start = self.random.usize(within.clone());
        start..self.random.usize(start + 1..=within.end)
    }

    fn step(&mut self, part: &mut [u32], range: &Range<usize>) -> (cuheap::Result<()>, Outcome) {
        let queue = &self.queues[self.random.usize(..2)].clone();
        let (sort, value, flag) = (
            Sort::ALL[self.random.usize(..6)],
            self.random.u32(..100),
            self.random.bool(),
        );
        let model = &mut self.model;
        match self.random.u8(..11) {
            0 => {
                let expected = model
                    .enter(sort, range)
                    .map(|entry| entry.into_iter().for_each(|it| it.dynamic += 1));
                (queue.enter(sort.on(part)), expected)
            }
            1 => (
                queue.exit(sort.on(part).finalize()),
                model.exit(sort, range, true),
            ),
            2 if flag => (queue.exit(sort.on(part)), model.exit(sort, range, false)),
            2 => (
                queue.scope(|scope| scope.exit(sort.on(part))),
                model.exit(sort, range, false),
            ),
            3 | 4 => {
                let is_held = model
                    .enter(sort, range)
                    .map(|entry| entry.map(|it| it.structured += 1).is_some());
                let actual = queue.region(sort.on(part), |part| {
                    self.play(part, range.start, 4 * usize::from(flag));
                    Ok(())
                });
                let leave = |is_held| {
                    if is_held {
                        self.model.leave(sort, range)
                    } else {
                        Ok(())
                    }
                };
                (actual, is_held.and_then(leave))
            }
            5 => (
                queue.update_device(part),
                model.require(range).map(drop).map(|()| model.upload(range)),
            ),
            6 | 7 => (
                queue.update_host(part),
                model
                    .require(range)
                    .map(drop)
                    .and_then(|()| model.download(range, false)),
            ),
            8 => (
                add(queue, part, range.len(), value),
                model.launch(range, true, value),
            ),
            9 => (
                fill(queue, part, range.len(), value),
                model.launch(range, false, value),
            ),
            _ => {
                assert_eq!(queue.is_present(part), model.require(range).is_ok());
                part.fill(value);
                model.host[range.clone()].fill(value);
                (Ok(()), Ok(()))
            }
        }
    }
}

#[test]
fn the_table_follows_the_model() {
    under(&[PLAIN, STRICT], |queue| {
        for seed in 0..60 {
            println!("seed {seed}");
            let mut data = vec![0; LEN];
            let mut player = Player {
                queues: [queue.clone(), queue.sibling()?],
                random: Rng::with_seed(seed),
                model: Model {
                    host: [0; LEN],
                    device: [None; LEN],
                    results: [false; LEN],
                    entries: Vec::new(),
                },
                base: data.as_ptr().addr(),
            };
            player.play(&mut data, 0, 100);
            for entry in player.model.entries {
                queue.exit(clause::delete(&data[entry.range]).finalize())?;
            }
        }
        Ok(())
    });
}
