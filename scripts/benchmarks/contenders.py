"""Our attention and cuDNN's, and the command line of the benchmarks that time single kernels."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import timing

import lcattn
from lcattn.models.quantization import quantized_matmul
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import private_jax

OPTIONS = {"backend": "pallas"}
cudnn = jax.jit(
    functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    static_argnames=("is_causal", "local_window_size"),
)


def ours(*arguments: Any, **options: Any) -> Any:
    return lcattn.attention(*arguments, **options, backend=OPTIONS["backend"])


def main(description: str | None, functions: Sequence[Callable[[], Iterable[timing.Row]]]) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.7")  # Leaves room for PyTorch.
    cases = {f.__name__: f for f in functions}
    parser = timing.parser_for(description, cases)
    parser.add_argument(
        "--as-card",
        metavar="CAPABILITY",
        help="run the portable kernels with the copies and tiles of this card, such as 8.6",
    )
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if arguments.as_card:
            OPTIONS["backend"] = "pallas-portable"
            stack.enter_context(private_jax.standing_in_for(Card.parse(arguments.as_card)))
        stack.enter_context(quantized_matmul.backend(OPTIONS["backend"]))
        timing.report(cases, arguments.cases or list(cases), arguments.json)
