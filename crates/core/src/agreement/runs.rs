//! A value for each member of a group, run-length encoded.
//!
//! A leader sends such lists to every member, so their full length would cost it the square of the group's size.

use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Runs<T>(Vec<RepeatedValue<T>>);

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
struct RepeatedValue<T> {
    length: u32,
    value: T,
}

impl<T: Copy> Runs<T> {
    /// Each member with its value. Lengths come from the network, so only `members` bounds this.
    pub(super) fn of<M: Copy>(&self, members: &[M]) -> impl Iterator<Item = (M, T)> {
        let values = self.0.iter().flat_map(|run| std::iter::repeat_n(run.value, run.length as usize));
        members.iter().copied().zip(values)
    }
}

impl<T: PartialEq> FromIterator<T> for Runs<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut runs = Vec::<RepeatedValue<T>>::new();
        for value in values {
            match runs.last_mut() {
                Some(run) if run.value == value => run.length += 1,
                _ => runs.push(RepeatedValue { length: 1, value }),
            }
        }
        Self(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_neighbours_share_a_run_and_no_run_outlasts_the_members() {
        let runs: Runs<_> = [7, 7, 7, 2, 7].into_iter().collect();
        assert_eq!(runs.0.len(), 3);
        assert!(runs.of(b"abcde").eq([(b'a', 7), (b'b', 7), (b'c', 7), (b'd', 2), (b'e', 7)]));
        assert_eq!(Runs(vec![RepeatedValue { length: u32::MAX, value: 1 }]).of(b"ab").count(), 2);
    }
}
