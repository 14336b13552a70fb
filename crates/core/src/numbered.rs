//! A table for keys that are mostly consecutive numbers, such as ranks or the calls that are under way.
//!
//! An entry lies in the slot that the low bits of its number give, which is found several times sooner than by hashing.
//! One whose slot is taken goes to a hash map.

use rustc_hash::FxHashMap;

const MOST_SLOTS: usize = 256;
/// Entries that a table keeps room for after a burst.
pub(crate) const KEPT_ROOM: usize = 16 << 10;

pub struct Numbered<T> {
    /// Its length is 0 or a power of two.
    slots: Vec<Option<(u64, T)>>,
    others: FxHashMap<u64, T>,
    len: usize,
}

pub struct Vacancy<'a, T> {
    slot: &'a mut Option<(u64, T)>,
    len: &'a mut usize,
    number: u64,
}

impl<'a, T> Vacancy<'a, T> {
    #[inline(always)]
    pub fn fill(self, value: T) -> &'a mut T {
        *self.len += 1;
        // The compiler cannot see that there is nothing to drop.
        std::mem::forget(self.slot.replace((self.number, value)));
        &mut self.slot.as_mut().expect("it was just filled").1
    }
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), others: FxHashMap::default(), len: 0 }
    }
}

impl<T> Numbered<T> {
    pub fn count(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn slot_of(&self, number: u64) -> usize {
        number as usize & self.slots.len().wrapping_sub(1)
    }

    /// The number must be new.
    #[inline(always)]
    pub fn insert(&mut self, number: u64, value: T) -> &mut T {
        self.vacancy(number).fill(value)
    }

    /// The slot for a new number. Take it before making a large value, which is then built in it and never moved.
    #[inline(always)]
    pub fn vacancy(&mut self, number: u64) -> Vacancy<'_, T> {
        let mut slot = self.slot_of(number);
        if !matches!(self.slots.get(slot), Some(None)) {
            slot = self.vacate(number);
        }
        Vacancy { slot: &mut self.slots[slot], len: &mut self.len, number }
    }

    /// Frees the slot for `number`, and returns its index. The older entry moves to the hash map, since it is the less
    /// likely to be looked up.
    #[inline(never)]
    fn vacate(&mut self, number: u64) -> usize {
        if self.slots.len() < MOST_SLOTS && 4 * self.len >= self.slots.len() {
            let more = (0..(2 * self.slots.len()).max(2)).map(|_| None).collect();
            for (number, value) in std::mem::replace(&mut self.slots, more).into_iter().flatten() {
                let slot = self.slot_of(number);
                self.slots[slot] = Some((number, value));
            }
        }
        let slot = self.slot_of(number);
        self.others.extend(self.slots[slot].take());
        slot
    }

    #[inline(always)]
    pub fn get(&self, number: u64) -> Option<&T> {
        match self.slots.get(self.slot_of(number)) {
            Some(Some((found, value))) if *found == number => Some(value),
            _ => self.others.get(&number),
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        #[inline(never)]
        fn elsewhere<T>(others: &mut FxHashMap<u64, T>, number: u64) -> Option<&mut T> {
            others.get_mut(&number)
        }
        let slot = self.slot_of(number);
        match self.slots.get_mut(slot) {
            Some(Some((found, value))) if *found == number => Some(value),
            _ => elsewhere(&mut self.others, number),
        }
    }

    #[inline(always)]
    pub fn get_or_insert_with(&mut self, number: u64, make: impl FnOnce() -> T) -> &mut T {
        #[inline(never)]
        fn elsewhere<T>(table: &mut Numbered<T>, number: u64, make: impl FnOnce() -> T) -> &mut T {
            if table.others.contains_key(&number) {
                return table.others.get_mut(&number).expect("it was just found");
            }
            table.insert(number, make())
        }
        let slot = self.slot_of(number);
        if !matches!(self.slots.get(slot), Some(Some((found, _))) if *found == number) {
            return elsewhere(self, number, make);
        }
        &mut self.slots[slot].as_mut().expect("it was just found").1
    }

    #[inline(always)]
    pub fn remove(&mut self, number: u64) -> Option<T> {
        self.remove_with(number, |value| value)
    }

    /// Gives what `open` takes from the entry. That spares moving all of a large one.
    #[inline(always)]
    pub fn remove_with<R>(&mut self, number: u64, open: impl FnOnce(T) -> R) -> Option<R> {
        let slot = self.slot_of(number);
        let opened = match self.slots.get_mut(slot) {
            Some(slot) if slot.as_ref().is_some_and(|(found, _)| *found == number) => open(slot.take()?.1),
            _ => open(self.remove_elsewhere(number)?),
        };
        self.len -= 1;
        Some(opened)
    }

    #[inline(never)]
    fn remove_elsewhere(&mut self, number: u64) -> Option<T> {
        let removed = self.others.remove(&number);
        if self.others.capacity() > KEPT_ROOM && self.others.len() < KEPT_ROOM / 16 {
            self.others.shrink_to_fit();
        }
        removed
    }

    /// In no order.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten().map(|(_, value)| value).chain(self.others.values())
    }

    /// In no order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        let in_slots = self.slots.iter_mut().flatten().map(|(number, value)| (*number, value));
        in_slots.chain(self.others.iter_mut().map(|(number, value)| (*number, value)))
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        let unwanted: Vec<_> = self.iter_mut().filter(|(_, value)| !keep(value)).map(|(number, _)| number).collect();
        unwanted.into_iter().for_each(|number| drop(self.remove(number)));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_holds_what_a_map_would() {
        let mut random = fastrand::Rng::with_seed(3);
        for range in [3, 300, 5000] {
            let (mut table, mut map) = (Numbered::default(), BTreeMap::new());
            for value in 0..20_000 {
                let number = random.u64(..range);
                match random.u8(..3) {
                    0 => assert_eq!(table.remove(number), map.remove(&number)),
                    1 => assert_eq!(table.get_or_insert_with(number, || value), map.entry(number).or_insert(value)),
                    _ => assert_eq!((table.get(number), table.count()), (map.get(&number), map.len())),
                }
            }
            table.retain(|value| value % 2 == 0);
            map.retain(|_, value| *value % 2 == 0);
            assert_eq!(table.iter_mut().map(|(number, value)| (number, *value)).collect::<BTreeMap<_, _>>(), map);
        }
    }

    #[test]
    fn the_room_of_a_burst_is_given_back() {
        let mut table = Numbered::default();
        (0..100_000).for_each(|number| _ = table.insert(number, ()));
        (1..100_000).for_each(|number| _ = table.remove(number));
        assert!(table.others.capacity() <= KEPT_ROOM && table.count() == 1);
    }
}
