//! Turns a request into a run: picks its algorithm, and projects and caches this rank's plan.

use std::sync::{Arc, Weak};

use conga_core::algorithms::{Arithmetic, Builtin, Model, builtin};
use conga_core::choreography::{Choreography, Order, Placement, Plan};
use conga_core::limits::MOST_WINDOW;
use conga_core::wire::Priority;
use conga_core::{Collective, Error, ReduceOp, Result, Signature, digest};
use rustc_hash::FxHashMap;

use super::layout::Layout;
use super::on_device::OnDevice;
use super::on_host::OnHost;
use super::replay::NETWORK_BYTES;
use super::request::{Kind, guarded};
use super::run::{Backend, Run};
use super::{Algorithm, Group, Members, Options, Request};
use crate::services::Services;

/// A call on more bytes than this has the priority `Bulk` by default.
const REALTIME_BYTES: usize = 64 << 10;
/// A cache that has reached its limit is emptied.
const MOST_CHOICES: usize = 256;
const MOST_PLANS: usize = 64;

/// All that a plan depends on, besides its algorithm.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Variant {
    collective: Collective,
    root: u16,
    placement: Placement,
    order: Order,
    averages: bool,
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Case {
    variant: Variant,
    bytes: usize,
    on_device: bool,
    /// Every algorithm would give the same bits.
    has_one_result: bool,
    is_by_pair: bool,
    /// The id of the algorithm that was asked for, or 0.
    asked: u64,
}

/// A plan, and its algorithm's digest.
type Planned = (Arc<Plan>, u32);

pub(super) struct Planner {
    group: Weak<Group>,
    members: Arc<Members>,
    /// The cost model. It is made at the first call, by when the ranks have agreed on the costs.
    model: Option<Model>,
    choices: FxHashMap<Case, Planned>,
    plans: FxHashMap<(Variant, u32), Arc<Plan>>,
}

impl Planner {
    pub fn new(group: Weak<Group>, members: Arc<Members>) -> Self {
        Self { group, members, model: None, choices: FxHashMap::default(), plans: FxHashMap::default() }
    }

    #[inline]
    pub fn model(&mut self, services: &Services) -> &Model {
        self.model.get_or_insert_with(|| {
            Model::new(self.members.placed, &services.agreed_costs.lock().clone().unwrap_or_default())
        })
    }

    #[inline(always)]
    pub fn run(
        &mut self,
        services: &Services,
        number: u64,
        mut call: Signature,
        request: Request,
        options: &Options,
    ) -> Result<Box<Run>> {
        let (Signature { collective, root, on_device, .. }, Request { placement, order, .. }) = (call, &request);
        let (ranks, me) = (self.members.nodes.len(), self.members.me);
        let variant =
            Variant { collective, root, placement: *placement, order: *order, averages: call.op == ReduceOp::Average };
        let [inputs, outputs] = collective.blocks(ranks);
        let bytes = request.longest * request.element_bytes * inputs.max(outputs);
        let arithmetic = match call.op {
            _ if request.fold.is_some() => Arithmetic::Unknown,
            ReduceOp::Min | ReduceOp::Max => Arithmetic::Exact,
            _ if call.data_type.is_float() => Arithmetic::Rounded,
            _ => Arithmetic::Exact,
        };
        let has_one_result = self.members.placed.has_one_result(collective, arithmetic, *order);
        let asked = options.algorithm.as_ref().map_or(0, Algorithm::id);
        let is_by_pair = request.is_by_pair;
        if is_by_pair
            && let [sent, expected] = request.blocks.each_ref().map(|blocks| blocks.range(me).len())
            && sent != expected
        {
            return Err(self.members.miscount(me, sent, expected));
        }
        let case =
            Case { variant, bytes: if is_by_pair { 0 } else { bytes }, on_device, has_one_result, is_by_pair, asked };
        let plan;
        (plan, call.algorithm) = match self.choices.get(&case) {
            Some(planned) => planned.clone(),
            None => {
                let planned = self.choose(services, case, options.algorithm.as_ref())?;
                remember(&mut self.choices, MOST_CHOICES, case, planned)
            }
        };
        let widens = collective.reduces() && request.fold.is_none();
        let mut layout =
            Layout::new(&plan, &request, widens.then_some(call.data_type), self.model(services).piece_bytes(on_device));
        if self.members.placed.hosts > 1 && !on_device {
            layout.widen(&plan, far_bytes(services));
            if bytes > NETWORK_BYTES && !is_by_pair {
                layout.stagger(number);
            }
        }
        let backend = match request.operands.output.ordinal().or(request.operands.input.ordinal()) {
            None => Backend::Host(OnHost { memory: services.memory.clone(), scratch: None, fold: request.fold }),
            Some(ordinal) => {
                let (group, call) = ((self.group.clone(), &*self.members), (&*plan, &layout, &request.operands));
                Backend::Device(OnDevice::new(services.devices.get(ordinal)?, group, call, request.fold)?)
            }
        };
        let priority = options.priority.unwrap_or(match collective {
            Collective::Barrier => Priority::Critical,
            _ if bytes <= REALTIME_BYTES => Priority::Realtime,
            _ => Priority::Bulk,
        });
        let divisor = match collective {
            Collective::Scan => me + 1,
            Collective::ExclusiveScan => me.max(1),
            Collective::Custom => 2,
            _ => ranks,
        } as u32;
        let operands = request.operands;
        Ok(Box::new(Run {
            channels: Vec::new(),
            loan: Default::default(),
            has_read_revoked_loan: false,
            number,
            call,
            plan,
            layout,
            divisor,
            priority,
            operands,
            backend,
            extras: None,
            tracer: services.tracer.clone(),
        }))
    }

    #[cold]
    fn choose(&mut self, services: &Services, case: Case, asked: Option<&Algorithm>) -> Result<Planned> {
        let Case { variant, bytes, on_device, has_one_result, .. } = case;
        let Variant { collective, order, .. } = variant;
        let shape = self.members.shape.clone().with_root(variant.root.into());
        let unordered = |name: &str| {
            let need = if order == Order::Serial {
                "reproducible mode needs a serial fold"
            } else {
                "the operation needs rank order"
            };
            Error::invalid(format!("{need}, which algorithm {name:?} does not keep"))
        };
        let chosen = match asked.map(|algorithm| (algorithm, algorithm.kind())) {
            None if case.is_by_pair => builtin(collective, "pairwise")?,
            None => {
                // Measured costs differ from one run of the job to the next. So they choose only if every algorithm
                // gives the same bits.
                let model = if has_one_result { *self.model(services) } else { Model::estimated(self.members.placed) };
                choose(services, &model, collective, bytes, order, on_device)?
            }
            Some((_, Kind::Named(name))) => {
                Some(builtin(collective, name)?).filter(|each| each.keeps(order)).ok_or_else(|| unordered(name))?
            }
            Some((_, Kind::Accumulate)) => return Ok((Arc::new(Plan::accumulate()), 0)),
            Some((algorithm, Kind::Own(choreography, _))) => {
                let (proof, name) = (algorithm.proof(&shape)?, choreography.name());
                if choreography.collective() != collective {
                    return Err(Error::invalid(format!(
                        "algorithm {name:?} is for {}, not {collective}",
                        choreography.collective()
                    )));
                } else if proof.order < order {
                    return Err(unordered(name));
                } else if variant.placement == Placement::InPlace && !(proof.rounds_once && proof.runs_in_place) {
                    let cause = if proof.rounds_once {
                        "reads a rank's own block after writing its output"
                    } else {
                        "keeps partial results in its output"
                    };
                    return Err(Error::invalid(format!("algorithm {name:?} {cause}, so it cannot run in place")));
                }
                let digest = Signature::shorten(digest([name.as_bytes(), &proof.digest.to_le_bytes()]));
                let (me, divide_last) = (self.members.me, variant.averages && !proof.rounds_once);
                let plan = guarded("the choreography", || {
                    Plan::project(&**choreography, &shape, me, variant.placement, divide_last)
                })??;
                return Ok((Arc::new(plan), digest));
            }
        };
        tracing::debug!(group = self.members.name, %collective, bytes, algorithm = chosen.name(), "chose an algorithm");
        let digest = chosen.digests()[usize::from(order == Order::Serial)];
        let plan = match self.plans.get(&(variant, digest)) {
            Some(plan) => plan.clone(),
            None => {
                let plan = Plan::project(chosen, &shape, self.members.me, variant.placement, false)?;
                remember(&mut self.plans, MOST_PLANS, (variant, digest), Arc::new(plan))
            }
        };
        Ok((plan, digest))
    }
}

/// The most memory that a group's slices between hosts may hold at once.
pub(super) fn far_bytes(services: &Services) -> usize {
    MOST_WINDOW.min(services.settings.budgets.scratch.map_or(usize::MAX, |budget| budget / 4))
}

/// Chooses a built-in algorithm: the one that the settings name, if it keeps `order`, and otherwise the cheapest by the
/// model.
pub fn choose(
    services: &Services,
    model: &Model,
    collective: Collective,
    bytes: usize,
    order: Order,
    on_device: bool,
) -> Result<&'static Builtin> {
    let preferred =
        services.settings.algorithms.iter().rfind(|each| each.collective() == collective && each.keeps(order));
    preferred.copied().map_or_else(|| model.choose(collective, bytes, order, on_device), Ok)
}

pub(super) fn remember<K: Eq + std::hash::Hash, V: Clone>(
    cache: &mut FxHashMap<K, V>,
    most: usize,
    key: K,
    value: V,
) -> V {
    if cache.len() >= most {
        cache.clear();
    }
    cache.entry(key).insert_entry(value).get().clone()
}
