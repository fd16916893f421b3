//! Spares the driver a question that it keeps refusing.

use std::time::Duration;

use super::Refusal;
use crate::base::coarse_time;
use crate::base::sync::Lock;

/// This many refusals in a row may still be passing faults.
const TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

#[derive(Clone, Copy)]
struct Streak {
    refusal: Refusal,
    count: u32,
    /// When the next attempt may be made, by [`coarse_time`].
    until: Duration,
}

/// It is used only once the driver has started, and so never in a forked child.
pub(super) struct Backoff(Lock<Option<Streak>>);

impl Backoff {
    pub const fn new() -> Self {
        Self(Lock::new(None))
    }

    /// The refusal that stands in for an attempt at present.
    pub fn standing(&self) -> Option<Refusal> {
        let streak = (*self.0.lock())?;
        (streak.count >= TRIES && coarse_time() < streak.until).then_some(streak.refusal)
    }

    pub fn attempt<T>(&self, ask: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
        self.standing().map_or(Ok(()), Err)?;
        let outcome = ask();
        let mut streak = self.0.lock();
        *streak = outcome.as_ref().err().map(|&refusal| {
            let count = streak.map_or(1, |streak| streak.count.saturating_add(1));
            let pause =
                FIRST_PAUSE.saturating_mul(2u32.saturating_pow(count.saturating_sub(TRIES)));
            Streak {
                refusal,
                count,
                until: coarse_time() + pause.min(LONGEST_PAUSE),
            }
        });
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::wait_until;

    #[test]
    fn a_lasting_refusal_is_asked_about_seldom_and_may_end() {
        let (backoff, mut asked) = (Backoff::new(), 0);
        for _ in 0..3000 {
            let outcome = backoff.attempt::<()>(|| {
                asked += 1;
                Err(Refusal::NO_RECORDS)
            });
            assert_eq!(outcome, Err(Refusal::NO_RECORDS));
        }
        assert!((TRIES..10).contains(&asked));
        let succeeds = || backoff.attempt(|| Ok(())).is_ok();
        assert!(wait_until(Some(Duration::from_secs(60)), succeeds));
    }
}
