//! Launches the kernel in cuda/fold.cu.

use conga_core::{DataType, Result, limits};
use cudarc::driver::{CudaFunction, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use super::Cuda;
use crate::device::Span;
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
    files!(F32 "f32", F64 "f64", F16 "f16", Bf16 "bf16", I8 "i8", I32 "i32", I64 "i64", U8 "u8", U32 "u32", U64 "u64")
}

impl Cuda {
    fn kernel(&self, data_type: DataType) -> Result<&CudaFunction> {
        let load = || self.context.load_module(Ptx::from_src(ptx(data_type)))?.load_function("fold");
        self.kernels[data_type as usize]
            .get_or_init(|| self.attempt("load a kernel", load))
            .as_ref()
            .map_err(Clone::clone)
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
        let blocks = (packs + len - packs * lanes).div_ceil(THREADS.into());
        let config = LaunchConfig { grid_dim: (blocks as u32, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };
        let kernel = self.kernel(reduction.data_type)?;
        self.attempt("launch a kernel", || {
            // SAFETY: the arguments match the kernel's, and it stays inside spans whose lengths were checked.
            unsafe { stream.launch_builder(kernel).arg(&arguments).launch(config) }.map(drop)
        })
    }
}
