"""Fine-tunes a model with LoRA on long documents, and exports it for Transformers and PEFT.

    python scripts/finetune.py book.txt --output tuned --length 4096 --attention adaptive

The end of the text is held out. Running it again resumes from the last checkpoint.
"""

import argparse
import itertools
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import lcattn
from lcattn.files import read_text
from lcattn.models import Decoder

PATTERNS = {
    "dense": lcattn.Dense(),
    "adaptive": lcattn.Adaptive(),
    "vertical-slash": lcattn.VerticalSlash(),
    "block-sparse": lcattn.BlockSparse(),
    "a-shape": lcattn.AShape(),
}
WRAPPED = (
    *("qkv_proj", "q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj"),
    *("gate_proj", "up_proj", "down_proj"),
)
FREE_TO_CHANGE = ("text_files", "output", "steps", "save_every", "tensor_parallel")


def add_lora(model: Decoder, rank: int, rngs: nnx.Rngs) -> None:
    """Wraps those of the matrices that the model has. Experts stay as they are."""
    for layer in model.layers:
        attention = layer.linear_attn if hasattr(layer, "linear_attn") else layer.self_attn
        for owner, name in itertools.product((attention, layer.mlp), WRAPPED):
            if (base := getattr(owner, name, None)) is not None:
                sizes = (base.in_features, rank, base.out_features)
                setattr(owner, name, nnx.LoRA(*sizes, base_module=base, rngs=rngs))


def cut_up(tokens: list[int], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Sequences [n, 1, length] to train on, and to hold out. The last of them end with the text."""
    if len(tokens) < 2 * length:
        raise ValueError(
            f"the text has {len(tokens):,} tokens, and needs twice --length {length}; give more "
            "text, or a shorter length"
        )
    held_out = min(max(len(tokens) // length // 10, 1), 8) * length
    rest = tokens[:-held_out]
    starts = np.linspace(0, len(rest) - length, -(-len(rest) // length), dtype=int)
    training = np.array([rest[start : start + length] for start in starts], np.int32)
    return training[:, None], np.array(tokens[-held_out:], np.int32).reshape(-1, 1, length)


def loss_of(model: Decoder, tokens: jax.Array, pattern: lcattn.Pattern) -> jax.Array:
    return -model.score(tokens, pattern=pattern, remat=True).mean()


@nnx.jit
def train_step(
    model: Decoder, optimizer: nnx.Optimizer, tokens: jax.Array, pattern: lcattn.Pattern
) -> jax.Array:
    of_lora = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, nnx.LoRAParam))
    loss, gradients = of_lora(model, tokens, pattern)
    optimizer.update(model, gradients)
    return loss


def finetune(args: argparse.Namespace) -> None:
    if (export := args.output / f"step-{args.steps}").exists():
        raise ValueError(f"{export} is finished; give more --steps, or another --output")
    text = "\n\n".join(map(read_text, args.text_files))
    options = {x: getattr(args, x) for x in ("dtype", "dual_chunk", "tensor_parallel")}
    llm = lcattn.LLM(args.model, max_model_len=256, **options)
    training, held_out = cut_up(llm.tokenizer.encode(text), args.length)
    model, pattern = llm.model, PATTERNS[args.attention]
    add_lora(model, args.rank, nnx.Rngs(0))
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.LoRAParam)

    def state() -> Any:
        return jax.device_get([nnx.state(model, nnx.LoRAParam), nnx.state(optimizer)])

    def report(step: int) -> None:
        losses = [nnx.jit(loss_of)(model, tokens, pattern) for tokens in held_out]
        print(f"held-out loss after {step} steps: {np.mean(losses):.4f}", flush=True)

    settings = {name: x for name, x in vars(args).items() if name not in FREE_TO_CHANGE}
    settings["text"] = zlib.crc32(text.encode())
    with ocp.CheckpointManager(
        args.output.resolve() / "checkpoints",
        options=ocp.CheckpointManagerOptions(max_to_keep=2),
    ) as checkpoints:
        if first := checkpoints.latest_step() or 0:
            then = checkpoints.metadata(first).custom_metadata
            if changed := [name for name in settings if then.get(name) != settings[name]]:
                raise ValueError(
                    f"{args.output} was begun with another {changed[0]}; name a new one"
                )
            if first > args.steps:
                raise ValueError(
                    f"{args.output} has had {first} steps; give as many --steps or more"
                )
            lora, moments = checkpoints.restore(first, args=ocp.args.StandardRestore(state()))
            nnx.update(model, lora)
            nnx.update(optimizer, moments)
        report(first)
        for step in range(first + 1, args.steps + 1):
            epoch, place = divmod(step - 1, len(training))
            tokens = training[np.random.default_rng(epoch).permutation(len(training))[place]]
            if not np.isfinite(loss := float(train_step(model, optimizer, tokens, pattern))):
                raise ValueError(f"the loss of step {step} is {loss}; lower --learning-rate")
            print(f"step {step}: loss {loss:.4f}", flush=True)
            if step % args.save_every == 0 or step == args.steps:
                checkpoints.save(
                    step, args=ocp.args.StandardSave(state()), custom_metadata=settings
                )
    report(args.steps)
    llm.save(export, format="safetensors")
    llm.save(adapter := export.with_name(f"{export.name}-adapter"), format="peft")
    print(f"Wrote {export}, and {adapter} for PEFT. Try: lcattn generate {export} --prompt ...")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text_files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--attention", choices=PATTERNS, default="dense")
    parser.add_argument("--dual-chunk", default="auto", help="CHUNK,LOCAL, past the trained length")
    parser.add_argument("--tensor-parallel", type=positive, default=1)
    parser.add_argument("--length", type=positive, default=4096, help="tokens in a sequence")
    parser.add_argument("--rank", type=positive, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--steps", type=positive, default=100, help="each takes one sequence")
    parser.add_argument("--save-every", type=positive, default=20)
    try:
        finetune(parser.parse_args(arguments))
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
