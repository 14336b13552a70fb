//! Launches the kernels in cuda/fold.cu, and users' own.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use conga_core::{DataType, Error, ReduceOp, Result};
use cudarc::driver::{CudaFunction, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use parking_lot::Mutex;

use super::thread_state::Guarded;
use super::{AllGatesOpen, Cuda, Kernel, MOST_SOURCES, Span};
use crate::device::kernel::UserKernel;
use crate::{Reduction, Stage};

const THREADS: u32 = 256;

#[repr(C)]
struct Arguments {
    sources: [u64; MOST_SOURCES],
    into: u64,
    len: u64,
    head: u64,
    count: u32,
    partial_sources: u32,
    partial_into: u32,
    op: u32,
    divisor: u32,
    write_back: u32,
}

// SAFETY: plain numbers, laid out as the kernel's struct of the same name.
unsafe impl DeviceRepr for Arguments {}

fn ptx(data_type: DataType) -> &'static str {
    macro_rules! files {
        ($($variant:ident $name:literal),*) => {
            match data_type {
                $(DataType::$variant => include_str!(concat!("../../../cuda/ptx/", $name, ".ptx")),)*
                other => unreachable!("no kernel for {other}"),
            }
        };
    }
    files!(F32 "f32", F64 "f64", F16 "f16", Bf16 "bf16", I8 "i8", I32 "i32", I64 "i64", U8 "u8", U32 "u32", U64 "u64",
        I16 "i16", U16 "u16", Bool "Bool", E4m3 "e4m3", E5m2 "e5m2", Complex32 "Complex32", Complex64 "Complex64")
}

/// One GPU's loaded kernels. All ranks in the process share them: one rank's gate may be waiting for another rank,
/// which would deadlock if it then had to load a kernel.
#[derive(Default)]
pub(super) struct Kernels {
    loaded: Mutex<Loaded>,
    /// Held while a kernel is loaded, which may wait for the GPU's streams.
    loading: Mutex<()>,
}

#[derive(Default)]
struct Loaded {
    /// Each has `fold`, `located_min` and `located_max`.
    builtin: HashMap<DataType, [CudaFunction; 3]>,
    /// By digest. One that the driver refused is not tried again.
    users: HashMap<u64, Result<CudaFunction>>,
}

impl Kernels {
    pub fn of(ordinal: usize) -> Arc<Guarded<Self>> {
        static ALL: Mutex<BTreeMap<usize, Weak<Guarded<Kernels>>>> = Mutex::new(BTreeMap::new());
        let mut all = ALL.lock();
        let kernels =
            all.get(&ordinal).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Guarded::new(Self::default())));
        all.insert(ordinal, Arc::downgrade(&kernels));
        kernels
    }

    fn find_or_load<T>(&self, find: impl Fn(&Loaded) -> Option<T>, load: impl FnOnce() -> Result<()>) -> Result<T> {
        if let Some(found) = find(&self.loaded.lock()) {
            return Ok(found);
        }
        let _loading = self.loading.lock();
        if find(&self.loaded.lock()).is_none() {
            load()?;
        }
        Ok(find(&self.loaded.lock()).expect("it has been loaded"))
    }
}

/// The type whose kernel is used. Sign extension slows the `i8` kernel down, and most operations give the same bits as
/// `u8`.
fn folded_as(Reduction { data_type, op, .. }: Reduction) -> DataType {
    let is_signed = matches!(op, ReduceOp::Min | ReduceOp::Max | ReduceOp::Average);
    if data_type == DataType::I8 && !is_signed { DataType::U8 } else { data_type }
}

fn threads(count: u64) -> LaunchConfig {
    let blocks = count.div_ceil(THREADS.into()).max(1);
    LaunchConfig { grid_dim: (blocks as u32, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 }
}

impl Cuda {
    fn builtin(&self, data_type: DataType, entry: usize) -> Result<CudaFunction> {
        let load = || {
            let module = self.context.load_module(Ptx::from_src(ptx(data_type)))?;
            let [fold, min, max] = ["fold", "located_min", "located_max"].map(|name| module.load_function(name));
            self.kernels.loaded.lock().builtin.insert(data_type, [fold?, min?, max?]);
            Ok(())
        };
        self.kernels.find_or_load(
            |loaded| Some(loaded.builtin.get(&data_type)?[entry].clone()),
            || self.attempt(&format!("load the kernels for {data_type}"), load),
        )
    }

    fn function(&self, kernel: &Kernel) -> Result<CudaFunction> {
        let UserKernel { ptx, entry, digest, .. } = match kernel {
            Kernel::Located { data_type, max } => return self.builtin(*data_type, 1 + usize::from(*max)),
            Kernel::Users(kernel) => &**kernel,
        };
        let load = || {
            let from_ptx = || self.context.load_module(Ptx::from_src(ptx))?.load_function(entry);
            // cudarc would panic on a NUL.
            let function = match ptx.contains('\0') || entry.contains('\0') {
                true => Err(Error::invalid(format!("kernel {entry:?} has a NUL in its name or its PTX"))),
                false => self.attempt(&format!("load kernel {entry:?}"), from_ptx),
            };
            self.kernels.loaded.lock().users.insert(*digest, function);
            Ok(())
        };
        self.kernels.find_or_load(|loaded| loaded.users.get(digest).cloned(), load)?
    }

    /// Whether a fold needs nothing loaded. A kernel takes the place of the reduction's own.
    pub fn has_loaded(&self, reduction: Reduction, kernel: Option<&Kernel>) -> bool {
        let loaded = self.kernels.loaded.lock();
        match kernel {
            Some(Kernel::Users(kernel)) => loaded.users.contains_key(&kernel.digest),
            Some(Kernel::Located { data_type, .. }) => loaded.builtin.contains_key(data_type),
            None => loaded.builtin.contains_key(&folded_as(reduction)),
        }
    }

    pub fn load(&self, _: &AllGatesOpen, reduction: Reduction, kernel: Option<&Kernel>) -> Result<()> {
        kernel.map_or_else(|| self.builtin(folded_as(reduction), 0), |kernel| self.function(kernel)).map(drop)
    }

    pub fn load_builtin_kernels(&self) -> Result<()> {
        let mut numbers = DataType::ALL.iter().filter(|data_type| **data_type != DataType::Struct);
        numbers.try_for_each(|data_type| self.builtin(*data_type, 0).map(drop))
    }

    /// Loads users' kernels before a gate closes. If another gate is closed already, loading blocks, so only the
    /// kernels that a call has used are loaded. A kernel that does not load fails the calls that use it.
    pub(super) fn load_users_kernels(&self) {
        let all_open = self.all_gates_open();
        Kernel::all_users(all_open.is_none()).iter().for_each(|kernel| drop(self.function(kernel)));
    }

    /// Queues a kernel with a thread for each element. The spans must stay alive until it has run.
    pub(super) fn combine(&self, stream: &CudaStream, kernel: &Kernel, totals: &Span, next: &Span) -> Result<()> {
        let function = self.function(kernel)?;
        assert_eq!(totals.len(), next.len());
        let (totals, next, len) = (totals.address(), next.address(), (next.len() / kernel.element_bytes()) as u64);
        self.attempt("launch a kernel", || {
            // SAFETY: a `Kernel` takes these arguments, and stays inside the spans.
            unsafe { stream.launch_builder(&function).arg(&totals).arg(&next).arg(&len).launch(threads(len)) }.map(drop)
        })
    }

    /// Queues a fold on `stream`. The spans must stay alive until it has run.
    pub(super) fn fold(
        &self,
        stream: &CudaStream,
        reduction: Reduction,
        sources: &[(Span, Stage)],
        into: &Span,
        stage: Stage,
        write_back: u32,
    ) -> Result<()> {
        let size = reduction.element_bytes(stage) as u64;
        let len = into.len() as u64 / size;
        if len == 0 {
            return Ok(());
        }
        let mut arguments = Arguments {
            sources: [0; MOST_SOURCES],
            into: into.address(),
            len,
            head: (into.address().wrapping_neg() % 16 / size).min(len),
            count: sources.len() as u32,
            partial_sources: 0,
            partial_into: u32::from(stage == Stage::Partial),
            op: reduction.op as u32,
            divisor: reduction.divisor(stage),
            write_back,
        };
        let mut written = (0..MOST_SOURCES).filter(|index| write_back >> index & 1 != 0);
        assert!(written.all(|index| sources[index].1 == stage));
        for (index, (span, stage)) in sources.iter().enumerate() {
            assert_eq!(span.len() as u64, len * reduction.element_bytes(*stage) as u64);
            arguments.sources[index] = span.address();
            arguments.partial_sources |= u32::from(*stage == Stage::Partial) << index;
        }
        let lanes = 16 / reduction.data_type.size() as u64;
        let packs = (len - arguments.head) / lanes;
        let (kernel, config) = (self.builtin(folded_as(reduction), 0)?, threads(packs + len - packs * lanes));
        self.attempt("launch a kernel", || {
            // SAFETY: the arguments match the kernel's, and it stays inside spans whose lengths were checked.
            unsafe { stream.launch_builder(&kernel).arg(&arguments).launch(config) }.map(drop)
        })
    }
}
