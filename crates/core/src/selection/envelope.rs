//! The lower envelope of lines, each of which holds over a range of sizes.

use std::ops::RangeInclusive;

#[derive(Clone, Debug)]
pub(super) struct CostLine {
    pub sizes: RangeInclusive<usize>,
    pub fixed: f64,
    pub per_byte: f64,
}

impl CostLine {
    fn at(&self, size: usize) -> f64 {
        self.fixed + self.per_byte * size as f64
    }
}

/// The first of the cheapest lines.
fn cheapest(lines: &[CostLine], size: usize) -> Option<usize> {
    let holding = (0..lines.len()).filter(|index| lines[*index].sizes.contains(&size));
    holding.min_by(|a, b| lines[*a].at(size).total_cmp(&lines[*b].at(size)))
}

/// Ranges that cover all sizes in order, each as its last size and its cheapest line.
pub(super) fn lower_envelope(lines: &[CostLine]) -> Vec<(usize, Option<usize>)> {
    // The winner can change only where a line begins or ends, or where two cross.
    let mut ends = vec![usize::MAX];
    for (index, line) in lines.iter().enumerate() {
        ends.extend(line.sizes.start().checked_sub(1).into_iter().chain([*line.sizes.end()]));
        let crossings =
            lines[..index].iter().map(|other| (other.fixed - line.fixed) / (line.per_byte - other.per_byte));
        for size in crossings.filter(|size| *size >= 0.0).map(|size| size as usize) {
            ends.extend([size.saturating_sub(1), size]);
        }
    }
    ends.sort_unstable();
    ends.dedup();
    let mut ranges: Vec<(usize, Option<usize>)> = Vec::new();
    for end in ends {
        // Just inside the range, where sizes are still exact as floats.
        let inside = ranges.last().map_or(0, |(last, _)| last + 1).saturating_add(1).min(end);
        let winner = cheapest(lines, inside);
        match ranges.last_mut() {
            Some((last, same)) if *same == winner => *last = end,
            _ => ranges.push((end, winner)),
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_envelope_agrees_with_brute_force() {
        for seed in 0..400 {
            let mut random = fastrand::Rng::with_seed(seed);
            // Coarse values make ties and parallel lines common.
            let grain = [1.0, 64.0, 1e6][seed as usize % 3];
            let lines: Vec<_> = (0..random.usize(..7))
                .map(|_| {
                    let start = random.usize(..2) * random.usize(..1500);
                    let end = if random.bool() { usize::MAX } else { start + random.usize(..1500) };
                    let mut up_to = |most: f64| (random.f64() * most * grain).round() / grain;
                    CostLine { sizes: start..=end, fixed: up_to(2000.0), per_byte: up_to(4.0) }
                })
                .collect();
            let ranges = lower_envelope(&lines);
            assert!(ranges.windows(2).all(|pair| pair[0].0 < pair[1].0 && pair[0].1 != pair[1].1), "seed {seed}");
            for size in (0..3500).chain((12..48).map(|power| 1 << power)) {
                let chosen = ranges.iter().find(|(last, _)| size <= *last).unwrap().1.map(|index| &lines[index]);
                let holding = lines.iter().filter(|line| line.sizes.contains(&size));
                let best = holding.map(|line| line.fixed + line.per_byte * size as f64).reduce(f64::min);
                assert!(chosen.is_none_or(|line| line.sizes.contains(&size)), "seed {seed}, size {size}");
                assert_eq!(chosen.map(|line| line.at(size)), best, "seed {seed}, size {size}");
            }
        }
    }
}
