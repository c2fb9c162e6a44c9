"""What a thread is doing, by the functions of torch that it is in. Frames are innermost first."""

import itertools
import sys
import traceback
from types import FrameType

from gradcoord._native import Phase

# By module, or by module and function.
_PHASES = {
    "torch._dynamo.convert_frame": Phase.compilation,
    "torch._inductor.compile_fx": Phase.compilation,
    "torch._inductor.async_compile": Phase.compilation,
    "torch.utils.cpp_extension": Phase.compilation,
    "triton.compiler.compiler": Phase.compilation,
    "torch.serialization save": Phase.checkpoint,
    "safetensors.torch save_file": Phase.checkpoint,
    "torch.distributed.checkpoint.state_dict": Phase.checkpoint,
    "torch.distributed.checkpoint.state_dict_loader": Phase.checkpoint,
    "torch.distributed.checkpoint.state_dict_saver": Phase.checkpoint,
    "torch.utils.data.dataloader": Phase.data,
    "torch.nn.modules.module _call_impl": Phase.forward,
    "torch.autograd.graph _engine_run_backward": Phase.backward,
}
_LONG = (Phase.compilation, Phase.checkpoint)
_COLLECTIVES = "torch.distributed.distributed_c10d"
# Their functions only queue a collective, or wait for one.
_WAITING = (_COLLECTIVES, "torch.distributed.pipelining.schedules")
_SITE_FRAMES = 8
_WRAPPER = "gradcoord.torch._ranks.reporting"


def phase_of(frames: list[FrameType]) -> Phase | None:
    """The outermost, unless one that may be long is inside it."""
    found = [
        phase
        for frame in frames
        for key in (_module(frame), f"{_module(frame)} {frame.f_code.co_name}")
        if (phase := _PHASES.get(key)) is not None
    ]
    return next((each for each in found if each in _LONG), found[-1] if found else None)


def awaits_a_save(frames: list[FrameType]) -> bool:
    """Whether it waits for a future while another thread saves, as after `async_save`."""
    if not any(_module(frame) == "concurrent.futures._base" for frame in frames[:3]):
        return False
    others = ([f for f, _ in traceback.walk_stack(top)] for top in sys._current_frames().values())
    return any(phase_of(each) is Phase.checkpoint for each in others)


def at_barrier(frames: list[FrameType]) -> bool:
    return any(map(_is_barrier, frames[:4]))


def barrier_site() -> int | None:
    """For a wrapper: if a barrier or a broadcast called it, a number for that one's call site."""
    caller = sys._getframe(2)
    if not _is_barrier(caller):
        return None
    calls = itertools.islice(traceback.walk_stack(caller), _SITE_FRAMES)
    return hash(tuple((frame.f_code, line) for frame, line in calls))


def _is_barrier(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return name.endswith(("barrier", "broadcast")) and _module(frame) == _COLLECTIVES


def in_torch(frames: list[FrameType]) -> bool:
    return in_wait(frames) or (bool(frames) and _module(frames[0]).startswith("torch."))


def in_wait(frames: list[FrameType]) -> bool:
    return bool(frames) and _module(frames[0]) in (*_WAITING, _WRAPPER)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
