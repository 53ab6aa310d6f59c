"""Compiles the kernels to all.ptx, and checks that it assembles for sm_80, sm_90 and sm_100. Needs no GPU.

    pip install -r crates/cuda/kernels/requirements.txt

With --check, it changes nothing, and fails if all.ptx is not what the sources compile to.
The compiler is an old one on purpose: a driver refuses PTX that is newer than itself.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Without fused multiply-adds, the encoders give the CPU's bits.
OPTIONS = [b"--gpu-architecture=compute_80", b"--fmad=false", b"--include-path=" + bytes(HERE)]


def installed(pattern: str) -> Path:
    found = [file for folder in sys.path for file in Path(folder).glob(f"nvidia/{pattern}")]
    return found[0] if found else sys.exit(__doc__)


def compile_to_ptx() -> str:
    ctypes.CDLL(str(installed("cuda_nvrtc/lib/libnvrtc-builtins.so.12.1")))
    nvrtc, program, size = (
        ctypes.CDLL(str(installed("cuda_nvrtc/lib/libnvrtc.so.12"))),
        ctypes.c_void_p(),
        ctypes.c_size_t(),
    )
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), (HERE / "all.cu").read_bytes(), b"all.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS))
    product = "nvrtcGetProgramLog" if failed else "nvrtcGetPTX"
    getattr(nvrtc, f"{product}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, product)(program, text)
    return sys.exit(text.value.decode()) if failed else text.value.decode()


def main() -> None:
    sources = b"".join(file.read_bytes() for file in sorted(HERE.glob("*.cu*")))
    ptx = HERE / "all.ptx"
    text = (
        f"// Made by build.py from sources with the SHA-256 {hashlib.sha256(sources).hexdigest()}\n{compile_to_ptx()}"
    )
    if sys.argv[1:] != ["--check"]:
        ptx.write_text(text)
    elif ptx.read_text() != text:
        sys.exit(f"{ptx} is not what its sources compile to. Run {__file__}")
    for target in ("sm_80", "sm_90", "sm_100"):
        subprocess.run([installed("cuda_nvcc/bin/ptxas"), f"--gpu-name={target}", ptx, "-o", os.devnull], check=True)
        print(f"{ptx.name} assembles for {target}")


if __name__ == "__main__":
    main()
