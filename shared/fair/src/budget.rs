use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

/// An amount, such as bytes, that users hold parts of.
///
/// A user may hold up to twice as much as it leaves free. So one user alone gets two thirds, each
/// further greedy one gets a third of what the one before got, and there is always something left
/// for a modest one.
#[derive(Clone)]
pub struct Budget(Arc<Mutex<State>>);

struct State {
    size: u64,
    total: u64,
    held: HashMap<String, u64>,
}

/// Why a reservation was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverBudget {
    /// What the user holds already.
    pub holds: u64,
    /// The most that the user could hold in all, given what others hold.
    pub may_hold: u64,
}

/// A part of a budget, which is given back on drop.
pub struct Reservation {
    budget: Budget,
    user: String,
    amount: u64,
}

impl Budget {
    /// A budget of `size`, all of it free.
    pub fn new(size: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            size,
            total: 0,
            held: HashMap::new(),
        })))
    }

    /// Takes `amount` for `user`, unless that would put the user over its share.
    pub fn reserve(&self, user: &str, amount: u64) -> Result<Reservation, OverBudget> {
        let mut reservation = self.record(user, 0);
        reservation.resize(amount).map(|()| reservation)
    }

    /// Counts what is in use already, whether or not it fits.
    pub fn record(&self, user: &str, amount: u64) -> Reservation {
        self.0.lock().change(user, 0, amount);
        Reservation {
            budget: self.clone(),
            user: user.to_owned(),
            amount,
        }
    }

    /// What all users hold together.
    pub fn used(&self) -> u64 {
        self.0.lock().total
    }
}

impl State {
    fn held_by(&self, user: &str) -> u64 {
        self.held.get(user).copied().unwrap_or(0)
    }

    fn change(&mut self, user: &str, from: u64, to: u64) {
        self.total = self.total - from + to;
        match self.held_by(user) - from + to {
            0 => self.held.remove(user),
            held => self.held.insert(user.to_owned(), held),
        };
    }
}

impl Reservation {
    /// Changes the amount. Only growing can fail, and then the reservation stays as it was.
    pub fn resize(&mut self, amount: u64) -> Result<(), OverBudget> {
        let mut state = self.budget.0.lock();
        let holds = state.held_by(&self.user);
        let may_hold = state.size.saturating_sub(state.total - holds) / 3 * 2;
        if amount > self.amount && (holds - self.amount).saturating_add(amount) > may_hold {
            return Err(OverBudget { holds, may_hold });
        }
        state.change(&self.user, self.amount, amount);
        self.amount = amount;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.0.lock().change(&self.user, self.amount, 0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn each_greedy_user_leaves_room_for_the_next() {
        let budget = Budget::new(2700);
        let greedy = |user| Vec::from_iter(std::iter::from_fn(|| budget.reserve(user, 1).ok()));
        let held = ["a", "b", "c"].map(greedy);
        assert_eq!(held.each_ref().map(Vec::len), [1800, 600, 200]);
        assert_eq!(
            budget.reserve("a", 1).err(),
            Some(OverBudget {
                holds: 1800,
                may_hold: 1266
            })
        );
        assert!(budget.reserve("modest", 50).is_ok());
    }

    #[test]
    fn what_was_there_before_counts_and_can_stay_but_not_grow() {
        let budget = Budget::new(30);
        let mut large = budget.record("a", 100);
        assert_eq!(
            [100, 101, 90].map(|amount| large.resize(amount).is_ok()),
            [true, false, true]
        );
        assert!(budget.reserve("b", 1).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn a_budget_is_never_used_up_and_all_comes_back(steps in vec(("[abc]", 0..400_u64, any::<bool>()), 0..40)) {
            let (budget, mut held) = (Budget::new(1000), Vec::new());
            for (user, amount, one_ends) in steps {
                held.extend(budget.reserve(&user, amount));
                drop(one_ends.then(|| held.pop()));
                prop_assert!(budget.used() < 1000);
                prop_assert_eq!(budget.used(), held.iter().map(|it| it.amount).sum::<u64>());
            }
            drop(held);
            prop_assert!(budget.0.lock().held.is_empty());
        }
    }
}
