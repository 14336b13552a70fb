//! Launches the kernels in cuda/fold.cu, and users' own.

use conga_core::{DataType, Error, Result, limits};
use cudarc::driver::{CudaFunction, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use super::Cuda;
use crate::device::{Kernel, Span};
use crate::{Reduction, Stage};

const MAX_SOURCES: usize = 32;
const THREADS: u32 = 256;

#[repr(C)]
struct Arguments {
    sources: [u64; MAX_SOURCES],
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

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Entry {
    Builtin(DataType, &'static str),
    Users(u64),
}

fn threads(count: u64) -> LaunchConfig {
    let blocks = count.div_ceil(THREADS.into()).max(1);
    LaunchConfig { grid_dim: (blocks as u32, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 }
}

impl Cuda {
    fn function(&self, key: Entry, ptx: &str, entry: &str) -> Result<CudaFunction> {
        let mut kernels = self.kernels.lock();
        if let Some(function) = kernels.get(&key) {
            return Ok(function.clone());
        }
        // cudarc would panic.
        if ptx.contains('\0') || entry.contains('\0') {
            return Err(Error::invalid(format!("kernel {entry:?} has a NUL in its name or its PTX")));
        }
        let load = || self.context.load_module(Ptx::from_src(ptx))?.load_function(entry);
        Ok(kernels.entry(key).or_insert(self.attempt(&format!("load kernel {entry:?}"), load)?).clone())
    }

    fn builtin(&self, data_type: DataType, entry: &'static str) -> Result<CudaFunction> {
        self.function(Entry::Builtin(data_type, entry), ptx(data_type), entry)
    }

    /// Queues a kernel with a thread for each element. The spans must stay alive until it has run.
    pub(super) fn combine(&self, stream: &CudaStream, kernel: &Kernel, totals: &Span, next: &Span) -> Result<()> {
        let function = match kernel {
            Kernel::Located { data_type, max } => {
                self.builtin(*data_type, if *max { "located_max" } else { "located_min" })
            }
            Kernel::Users(kernel) => self.function(Entry::Users(kernel.digest), &kernel.ptx, &kernel.entry),
        }?;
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
        limits::check("sources in one reduction on a GPU", MAX_SOURCES, sources.len())?;
        let size = reduction.element_bytes(stage) as u64;
        let len = into.len() as u64 / size;
        if len == 0 {
            return Ok(());
        }
        let mut arguments = Arguments {
            sources: [0; MAX_SOURCES],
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
        let mut written = (0..MAX_SOURCES).filter(|index| write_back >> index & 1 != 0);
        assert!(written.all(|index| sources[index].1 == stage));
        for (index, (span, stage)) in sources.iter().enumerate() {
            assert_eq!(span.len() as u64, len * reduction.element_bytes(*stage) as u64);
            arguments.sources[index] = span.address();
            arguments.partial_sources |= u32::from(*stage == Stage::Partial) << index;
        }
        let lanes = 16 / reduction.data_type.size() as u64;
        let packs = (len - arguments.head) / lanes;
        let (kernel, config) = (self.builtin(reduction.data_type, "fold")?, threads(packs + len - packs * lanes));
        self.attempt("launch a kernel", || {
            // SAFETY: the arguments match the kernel's, and it stays inside spans whose lengths were checked.
            unsafe { stream.launch_builder(&kernel).arg(&arguments).launch(config) }.map(drop)
        })
    }
}
