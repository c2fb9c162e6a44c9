"""What nvcc and ptxas made of the kernels that were built. CTest sets the two variables."""

import os
import subprocess
from pathlib import Path

import machine_code
import pytest

ARCHITECTURES = os.environ.get("GRADCOORD_CUDA_ARCHITECTURES", "").split()


@pytest.fixture(autouse=True)
def tools():
    missing = pytest.fail if os.environ.get("GRADCOORD_REQUIRE_TOOLS") == "1" else pytest.skip
    if not ARCHITECTURES:
        missing("the build found no nvcc, or this was not run by `scripts/test -R cuda_compiled`")
    if not machine_code.find_tools():
        missing("cuobjdump or nvdisasm is missing; scripts/test installs them")


@pytest.mark.parametrize(
    ("library", "count"),
    [("kernels/cuda/libgradcoord_cuda.a", 37), ("trainer/cuda/libgradcoord_trainer_cuda.a", 5)],
)
def test_every_kernel_is_sound_on_every_architecture(build_dir, library, count):
    kernels, faults = machine_code.inspect(build_dir / library)
    assert not faults, "\n".join(faults)
    counts = {target: len(names) for target, names in kernels.items()}
    assert counts == dict.fromkeys([*ARCHITECTURES, "compute_80"], count)


def test_each_kind_of_fault_is_found(tmp_path):
    source, built = Path(__file__).with_name("faulty_kernels.cu"), tmp_path / "faulty.fatbin"
    targets = ["-arch=compute_80", "-code=sm_90,compute_80"]
    subprocess.run(
        [os.environ["GRADCOORD_NVCC"], *targets, "-fatbin", source, "-o", built], check=True
    )
    faults = "\n".join(machine_code.inspect(built)[1])
    for expected in (
        "compute_80: ScalePassThatCopiesBytes leaves ptxas to cut",
        "sm_90: ScalePassThatCopiesBytes has no 16-byte load",
        "sm_90: ScalePassThatCopiesBytes has no 16-byte store",
        "sm_90: KernelThatConverts converts a value",
        "sm_90: ReadPassThatConverts converts a value",
        "sm_90: AddPassThatContracts contracts",
        "sm_90: ReadPassThatFlushes flushes",
        "compute_80: ReadPassThatFlushes may flush",
        "sm_90: ReadPassThatSpills does not fit",
    ):
        assert expected in faults
