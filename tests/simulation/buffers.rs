//! The numbers that steps move, and memory that is reused as soon as Conga lets go of it.

use std::sync::{Arc, Mutex};

use conga::{Buffer, Memory, Rank, SharedBuffer};

const POISON: u32 = 0xeeee_eeee;

/// An arithmetic progression, so that the sum of many is as cheap to check as one.
#[derive(Clone, Copy, Default)]
pub struct Series {
    first: u32,
    step: u32,
}

impl Series {
    /// Different keys give different series.
    pub fn new(keys: &[usize]) -> Self {
        let mix = |hash: u64, key: &usize| (hash.rotate_left(29) ^ *key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = keys.iter().fold(1, mix);
        Self { first: (hash >> 32) as u32, step: (hash >> 16) as u32 | 1 }
    }

    pub fn skip(self, count: usize) -> Self {
        Self { first: self.first.wrapping_add(self.step.wrapping_mul(count as u32)), ..self }
    }

    pub fn plus(self, other: Self) -> Self {
        Self { first: self.first.wrapping_add(other.first), step: self.step.wrapping_add(other.step) }
    }

    fn write(mut self, numbers: &mut [u32]) {
        for number in numbers {
            (*number, self.first) = (self.first, self.first.wrapping_add(self.step));
        }
    }

    pub fn begins_with(mut self, numbers: &[u32]) -> bool {
        numbers.iter().all(|number| {
            let next = self.first.wrapping_add(self.step);
            *number == std::mem::replace(&mut self.first, next)
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Heap,
    Shared,
}

type Storage = Box<dyn AsMut<[u32]> + Send>;

/// The memory of calls that failed or were dropped. It is overwritten, as its next user would, and must stay so.
#[derive(Clone, Default)]
pub struct Reused(Arc<Mutex<Vec<Storage>>>);

impl Reused {
    pub fn is_intact(&self) -> bool {
        self.0.lock().unwrap().iter_mut().all(|storage| (**storage).as_mut().iter().all(|number| *number == POISON))
    }

    pub fn buffer(&self, rank: &Rank, place: Place, len: usize, series: Series) -> conga::Result<Numbers> {
        let mut storage: Storage = match place {
            Place::Heap => Box::new(vec![0; len]),
            Place::Shared => Box::<SharedBuffer<u32>>::new(rank.alloc(len)?),
        };
        series.write((*storage).as_mut());
        Ok(Numbers { storage: Some(storage), reused: self.clone() })
    }
}

pub struct Numbers {
    storage: Option<Storage>,
    reused: Reused,
}

impl Numbers {
    /// For a buffer that a call gave back. It is overwritten, in case a peer still reads it, and freed.
    pub fn finish<T>(mut self, look: impl FnOnce(&[u32]) -> T) -> T {
        let mut storage = self.storage.take().unwrap();
        let seen = look((*storage).as_mut());
        (*storage).as_mut().fill(POISON);
        seen
    }
}

impl Buffer for Numbers {
    type Element = u32;

    fn memory(&mut self) -> Memory<'_, u32> {
        self.storage.as_deref_mut().unwrap().as_mut().into()
    }
}

impl Drop for Numbers {
    fn drop(&mut self) {
        if let Some(mut storage) = self.storage.take() {
            (*storage).as_mut().fill(POISON);
            self.reused.0.lock().unwrap().push(storage);
        }
    }
}
