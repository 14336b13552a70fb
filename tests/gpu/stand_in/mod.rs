//! Builds the stand-in, and starts jobs on it.

use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use crate::common::skipping::skip;
use crate::support::*;

/// Neighbours map each other's memory.
pub const MAPPED: &str = "GPUS=8";
/// No GPU reaches another, as on cloud machines with no peer access.
pub const APART: &str = "GPUS=8 PEER_ACCESS=1";
/// Only GPUs 0 and 1, 2 and 3 and so on reach each other.
pub const PAIRS: &str = "GPUS=8 PEER_ACCESS=2";
pub const NO_IPC: &str = "IPC=0";
/// The ranks count as hosts.
pub const NETWORK: &str = "GPUS=8 CONGA_LANES=tcp";

/// It holds `libcuda.so.1`, and a toolkit's stub in `stubs`. `None` if there is no compiler.
pub fn folder() -> Option<&'static Path> {
    static FOLDER: LazyLock<Option<PathBuf>> = LazyLock::new(build);
    FOLDER.as_deref().or_else(|| {
        skip("the GPU's stand-in needs g++");
        None
    })
}

fn build() -> Option<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (sources, cuda) = (root.join("tests/gpu/stand_in"), root.join("crates/kernels/cuda"));
    let files = ["driver.cpp", "kernels.cpp", "kernels.h"].map(|name| sources.join(name));
    let mut digest = DefaultHasher::new();
    files
        .iter()
        .chain([&cuda.join("fold.cu")])
        .try_for_each(|file| std::fs::read(file).map(|text| text.hash(&mut digest)))
        .ok()?;
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{:x}", digest.finish()));
    if folder.exists() {
        return Some(folder);
    }
    command("g++").arg("--version").output().ok()?;
    let work = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let compile = |arguments: &[&str], source: &Path| {
        let mut compiler = command("g++");
        compiler.current_dir(&work).args(["-std=c++20", "-O1", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]);
        compiler.arg(format!("-DPTX_FOLDER={:?}", cuda.join("ptx"))).arg("-I").arg(&cuda).arg(source).args(arguments);
        run(&mut compiler).succeeded();
    };
    let types = std::fs::read_dir(cuda.join("ptx"))
        .unwrap()
        .map(|file| file.unwrap().path().file_stem().unwrap().display().to_string());
    let types = Vec::from_iter(types);
    std::thread::scope(|scope| {
        for share in types.chunks(6) {
            scope.spawn(|| {
                share.iter().for_each(|name| {
                    compile(&["-c", &format!("-DELEMENT={name}"), "-o", &format!("{name}.o")], &files[1])
                })
            });
        }
    });
    let objects = Vec::from_iter(types.iter().map(|name| format!("{name}.o")));
    let link = ["-shared", "-pthread", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"];
    compile(&Vec::from_iter(link.into_iter().chain(objects.iter().map(String::as_str))), &files[0]);
    std::fs::create_dir(work.path().join("stubs")).unwrap();
    std::fs::write(work.path().join("stub.cpp"), "extern \"C\" int cuInit(unsigned) { return 34; }").unwrap();
    compile(&[&link[..4], &["stubs/libcuda.so"]].concat(), Path::new("stub.cpp"));
    // Another process may have built it meanwhile.
    let _ = std::fs::rename(&work, &folder);
    Some(folder)
}

/// `setting` is a list of `NAME=VALUE`, for the stand-in unless the name begins with `CONGA`.
pub fn apply<'a>(setting: &str, command: &'a mut Command) -> Option<&'a mut Command> {
    println!("with {setting}");
    command.env("LD_LIBRARY_PATH", folder()?).env("CONGA_MEASURE", "off").env_remove("CUDA_VISIBLE_DEVICES");
    for (name, value) in setting.split_whitespace().map(|each| each.split_once('=').unwrap()) {
        command.env(if name.starts_with("CONGA") { name.into() } else { format!("STAND_IN_{name}") }, value);
    }
    Some(command)
}

pub fn job(ranks: usize, setting: &str, rank: Command) -> Option<Command> {
    let mut job = conga(&["run", "-n", &ranks.to_string(), "--"]);
    apply(setting, job.arg(rank.get_program()).args(rank.get_args()))?;
    Some(job)
}

fn number(name: &CStr) -> &'static AtomicI64 {
    // SAFETY: the stand-in has this function, whose result lives for ever.
    unsafe {
        conga::cudarc::driver::sys::culib().get::<extern "C" fn(*const c_char) -> &'static AtomicI64>(b"stand_in")
    }
    .unwrap()(name.as_ptr())
}

/// One of this process's numbers in driver.cpp.
pub fn get(name: &CStr) -> usize {
    number(name).load(SeqCst) as usize
}

pub fn set(name: &CStr, value: usize) {
    number(name).store(value as i64, SeqCst);
}
