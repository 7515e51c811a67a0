//! Who has which seat, and who is waiting for one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::seat::{Seat, common_prefix};
use crate::turn::{Id, Standing, Turn};
use crate::{Error, Finish, Result};

/// How often a turn can lose a seat to later ones. After that it gets the next that is free, and keeps it.
const PATIENCE: usize = 4;

/// Each conversation has one turn at most: its latest.
pub(crate) struct Table {
    pub(crate) seats: Vec<Seat>,
    /// Those that have ended, or are waiting.
    unseated: BTreeMap<Id, Turn>,
    /// Those that are waiting, by their tickets.
    queue: BTreeMap<u64, Id>,
    /// The last id or ticket that it gave out.
    serial: u64,
    /// Whether the dialogue has been dropped.
    pub(crate) is_closed: bool,
}

impl Table {
    pub(crate) fn new(seats: usize) -> Self {
        let seats = (0..seats).map(|_| Seat::default()).collect();
        Self {
            seats,
            unseated: BTreeMap::new(),
            queue: BTreeMap::new(),
            serial: 0,
            is_closed: false,
        }
    }

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn seat_of(&mut self, id: Id) -> Option<&mut Seat> {
        self.seats.iter_mut().find(|seat| seat.owner == Some(id))
    }

    pub(crate) fn turn(&mut self, id: Id) -> Option<&mut Turn> {
        let seat = self.seats.iter_mut().find(|seat| seat.owner == Some(id));
        seat.and_then(|seat| seat.turn.as_mut()).or(self.unseated.get_mut(&id))
    }

    fn waiting(&self) -> impl Iterator<Item = (Id, &Turn)> {
        self.queue.values().map(|id| (*id, &self.unseated[id])).filter(|it| it.1.is_talking())
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.seats.iter().any(|seat| seat.talking().is_some()) || self.waiting().next().is_some()
    }

    pub(crate) fn end_all(&mut self, finish: Finish) {
        let seated = self.seats.iter_mut().filter_map(|seat| seat.turn.as_mut());
        seated.chain(self.unseated.values_mut()).for_each(|turn| turn.end(finish));
    }

    /// Takes a conversation's turn out of its seat or the queue.
    fn remove(&mut self, id: Id) -> Option<Turn> {
        let seated = self.seat_of(id).and_then(Seat::stand).map(|(_, turn)| turn);
        let turn = seated.or_else(|| self.unseated.remove(&id))?;
        self.queue.remove(&turn.standing.ticket);
        Some(turn)
    }

    /// Puts a turn that has no seat in the queue, or with those that have ended.
    fn put_aside(&mut self, id: Id, turn: Turn) {
        if turn.is_talking() {
            self.queue.insert(turn.standing.ticket, id);
        }
        self.unseated.insert(id, turn);
    }

    /// Replaces a conversation's turn.
    pub(crate) fn start(&mut self, id: Id, mut turn: Turn) {
        self.remove(id);
        turn.standing.ticket = self.next_serial();
        if self.is_closed {
            turn.end(Finish::Cancelled);
        }
        match self.seat_of(id).filter(|seat| seat.is_kept) {
            Some(seat) => seat.sit(id, turn),
            None => self.put_aside(id, turn),
        }
    }

    /// Forgets a conversation. What its cache has stays, for anyone to use.
    pub(crate) fn leave(&mut self, id: Id) {
        self.remove(id);
        if let Some(seat) = self.seat_of(id) {
            (seat.owner, seat.is_kept) = (None, false);
        }
    }

    pub(crate) fn keep_seat(&mut self, id: Id, keeps: bool) -> Result<()> {
        let others =
            self.seats.iter().filter(|seat| seat.is_kept && seat.owner != Some(id)).count();
        if keeps && others + 1 == self.seats.len() {
            return Err(Error::NoSeat { seats: self.seats.len() });
        }
        if keeps && self.seat_of(id).is_none() {
            let shared = self.seats.iter().enumerate().filter(|(_, seat)| !seat.is_kept);
            let least = shared.min_by_key(|(_, seat)| {
                (seat.talking().map(|it| it.standing.priority), seat.owner.is_some(), seat.worth)
            });
            let at = least.expect("a seat is always left to share").0;
            self.vacate(at);
            self.seats[at].owner = Some(id);
        }
        if let Some(seat) = self.seat_of(id) {
            seat.is_kept = keeps;
        }
        if keeps && self.unseated.get(&id).is_some_and(Turn::is_talking) {
            let turn = self.remove(id).expect("it is waiting");
            self.seat_of(id).expect("it keeps one").sit(id, turn);
        }
        Ok(())
    }

    fn vacate(&mut self, at: usize) {
        if let Some((id, mut turn)) = self.seats[at].stand() {
            turn.standing.overtaken += 1;
            self.put_aside(id, turn);
        }
    }

    /// Frees the seats of the turns that have ended, and gives seats to those that wait: by priority, and then in order.
    pub(crate) fn reseat(&mut self) {
        loop {
            for at in 0..self.seats.len() {
                let seat = &mut self.seats[at];
                let is_filled = seat.to_prefill().is_empty();
                if let Some(turn) = seat.turn.as_mut().filter(|it| it.is_prefill() && is_filled) {
                    turn.end(Finish::Length);
                }
                if seat.talking().is_none() {
                    self.vacate(at);
                }
            }
            let Some((id, at)) = self.next_seating() else { return };
            let oldest = self.waiting().next().map(|it| it.0).filter(|&oldest| oldest != id);
            if let Some(turn) = oldest.and_then(|oldest| self.unseated.get_mut(&oldest)) {
                turn.standing.overtaken += 1;
            }
            self.vacate(at);
            let turn = self.remove(id).expect("it is waiting");
            if let Some(former) = self.seat_of(id) {
                former.owner = None;
            }
            self.seats[at].sit(id, turn);
        }
    }

    /// Who is to sit down next, and where.
    fn next_seating(&self) -> Option<(Id, usize)> {
        let shared = || self.seats.iter().enumerate().filter(|(_, seat)| !seat.is_kept);
        let free = || shared().filter(|(_, seat)| seat.turn.is_none());
        let is_overdue = |standing: Standing| standing.overtaken >= PATIENCE;
        let overdue =
            self.waiting().find(|it| is_overdue(it.1.standing)).filter(|_| free().next().is_some());
        let first = || self.waiting().min_by_key(|(_, turn)| Reverse(turn.standing.priority));
        let (id, turn) = overdue.or_else(first)?;

        // Its own cache is best, and otherwise the one that others will miss least.
        let best = free().min_by_key(|(_, seat)| match seat.owner {
            Some(owner) if owner == id => (0, 0, seat.worth),
            None => {
                (1, usize::MAX - common_prefix(seat.cached(turn.adapter), &turn.prompt), seat.worth)
            }
            Some(owner) => (
                2,
                usize::from(self.unseated.get(&owner).is_some_and(Turn::is_talking)),
                seat.worth,
            ),
        });
        let outranked = shared().filter_map(|(at, seat)| Some((at, seat.turn.as_ref()?.standing)));
        let outranked =
            outranked.filter(|it| it.1.priority < turn.standing.priority && !is_overdue(it.1));
        let victim =
            || outranked.min_by_key(|(_, it)| (it.priority, Reverse(it.ticket))).map(|it| it.0);
        Some((id, best.map(|it| it.0).or_else(victim)?))
    }
}
