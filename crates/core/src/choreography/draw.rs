//! Draws who sends what when.

use std::collections::BTreeMap;

use super::script::Step;
use super::xml::{Attributes, Xml};
use super::{Buffer, Choreography, Script, Shape};
use crate::limits::{self, DRAWN_ARROWS, DRAWN_RANKS};
use crate::{Error, Result};

const COLUMN: f64 = 96.0;
const ROW: f64 = 64.0;
const LEFT: f64 = 110.0;
const TOP: f64 = 92.0;
/// For a copy and a reduction; they differ for colour-blind readers too.
const KINDS: [(&str, &str); 2] = [("copy", "#0072b2"), ("reduce", "#d55e00")];

/// What one rank takes from one rank in a round, by reader, sender and whether it reduces.
type Arrows<'a> = BTreeMap<(usize, usize, bool), Vec<&'a Step>>;

fn arrows(round: &[Step], ranks: usize) -> Arrows<'_> {
    let mut arrows = Arrows::new();
    for step in round {
        let to = step.into.rank();
        let mut senders: Vec<_> = step.sources.iter().map(|source| source.rank()).filter(|from| *from != to).collect();
        senders.extend(senders.is_empty().then_some(to));
        for from in senders.into_iter().filter(|from| to.max(*from) < ranks) {
            arrows.entry((to, from, step.reduces)).or_default().push(step);
        }
    }
    arrows
}

/// The chunks that a rank writes in a round, such as `o2` or `s0 +3`.
fn label(round: &[Step], rank: usize) -> Option<String> {
    let mut written = round.iter().map(|step| step.into).filter(|into| into.rank() == rank);
    let first = written.next()?;
    let name = format!("{}{}", if first.slot.buffer == Buffer::Scratch { "s" } else { "o" }, first.index());
    Some(match written.count() {
        0 => name,
        more => format!("{name} +{more}"),
    })
}

/// An SVG with a column per rank and a row per round. An arrow's tooltip lists its steps.
///
/// A choreography need not verify to be drawn.
pub fn draw(choreography: &dyn Choreography, shape: &Shape) -> Result<String> {
    let ranks = shape.ranks();
    limits::check("ranks in a drawing", DRAWN_RANKS, ranks)?;
    if shape.root() >= ranks {
        return Err(Error::NoSuchRank { rank: shape.root(), size: ranks });
    }
    let script = Script::whole(choreography, shape)?;
    let rounds = script.rounds.iter().enumerate().filter(|(_, round)| !round.is_empty());
    let rows: Vec<_> = rounds.map(|(number, round)| (number + 1, round, arrows(round, ranks))).collect();
    limits::check("arrows in a drawing", DRAWN_ARROWS, rows.iter().map(|(.., arrows)| arrows.len()).sum())?;

    let title = format!("{} ({}) on {ranks} ranks", choreography.name(), choreography.collective());
    let (x, y) = (|rank: usize| LEFT + COLUMN * rank as f64, |row: usize| TOP + ROW * row as f64);
    let (width, height) = (x(ranks).max(470.0).max(32.0 + 9.5 * title.chars().count() as f64), y(rows.len()) + 24.0);
    let canvas: Attributes<'_> = &[
        ("xmlns", &"http://www.w3.org/2000/svg"),
        ("viewBox", &format!("0 0 {width} {height}")),
        ("width", &width),
        ("height", &height),
        ("font-family", &"sans-serif"),
        ("font-size", &12),
    ];
    let mut svg = Xml::new();
    svg.element("svg", canvas, |svg| {
        svg.empty("rect", &[("width", &width), ("height", &height), ("fill", &"white")]);
        svg.text("text", &[("x", &16), ("y", &26), ("font-size", &16), ("font-weight", &"bold")], &title);
        for (index, (kind, colour)) in KINDS.into_iter().enumerate() {
            let marker: Attributes<'_> = &[
                ("id", &kind),
                ("markerWidth", &7),
                ("markerHeight", &6),
                ("refX", &9),
                ("refY", &3),
                ("orient", &"auto"),
            ];
            svg.element("marker", marker, |svg| svg.empty("path", &[("d", &"M0 0L7 3L0 6z"), ("fill", &colour)]));
            svg.text("text", &[("x", &(16 + 60 * index)), ("y", &48), ("fill", &colour)], &format!("→ {kind}"));
        }
        svg.text(
            "text",
            &[("x", &156), ("y", &48), ("fill", &"#555")],
            "o: output chunk written, s: scratch, +n: n more",
        );
        for rank in 0..ranks {
            svg.text(
                "text",
                &[("x", &x(rank)), ("y", &(TOP - 12.0)), ("text-anchor", &"middle")],
                &format!("rank {rank}"),
            );
            svg.empty("path", &[("d", &format!("M{} {TOP}V{}", x(rank), y(rows.len()))), ("stroke", &"#ccc")]);
        }
        for (row, (number, round, arrows)) in rows.iter().enumerate() {
            let (start, end) = (y(row) + 8.0, y(row + 1) - 12.0);
            svg.text(
                "text",
                &[("x", &16), ("y", &(y(row) + ROW / 2.0)), ("fill", &"#555")],
                &format!("round {number}"),
            );
            for (&(to, from, reduces), steps) in arrows {
                let (kind, colour) = KINDS[usize::from(reduces)];
                let line = format!("M{} {start}L{} {end}", x(from), x(to));
                let style: Attributes<'_> = &[
                    ("d", &line),
                    ("stroke", &colour),
                    ("stroke-width", &1.3),
                    ("marker-end", &format!("url(#{kind})")),
                ];
                svg.element("path", style, |svg| svg.text("title", &[], &tooltip(steps)));
            }
            for (rank, label) in (0..ranks).filter_map(|rank| Some((rank, label(round, rank)?))) {
                let half = 4.0 + 3.5 * label.len() as f64;
                let plate: Attributes<'_> = &[
                    ("x", &(x(rank) - half)),
                    ("y", &(end + 1.0)),
                    ("width", &(2.0 * half)),
                    ("height", &16),
                    ("rx", &3),
                    ("fill", &"#eee"),
                ];
                svg.empty("rect", plate);
                svg.text("text", &[("x", &x(rank)), ("y", &(end + 13.0)), ("text-anchor", &"middle")], &label);
            }
        }
    });
    Ok(svg.finish())
}

fn tooltip(steps: &[&Step]) -> String {
    const LISTED: usize = 8;
    let list =
        |items: Vec<String>, all: usize, between: &str| items.join(between) + if all > LISTED { " …" } else { "" };
    let lines = steps.iter().take(LISTED).map(|step| {
        let sources = step.sources.iter().take(LISTED).map(ToString::to_string).collect();
        format!("{} = {}", step.into, list(sources, step.sources.len(), " + "))
    });
    list(lines.collect(), steps.len(), "; ")
}
