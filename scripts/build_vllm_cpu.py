"""Usage: build_vllm_cpu.py FOLDER   Makes a venv with official vLLM that runs on this x86 CPU, unless one is there.

vLLM's wheel has the CPU backend's Python but not its kernels, and the stock build needs oneDNN from git. So this
compiles, from the official source distribution, only the kernels that a dense model with heads of 64 or 128 needs.
"""

import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VERSION = "0.33.0"
SOURCE_SHA256 = "f4c33c2503d52bb411146afa9618a4f48bed68912f617e6803ac8d76e4c74112"
CONSTRAINTS = Path(__file__).with_name("vllm-cpu-constraints.txt")
KERNELS = ("cpu_attn", "utils", "sampling_kernels", "pos_encoding", "layernorm")
OPERATORS = (
    "get_scheduler_metadata", "cpu_attn_reshape_and_cache", "cpu_attention_with_kv_cache", "init_cpu_memory_env",
    "compute_slot_mapping_kernel_impl", "fused_gumbel_argmax", "greedy_argmax", "rotary_embedding", "rms_norm",
    "fused_add_rms_norm", "dynamic_scaled_fp8_quant",
)  # fmt: skip


def run(*argv: object, **options: object) -> None:
    subprocess.run(list(map(str, argv)), check=True, **options)


def target() -> tuple[str, list[str]]:
    """The module that vLLM imports on this CPU, and the compiler's flags for it."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    if "avx2" not in features:
        sys.exit("THE VLLM SUITE CANNOT RUN: this build needs an x86 CPU with AVX2.")
    flags = ["-mf16c", "-mfma", "-mavx2"]
    if "avx512f" not in features:
        return "_C_AVX2", flags
    flags += ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
    return ("_C" if "avx512_bf16" in features else "_C_AVX512"), flags


def install(venv: Path, scratch: Path) -> Path:
    """Fill the venv, and return the unpacked source."""
    run(sys.executable, "-m", "venv", "--clear", venv)
    pip = [venv / "bin/pip", "--quiet", "--disable-pip-version-check"]
    pip_install = [*pip, "install", "--no-compile", "--constraint", CONSTRAINTS]
    run(*pip_install, "torch", "numba", "setuptools", "setuptools-rust", "setuptools-scm", "wheel")
    only_source = ["--no-deps", "--no-binary", "vllm", "--no-build-isolation", "--dest", scratch]
    environment = os.environ | {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": VERSION}
    run(*pip, "download", *only_source, f"vllm=={VERSION}", env=environment)
    archive = scratch / f"vllm-{VERSION}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SOURCE_SHA256:
        sys.exit(f"{archive.name} is not the file that this script was written for.")
    with tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
    source = scratch / f"vllm-{VERSION}"
    run(*pip_install, "-r", source / "requirements/common.txt")
    run(*pip_install, "--no-deps", f"vllm=={VERSION}")
    return source


def write_glue(cpu: Path, module: str) -> None:
    """The attention dispatch for two head sizes, and a binding that registers only the operators that get built."""
    generate = runpy.run_path(str(cpu / "generate_cpu_attn_dispatch.py"))["generate_header_file"]
    generate.__globals__.update(HEAD_DIMS_32=[64, 128], HEAD_DIMS_16=[])
    (cpu / "cpu_attn_dispatch_generated.h").write_text(generate())

    declarations, _, library = (cpu / "torch_bindings.cpp").read_text().partition("TORCH_LIBRARY_EXPAND")
    wanted = re.findall(rf'ops\.(?:def|impl)\(\s*"(?:{"|".join(OPERATORS)})[("].*?\);$', library, re.DOTALL | re.M)
    lines = [declarations, "TORCH_LIBRARY(_C, ops) {", *wanted, "}", f"REGISTER_EXTENSION({module})"]
    (cpu / "binding.cpp").write_text("\n".join(lines))


def compile_kernels(venv: Path, source: Path, module: str, flags: list[str]) -> None:
    [packages] = venv.glob("lib/python*/site-packages")
    torch, cpu = packages / "torch", source / "csrc/cpu"
    write_glue(cpu, module)
    python = subprocess.check_output(
        [venv / "bin/python", "-c", "import sysconfig; print(sysconfig.get_path('include'))"], text=True
    )
    includes = [cpu, cpu.parent, torch / "include", torch / "include/torch/csrc/api/include", python.strip()]
    common = ["-std=c++20", "-fPIC", "-fopenmp", "-w", "-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", *flags]

    def build(name: str) -> Path:
        level = "-O0" if name == "binding" else "-O2"
        run("g++", *common, level, *(f"-I{folder}" for folder in includes), "-c", f"{name}.cpp", cwd=cpu)
        return cpu / f"{name}.o"

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(threads.map(build, (*KERNELS, "binding")))
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10"]
    run("g++", "-shared", "-fopenmp", *objects, *libraries, "-o", packages / f"vllm/{module}.abi3.so")


def main() -> None:
    venv = Path(sys.argv[1]).absolute()
    module, flags = target()
    recipe = hashlib.sha256(Path(__file__).read_bytes() + CONSTRAINTS.read_bytes() + module.encode()).hexdigest()
    stamp = venv / "recipe"
    if stamp.exists() and stamp.read_text() == recipe:
        return
    if venv.exists() and any(venv.iterdir()) and not (venv / "pyvenv.cfg").exists():
        sys.exit(f"{venv} holds something other than a venv; choose another folder.")
    if not shutil.which("g++"):
        run(Path(__file__).with_name("system-install.sh"), "g++")
    print(f"Building vLLM {VERSION} for this CPU in {venv}, once. It takes a few minutes.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        compile_kernels(venv, install(venv, Path(scratch)), module, flags)
    stamp.write_text(recipe)


if __name__ == "__main__":
    main()
