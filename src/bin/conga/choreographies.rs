//! `conga verify`, `conga draw` and `conga export`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use conga::choreography::{Builtin, Choreography, Msccl, Order, Proof, Shape, builtin, builtins, verify};
use conga::{Collective, Error, Result};

#[derive(clap::Args)]
pub struct AlgorithmArgs {
    /// An algorithm such as `ring` or `allgather/ring`, a collective, or an MSCCL file.
    #[arg(value_name = "NAME|FILE.xml")]
    name: PathBuf,
    /// How many ranks; by default 4, or as many as the file has.
    #[arg(short = 'n', long, value_parser = crate::job::ranks(1))]
    ranks: Option<usize>,
    /// The root of a broadcast, reduce, gather or scatter.
    #[arg(long, default_value_t = 0)]
    root: usize,
    /// How many ranks share each host; by default all.
    #[arg(long, value_parser = crate::job::ranks(1))]
    per_host: Option<usize>,
}

#[derive(clap::Args)]
pub struct OutputArgs {
    #[command(flatten)]
    algorithm: AlgorithmArgs,
    /// Where to write it; by default to the standard output.
    #[arg(short = 'o', long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// An allreduce comes first, since a bare name is taken to mean that.
fn named(name: &str) -> Result<Vec<&'static Builtin>> {
    if let Some((Ok(collective), name)) = name.split_once('/').map(|(collective, name)| (collective.parse(), name)) {
        return Ok(vec![builtin(collective, name)?]);
    }
    let mut found: Vec<_> = match name.parse::<Collective>() {
        Ok(collective) => builtins().filter(|each| each.collective() == collective).collect(),
        Err(_) => Collective::ALL.iter().filter_map(|collective| builtin(*collective, name).ok()).collect(),
    };
    found.sort_by_key(|each| each.collective() != Collective::AllReduce);
    let known = builtins()
        .map(|each| each.name())
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect::<Vec<_>>()
        .join(", ");
    Some(found)
        .filter(|found| !found.is_empty())
        .ok_or_else(|| Error::invalid(format!("there is no file or algorithm {name:?}; the algorithms are {known}")))
}

impl AlgorithmArgs {
    fn with<T>(&self, act: impl FnOnce(&[&dyn Choreography], &Shape) -> Result<T>) -> Result<T> {
        let is_xml = |path: &Path| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xml"));
        let builtins = named(&self.name.to_string_lossy());
        if is_xml(&self.name) || (builtins.is_err() && self.name.exists()) {
            let schedule = Msccl::read(&self.name)?;
            let shape = self
                .ranks
                .map_or_else(|| schedule.shape().clone(), |ranks| Shape::new(ranks).with_root(schedule.shape().root()));
            return act(&[&schedule], &shape);
        }
        let ranks = self.ranks.unwrap_or(4);
        let shape =
            Shape::on_hosts((0..ranks).map(|rank| (rank / self.per_host.unwrap_or(ranks)) as u32)).with_root(self.root);
        act(&builtins?.into_iter().map(|each| each as &dyn Choreography).collect::<Vec<_>>(), &shape)
    }

    pub fn verify(&self) -> Result<ExitCode> {
        self.with(|choreographies, shape| {
            for choreography in choreographies {
                let Proof { same_bits, rounds_once, order, rounds, steps, most_sent, .. } =
                    verify(*choreography, shape)?;
                let (name, collective) = (choreography.name().escape_debug(), choreography.collective());
                let cost = format!("{rounds} rounds, {steps} steps, at most {most_sent} chunks from one rank");
                say!("{collective}/{name} on {} ranks is right: {cost}", shape.ranks());
                let order = match order {
                    Order::Serial => "as a serial loop",
                    Order::ByRank => "in rank order",
                    _ => "out of rank order",
                };
                if collective.reduces() && collective != Collective::Barrier {
                    let bits = if same_bits { "all ranks get the same bits" } else { "ranks may get different bits" };
                    let roundings = if rounds_once { "once" } else { "more than once" };
                    say!("  {bits}; it reduces {order}, and rounds {roundings}");
                }
            }
            Ok(ExitCode::SUCCESS)
        })
    }
}

impl OutputArgs {
    pub fn write(&self, render: fn(&dyn Choreography, &Shape) -> Result<String>) -> Result<ExitCode> {
        let text = self.algorithm.with(|choreographies, shape| {
            if let [first, _, ..] = choreographies {
                complain!("taking {}/{}", first.collective(), first.name());
            }
            render(choreographies[0], shape)
        })?;
        match &self.output {
            Some(path) => std::fs::write(path, text)
                .map_err(|error| Error::system(&format!("write {}", path.display()), error))?,
            None => crate::output::write(&text),
        }
        Ok(ExitCode::SUCCESS)
    }
}
