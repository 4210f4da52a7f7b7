"""Times attention with changed scores beside FlexAttention on one GPU, and checks the results."""

import functools
from collections.abc import Iterator
from typing import Any

import contenders
import jax
import jax.numpy as jnp
import peers
from contenders import ours
from spot_check import check_close
from timing import Row, compared, medians
from training import both_passes, draw
from workloads import LENGTHS, NUM_Q_HEADS

LENGTH, CAP = LENGTHS["32K"], 30.0


def mods_of(work: str, library: Any) -> dict[str, Any]:
    """The same functions, in `jax.numpy` or in PyTorch."""
    slopes = 2.0 ** (-8 * (library.arange(NUM_Q_HEADS) + 1) / NUM_Q_HEADS)
    documents = library.arange(LENGTH) // 3000
    own: dict[str, Any] = {
        "soft cap": {"score_mod": lambda s, b, h, i, j: CAP * library.tanh(s / CAP)},
        "ALiBi": {"score_mod": lambda s, b, h, i, j: s - slopes[h] * (i - j)},
        "prefix-LM": {"mask_mod": lambda b, h, i, j: (j <= i) | (j < LENGTH // 8)},
        "documents": {"mask_mod": lambda b, h, i, j: (j <= i) & (documents[i] == documents[j])},
    }
    return {"mask_mod": lambda b, h, i, j: j <= i} | own[work]


def flex() -> Iterator[Row]:
    arrays = draw(LENGTH)
    options = {
        "soft cap": {"soft_cap": CAP},
        "ALiBi": {"score_mod": mods_of("ALiBi", jnp)["score_mod"]},
        "prefix-LM": {**mods_of("prefix-LM", jnp), "causal": False},
        "documents": mods_of("documents", jnp),
    }
    for work, own in options.items():
        attend = functools.partial(ours, **own)
        passes: dict[str, Any] = {
            "forward": (jax.jit(lambda *xs, attend=attend: [attend(*xs)]), arrays[:3]),
            "with backward": (both_passes(attend), arrays),
        }
        for name, (function, given) in passes.items():
            run = functools.partial(function, *given)
            peer = peers.flex_with_mods(functools.partial(mods_of, work), *given)
            times = medians({"lcattn": run, "FlexAttention": peer.run}, 5)
            error = check_close(run(), peer.outputs())
            yield {
                "work": f"{work} 32K, {name}",
                **compared(times, "FlexAttention"),
                "error": error,
            }


def overhead() -> Iterator[Row]:
    """Neither changes a result."""
    qkv = draw(LENGTH)[:3]
    plain = functools.partial(jax.jit(ours), *qkv)
    options: dict[str, dict[str, Any]] = {
        "sink logits": {"sink_logits": jnp.full(NUM_Q_HEADS, -100.0)},
        "the identity as score_mod": {"score_mod": lambda score, *_: score},
    }
    for work, own in options.items():
        run = functools.partial(jax.jit(functools.partial(ours, **own)), *qkv)
        times, error = (
            medians({"lcattn": run, "plain": plain}, 7, 3),
            check_close([run()], [plain()]),
        )
        yield {"work": f"{work} 32K", **compared(times, "plain"), "error": error}


if __name__ == "__main__":
    contenders.main(__doc__, [flex, overhead])
