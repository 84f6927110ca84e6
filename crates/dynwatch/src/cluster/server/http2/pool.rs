//! Which connection a request goes on. No I/O and no clock.
//!
//! Each kind of traffic fills connections of its own, oldest first, so that the newest fall idle after a burst.
//! A connection that has left the pool lasts until its last stream has ended.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::cluster::server::wire::Traffic;

/// kube-apiserver's default limit. More are not used even where they are allowed, since all fail together.
pub(super) const MOST_STREAMS: usize = 100;
/// An older connection takes no more requests. So watches move in time to the servers that a balancer now prefers.
const LIFE: Duration = Duration::from_secs(600);

/// A younger connection is not left on a mere doubt, so that many doubters cause few dials.
const TRIAL: Duration = Duration::from_secs(1);

pub(super) trait Pooled {
    fn takes_requests(&self) -> bool;
}

struct PoolEntry<C> {
    connection: C,
    traffic: Traffic,
    opened: Instant,
    seats: AtomicUsize,
}

impl<C> PoolEntry<C> {
    fn seats(&self) -> usize {
        self.seats.load(Relaxed)
    }
}

/// The right to one stream of a connection.
pub(super) struct Seat<C>(Arc<PoolEntry<C>>);

impl<C> Deref for Seat<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.0.connection
    }
}

impl<C> Drop for Seat<C> {
    fn drop(&mut self) {
        self.0.seats.fetch_sub(1, Relaxed);
    }
}

pub(super) struct Pool<C> {
    connections: Vec<Arc<PoolEntry<C>>>,
    /// How many streams a connection may have, by the server's latest word.
    streams: usize,
}

impl<C: Pooled> Pool<C> {
    pub fn new() -> Self {
        Self { connections: Vec::new(), streams: MOST_STREAMS }
    }

    pub fn take(&mut self, traffic: Traffic, now: Instant, dial: impl FnOnce() -> C) -> Seat<C> {
        self.tidy(now);
        let shared = self.next_for(traffic).map(|at| self.connections[at].clone()).unwrap_or_else(|| {
            let shared = Arc::new(PoolEntry { connection: dial(), traffic, opened: now, seats: 0.into() });
            self.connections.push(shared.clone());
            shared
        });
        shared.seats.fetch_add(1, Relaxed);
        Seat(shared)
    }

    fn next_for(&self, traffic: Traffic) -> Option<usize> {
        self.connections.iter().position(|shared| shared.traffic == traffic && shared.seats() < self.streams)
    }

    /// The next request is not to go where it would.
    pub fn move_on(&mut self, traffic: Traffic, now: Instant) {
        if let Some(at) = self.next_for(traffic).filter(|at| now >= self.connections[*at].opened + TRIAL) {
            self.connections.remove(at);
        }
    }

    /// Takes in the limit that the server has set for the seat's connection. A seat too many is given up.
    pub fn confirm(&mut self, seat: Seat<C>, streams: usize) -> Option<Seat<C>> {
        self.streams = streams.clamp(1, MOST_STREAMS);
        (seat.0.seats() <= self.streams).then_some(seat)
    }

    fn tidy(&mut self, now: Instant) {
        let mut with_much_room = Vec::new();
        self.connections.retain(|shared| {
            // Not as soon as there is any room, or a load near the limit would dial again and again.
            let is_spare = shared.seats() == 0 && with_much_room.contains(&shared.traffic);
            let stays = shared.connection.takes_requests() && now < shared.opened + LIFE && !is_spare;
            if stays && shared.seats() <= self.streams / 2 {
                with_much_room.push(shared.traffic);
            }
            stays
        });
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;
    use crate::{base::clock, testing::seeded};

    impl Pooled for Cell<bool> {
        fn takes_requests(&self) -> bool {
            self.get()
        }
    }

    proptest! {
        #![proptest_config(seeded(200))]

        /// A step takes a seat (0 to 5), ends a stream (6 to 8), gives up a connection (9) or lets time pass.
        #[test]
        fn seats_are_apart_by_traffic_and_within_the_limit_and_spare_connections_go(
            limit in 1..6usize,
            steps in prop::collection::vec((0..11u8, any::<prop::sample::Index>()), 0..120),
        ) {
            let (mut pool, mut seats, mut now) = (Pool::new(), Vec::<Seat<Cell<bool>>>::new(), clock::now());
            for (what, which) in steps {
                match what {
                    0..6 => {
                        let traffic = *which.get(&[Traffic::Watch, Traffic::List]);
                        let could_take = |shared: &PoolEntry<Cell<bool>>| {
                            shared.traffic == traffic && shared.connection.get() && now < shared.opened + LIFE
                        };
                        let had_room = seats.iter().any(|seat| could_take(&seat.0) && seat.0.seats() < limit);
                        let mut dialed = false;
                        let seat = pool.take(traffic, now, || {
                            dialed = true;
                            Cell::new(true)
                        });
                        prop_assert!(could_take(&seat.0) && seat.0.seats() <= limit && !(dialed && had_room));
                        seats.push(pool.confirm(seat, limit).unwrap());
                    }
                    6..10 if seats.is_empty() => {}
                    6..9 => drop(seats.swap_remove(which.index(seats.len()))),
                    9 => which.get(&seats).set(false),
                    _ => now += LIFE / 3,
                }
            }
            seats.clear();
            pool.tidy(now);
            prop_assert!(pool.connections.len() <= 2);
        }
    }

    #[test]
    fn a_doubt_costs_a_dial_but_not_at_once() {
        let (mut pool, start) = (Pool::new(), clock::now());
        let first = pool.take(Traffic::List, start, || Cell::new(true));
        let stays = [start, start + TRIAL].map(|now| {
            pool.move_on(Traffic::List, now);
            Arc::ptr_eq(&first.0, &pool.take(Traffic::List, now, || Cell::new(true)).0)
        });
        assert_eq!(stays, [true, false]);
    }

    #[test]
    fn seats_beyond_the_servers_limit_move_to_another_connection() {
        let (mut pool, now) = (Pool::new(), clock::now());
        let early = Vec::from_iter((0..5).map(|_| pool.take(Traffic::Watch, now, || Cell::new(true))));
        let kept = Vec::from_iter(early.into_iter().filter_map(|seat| pool.confirm(seat, 2)));
        let later = pool.take(Traffic::Watch, now, || Cell::new(true));
        assert_eq!((kept.len(), later.0.seats()), (2, 1));
    }
}
