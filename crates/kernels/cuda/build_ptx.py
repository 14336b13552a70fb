"""Compiles fold.cu to ptx/, one file per element type, and checks each with ptxas.

Needs the packages in requirements.txt, but no GPU or toolkit.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64")
TYPES = ("f32", "f64", "f16", "bf16", "e4m3", "e5m2", "Complex32", "Complex64", "Bool", *INTEGERS)
# The driver compiles PTX for Volta on any later GPU. Fusing or flushing would change the bits.
OPTIONS = ("--gpu-architecture=compute_70", "--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true")


def fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_ptx(nvrtc: ctypes.CDLL, element: str) -> str:
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), (HERE / "fold.cu").read_bytes(), b"fold.cu", 0, None, None)
    options = [option.encode() for option in (*OPTIONS, f"-DELEMENT={element}")]
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(fetch(nvrtc, program, "ProgramLog"))
    return fetch(nvrtc, program, "PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if ptx/ is out of date")
    check = parser.parse_args().check
    nvrtc = ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc.so.12"))
    for element in TYPES:
        path, ptx = HERE / "ptx" / f"{element}.ptx", compile_ptx(nvrtc, element)
        if not check:
            path.write_text(ptx)
        elif path.read_text() != ptx:
            sys.exit(f"{path} is out of date: run {Path(__file__).name}")
        ptxas = NVIDIA / "cuda_nvcc/bin/ptxas"
        strict = ("--warn-on-local-memory-usage", "--warn-on-spills", "--warning-as-error")
        subprocess.run([ptxas, "--gpu-name=sm_90", *strict, "--output-file", os.devnull, path], check=True)
    print(f"{len(TYPES)} PTX files are current, and ptxas accepts them")


if __name__ == "__main__":
    main()
